"""How long a lane takes to transcribe or to speak. It is kept apart from prefill, as one model may do both."""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median_high

from gateway.domain import HEARING, Api

KEPT = 5  # requests of each kind


class SoundCost:
    def __init__(self, saved: Mapping[str, Sequence[float]] = {}) -> None:
        self._rates = {kind: deque(rates, KEPT) for kind, rates in saved.items()}  # seconds per token

    @property
    def saved(self) -> dict[str, list[float]]:
        return {kind: list(rates) for kind, rates in self._rates.items()}

    def add(self, api: Api, tokens: int, seconds: float) -> None:
        if tokens and seconds > 0:
            self._rates.setdefault(_kind(api), deque(maxlen=KEPT)).append(seconds / tokens)

    def seconds(self, api: Api, tokens: int) -> float | None:
        rates = self._rates.get(_kind(api))
        return tokens * median_high(rates) if rates else None


def _kind(api: Api) -> str:
    return "hearing" if api in HEARING else "speaking"
