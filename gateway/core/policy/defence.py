"""Floors are defended, not only predicted: when a reserve is running out, whatever spends it is paused."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.model.reserves import DEFENCE_MARGIN, SPARE, is_lost, reserve
from gateway.core.policy import pausing
from gateway.core.policy.rules import Scene
from gateway.domain import Lease

LOOK_EVERY = 0.1  # seconds, while a stream with a floor shares its hardware or is behind
WINDOW = 0.3  # seconds over which a stream must fall behind its floor, with no prompt being read, to count as slowed


class _Reading(NamedTuple):
    at: float
    lead: float  # seconds ahead of its floor


class Defence:
    def __init__(self) -> None:
        self._readings: dict[Lease, _Reading] = {}

    def forget(self, lease: Lease) -> None:
        self._readings.pop(lease, None)

    def lost(self, lane: Lane, streams: Iterable[Lease], now: float) -> list[Lease]:
        """Those whose floor is lost for good, and so must no longer close anything."""
        alone = lane.profile.curve.predict(1, 0)
        fastest = alone[0] if alone else 0
        # At a step slower than the floor, a reserve would be reckoned against that step, and so never run out.
        reserves = {each: reserve(each, min(fastest, 1 / each.floor), now) for each in streams}
        return [each for each, left in reserves.items() if left < 0 and is_lost(each, left, fastest, now)]

    def victims(self, lane: Lane, streams: list[Lease], now: float, leaving: Container[Lease]) -> list[Lease]:
        """`streams` are this replica's on the lane that have a floor and have begun."""
        scene = Scene(lane, now, leaving)
        step = scene.step(lane, {})
        reserves = {stream: reserve(stream, step.likely if step else 0, now) for stream in streams}
        tightest = min(reserves, key=reserves.__getitem__)
        others = [lease for each in (lane, *lane.neighbours) for lease in scene.leases(each) if lease is not tightest]
        reads = [lease for lease in others if lease.reading(now)]
        if reads or any(each.settling(now) for each in (lane, *lane.neighbours)):
            self.forget(tightest)
            return list(_reads_to_stop(reads, reserves[tightest], now))
        if self._has_slowed(tightest, now) and reserves[tightest] < SPARE / 2:
            floorless = [lease for lease in others if not lease.floor and pausing.can_pause(lease, now)]
            return sorted(floorless, key=lambda lease: (lease.priority, pausing.price(lease, now)))[:1]
        return []

    def _has_slowed(self, stream: Lease, now: float) -> bool:
        reading = _Reading(now, stream.tokens_at(now) / stream.floor - now)
        earlier = self._readings.setdefault(stream, reading)
        if now - earlier.at < max(WINDOW, 4 / stream.floor):
            return False
        self._readings[stream] = reading
        return now - earlier.at < 10 * WINDOW and reading.lead < earlier.lead


def _reads_to_stop(reads: list[Lease], reserve_left: float, now: float) -> Iterator[Lease]:
    """Those that cannot end within the reserve, once it has only their next step left in it."""
    to_read = sum(read.stall_left(now) for read in reads)
    for read in sorted(reads, key=lambda read: (read.priority, -read.stall_left(now))):
        left = read.stall_left(now)
        in_time = to_read <= reserve_left or reserve_left > read.read_step + DEFENCE_MARGIN
        if not in_time and left > read.read_step and pausing.can_pause(read, now):
            to_read -= left - read.read_step
            yield read
