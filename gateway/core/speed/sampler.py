"""Turns what live streams do into samples for a lane's profile.

A decode sample is an interval in which nothing started, ended or read a prompt on the lane's hardware. Streams in
a batch step together, so one of them, the witness, is enough to time it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.lane import Lane, Load
from gateway.core.speed.curve import KNOWN, SURPRISE, TELLING, Sample
from gateway.core.speed.profile import Solo
from gateway.domain import FLOOR_TOKENS, Lease, Prompt, Usage

FULL_WEIGHT = 64  # tokens; a longer interval is no more certain
LEAST_TOKENS, LEAST_SECONDS = 8, 0.025  # a shorter interval is mostly the jitter of two timestamps
BURST = 0.001  # seconds; speculative decoding delivers several events at once
ESTABLISHED = 150  # tokens of evidence, under which a batch size is still learned beside busy neighbours


class Mark(NamedTuple):
    meter: "StreamProgress"
    tokens: float
    at: float


@dataclass(slots=True, eq=False)
class StreamProgress:
    """What has been seen of one of this replica's streams."""

    lease: Lease
    gauge: "SpeedSampler"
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
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.neighbours: tuple[SpeedSampler, ...] = ()
        self._meters: dict[StreamProgress, None] = {}
        self._reading: list[StreamProgress] = []  # those still clean
        self._mark: Mark | None = None
        self._loads: dict[Lane, Load] = {}
        self._blind_until = 0.0
        self._written = 0.0  # tokens of the streams that have ended

    @property
    def written(self) -> float:
        """Tokens that this replica has had from the lane."""
        return self._written + sum(meter.tokens for meter in self._meters)

    def start(self, lease: Lease, prompt: Prompt, now: float, trusted: bool = False) -> StreamProgress:
        """The lease is already among the lane's."""
        meter = StreamProgress(
            lease, self, prompt, trusted, rate=self.lane.profile.tokens_per_event, loaded=self.lane.loaded
        )
        meter.clean = meter.loaded
        self.disturb(now, prefill=True)
        for gauge in (self, *self.neighbours):
            for other in reversed(gauge.lane.leases):
                if other is not lease and other.reading(now):
                    meter.clean = False
                    break
            if meter.clean and (running := next(iter(gauge._meters), None)) and running.lease.watched:
                meter.bystander = Mark(running, running.tokens, running.last_at) if running.events else None
        self._meters[meter] = None
        if meter.clean:
            self._reading.append(meter)
        return meter

    def disturb(self, now: float, prefill: bool = False) -> None:
        """The batch is changing on this lane, which ends the interval here and on the neighbours."""
        for gauge in (self, *self.neighbours):
            if gauge._mark:
                gauge._close()
            gauge._blind_until = 0
            if prefill:
                for meter in gauge._reading:
                    meter.clean = False
                gauge._reading.clear()

    def discard(self, until: float) -> None:
        """Drops all that is being timed, and times nothing new until then."""
        self._mark, self._blind_until = None, until
        self._reading.clear()
        for meter in self._meters:
            meter.clean = meter.loaded = False

    def advance(self, meter: StreamProgress, events: int, count: int | None, now: float) -> bool:
        """Records token events, with the engine's running count if any. True if admission has news."""
        first = not meter.events
        meter.events += events
        meter.last_at = now
        if count:
            meter.tokens, meter.exact = count, True
        else:
            meter.tokens = 1 + (meter.events - 1) * meter.rate
        lease = meter.lease
        if lease.watched:
            lease.tokens, lease.counted_at = meter.tokens / lease.slots, now
        if first:
            self._first_token(meter, now)
        mark = self._mark
        if mark is None:
            if now >= self._blind_until and lease.slots == 1 and (not first or len(self._meters) == 1):
                self._open(meter, now)
        elif mark.meter is meter:
            tokens, seconds = meter.tokens - mark.tokens, now - mark.at
            if seconds < BURST and meter.events < LEAST_TOKENS:
                self._mark = Mark(meter, meter.tokens, mark.at)
            elif (tokens >= FULL_WEIGHT / 2 and seconds >= 0.2) or (tokens >= LEAST_TOKENS * 2 and seconds >= 1):
                self._close()
                self._open(meter, now)
                return True
        return first

    def finish(self, meter: StreamProgress, usage: Usage, now: float) -> None:
        """Called as the lease ends, however it ends. Events are not tokens, so `usage` corrects the samples."""
        profile, scale = self.lane.profile, 1.0
        if usage.completion and meter.events > 1 and not meter.exact and meter.lease.slots == 1:
            written = usage.completion - 1  # the first token ends the prefill
            hidden = 1 if written == meter.events else 0  # an end-of-text token, which has no event
            scale = max(written - hidden, 1) / (meter.tokens - 1)
            if meter.lease.watched and written >= LEAST_TOKENS:
                profile.bundles.append(max((written - hidden) / (meter.events - 1), 0.1))
        if abs(scale - 1) > 0.02 and meter.samples:
            for sample in meter.samples:
                sample.step /= scale
            profile.curve.refit()
        if self._mark and self._mark.meter is meter:
            self._close(scale)
        self._settle_samples(meter, scale, usage, now)
        if meter.clean and meter.lease.max_tokens == 0:
            meter.prefill = now - meter.lease.admitted_at
        self._learn_prompt(meter, usage)
        self._written += usage.completion or meter.tokens
        self.disturb(now)
        del self._meters[meter]
        if meter in self._reading:
            self._reading.remove(meter)

    def _first_token(self, meter: StreamProgress, now: float) -> None:
        lease = meter.lease
        meter.first_at = now
        if lease.watched:
            lease.first_at = now
        self.disturb(now)
        if not (meter.clean and lease.watched):
            return
        self._reading.remove(meter)
        waited = now - lease.admitted_at
        meter.prefill = waited - min(lease.step, waited / 2)  # the first token takes a step too
        if (mark := meter.bystander) and mark.meter in mark.meter.gauge._meters:
            profile, step = self.lane.profile, mark.meter.lease.step
            predicted = lease.stall / profile.stall_factor
            if step and predicted > 10 * step:
                profile.add_stall((now - mark.at - (mark.meter.tokens - mark.tokens + 1) * step) / predicted)
        meter.bystander = None

    def _open(self, meter: StreamProgress, now: float) -> None:
        busy = [lane for lane in (self.lane, *self.lane.neighbours) if lane.leases]
        for lane in busy:
            for lease in reversed(lane.leases):
                if lease.reading(now):
                    self._blind_until = lease.first_at or float("inf")  # or until `disturb`
                    return
        self._loads = {lane: lane.load(now) for lane in busy}
        self._mark = Mark(meter, meter.tokens, now) if self.lane in self._loads else None

    def _close(self, scale: float = 1) -> None:
        mark, self._mark = self._mark, None
        assert mark is not None
        meter = mark.meter
        tokens, seconds = (meter.tokens - mark.tokens) * scale, meter.last_at - mark.at
        if tokens < LEAST_TOKENS or seconds <= 0:
            return
        # Tokens that come all at once after a long silence were held back somewhere, and say nothing of speed.
        if seconds < LEAST_SECONDS and (tokens < KNOWN or seconds < (meter.last_at - meter.lease.admitted_at) / 10):
            return
        load = self._loads[self.lane]
        context = load.context + load.batch * tokens / 2
        sample = Sample(load.batch, context, seconds / tokens, min(tokens, FULL_WEIGHT))
        if len(self._loads) > 1:
            if meter.lease.watched:
                self._learn_sharing(sample)
            return
        meter.samples.append(sample)
        del meter.samples[:-16]
        if meter.lease.watched:
            self.lane.profile.add_step(sample, meter.trusted)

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

    def _settle_samples(self, meter: StreamProgress, scale: float, usage: Usage, now: float) -> None:
        profile = self.lane.profile
        if not meter.lease.watched:
            if meter.loaded and (usage.completion or 0) >= FLOOR_TOKENS and meter.lease.step:
                profile.suspect |= meter.lease.tokens_at(now) > SURPRISE * (usage.completion or 0) + LEAST_TOKENS
            if abs(scale - 1) > 0.1 or not usage.completion:
                return  # part of the reply was written in silence
            for sample in meter.samples:
                profile.add_step(sample)
        alone = [sample for sample in meter.samples if sample.batch == 1][-3:]
        countable = usage.completion or meter.exact or profile.bundles or meter.trusted
        if countable and sum(sample.weight for sample in alone) >= (LEAST_TOKENS if meter.trusted else TELLING):
            middle = sorted(alone, key=lambda sample: sample.step)[(len(alone) - 1) // 2]
            profile.add_solo(Solo(now, middle.step, middle.context))

    def _learn_prompt(self, meter: StreamProgress, usage: Usage) -> None:
        lane, lease = self.lane, meter.lease
        if not usage.prompt or was_cut(lane, lease.prompt_tokens, usage.prompt):
            return
        lane.profile.tokenizer.learn(meter.prompt, usage.prompt)
        if meter.prefill and (usage.cached is not None or lease.uncached >= lease.prompt_tokens):
            lane.profile.add_prefill(usage.prompt - (usage.cached or 0), meter.prefill)


def was_cut(lane: Lane, estimate: int, reported: int) -> bool:
    """The only trace of a silent cut is a count far under the estimate, for a prompt of some size."""
    return lane.truncates and reported < estimate / 2 and estimate > min(256, (lane.context or 0) / 4)
