"""How long an engine's steps take."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """The speeds of one model on one placement."""

    decode: Mapping[int, float]
    """Tokens a second for each stream, by batch size. A single point means that batching is free."""
    prefill: float = 1_000_000.0
    """Prompt tokens a second."""
    context_cost: float = 0.0
    """Seconds added to a step by each context token in the batch."""

    def __post_init__(self) -> None:
        if not self.decode or min(*self.decode, *self.decode.values(), self.prefill) <= 0:
            raise ValueError("a curve needs at least one point, and positive batch sizes and speeds")

    def step_seconds(self, batch: int, context_tokens: int = 0) -> float:
        """The time in which each of `batch` streams gains one token."""
        return self._batch_seconds(batch) + self.context_cost * context_tokens if batch else 0.0

    def _batch_seconds(self, batch: int) -> float:
        # Step time, unlike speed, is close to linear in the batch size, so that is what is interpolated.
        sizes = sorted(self.decode)
        if len(sizes) == 1 or batch <= sizes[0]:
            return 1 / self.decode[sizes[0]]
        above = min(bisect_left(sizes, batch), len(sizes) - 1)
        low, high = sizes[above - 1], sizes[above]
        slope = (1 / self.decode[high] - 1 / self.decode[low]) / (high - low)
        return 1 / self.decode[low] + slope * (batch - low)
