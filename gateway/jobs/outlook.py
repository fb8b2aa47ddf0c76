"""What lies before a key's jobs: which may run now, why the others wait, and when each will end."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.config.expiry import in_words
from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import TYPICAL_REPLY, Route
from gateway.domain import GENERATING, Refusal, State
from gateway.jobs.nouns import ENDPOINTS, Held, Job, Part
from gateway.relay.routing import route_for
from gateway.runtime.quotas import Quotas

BYTES_PER_TOKEN = 4
TYPICAL_PROMPT, TYPICAL_BATCH = 2000, 8  # tokens and streams, at which a lane's speeds are taken
# The first results come late, as every slot begins at once. So the lanes' speeds count as this share of the rest, done.
PRIOR_SHARE = 0.04
WORKING = (State.UP, State.LOADING)


class Outlook(NamedTuple):
    """Of one part."""

    obstacle: str | None = None  # in words for its owner and the admin
    is_queued: bool = False  # behind an earlier part of the same key
    ends_at: float | None = None
    has_idle_lane: bool = False
    is_forbidden: bool = False  # so that even the lines which it has sent must stop
    lanes: frozenset[str] = frozenset()  # that would get its lines now


def why_revoked(work: Job | Part, held: Held) -> str | None:
    return None if held.get(work.key) == work.owner else "Its key is no longer in routes.yaml."


def _why_forbidden(fleet: Fleet, held: Held, part: Part) -> str | None:
    """Why its key may send nothing."""
    if not fleet.config.jobs.enabled:
        return "Jobs are turned off."
    if reason := why_revoked(part, held):
        return reason
    key = fleet.config.keys.get(part.key)
    return "Its key has expired." if key and key.has_expired(time.time()) else None


def _spent_quota(fleet: Fleet, quotas: Quotas, name: str) -> str | None:
    if (key := fleet.config.keys.get(name)) and key.quota:
        spent, renews = quotas.standing(name, key.quota)
        if spent >= key.quota.tokens:
            return f"Its key's quota is spent, and renews at {in_words(renews)}."
    return None


def of_all(fleet: Fleet, quotas: Quotas, held: Held, parts: Sequence[Part]) -> Iterator[tuple[Part, Outlook]]:
    """`parts` are in the order in which each key's are to run."""
    by_owner = defaultdict(list)
    for part in parts:
        by_owner[part.owner].append(part)
    for own in by_owner.values():
        yield from zip(own, _of_one_key(fleet, quotas, held, own), strict=True)


def _of_one_key(fleet: Fleet, quotas: Quotas, held: Held, parts: Sequence[Part]) -> list[Outlook]:
    """A part is queued while earlier ones have all of its lanes."""
    if obstacle := _why_forbidden(fleet, held, parts[0]):
        return [Outlook(obstacle, is_forbidden=True)] * len(parts)
    if obstacle := _spent_quota(fleet, quotas, parts[0].key):
        return [Outlook(obstacle)] * len(parts)
    now, outlooks = time.time(), []
    free_at: dict[Lane, float | None] = {}  # None if that is not known
    slowness: dict[str, float] = {}  # by model, from the first of its parts that has run
    for part in parts:
        try:
            route, lanes = _working_lanes(fleet, part)
        except Refusal as refusal:
            outlooks.append(Outlook(refusal.message, is_forbidden=refusal.status == 403))
            continue
        starts = [at for lane in lanes if (at := free_at.get(lane, now)) is not None]
        seconds = _seconds_left(part, route, lanes, slowness)
        ends_at = min(starts) + seconds if starts and seconds is not None else None
        is_queued, has_idle_lane = all(lane in free_at for lane in lanes), any(lane.idle for lane in lanes)
        outlooks.append(Outlook(None, is_queued, ends_at, has_idle_lane, lanes=frozenset(lane.name for lane in lanes)))
        free_at |= {near: ends_at for lane in lanes for near in lane.around}
    return outlooks


def _working_lanes(fleet: Fleet, part: Part) -> tuple[Route, list[Lane]]:
    if part.model not in fleet.names:
        raise Refusal(404, "model_not_found", f"There is no route `{part.model}` now.")
    route = route_for(fleet, fleet.config.keys.get(part.key), part.model)
    if lanes := _lanes_of(fleet, route):
        return route, lanes
    states = "; ".join(f"{lane.name} is {lane.state}" for lane in route.all_lanes[:5])
    raise Refusal(503, "no_lane_available", f"No lane of `{route.name}` is up{states and ': '}{states}.")


def _lanes_of(fleet: Fleet, route: Route) -> list[Lane]:
    """Those that would get its lines now."""
    inner = [lane for name in route.settings.parts(asked=False) for lane in _lanes_of(fleet, fleet.routes[name])]
    own, fallback = ([lane for lane in tier if lane.state in WORKING] for tier in (route.lanes, route.fallback))
    return inner or own or fallback


def _seconds_left(part: Part, route: Route, lanes: Sequence[Lane], slowness: dict[str, float]) -> float | None:
    """The lanes' speeds weigh what is left against what is done. The time that this took scales the result."""
    reply = (route.usual_reply or TYPICAL_REPLY) if ENDPOINTS[part.endpoint] in GENERATING else 0
    left = _seconds_alone(lanes, part.bytes_left, part.lines_left * reply)
    if done := _seconds_alone(lanes, part.bytes_done, part.lines_done * reply):
        prior = PRIOR_SHARE * (left or 0)
        slowness[part.model] = (part.seconds + prior) / (done + prior)
    if left is None:
        return part.seconds * part.lines_left / part.lines_done if part.lines_done else None
    return left * slowness.get(part.model, 1)


def _seconds_alone(lanes: Sequence[Lane], prompt_bytes: float, written: float) -> float | None:
    """For so much work, shared among the lanes that have been measured, with nothing else on them."""
    pace = 0.0  # of all that work, a second
    for lane in lanes:
        batch = min(lane.most_streams, TYPICAL_BATCH)
        prefill, step = lane.profile.prefill_seconds(TYPICAL_PROMPT), lane.profile.curve.predict(batch, 0)
        if prefill and (step or not written):
            reading = prefill / TYPICAL_PROMPT * prompt_bytes / BYTES_PER_TOKEN
            seconds = reading + (step.likely / batch * written if step else 0)
            pace += 1 / seconds if seconds else 0
    return 1 / pace if pace else None
