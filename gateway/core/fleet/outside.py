"""Outside work: the requests that an engine runs, and that did not come through the gateway.

A census is the engine's own count of its requests. It does not say whose they are, and ours begin and end while it is
taken. So it only bounds the outside streams, and their number changes when it must to stay within those bounds.
"""

import math
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.fleet.lease import Lease, LeaseState, Prefill
from gateway.domain import OUTSIDE_ROUTE, Priority

ASSUMED_PROMPT = ASSUMED_REPLY = 256  # tokens; the reply's are always still to come
CENSUS_EVERY = 1  # seconds
MEMORY = 60  # seconds after outside work within which more of it is expected, once it has come twice
ENDS_KEPT = 256
# Seconds for which an engine may still count a request of ours: one that has finished, one that it was writing, which
# it drops at its next token, and one that it is silent on, beyond twice the predicted time of its prefill.
FINISHED_FOR, WRITING_FOR, SILENT_FOR = 0.05, 0.5, 2
UNTIMED_PREFILL = 30  # seconds
UNCONFIRMED_FOR = 5  # seconds for which outside streams are kept while requests of ours explain the count


class Census(NamedTuple):
    running: int  # with those that wait in the engine's own queue
    asked_at: float
    unsent: Container[Lease] = ()  # leases whose requests are held back until it is in
    counts_aborted_for: float = 0  # seconds, while its engine takes no step


class _End(NamedTuple):
    at: float
    finished: bool
    counted_until: float
    slots: float


@dataclass(slots=True)
class Outside:
    """Of one engine's batch. Only `LeaseBook` changes it."""

    streams: int | None = None  # None if the engine does not tell, or has not been asked
    is_full: bool = False  # the last census found every slot taken, so ours may wait in its engine uncounted
    since: float = 0  # when they last rose from none
    seen_at: float = -math.inf
    spells: int = 0  # of outside work, each within MEMORY of the last
    first_spell_at: float = 0
    clean_profiles: dict[str, bytes] = field(default_factory=dict)  # by lane id, as of `clean_at`
    clean_at: float = -math.inf  # the last census that left no room for outside work
    _confirmed_at: float = 0  # the last census that our own requests did not explain
    _ends: deque[_End] = field(default_factory=lambda: deque(maxlen=ENDS_KEPT))

    def note_end(self, lease: Lease, finished: bool, now: float) -> None:
        if finished:
            seconds = FINISHED_FOR
        elif lease.state.watched and not lease.in_prefill(now):
            seconds = WRITING_FOR
        else:
            seconds = SILENT_FOR + 2 * (lease.state.prefill.whole_stall or UNTIMED_PREFILL)
        self._ends.append(_End(now, finished, now + seconds, _most_slots(lease)))

    def take(self, census: Census, ours: Sequence[Lease], questions: int, slots: int, now: float) -> bool:
        """`questions` are requests of ours that have no lease. Returns whether the count is sure."""
        ours = [lease for lease in ours if lease not in census.unsent]
        self.is_full = census.running >= slots
        surely_running = sum(_is_surely_running(lease, census.asked_at) for lease in ours)
        lag = 0 if surely_running else census.counts_aborted_for
        lingering = sum(
            end.slots for end in self._ends if end.counted_until + (0 if end.finished else lag) >= census.asked_at
        )
        least = max(census.running - sum(map(_most_slots, ours)) - lingering - questions, 0)
        most = max(census.running - surely_running, 0)
        self._set(int(min(max(self._still_likely(census, ours, now), least), most)), now)
        if is_sure := self.streams == most:  # so none that had ended is still there
            self._ends = deque((end for end in self._ends if end.at >= census.asked_at), ENDS_KEPT)
        return is_sure

    def _still_likely(self, census: Census, ours: Sequence[Lease], now: float) -> int:
        """Of the streams that it had. A run of prefills of ours gives no upper bound, and would keep them for ever."""
        streams, unexplained = self.streams or 0, census.running - sum(lease.slots for lease in ours)
        if unexplained >= streams or self.is_full:
            self._confirmed_at = now
        return streams if now - self._confirmed_at < UNCONFIRMED_FOR else unexplained

    def _set(self, streams: int, now: float) -> None:
        if streams and not self.streams:
            if now - self.seen_at > MEMORY:
                self.spells, self.first_spell_at = 0, now
            self.since, self.spells = now, self.spells + 1
        self.streams, self.seen_at = streams, now if streams else self.seen_at

    def recurs(self, now: float) -> bool:
        return self.spells > 1 and now - self.seen_at < MEMORY

    def chance_within(self, seconds: float, now: float) -> float:
        """That more will come, or has since the last census, if it comes at random."""
        if not self.recurs(now):
            return 0
        return 1 - math.exp(-(seconds + CENSUS_EVERY) * (self.spells - 1) / max(now - self.first_spell_at, 1))


def stand_in(lane_id: str, now: float) -> Lease:
    """An outside stream in the timeline: it takes a slot and a share of the speed, and never gives way."""
    state = LeaseState(Prefill(ASSUMED_PROMPT), first_at=now)
    return Lease(
        "", lane_id, now, state, route=OUTSIDE_ROUTE, priority=Priority.HIGH, expected_tokens=ASSUMED_REPLY, set_aside=0
    )


def _most_slots(lease: Lease) -> float:
    """Each input of a request for embeddings or scores can take a slot."""
    return lease.slots if lease.decodes else math.inf


def _is_surely_running(lease: Lease, at: float) -> bool:
    return lease.state.watched and not lease.in_prefill(at)
