"""One projection of a device's future: a lane, with the lanes that share its hardware.

The hardware first works off the prefill that has been admitted, which freezes every stream. Then the streams decode,
and end one by one. A phase lasts from one such end to the next.

The first phase is what is known, and all that safety rests on: it takes no stream to end. Later phases rest on expected
lengths. They say when a request that must wait is likely to start, and are worked out only when they are asked for.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

from gateway.core.fleet.lane import Lane, Load
from gateway.core.fleet.lease import Lease
from gateway.core.model.reserves import reserve, seconds_to_earn
from gateway.core.model.speed.curve import Step

UNKNOWN_STEP = 0.02  # seconds per token and stream, on a lane of which nothing is known
LEAST_LEFT = 0.5  # of its expected or present length; replies have a long tail, so an old one is not about to end
SHORTEST_PHASE = 0.05  # seconds; an end that has not been reported lies in the future


# Given a lease, and when it is expected to end and must have ended, says when it is taken to end.
Ending = Callable[[Lease, float, float], float]


class Timeline:
    """Times are seconds from `now`."""

    def __init__(
        self,
        lane: Lane,
        now: float,
        victims: Collection[Lease] = (),
        added: Sequence[Lease] = (),
        ending: Ending = lambda lease, expected, latest: expected,
    ) -> None:
        """As it would be if the `victims` were preempted, and the `added` admitted, now."""
        self.lane, self.now = lane, now
        self.victims, self.added, self.ending = victims, added, ending
        self._stalls: dict[Lane, float] = {}

    def phases(self) -> Iterator["Phase"]:
        phase: Phase | None = self.first_phase()
        while phase:
            yield phase
            phase = phase.following

    def first_phase(self) -> "Phase":
        return Phase(self, 0, frozenset(self.victims), {})

    def leases_of(self, lane: Lane) -> list[Lease]:
        """With the victims."""
        return lane.leases + [each for each in self.added if each.lane == lane.id] if self.added else lane.leases

    def stall(self, lane: Lane) -> float:
        """Seconds for which admitted prefill will freeze the lane's streams."""
        if lane not in self._stalls:
            now, seconds = self.now, self.settling(lane)
            for each in (lane, *lane.neighbours):
                for lease in self.leases_of(each):
                    if lease not in self.victims:
                        seconds += lease.stall_left(now)
            self._stalls[lane] = seconds
        return self._stalls[lane]

    def settling(self, lane: Lane) -> float:
        """The part of `stall` that is the last step of preempted prefills. Nothing can go before it, or stop it."""
        now, hardware = self.now, (lane, *lane.neighbours)
        seconds = sum(each.settling(now) for each in hardware)
        stopped = (lease for lease in self.victims if any(lease.lane == each.id for each in hardware))
        return seconds + max((lease.unstoppable_stall(now) for lease in stopped), default=0)


class Phase:
    """A stretch in which no stream ends."""

    def __init__(self, timeline: Timeline, start: float, gone: frozenset[Lease], decoded: Mapping[Lane, float]) -> None:
        self.timeline, self.start = timeline, start
        self._gone = gone
        self._decoded = decoded  # tokens that each stream of a lane has added by `start`
        self._loads: dict[Lane, Load] = {}

    @property
    def is_present(self) -> bool:
        """Whether it is the hardware as it is now, with nobody preempted."""
        return not self._gone

    def leases(self, lane: Lane) -> list[Lease]:
        leases = self.timeline.leases_of(lane)
        return [lease for lease in leases if lease not in self._gone] if self._gone and leases else leases

    def load(self, lane: Lane) -> Load:
        if lane not in self._loads:
            self._loads[lane] = lane.load(self.timeline.now, self.leases(lane))
        return self._loads[lane]

    def busy_lanes(self) -> list[Lane]:
        """Of the lane and its neighbours."""
        lane = self.timeline.lane
        return [each for each in (lane, *lane.neighbours) if self.load(each).batch]

    def step(self, lane: Lane, joined: Mapping[Lane, Load] = {}) -> Step | None:
        """A lane's seconds per token, or None if that is not known. `joined` has loads that replace the phase's own.

        Busy neighbours take turns on the device, so their steps add.
        """
        own = lane.step(joined.get(lane) or self.load(lane))
        if own is None:
            return None
        likely, planned = own
        for other in lane.neighbours:
            if (load := joined.get(other) or self.load(other)).batch:
                if (theirs := other.step(load)) is None:
                    return None
                likely, planned = likely + theirs[0], planned + theirs[1]
        profile = lane.profile
        if likely != own[0]:
            likely, planned = max(likely * profile.correction, own[0]), max(planned * profile.correction, own[1])
        return Step(likely * profile.drift, max(planned, likely * profile.drift))

    def reserves(self, lane: Lane, step: float) -> list[tuple[Lease, float]]:
        """Of the streams with floors, once they decode in this phase, which is after all admitted prefill."""
        now, later, decoded = self.timeline.now, max(self.start, self.timeline.stall(lane)), self._decoded.get(lane, 0)
        return [(lease, reserve(lease, step, now, later, decoded)) for lease in self.leases(lane) if lease.state.floor]

    def time_to_gain(self, lane: Lane, lease: Lease, seconds: float) -> float:
        """When a stream's reserve would have grown by so many seconds, if this phase went on."""
        tokens = lease.tokens_at(self.timeline.now) + self._decoded.get(lane, 0)
        begins = max(self.start, self.timeline.stall(lane))
        return begins + seconds_to_earn(lease, seconds, self._likely_step(lane), tokens)

    @property
    def end(self) -> float:
        return self.following.start if self.following else math.inf

    @cached_property
    def following(self) -> "Phase | None":
        """The phase after the next end. Far ones pass over several ends, so that a large batch has few phases."""
        timeline, ends = self.timeline, []
        steps = {lane: self._likely_step(lane) for lane in timeline.lane.around if self.load(lane).batch}
        begins = {lane: max(self.start, timeline.stall(lane)) for lane in steps}
        for lane, step in steps.items():
            for lease in self.leases(lane):
                left = (max(tokens - self._decoded.get(lane, 0), 0) for tokens in tokens_left(lease, timeline.now))
                if (end := timeline.ending(lease, *(begins[lane] + tokens * step for tokens in left))) < math.inf:
                    ends.append((end, lease))
        if not ends:
            return None
        ends.sort(key=lambda end: end[0])
        ending = ends[: max((len(self._gone) - len(timeline.victims)) // 2, 1)]
        start = max(ending[-1][0], SHORTEST_PHASE)
        decoded = {lane: self._decoded.get(lane, 0) + max(start - begins[lane], 0) / steps[lane] for lane in steps}
        return Phase(timeline, start, self._gone.union(lease for _, lease in ending), decoded)

    def _likely_step(self, lane: Lane) -> float:
        step = self.step(lane)
        return step.likely if step and step.likely else UNKNOWN_STEP * self.load(lane).batch


def tokens_left(lease: Lease, now: float) -> tuple[float, float]:
    """How many more tokens a stream is expected to decode, and the most that it may."""
    tokens, expected = lease.tokens_at(now), lease.expected_tokens
    most = math.inf if lease.max_tokens is None else max(lease.max_tokens - tokens, 0)
    return min(max(expected - tokens, LEAST_LEFT * max(expected, tokens)), most), most
