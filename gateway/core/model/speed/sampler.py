"""Turns what live streams do into samples for a lane's profile.

A decode sample is an interval in which nothing started, ended or read a prompt on the lane's hardware, and no
outside work ran there. Streams in a batch step together, so one of them, the witness, is enough to time it.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.fleet.lane import Lane, Load
from gateway.core.fleet.lease import Lease
from gateway.core.model.speed.curve import Sample
from gateway.core.model.speed.estimates import CHANGE_FACTOR, MIN_TOKENS_TO_DETECT_CHANGE
from gateway.core.model.speed.profile import Solo
from gateway.domain import FLOOR_TOKENS, Prompt, Usage

MIN_SAMPLE_TOKENS = 8  # a shorter interval is mostly the jitter of two timestamps
MAX_WEIGHT_TOKENS = 64  # a longer interval is no more certain
FAST_INTERVAL_TOKENS, FAST_INTERVAL_SECONDS = 32, 0.2  # an interval ends once it has both of these,
SLOW_INTERVAL_TOKENS, SLOW_INTERVAL_SECONDS = 16, 1  # or both of these
BURST_SECONDS = 0.001  # speculative decoding delivers several events at once
AFTER_STALL_SECONDS = 0.1  # in which tokens that piled up during a stall of this process are still being read

# A brief interval counts only if it has many tokens, and is a fair share of the time since its request began.
BRIEF_SECONDS = 0.025
MIN_BRIEF_TOKENS = 20
MIN_BRIEF_SHARE = 0.1

SAMPLES_KEPT = 16  # for each stream, to be corrected by the engine's count at its end
SAMPLES_FOR_A_SOLO = 3
MISCOUNT_TO_CORRECT = 0.02  # as a share of a reply's tokens
MISCOUNT_TO_DISCARD = 0.1  # for a reply whose tokens are not all streamed
MIN_TOKENS_PER_EVENT = 0.1

# Of the time to a first token. On some engines that token takes a step too, but where it does not, a short prompt
# would seem to be read twice as fast as it is, and a long one be let in beside a floor.
LEAST_PREFILL_SHARE = 0.75
MIN_STALL_STEPS = 10  # a shorter stall cannot be told from the steps round it
ESTABLISHED_TOKENS = 150  # of evidence, under which a batch size is still learned beside busy neighbours
BESIDE_NEIGHBOURS_WEIGHT = 0.5  # of such a sample, against one taken alone

CUT_SHARE_OF_ESTIMATE = 0.5  # under which the engine's count of a prompt shows that it was cut
MIN_CUT_TOKENS, MIN_CUT_SHARE_OF_CONTEXT = 256, 0.25  # a prompt under both is too small to have been cut


class Mark(NamedTuple):
    """Where a stream stood at some time."""

    stream: "StreamProgress"
    tokens: float
    at: float


@dataclass(slots=True, eq=False)
class StreamProgress:
    """What has been seen of one of this replica's streams."""

    lease: Lease
    sampler: "_LaneSampler"
    prompt: Prompt
    sent_at: float  # its prefill is timed from here
    trusted: bool = False  # a probe
    events: int = 0
    tokens: float = 0
    tokens_per_event: float = 1  # assumed, where there is no running count
    exact: bool = False  # the engine gives a running count
    first_at: float = 0
    last_at: float = 0
    loaded: bool = True  # the model was, when it began
    clean: bool = True  # the model was loaded, and no other prompt was read beside this one
    outside: int = 0  # the most outside streams that have run beside it
    prefill: float | None = None  # seconds, if clean
    bystander: Mark | None = None  # a running stream, by which this prompt's stall is measured
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES_KEPT))

    def add(self, events: int, count: int | None, now: float) -> None:
        """Counts token events, with the engine's running count if any."""
        self.events += events
        self.last_at = now
        if count:
            self.tokens, self.exact = count, True
        else:
            self.tokens = 1 + (self.events - 1) * self.tokens_per_event


class SpeedSampler:
    def __init__(self) -> None:
        self._lanes: dict[Lane, _LaneSampler] = {}

    def start(self, lane: Lane, lease: Lease, prompt: Prompt, now: float, trusted: bool = False) -> StreamProgress:
        return self._of(lane).start(lease, prompt, now, trusted)

    def advance(self, stream: StreamProgress, first: bool, now: float) -> bool:
        return stream.sampler.advance(stream, first, now)

    def finish(self, stream: StreamProgress, usage: Usage, now: float) -> None:
        stream.sampler.finish(stream, usage, now)

    def disturb(self, lane: Lane, now: float, prefill: bool = False) -> None:
        self._of(lane).disturb(now, prefill)

    def discard(self, now: float) -> None:
        for sampler in self._lanes.values():
            sampler.discard(until=now + AFTER_STALL_SECONDS)

    def note_outside(self, lane: Lane) -> None:
        for each in (lane, *lane.neighbours, *lane.counted_with):
            self._of(each).note_outside()

    def written(self, lane: Lane) -> float:
        return self._of(lane).written

    def forget(self, lane: Lane) -> None:
        self._lanes.pop(lane, None)

    def _of(self, lane: Lane) -> "_LaneSampler":
        if lane not in self._lanes:
            self._lanes[lane] = _LaneSampler(lane, self._lanes)
        return self._lanes[lane]


class _LaneSampler:
    def __init__(self, lane: Lane, everyone: dict[Lane, "_LaneSampler"]) -> None:
        self.lane = lane
        self._everyone = everyone
        self._streams: dict[StreamProgress, None] = {}
        self._reading: list[StreamProgress] = []  # those still clean
        self._mark: Mark | None = None  # the witness, at the start of the open interval
        self._loads: dict[Lane, Load] = {}  # the busy lanes on this hardware, at that start
        self._blind_until = 0.0  # another prompt is being read
        self._stalled_until = 0.0
        self._written = 0.0  # tokens of the streams that have ended

    @property
    def written(self) -> float:
        """Tokens that this replica has had from the lane."""
        return self._written + sum(stream.tokens for stream in self._streams)

    @property
    def neighbours(self) -> list["_LaneSampler"]:
        return [self._everyone[lane] for lane in self.lane.neighbours if lane in self._everyone]

    def start(self, lease: Lease, prompt: Prompt, now: float, trusted: bool = False) -> StreamProgress:
        """The lease is already among the lane's."""
        stream = StreamProgress(lease, self, prompt, now, trusted)
        stream.tokens_per_event = self.lane.profile.tokens_per_event
        stream.loaded = self.lane.is_loaded_with(lease.context)
        self.disturb(now, prefill=True)
        stream.outside = self.lane.outside_nearby
        stream.clean = stream.loaded and not stream.outside and self._other_prefill(now, besides=lease) is None
        if stream.clean:
            stream.bystander = self._bystander()
            self._reading.append(stream)
        self._streams[stream] = None
        return stream

    def _other_prefill(self, now: float, besides: Lease | None = None) -> Lease | None:
        """A lease whose prompt is being read on this hardware."""
        for lane in (self.lane, *self.lane.neighbours):
            for lease in reversed(lane.leases):  # the newest is the likeliest
                if lease is not besides and lease.in_prefill(now):
                    return lease
        return None

    def _bystander(self) -> Mark | None:
        """A stream that a new prompt will freeze."""
        for sampler in (*self.neighbours, self):
            oldest = next(iter(sampler._streams), None)
            if oldest and oldest.lease.state.watched and oldest.events:
                return Mark(oldest, oldest.tokens, oldest.last_at)
        return None

    def disturb(self, now: float, prefill: bool = False) -> None:
        """The batch is changing on this lane, which ends the interval here and on the neighbours."""
        for sampler in (self, *self.neighbours):
            if sampler._mark:
                sampler._close()
            sampler._blind_until = 0
            if prefill:
                for stream in sampler._reading:
                    stream.clean = False
                sampler._reading.clear()

    def discard(self, until: float) -> None:
        """Drops all that is being timed, and times nothing new until then."""
        self._mark, self._stalled_until = None, until
        self._reading.clear()
        for stream in self._streams:
            stream.clean = stream.loaded = False

    def note_outside(self) -> None:
        """Outside work has been found, and nobody knows when it began. So nothing that is under way counts."""
        self._mark, streams = None, self.lane.outside_nearby
        self._reading.clear()
        for stream in self._streams:
            stream.clean, stream.prefill, stream.outside = False, None, max(stream.outside, streams)
            stream.samples.clear()

    def advance(self, stream: StreamProgress, first: bool, now: float) -> bool:
        """Times the tokens that have just been added to the stream. True if admission has news."""
        if first:
            self._first_token(stream, now)
        mark = self._mark
        if mark is None:
            if self._can_witness(stream, first, now):
                self._open(stream, now)
        elif mark.stream is stream:
            tokens, seconds = stream.tokens - mark.tokens, now - mark.at
            if seconds < BURST_SECONDS and stream.events < MIN_SAMPLE_TOKENS:
                self._mark = Mark(stream, stream.tokens, mark.at)  # the rest of the burst that opened the interval
            elif _is_long_enough(tokens, seconds):
                self._close()
                self._open(stream, now)
                return True
        return first

    def finish(self, stream: StreamProgress, usage: Usage, now: float) -> None:
        """Called as the lease ends, however it ends."""
        scale = self._correct_count(stream, usage)
        if self._mark and self._mark.stream is stream:
            self._close(scale)
        if stream.lease.state.watched or self._learn_unwatched(stream, scale, usage, now):
            self._learn_solo(stream, usage, now)
        if stream.clean and not stream.lease.decodes:
            stream.prefill = now - stream.sent_at
        self._learn_prompt(stream, usage)
        self._written += usage.completion or stream.tokens
        self.disturb(now)
        del self._streams[stream]
        if stream in self._reading:
            self._reading.remove(stream)

    def _first_token(self, stream: StreamProgress, now: float) -> None:
        lease = stream.lease
        stream.first_at = now
        self.disturb(now)
        if not (stream.clean and lease.state.watched):
            return
        self._reading.remove(stream)
        waited = now - stream.sent_at
        stream.prefill = max(waited - lease.state.step, waited * LEAST_PREFILL_SHARE)
        if stream.bystander:
            self._learn_stall(lease, stream.bystander, now)
            stream.bystander = None

    def _can_witness(self, stream: StreamProgress, first: bool, now: float) -> bool:
        if now < self._blind_until or now < self._stalled_until or stream.lease.slots > 1:
            return False
        if stream.outside and self.lane.outside_nearby:
            return False
        return not first or len(self._streams) == 1  # a first token may be out of step with a running batch

    def _open(self, stream: StreamProgress, now: float) -> None:
        if reading := self._other_prefill(now):
            self._blind_until = reading.state.first_at or math.inf  # or until `disturb`
            return
        self._loads = {lane: lane.load(now) for lane in (self.lane, *self.lane.neighbours) if lane.leases}
        self._mark = Mark(stream, stream.tokens, now) if self.lane in self._loads else None

    def _close(self, scale: float = 1) -> None:
        """Ends the open interval, and learns from it. `scale` is the engine's count of tokens over ours."""
        mark, self._mark = self._mark, None
        assert mark is not None
        stream = mark.stream
        tokens, seconds = (stream.tokens - mark.tokens) * scale, stream.last_at - mark.at
        if tokens < MIN_SAMPLE_TOKENS or seconds <= 0 or _was_held_back(stream, tokens, seconds):
            return
        load = self._loads[self.lane]
        mean_context = load.context + load.batch * tokens / 2
        sample = Sample(load.batch, mean_context, seconds / tokens, min(tokens, MAX_WEIGHT_TOKENS))
        if len(self._loads) == 1:
            stream.samples.append(sample)
            if stream.lease.state.watched:
                self.lane.profile.add_step(sample, stream.trusted)
        elif stream.lease.state.watched:
            self._learn_sharing(sample)

    def _correct_count(self, stream: StreamProgress, usage: Usage) -> float:
        """Events are not tokens, so the engine's count corrects the samples. Returns that count over ours."""
        if not usage.completion or stream.events <= 1 or stream.exact or stream.lease.slots > 1:
            return 1
        profile = self.lane.profile
        decoded = usage.completion - 1  # the first token ends the prefill
        streamed = decoded - 1 if decoded == stream.events else decoded  # an end-of-text token has no event
        if stream.lease.state.watched and decoded >= MIN_SAMPLE_TOKENS:
            profile.event_sizes.append(max(streamed / (stream.events - 1), MIN_TOKENS_PER_EVENT))
        scale = max(streamed, 1) / (stream.tokens - 1)
        if abs(scale - 1) > MISCOUNT_TO_CORRECT and stream.samples:
            for sample in stream.samples:  # the curve holds these same objects
                sample.step /= scale
            profile.curve.refit()
        return scale

    def _learn_stall(self, newcomer: Lease, bystander: Mark, now: float) -> None:
        profile, stream = self.lane.profile, bystander.stream
        step, predicted = stream.lease.state.step, newcomer.state.prefill.stall / profile.stall_factor
        still_running = stream in stream.sampler._streams
        if still_running and step and predicted > MIN_STALL_STEPS * step:
            decoding = (stream.tokens - bystander.tokens + 1) * step
            frozen = now - bystander.at - decoding
            profile.add_stall(frozen / predicted)

    def _learn_sharing(self, sample: Sample) -> None:
        """A step beside busy neighbours gives the correction, or else this lane's own step: whichever is less known."""
        profile = self.lane.profile
        own, theirs = profile.curve.predict(sample.batch, sample.context), self._neighbours_step()
        if own is None or theirs is None:
            return
        if sample.batch == 1 or profile.curve.evidence(sample.batch) >= ESTABLISHED_TOKENS:
            profile.add_sharing(sample.step / (own.likely + theirs), sample.weight)
        elif profile.sharing:
            # Hardware that is always shared would otherwise never show what a larger batch costs.
            step = sample.step / profile.correction - theirs
            if step > own.likely / sample.batch:
                profile.add_step(Sample(sample.batch, sample.context, step, sample.weight * BESIDE_NEIGHBOURS_WEIGHT))

    def _neighbours_step(self) -> float | None:
        """The sum of the busy neighbours' steps, unless one is a guess."""
        total = 0.0
        for lane, load in self._loads.items():
            if lane is not self.lane:
                curve = lane.profile.curve
                step = curve.predict(load.batch, load.context)
                if step is None or (load.batch > 1 and not curve.is_measured(load.batch)):
                    return None
                total += step.likely
        return total

    def _learn_unwatched(self, stream: StreamProgress, scale: float, usage: Usage, now: float) -> bool:
        """For a reply that may be written partly in silence. Returns whether its samples proved sound."""
        profile, lease, written = self.lane.profile, stream.lease, usage.completion or 0
        if stream.loaded and not stream.outside and written >= FLOOR_TOKENS and lease.state.step:
            time_enough_for = lease.tokens_at(now)
            profile.suspect |= time_enough_for > CHANGE_FACTOR * written + MIN_SAMPLE_TOKENS
        if not written or abs(scale - 1) > MISCOUNT_TO_DISCARD:
            return False
        for sample in stream.samples:
            profile.add_step(sample)
        return True

    def _learn_solo(self, stream: StreamProgress, usage: Usage, now: float) -> None:
        profile = self.lane.profile
        alone = [sample for sample in stream.samples if sample.batch == 1][-SAMPLES_FOR_A_SOLO:]
        countable = usage.completion or stream.exact or profile.event_sizes or stream.trusted
        needed = MIN_SAMPLE_TOKENS if stream.trusted else MIN_TOKENS_TO_DETECT_CHANGE
        if countable and sum(sample.weight for sample in alone) >= needed:
            median = sorted(alone, key=lambda sample: sample.step)[(len(alone) - 1) // 2]
            profile.add_solo(Solo(now, median.step, median.context))

    def _learn_prompt(self, stream: StreamProgress, usage: Usage) -> None:
        lane, lease = self.lane, stream.lease
        if not usage.prompt or was_cut(lane, lease.prompt_tokens, usage.prompt):
            return
        lane.profile.tokenizer.learn(stream.prompt, usage.prompt)
        cached_is_known = usage.cached is not None or lease.state.prefill.uncached >= lease.prompt_tokens
        if stream.prefill and cached_is_known:
            lane.profile.add_prefill(usage.prompt - (usage.cached or 0), stream.prefill)


def _is_long_enough(tokens: float, seconds: float) -> bool:
    if seconds >= SLOW_INTERVAL_SECONDS:
        return tokens >= SLOW_INTERVAL_TOKENS
    return seconds >= FAST_INTERVAL_SECONDS and tokens >= FAST_INTERVAL_TOKENS


def _was_held_back(stream: StreamProgress, tokens: float, seconds: float) -> bool:
    """Tokens that come all at once after a long silence were buffered somewhere, and say nothing of speed."""
    if seconds >= BRIEF_SECONDS:
        return False
    since_admitted = stream.last_at - stream.sent_at
    return tokens < MIN_BRIEF_TOKENS or seconds < since_admitted * MIN_BRIEF_SHARE


def was_cut(lane: Lane, estimate: int, reported: int) -> bool:
    """The only trace of a silent cut is a count far under the estimate, for a prompt of some size."""
    sizeable = estimate > min(MIN_CUT_TOKENS, (lane.context or math.inf) * MIN_CUT_SHARE_OF_CONTEXT)
    return lane.server.engine.truncates and sizeable and reported < estimate * CUT_SHARE_OF_ESTIMATE
