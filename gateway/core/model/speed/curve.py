"""A lane's decode step as a function of its batch: step = g(batch) + d * (context tokens in the batch)."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from gateway.core.model.speed.context_cost import ContextCost
from gateway.core.model.speed.context_cost import Sample as Sample
from gateway.core.model.speed.estimates import (
    CHANGE_FACTOR,
    MIN_TOKENS_TO_DETECT_CHANGE,
    ChangeDetector,
    Expiry,
    quantile,
    within,
)

SAMPLES_PER_BATCH = 12
MEASURED_TOKENS = 20  # of evidence, from which a batch size counts as measured
HINT_TOKENS = 1  # the weight of a step that was scaled from an older one, and not measured
FIRST_MAX_AGE_SAMPLES = 24
EXPECTED_LOSS_LASTS = 16  # times as long

MIN_MARGIN, MAX_MARGIN = 1.04, 1.25
SLOPE_MARGIN = 1.15  # on a slope continued past the largest batch seen
ERRORS_KEPT, MIN_ERRORS = 40, 5
SHARE_OF_ERRORS_COVERED = 0.85

# Fitting d reads every sample, so a lane with many batch sizes does it only now and then.
MAX_BATCHES_TO_ALWAYS_REFIT = 8
SAMPLES_BETWEEN_REFITS = 16

Totals = tuple[tuple[int, float], ...]  # (batch size, tokens a second over all its streams), smallest first


class Step(NamedTuple):
    """Seconds per token."""

    likely: float
    planned: float  # with the margin


@dataclass(slots=True)
class _Point:
    """g at one batch size."""

    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES_PER_BATCH))
    step: float = 0  # seconds per token, with no context
    weight: float = 0  # tokens timed
    sampled_at: int = 0  # on the curve's count of samples


class Curve:
    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self.declared: float | None = None  # seconds per token, until there are samples
        self.expects_losses = False  # as on a mixture of experts, where a batch can be worse than the worst case
        self.context_cost = ContextCost()
        self.margin = MIN_MARGIN
        self.longest = 0.0  # the most context seen in one stream
        self.batches: list[int] = []  # those with samples, in order
        self._steps: list[float] = []  # g for each of them, never decreasing
        self._totals: Totals | None = None  # until they are next asked for
        self._points: dict[int, _Point] = {}
        self._errors: deque[tuple[float, float]] = deque(maxlen=ERRORS_KEPT)  # (measured / predicted, weight)
        self._changes = ChangeDetector[Sample]()
        self._expiry = Expiry(FIRST_MAX_AGE_SAMPLES)
        self._count = 0
        for sample in samples:
            self._keep(sample)
        self.refit()

    @property
    def samples(self) -> list[Sample]:
        return [sample for batch in self.batches for sample in self._points[batch].samples]

    @property
    def total_speeds(self) -> Totals:
        """Of the measured batch sizes, with no context."""
        if self._totals is None:
            steps = zip(self.batches, self._steps, strict=True)
            self._totals = tuple((batch, batch / step) for batch, step in steps if self.is_measured(batch))
        return self._totals

    def evidence(self, batch: int) -> float:
        """Tokens timed at this batch size."""
        point = self._points.get(batch)
        return point.weight if point else 0

    def is_measured(self, batch: int) -> bool:
        return self.evidence(batch) >= MEASURED_TOKENS

    def predict(self, batch: int, context: float) -> Step | None:
        """None if nothing is known."""
        for_context = self.context_cost.seconds_per_token * context
        if self.batches and batch > self.batches[-1]:
            return self._extrapolate(batch, for_context)
        if self.batches:
            likely = self._interpolate(batch) + for_context
        elif self.declared:
            likely = self.declared * batch
        else:
            return None
        return Step(likely, likely * self.margin)

    def _interpolate(self, batch: int) -> float:
        above = bisect_left(self.batches, batch)
        if above == 0:
            return self._steps[0]
        return self._steps[above] - self._slope_up_to(above) * (self.batches[above] - batch)

    def _extrapolate(self, batch: int, for_context: float) -> Step:
        """At worst, batching gains nothing. The last slope is trusted for one more stream."""
        largest, its_step = self.batches[-1], self._steps[-1]
        worst = its_step * batch / largest + for_context
        if len(self.batches) == 1 or batch > largest + 1:
            return Step(worst, worst * self.margin)
        likely = min(worst, its_step + self._slope_up_to(-1) + for_context)
        return Step(likely, min(worst * self.margin, likely * max(SLOPE_MARGIN, self.margin)))

    def _slope_up_to(self, index: int) -> float:
        return (self._steps[index] - self._steps[index - 1]) / (self.batches[index] - self.batches[index - 1])

    def add(self, sample: Sample, trusted: bool = False) -> float:
        """Returns the factor by which the whole lane has changed, usually 1. `trusted` is for a probe's sample."""
        comparable = self.is_measured(sample.batch) and sample.weight >= MIN_TOKENS_TO_DETECT_CHANGE
        change = self._compare(sample, trusted) if comparable else 1
        self._count += 1
        self._keep(sample)
        refit_is_due = len(self.batches) <= MAX_BATCHES_TO_ALWAYS_REFIT or self._count % SAMPLES_BETWEEN_REFITS == 0
        if change != 1 or refit_is_due:
            self.refit()
        else:
            self._fit_steps([self._points[sample.batch]])
        self._drop_expired()
        return change

    def refit(self) -> None:
        if self._points:
            self.context_cost.fit({batch: point.samples for batch, point in self._points.items()})
            self._fit_steps(self._points.values())

    def _keep(self, sample: Sample) -> None:
        point = self._points.setdefault(sample.batch, _Point())
        point.samples.append(sample)
        point.sampled_at = self._count
        self.longest = max(self.longest, sample.context / sample.batch)

    def _compare(self, sample: Sample, trusted: bool) -> float:
        """Sets a sample against what its batch size predicted. Returns the factor by which the lane has changed."""
        error = sample.step / self.context_cost.moved(self._points[sample.batch].step, sample.context)
        confirmed = self._changes.confirms(sample, error)
        if within(error, CHANGE_FACTOR):
            self._fit_margin(error, sample.weight)
            return 1
        recovered = trusted and error < 1  # a hiccup can make a probe slow, but nothing makes one fast
        if not (confirmed or recovered):
            return 1
        self._start_again(error)
        if confirmed:
            self._keep(confirmed)
        return error

    def _fit_margin(self, error: float, weight: float) -> None:
        self._errors.append((error, weight))
        if len(self._errors) >= MIN_ERRORS:
            self.margin = min(max(quantile(self._errors, SHARE_OF_ERRORS_COVERED), MIN_MARGIN), MAX_MARGIN)

    def _start_again(self, factor: float) -> None:
        """Keeps the curve's shape, scaled, as hints that any new sample outweighs."""
        for batch, point in self._points.items():
            context = point.samples[-1].context
            step = self.context_cost.moved(point.step, context) * factor
            point.samples.clear()
            point.samples.append(Sample(batch, context, step, HINT_TOKENS))
        self.context_cost.scale(factor)
        self.margin = MIN_MARGIN
        self._errors.clear()
        self._changes = ChangeDetector()
        self._expiry = Expiry(FIRST_MAX_AGE_SAMPLES)

    def _drop_expired(self) -> None:
        """Drops the first expired batch size, and those above it, which the same bad spell may have spoilt."""
        for (smaller, smaller_step), (batch, step) in pairwise(zip(self.batches, self._steps, strict=True)):
            worst = smaller_step * batch / smaller
            age = self._count - self._points[batch].sampled_at
            if self._expiry.is_due(age // EXPECTED_LOSS_LASTS if self.expects_losses else age, step / worst):
                self._points = {size: point for size, point in self._points.items() if size < batch}
                self._expiry.postpone()
                self.refit()
                return

    def _fit_steps(self, changed: Iterable[_Point]) -> None:
        for point in changed:
            without_context = (
                (self.context_cost.moved(sample.step, -sample.context), sample.weight) for sample in point.samples
            )
            point.step = quantile(without_context)
            point.weight = sum(sample.weight for sample in point.samples)
        self.batches, self._totals = sorted(self._points), None
        self._steps = _never_decreasing(self._points[batch] for batch in self.batches)


def _never_decreasing(points: Iterable[_Point]) -> list[float]:
    """Isotonic regression: adjacent steps that are out of order are pooled into their weighted mean."""
    pools: list[tuple[float, float, int]] = []
    for point in points:
        step, weight, count = point.step, point.weight, 1
        while pools and pools[-1][0] > step:
            other_step, other_weight, other_count = pools.pop()
            step = (step * weight + other_step * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((step, weight, count))
    return [step for step, _, count in pools for _ in range(count)]
