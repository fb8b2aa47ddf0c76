"""The seconds that each token of context adds to a decode step: d, in step = g(batch) + d * context."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from gateway.core.model.speed.estimates import quantile

# The weight of a belief about d is that of the samples it is worth: tokens timed * (their spread of context) ** 2.
PUBLISHED_STEPS_PER_TOKEN = 1.5e-5  # GPU tables show 1.5% of a step for 1,000 tokens; a CPU can be 100 times that
PUBLISHED_WEIGHT = 64 * 700**2
MEASURED_WEIGHT = 400 * 50**2  # also the least that can measure d
MIN_STANDARD_ERRORS = 4
MIN_DEGREES_OF_FREEDOM = 3
MAX_SHARE_OF_STEP = 0.8  # so that g stays positive


@dataclass(slots=True, eq=False)
class Sample:
    batch: int
    context: float  # tokens, summed over the batch
    step: float  # seconds per token
    weight: float  # tokens timed


class _Regression:
    """Weighted least squares of step on context. Each batch size is centred on its own means, so g needs no model."""

    def __init__(self, groups: Iterable[Collection[Sample]], unit_step: float) -> None:
        self.covariance = self.context_variance = self.step_variance = 0.0
        self.freedom = -1  # the slope takes one degree
        for samples in groups:
            self._add(samples, unit_step)

    def _add(self, samples: Collection[Sample], unit_step: float) -> None:
        total = sum(sample.weight for sample in samples)
        mean_context = sum(sample.context * sample.weight for sample in samples) / total
        mean_step = sum(sample.step * sample.weight for sample in samples) / total
        precision = min(unit_step / mean_step, 1) ** 2  # errors are relative, so a long step says less
        self.freedom += len(samples) - 1
        for sample in samples:
            context, step = sample.context - mean_context, sample.step - mean_step
            self.covariance += sample.weight * precision * context * step
            self.context_variance += sample.weight * precision * context**2
            self.step_variance += sample.weight * precision * step**2

    def certain_slope(self) -> float | None:
        if self.covariance <= 0 or self.context_variance <= MEASURED_WEIGHT or self.freedom < MIN_DEGREES_OF_FREEDOM:
            return None
        slope = self.covariance / self.context_variance
        explained = slope * self.covariance
        noise = (self.step_variance - explained) / self.freedom
        return slope if explained > MIN_STANDARD_ERRORS**2 * noise else None

    def slope_near(self, belief: float, weight: float) -> float:
        return (self.covariance + weight * belief) / (self.context_variance + weight)


class ContextCost:
    """The samples' own slope where it is certain. Otherwise it leans on the last certain one, or on the tables."""

    def __init__(self) -> None:
        self.seconds_per_token = 0.0
        self._last_certain: float | None = None

    def fit(self, by_batch: Mapping[int, Collection[Sample]]) -> None:
        unit_step = quantile((sample.step, sample.weight) for sample in by_batch[min(by_batch)])
        regression = _Regression(by_batch.values(), unit_step)
        if slope := regression.certain_slope():
            self._last_certain = slope
        elif self._last_certain:
            slope = regression.slope_near(self._last_certain, MEASURED_WEIGHT)
        else:
            slope = regression.slope_near(PUBLISHED_STEPS_PER_TOKEN * unit_step, PUBLISHED_WEIGHT)
        whole_step = min(sample.step / max(sample.context, 1) for group in by_batch.values() for sample in group)
        self.seconds_per_token = max(min(slope, MAX_SHARE_OF_STEP * whole_step), 0)

    def scale(self, factor: float) -> None:
        if self._last_certain:
            self._last_certain *= factor

    def moved(self, step: float, tokens: float) -> float:
        """What a step would take with so many more tokens of context, or fewer."""
        return max(step + self.seconds_per_token * tokens, step * (1 - MAX_SHARE_OF_STEP))
