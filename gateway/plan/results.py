"""The figures of a replay. These are also what `--json` prints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from gateway.plan.replay import START, Replayed
from gateway.plan.traffic import Recorded, Traffic
from gateway.plan.visit import Visit

MOST_PERIODS, LEAST_IN_A_PERIOD = 48, 20  # the second is in requests, on average

Sought = Literal["floor", "load"]
Fared = Visit | Recorded


class Held(Struct):
    rule: str
    requests: int
    seconds: float


class Period(Struct):
    at: float  # its middle, in seconds from the first request
    good: float | None
    wait_p95: float | None


class Figures(Struct):
    """Shares are from 0 to 1. A wait is to the first token, and is not counted for batch work, if there is other."""

    lanes: list[str]
    requests: int
    judged: int
    good: float | None
    starts_kept: float | None
    floors_kept: float | None
    wait_p50: float | None
    wait_p95: float | None
    batch_rate: float | None  # tokens prefilled and decoded a second, until the last batch request has ended
    batch_p50: float | None  # seconds from a batch request's arrival to its end
    pauses: int
    refusals: dict[str, int]  # by error code
    held: list[Held]  # the rule that held requests for longest comes first
    periods: list[Period]
    thin: dict[str, list[str]]  # by lane: what is assumed about it


class Trial(Struct):
    value: float
    good: float | None


class Search(Struct):
    sought: Sought
    target: float  # the good share
    best: float | None  # None if no value that was tried reaches it
    at_limit: bool  # no higher value was tried
    trials: list[Trial]


class Plan(Struct):
    source: str
    seconds: float  # from the first request to the last
    changes: list[str]
    today: Figures
    changed: Figures | None
    search: Search | None
    notes: list[str]
    recorded: Figures | None = None  # what the history says, which alone is not simulated
    simulated: bool = True


def figures_of(replayed: Replayed, lanes: list[str], traffic: Traffic) -> Figures:
    """Sums up a replay. `traffic` is today's: it sets the periods, which so are the same for every fleet."""
    return _figures(replayed.visits, START, lanes, replayed.doubts, traffic)


def recorded_figures(traffic: Traffic) -> Figures | None:
    if not traffic.recording:
        return None
    return _figures(traffic.recording, traffic.began, sorted(traffic.lanes_used or ()), {}, traffic)


def _figures(
    visits: Sequence[Fared], began: float, lanes: list[str], thin: dict[str, list[str]], traffic: Traffic
) -> Figures:
    seconds = traffic.seconds
    people = [visit for visit in visits if not visit.is_batch] or visits
    batch = [visit for visit in visits if visit.is_batch and not visit.error]
    batch_seconds = max((visit.ended_at for visit in batch), default=began) - began
    batch_tokens = sum(visit.tokens for visit in batch)
    periods = min(max(len(traffic.arrivals) // LEAST_IN_A_PERIOD, 1), MOST_PERIODS)
    return Figures(
        lanes=lanes,
        requests=len(visits),
        judged=sum(visit.good is not None for visit in visits),
        good=_share(visit.good for visit in visits),
        starts_kept=_share(visit.start_kept for visit in visits),
        floors_kept=_share(visit.floor_kept for visit in visits),
        wait_p50=_percentile(map(_wait, people), 0.5),
        wait_p95=_percentile(map(_wait, people), 0.95),
        batch_rate=batch_tokens / span if batch and (span := max(batch_seconds, seconds)) else None,
        batch_p50=_percentile((visit.ended_at - visit.came_at for visit in batch), 0.5),
        pauses=sum(visit.pauses for visit in visits),
        refusals=dict(Counter(visit.error for visit in visits if visit.error).most_common()),
        held=_held(people),
        periods=_periods(people, began, seconds / periods, periods),
        thin=thin,
    )


def _wait(visit: Fared) -> float:
    """One that never began waited until it was refused, or leaving it out would flatter a fleet that refuses more."""
    return visit.ended_at - visit.came_at if visit.first_token is None else visit.first_token


def _share(verdicts: Iterable[bool | None]) -> float | None:
    judged = [verdict for verdict in verdicts if verdict is not None]
    return sum(judged) / len(judged) if judged else None


def _percentile(values: Iterable[float], share: float) -> float | None:
    """A percentile, by nearest rank."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None


def _held(visits: Sequence[Fared]) -> list[Held]:
    waits: defaultdict[str, list[float]] = defaultdict(list)
    for visit in visits:
        for rule, seconds in visit.waits.items():
            waits[rule].append(seconds)
    held = [Held(str(rule), len(seconds), sum(seconds)) for rule, seconds in waits.items()]
    return sorted(held, key=lambda each: -each.seconds)


def _periods(visits: Sequence[Fared], began: float, width: float, count: int) -> list[Period]:
    groups: list[list[Fared]] = [[] for _ in range(count)]
    for visit in visits:
        index = int(max(visit.came_at - began, 0) / width) if width else 0
        groups[min(index, count - 1)].append(visit)
    return [
        Period((index + 0.5) * width, _share(visit.good for visit in group), _percentile(map(_wait, group), 0.95))
        for index, group in enumerate(groups)
    ]
