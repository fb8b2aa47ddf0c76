"""How long a lane takes to transcribe or to speak. It is kept apart from prefill, as one model may do both."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median_high

from gateway.domain import HEARING, Api

KEPT = 5  # requests of each kind


class SoundCost:
    def __init__(self, saved: Mapping[str, Sequence[float]] = {}) -> None:
        self._rates: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))  # seconds per token
        for kind, rates in saved.items():
            self._rates[kind].extend(rates)

    @property
    def saved(self) -> dict[str, list[float]]:
        return {kind: list(rates) for kind, rates in self._rates.items()}

    def add(self, api: Api, tokens: int, seconds: float) -> None:
        if tokens and seconds > 0:
            self._rates[_kind(api)].append(seconds / tokens)

    def seconds(self, api: Api, tokens: int) -> float | None:
        rates = self._rates.get(_kind(api))
        return tokens * median_high(rates) if rates else None


def _kind(api: Api) -> str:
    return "hearing" if api in HEARING else "speaking"
