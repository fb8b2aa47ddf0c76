"""A lane's decode step as a function of its batch: step = g(batch) + d * (context tokens in the batch)."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

KEPT = 12  # samples per batch size; older ones are forgotten
TELLING = 12  # tokens from which one sample can show that a lane has changed
KNOWN = 20  # tokens of evidence from which a batch size counts as measured
MARGIN, WIDEST_MARGIN = 1.04, 1.25
HOPEFUL_MARGIN = 1.15  # on a slope continued past the largest batch seen
SURPRISE = 1.5  # two samples in a row that are off by this factor mean that the lane has changed
# Until contexts have varied, d leans on what published tables show: 1.5% of a step per 1,000 tokens.
PRIOR_COST, PRIOR_WEIGHT = 1.5e-5, 64 * 700**2
HIGHEST_COST = 2e-4
CERTAIN = 4  # standard errors, from which a measured d stands with no prior and no limit
MEASURED_WEIGHT = 400 * 50**2  # the least variation of context that can measure d; also its weight afterwards
HINT = 1  # the weight of a step that was scaled from an older one, and not measured
FIRST_PATIENCE, LONGEST_PATIENCE = 24, 4096  # samples at other batch sizes, after which a bad figure is doubted


@dataclass(slots=True, eq=False)
class Sample:
    batch: int
    context: float  # tokens, summed over the batch
    step: float  # seconds per token
    weight: float  # tokens observed


def quantile(pairs: Iterable[tuple[float, float]], share: float = 0.5) -> float:
    """Of (value, weight) pairs."""
    ordered = sorted(pairs)
    left = share * sum(weight for _, weight in ordered)
    for value, weight in ordered:
        left -= weight
        if left < 0:
            return value
    return ordered[-1][0]


class Curve:
    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self.declared: float | None = None  # seconds per token, until there are samples
        self.context_cost = 0.0  # d
        self.margin = MARGIN
        self.longest = 0.0  # the most context seen in one stream
        self._samples: dict[int, deque[Sample]] = {}
        self._entries: dict[int, tuple[float, float]] = {}  # batch -> (g, weight)
        self._batches: list[int] = []
        self._steps: list[float] = []  # g, never decreasing
        self._errors: deque[tuple[float, float]] = deque(maxlen=40)  # (actual / predicted, weight)
        self._surprise: tuple[Sample, float] | None = None
        self._measured_cost = 0.0  # the last d that was certain
        self._added = 0
        self._seen_at: dict[int, int] = {}  # batch -> `_added` at its last sample
        self._patience = FIRST_PATIENCE
        for sample in samples:
            self._keep(sample)
        self.refit()

    @property
    def samples(self) -> list[Sample]:
        return [sample for batch in self._batches for sample in self._samples[batch]]

    @property
    def batches(self) -> list[int]:
        return self._batches

    def evidence(self, batch: int) -> float:
        return self._entries.get(batch, (0, 0))[1]

    def predict(self, batch: int, context: float) -> tuple[float, float] | None:
        """The likely step and the step to plan on, which has a margin. None if nothing is known."""
        batches, steps = self._batches, self._steps
        if not batches:
            return (self.declared * batch, self.declared * batch * self.margin) if self.declared else None
        reading = self.context_cost * context
        i = bisect_left(batches, batch)
        if i < len(batches):
            step = steps[i]
            if i and batches[i] != batch:
                step -= (step - steps[i - 1]) * (batches[i] - batch) / (batches[i] - batches[i - 1])
            return step + reading, (step + reading) * self.margin
        worst = steps[-1] * batch / batches[-1] + reading
        if len(batches) == 1 or batch > batches[-1] + 1:
            return worst, worst * self.margin
        hopeful = min(worst, steps[-1] + (steps[-1] - steps[-2]) / (batches[-1] - batches[-2]) + reading)
        return hopeful, min(worst * self.margin, hopeful * max(HOPEFUL_MARGIN, self.margin))

    def add(self, sample: Sample, trusted: bool = False) -> float:
        """Returns the factor by which the whole lane has changed, usually 1. A trusted sample needs no second."""
        evidence = self.evidence(sample.batch)
        change = self._compare(sample, trusted) if evidence >= KNOWN else self._test_hint(sample) if evidence else 1
        self._added += 1
        self._keep(sample)
        if change != 1 or len(self._batches) <= 8 or self._added % 16 == 0:
            self.refit()
        else:
            self._fit_steps([sample.batch])
        if self._added % 8 == 0:
            self._forget_bad_spell()
        return change

    def refit(self) -> None:
        if self._samples:
            self._fit_context_cost()
            self._fit_steps(self._samples)

    def _keep(self, sample: Sample) -> None:
        self._samples.setdefault(sample.batch, deque(maxlen=KEPT)).append(sample)
        self._seen_at[sample.batch] = self._added
        self.longest = max(self.longest, sample.context / sample.batch)

    def _error(self, sample: Sample) -> float:
        return sample.step / (self._entries[sample.batch][0] + self.context_cost * sample.context)

    def _compare(self, sample: Sample, trusted: bool) -> float:
        error = self._error(sample)
        if sample.weight < TELLING:
            return 1
        previous, self._surprise = self._surprise, None
        if 1 / SURPRISE < error < SURPRISE:
            self._errors.append((error, sample.weight))
            if len(self._errors) >= 5:
                self.margin = min(max(quantile(self._errors, 0.85), MARGIN), WIDEST_MARGIN)
            return 1
        if previous and (previous[1] > 1) == (error > 1):
            self._start_again(error)
            self._keep(previous[0])
        elif trusted and error < 1:
            self._start_again(error)
        else:
            self._surprise = sample, error
            return 1
        return error

    def _test_hint(self, sample: Sample) -> float:
        """If one hint proves wrong, so are the others that were scaled with it."""
        hinted = [batch for batch, (_, weight) in self._entries.items() if weight <= HINT]
        error = self._error(sample)
        if sample.batch not in hinted or sample.weight < TELLING or 1 / SURPRISE < error < SURPRISE:
            return 1
        if len(hinted) == len(self._entries):
            self._start_again(error)
            return error
        self._start_again(error, hinted)
        self._fit_steps(hinted)
        return 1

    def _forget_bad_spell(self) -> None:
        """A batch size that was measured as too slow is never admitted again, so nothing would correct its figure.
        One that is old, and worse than no batching at all, is dropped. Some lanes really are so, hence the patience."""
        stale = [batch for batch in self._batches if self._added - self._seen_at[batch] >= self._patience]
        for (smaller, base), (batch, step) in pairwise(zip(self._batches, self._steps, strict=True)):
            if batch in stale and step > base * batch / smaller * HOPEFUL_MARGIN:
                for each in stale[stale.index(batch) :]:
                    del self._samples[each], self._entries[each]
                self._patience = min(self._patience * 4, LONGEST_PATIENCE)
                return self.refit()
        return None

    def _start_again(self, factor: float, batches: Iterable[int] = ()) -> None:
        """Keeps the curve's shape, scaled, as a hint that any new sample outweighs."""
        self._patience = FIRST_PATIENCE
        for batch in batches or self._samples:
            samples = self._samples[batch]
            context = samples[-1].context
            step = (self._entries[batch][0] + self.context_cost * context) * factor
            samples.clear()
            samples.append(Sample(batch, context, step, HINT))
        self._measured_cost *= 1 if batches else factor
        self._errors.clear()
        self.margin = MARGIN

    def _fit_context_cost(self) -> None:
        """Least squares within each batch size, so that g needs no model. Outliers in g are left to the median."""
        unit = quantile((sample.step, sample.weight) for sample in self._samples[min(self._samples)])
        covariance = variance = spread = 0.0
        freedom = -1
        for samples in self._samples.values():
            total = sum(sample.weight for sample in samples)
            context = sum(sample.context * sample.weight for sample in samples) / total
            step = sum(sample.step * sample.weight for sample in samples) / total
            freedom += len(samples) - 1
            for sample in samples:
                weight = sample.weight * min(unit / step, 1) ** 2  # errors are relative
                covariance += weight * (sample.context - context) * (sample.step - step)
                variance += weight * (sample.context - context) ** 2
                spread += weight * (sample.step - step) ** 2
        explained = covariance**2 / variance if variance > MEASURED_WEIGHT else 0
        if covariance > 0 and freedom >= 3 and explained * freedom > CERTAIN**2 * (spread - explained):
            self._measured_cost = cost = covariance / variance  # on a CPU it can be a hundred times the tables' figure
        elif self._measured_cost:
            cost = (covariance + MEASURED_WEIGHT * self._measured_cost) / (variance + MEASURED_WEIGHT)
        else:
            cost = min((covariance + PRIOR_WEIGHT * PRIOR_COST * unit) / (variance + PRIOR_WEIGHT), HIGHEST_COST * unit)
        ceiling = min(0.8 * s.step / max(s.context, 1) for samples in self._samples.values() for s in samples)
        self.context_cost = max(min(cost, ceiling), 0)

    def _fit_steps(self, batches: Iterable[int]) -> None:
        for batch in batches:
            pairs = [(max(s.step - self.context_cost * s.context, s.step / 5), s.weight) for s in self._samples[batch]]
            self._entries[batch] = quantile(pairs), sum(weight for _, weight in pairs)
        self._batches = sorted(self._entries)
        entries, below = [], None
        for batch in self._batches:
            step, weight = self._entries[batch]
            if below and weight < KNOWN:  # a glimpse, perhaps of a hiccup, is not believed past the worst case
                step = min(step, below * batch)
            entries.append((step, weight))
            below = step / batch
        self._steps = _never_decreasing(entries)


def _never_decreasing(entries: Iterable[tuple[float, float]]) -> list[float]:
    """Isotonic regression of (value, weight) pairs: adjacent values that are out of order are pooled."""
    pools: list[tuple[float, float, int]] = []
    for value, weight in entries:
        count = 1
        while pools and pools[-1][0] > value:
            other, other_weight, other_count = pools.pop()
            value = (value * weight + other * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((value, weight, count))
    return [value for value, _, count in pools for _ in range(count)]
