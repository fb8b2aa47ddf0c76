"""Turns what live streams do into samples for a lane's profile.

A decode sample is an interval in which nothing started, ended or read a prompt on the lane's hardware. Streams in
a batch step together, so one of them, the witness, is enough to time it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.lane import Lane, Load
from gateway.core.speed.curve import KNOWN, Sample
from gateway.core.speed.estimates import CHANGE_FACTOR, MIN_TOKENS_TO_DETECT_CHANGE
from gateway.core.speed.profile import Solo
from gateway.domain import FLOOR_TOKENS, Lease, Prompt, Usage

FULL_WEIGHT = 64  # tokens; a longer interval is no more certain
LEAST_TOKENS, LEAST_SECONDS = 8, 0.025  # a shorter interval is mostly the jitter of two timestamps
BURST = 0.001  # seconds; speculative decoding delivers several events at once
AFTER_STALL = 0.1  # seconds in which tokens that piled up during a stall of this process are still being read
ESTABLISHED = 150  # tokens of evidence, under which a batch size is still learned beside busy neighbours


class Mark(NamedTuple):
    stream: "StreamProgress"
    tokens: float
    at: float


@dataclass(slots=True, eq=False)
class StreamProgress:
    """What has been seen of one of this replica's streams."""

    lease: Lease
    sampler: "_LaneSampler"
    prompt: Prompt
    trusted: bool = False  # a probe
    events: int = 0
    tokens: float = 0
    rate: float = 1  # tokens assumed for each event, where there is no running count
    exact: bool = False  # the engine gives a running count
    first_at: float = 0
    last_at: float = 0
    loaded: bool = True  # the model was, when it began
    clean: bool = True  # the model was loaded, and no other prompt was read beside this one
    prefill: float | None = None  # seconds, if clean
    bystander: Mark | None = None  # a running stream, by which this prompt's stall is measured
    samples: list[Sample] = field(default_factory=list)


class SpeedSampler:
    def __init__(self) -> None:
        self._lanes: dict[Lane, _LaneSampler] = {}

    def start(self, lane: Lane, lease: Lease, prompt: Prompt, now: float, trusted: bool = False) -> StreamProgress:
        return self._of(lane).start(lease, prompt, now, trusted)

    def advance(self, stream: StreamProgress, events: int, count: int | None, now: float) -> bool:
        return stream.sampler.advance(stream, events, count, now)

    def finish(self, stream: StreamProgress, usage: Usage, now: float) -> None:
        stream.sampler.finish(stream, usage, now)

    def disturb(self, lane: Lane, now: float, prefill: bool = False) -> None:
        self._of(lane).disturb(now, prefill)

    def discard(self, now: float) -> None:
        for sampler in self._lanes.values():
            sampler.discard(until=now + AFTER_STALL)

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
        self._mark: Mark | None = None
        self._loads: dict[Lane, Load] = {}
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
        stream = StreamProgress(
            lease, self, prompt, trusted, rate=self.lane.profile.tokens_per_event, loaded=self.lane.loaded
        )
        stream.clean = stream.loaded
        self.disturb(now, prefill=True)
        for sampler in (self, *self.neighbours):
            for other in reversed(sampler.lane.leases):
                if other is not lease and other.reading(now):
                    stream.clean = False
                    break
            if stream.clean and (running := next(iter(sampler._streams), None)) and running.lease.watched:
                stream.bystander = Mark(running, running.tokens, running.last_at) if running.events else None
        self._streams[stream] = None
        if stream.clean:
            self._reading.append(stream)
        return stream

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

    def advance(self, stream: StreamProgress, events: int, count: int | None, now: float) -> bool:
        """Records token events, with the engine's running count if any. True if admission has news."""
        first = not stream.events
        stream.events += events
        stream.last_at = now
        if count:
            stream.tokens, stream.exact = count, True
        else:
            stream.tokens = 1 + (stream.events - 1) * stream.rate
        lease = stream.lease
        if lease.watched:
            lease.tokens, lease.counted_at = stream.tokens / lease.slots, now
        if first:
            self._first_token(stream, now)
        mark = self._mark
        if mark is None:
            if (
                now >= max(self._blind_until, self._stalled_until)
                and lease.slots == 1
                and (not first or len(self._streams) == 1)
            ):
                self._open(stream, now)
        elif mark.stream is stream:
            tokens, seconds = stream.tokens - mark.tokens, now - mark.at
            if seconds < BURST and stream.events < LEAST_TOKENS:
                self._mark = Mark(stream, stream.tokens, mark.at)
            elif (tokens >= FULL_WEIGHT / 2 and seconds >= 0.2) or (tokens >= LEAST_TOKENS * 2 and seconds >= 1):
                self._close()
                self._open(stream, now)
                return True
        return first

    def finish(self, stream: StreamProgress, usage: Usage, now: float) -> None:
        """Called as the lease ends, however it ends. Events are not tokens, so `usage` corrects the samples."""
        profile, scale = self.lane.profile, 1.0
        if usage.completion and stream.events > 1 and not stream.exact and stream.lease.slots == 1:
            written = usage.completion - 1  # the first token ends the prefill
            hidden = 1 if written == stream.events else 0  # an end-of-text token, which has no event
            scale = max(written - hidden, 1) / (stream.tokens - 1)
            if stream.lease.watched and written >= LEAST_TOKENS:
                profile.bundles.append(max((written - hidden) / (stream.events - 1), 0.1))
        if abs(scale - 1) > 0.02 and stream.samples:
            for sample in stream.samples:
                sample.step /= scale
            profile.curve.refit()
        if self._mark and self._mark.stream is stream:
            self._close(scale)
        self._settle_samples(stream, scale, usage, now)
        if stream.clean and not stream.lease.writes:
            stream.prefill = now - stream.lease.admitted_at
        self._learn_prompt(stream, usage)
        self._written += usage.completion or stream.tokens
        self.disturb(now)
        del self._streams[stream]
        if stream in self._reading:
            self._reading.remove(stream)

    def _first_token(self, stream: StreamProgress, now: float) -> None:
        lease = stream.lease
        stream.first_at = now
        if lease.watched:
            lease.first_at = now
        self.disturb(now)
        if not (stream.clean and lease.watched):
            return
        self._reading.remove(stream)
        waited = now - lease.admitted_at
        stream.prefill = waited - min(lease.step, waited / 2)  # the first token takes a step too
        if (mark := stream.bystander) and mark.stream in mark.stream.sampler._streams:
            profile, step = self.lane.profile, mark.stream.lease.step
            predicted = lease.stall / profile.stall_factor
            if step and predicted > 10 * step:
                profile.add_stall((now - mark.at - (mark.stream.tokens - mark.tokens + 1) * step) / predicted)
        stream.bystander = None

    def _open(self, stream: StreamProgress, now: float) -> None:
        busy = [lane for lane in (self.lane, *self.lane.neighbours) if lane.leases]
        for lane in busy:
            for lease in reversed(lane.leases):
                if lease.reading(now):
                    self._blind_until = lease.first_at or float("inf")  # or until `disturb`
                    return
        self._loads = {lane: lane.load(now) for lane in busy}
        self._mark = Mark(stream, stream.tokens, now) if self.lane in self._loads else None

    def _close(self, scale: float = 1) -> None:
        mark, self._mark = self._mark, None
        assert mark is not None
        stream = mark.stream
        tokens, seconds = (stream.tokens - mark.tokens) * scale, stream.last_at - mark.at
        if tokens < LEAST_TOKENS or seconds <= 0:
            return
        # Tokens that come all at once after a long silence were held back somewhere, and say nothing of speed.
        if seconds < LEAST_SECONDS and (tokens < KNOWN or seconds < (stream.last_at - stream.lease.admitted_at) / 10):
            return
        load = self._loads[self.lane]
        context = load.context + load.batch * tokens / 2
        sample = Sample(load.batch, context, seconds / tokens, min(tokens, FULL_WEIGHT))
        if len(self._loads) > 1:
            if stream.lease.watched:
                self._learn_sharing(sample)
            return
        stream.samples.append(sample)
        del stream.samples[:-16]
        if stream.lease.watched:
            self.lane.profile.add_step(sample, stream.trusted)

    def _learn_sharing(self, sample: Sample) -> None:
        profile, theirs = self.lane.profile, 0.0
        for lane, load in self._loads.items():
            if lane is not self.lane:
                step = lane.profile.curve.predict(load.batch, load.context)
                if step is None or (load.batch > 1 and lane.profile.curve.evidence(load.batch) < KNOWN):
                    return
                theirs += step[0]
        own = profile.curve.predict(sample.batch, sample.context)
        if own and (sample.batch == 1 or profile.curve.evidence(sample.batch) >= ESTABLISHED):
            profile.add_sharing(sample.step / (own[0] + theirs), sample.weight)
        elif own and profile.sharing and (left := sample.step / profile.correction - theirs) > own[0] / sample.batch:
            # Hardware that is always shared would otherwise never show what a larger batch costs.
            profile.add_step(Sample(sample.batch, sample.context, left, sample.weight / 2))

    def _settle_samples(self, stream: StreamProgress, scale: float, usage: Usage, now: float) -> None:
        profile = self.lane.profile
        if not stream.lease.watched:
            if stream.loaded and (usage.completion or 0) >= FLOOR_TOKENS and stream.lease.step:
                profile.suspect |= stream.lease.tokens_at(now) > CHANGE_FACTOR * (usage.completion or 0) + LEAST_TOKENS
            if abs(scale - 1) > 0.1 or not usage.completion:
                return  # part of the reply was written in silence
            for sample in stream.samples:
                profile.add_step(sample)
        alone = [sample for sample in stream.samples if sample.batch == 1][-3:]
        countable = usage.completion or stream.exact or profile.bundles or stream.trusted
        if countable and sum(sample.weight for sample in alone) >= (
            LEAST_TOKENS if stream.trusted else MIN_TOKENS_TO_DETECT_CHANGE
        ):
            middle = sorted(alone, key=lambda sample: sample.step)[(len(alone) - 1) // 2]
            profile.add_solo(Solo(now, middle.step, middle.context))

    def _learn_prompt(self, stream: StreamProgress, usage: Usage) -> None:
        lane, lease = self.lane, stream.lease
        if not usage.prompt or was_cut(lane, lease.prompt_tokens, usage.prompt):
            return
        lane.profile.tokenizer.learn(stream.prompt, usage.prompt)
        if stream.prefill and (usage.cached is not None or lease.uncached >= lease.prompt_tokens):
            lane.profile.add_prefill(usage.prompt - (usage.cached or 0), stream.prefill)


def was_cut(lane: Lane, estimate: int, reported: int) -> bool:
    """The only trace of a silent cut is a count far under the estimate, for a prompt of some size."""
    return lane.server.engine.truncates and reported < estimate / 2 and estimate > min(256, (lane.context or 0) / 4)
