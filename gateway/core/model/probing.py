"""When a lane gets a speed probe: only while it is idle and loaded, and a request has met a doubt about it."""

import math
from dataclasses import dataclass

from gateway.core.fleet.lane import Lane
from gateway.core.model.speed.estimates import CHANGE_FACTOR
from gateway.domain import Code, Demand, OwnRoute, Priority, Prompt, Purpose, Reason

PROMPT_TOKENS, REPLY_TOKENS = 128, 24
MAX_PROMPT_SHARE_OF_CONTEXT = 0.25
OVERLAP_TOKENS = 8  # more for each reply of a batch, whose streams do not start together
PAIR = 2  # streams
SAMPLES_BETWEEN_PAIRS = 100

# Probes that no request waits for are spaced ever further apart, until the lane has been left alone for a while.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 20
PAUSE_GROWTH = 1.5
PAUSE_RESET_SECONDS = 60

MOST_IN_A_ROW = 4  # probes that may leave the doubt standing, before a real request becomes the trial
IN_A_ROW_SECONDS = 1


@dataclass(slots=True)
class _History:
    running: int = 0  # streams
    failed: bool = False
    ended_at: float = -math.inf
    in_a_row: int = 0
    pause: float = FIRST_PAUSE_SECONDS
    next_pair: int = 0  # the profile's count of samples from which a second stream may be tried again


class Prober:
    def __init__(self) -> None:
        self._histories: dict[Lane, _History] = {}

    def forget(self, lane: Lane) -> None:
        self._histories.pop(lane, None)

    def blocked(self, lane: Lane, demand: Demand, reason: Reason, now: float) -> list[Demand]:
        """A request has been kept off the lane. Returns the probes to send, if an uncertain estimate was the cause."""
        if reason.code is Code.SPEED and len(lane.leases) == 1:
            self._want_pair(lane)
        elif reason.code is Code.UNMEASURED:
            if demand.choices > 1 and lane.idle and lane.profile.solos:
                lane.batch_to_probe = min(demand.choices, lane.slots)
            return self._begin(lane, now, awaited=True)
        elif reason.code is Code.TOO_SLOW:
            return self._begin(lane, now, awaited=False)
        return []

    def offered(self, lane: Lane, now: float) -> list[Demand]:
        """The lane could take a request. One that has slowed may never be chosen, and so never show that it is well."""
        return self._begin(lane, now, awaited=False) if lane.profile.fallen or lane.profile.suspect else []

    def passed_over(self, lane: Lane, slower_by: float, now: float) -> list[Demand]:
        """A request would rather wait for another lane than start on this one, whose step is so many times as long.

        If that figure is from one hiccup, or a bad spell such as an engine's first minute, no request would correct it.
        """
        if slower_by < CHANGE_FACTOR:
            return []
        is_in_doubt = lane.profile.drift >= CHANGE_FACTOR or lane.profile.is_stale(FIRST_PAUSE_SECONDS, now)
        return self._begin(lane, now, awaited=False) if is_in_doubt else []

    def started(self, lane: Lane, streams: int) -> None:
        self._history(lane).running = streams

    def ended(self, lane: Lane, now: float, sent: bool, failed: bool) -> float | None:
        """One stream of a probe has ended. Returns when to `resume`, if that has paused the lane's probes."""
        history = self._history(lane)
        history.running -= 1
        history.failed |= failed
        if history.running:
            return None
        history.ended_at = now
        if not sent:  # another replica was first, or the model has been unloaded
            history.in_a_row, history.next_pair = history.in_a_row - 1, 0
        lane.probes_paused = history.failed or history.in_a_row >= MOST_IN_A_ROW
        return now + FIRST_PAUSE_SECONDS if lane.probes_paused else None

    def resume(self, lane: Lane) -> None:
        lane.probes_paused = False

    def _history(self, lane: Lane) -> _History:
        return self._histories.setdefault(lane, _History())

    def _want_pair(self, lane: Lane) -> None:
        """One stream says nothing about two, so under a floor of over half its speed, only a probe can find out."""
        if lane.profile.count >= self._history(lane).next_pair:
            neighbours_busy = any(each.leases for each in lane.neighbours)
            lane.batch_to_probe = 1 if neighbours_busy or lane.profile.curve.is_measured(PAIR) else PAIR

    def _begin(self, lane: Lane, now: float, awaited: bool) -> list[Demand]:
        """`awaited`: a request waits for the result. Otherwise there is no hurry."""
        if not (lane.probeable and lane.idle):
            return []
        history = self._history(lane)
        rested = now - history.ended_at
        if not awaited and (
            rested < history.pause or lane.cache.would_be_spoiled(lane.slots - lane.batch_to_probe, now)
        ):
            return []
        history.failed = False
        history.in_a_row = history.in_a_row + 1 if awaited and rested < IN_A_ROW_SECONDS else 1
        if awaited or rested >= PAUSE_RESET_SECONDS:
            history.pause = FIRST_PAUSE_SECONDS
        else:
            history.pause = min(history.pause * PAUSE_GROWTH, LONGEST_PAUSE_SECONDS)
        streams, lane.batch_to_probe = lane.batch_to_probe, 1
        if streams > 1:
            history.next_pair = lane.profile.count + SAMPLES_BETWEEN_PAIRS
        return [_probe(lane, streams, now) for _ in range(streams)]


def _probe(lane: Lane, streams: int, now: float) -> Demand:
    prompt = min(PROMPT_TOKENS, int(lane.context * MAX_PROMPT_SHARE_OF_CONTEXT)) if lane.context else PROMPT_TOKENS
    return Demand(
        "probe",
        OwnRoute(lane.id),
        arrived=now,
        purpose=Purpose.SPEED_PROBE,
        prompt=Prompt(fixed=prompt // streams**2),  # a batch's prompts are short, so that its streams overlap
        max_tokens=REPLY_TOKENS + (OVERLAP_TOKENS if streams > 1 else 0),
        priority=Priority.LOW,
    )
