"""What every estimate of a lane's speed shares: how samples are weighed, and the two ways in which it goes stale.

An estimate is a quantile of its latest samples, each weighted by the tokens that it timed. Either new samples
contradict it (`ChangeDetector`), or it keeps the lane from the very work that would bring new samples (`Expiry`).
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

MEDIAN = 0.5
MIN_TOKENS_TO_DETECT_CHANGE = 12
CHANGE_FACTOR = 1.5  # a sample that is off by this much, either way, is a surprise
IMPLAUSIBLE_FACTOR = 1.15  # over the worst case, which few real lanes exceed
MAX_AGE_GROWTH = 4
LONGEST_MAX_AGE_SAMPLES = 4096


def quantile(pairs: Iterable[tuple[float, float]], share: float = MEDIAN) -> float:
    """Of (value, weight) pairs."""
    ordered = sorted(pairs)
    left = share * sum(weight for _, weight in ordered)
    for value, weight in ordered:
        left -= weight
        if left < 0:
            return value
    return ordered[-1][0]


def within(ratio: float, factor: float) -> bool:
    """Whether a ratio is less than `factor` away from 1, either way."""
    return 1 / factor < ratio < factor


class ChangeDetector(Generic[T]):
    """One surprise is a hiccup. Two in a row, in the same direction, mean that the lane has changed."""

    def __init__(self) -> None:
        self._surprise: tuple[T, float] | None = None

    def confirms(self, sample: T, error: float) -> T | None:
        """The surprise that this sample confirms, if any. `error` is measured over predicted."""
        previous, self._surprise = self._surprise, None
        if within(error, CHANGE_FACTOR):
            return None
        if previous is not None:
            earlier_sample, earlier_error = previous
            if (earlier_error > 1) == (error > 1):
                return earlier_sample
        self._surprise = sample, error
        return None


class Expiry:
    """Work that was measured as too slow is not admitted again, so nothing would correct a figure from a bad spell.

    A figure that is worse than the worst case is therefore dropped once it is old. Some lanes really are that bad,
    and finding it out again can break a floor, so each drop makes the next one wait longer.
    """

    def __init__(self, max_age: int) -> None:
        self._max_age = max_age  # samples that the lane has given since, of other work

    def is_due(self, age: int, over_worst_case: float) -> bool:
        return age >= self._max_age and over_worst_case > IMPLAUSIBLE_FACTOR

    def postpone(self) -> None:
        self._max_age = min(self._max_age * MAX_AGE_GROWTH, LONGEST_MAX_AGE_SAMPLES)
