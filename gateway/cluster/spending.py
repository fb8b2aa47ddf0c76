"""The tokens that each key has used, in every process that this one has heard of."""

import math
import time
from collections import Counter, defaultdict

from msgspec import Struct

KEPT_SECONDS = 32 * 86400  # the longest period of a quota, and a day


class Spent(Struct, frozen=True):
    """What one process has counted for one key in one hour. It only grows, so hearing it twice or late does no harm."""

    key: str
    origin: str  # as in the history's usage rows
    hour: int  # its start, in seconds since the epoch
    tokens: int


class Spending:
    def __init__(self) -> None:
        self.short_until = math.inf  # some of what was used before this time has not been read from the history
        self._by_origin: dict[int, Counter[tuple[str, str]]] = {}  # hour -> (key, origin) -> tokens
        self._by_key: dict[str, Counter[int]] = defaultdict(Counter)  # key -> hour -> the sum of those

    def hear(self, spent: Spent) -> None:
        more = spent.tokens - self._hour(spent.hour)[spent.key, spent.origin]
        if more > 0:
            self.add(spent.key, spent.origin, spent.hour, more)

    def add(self, key: str, origin: str, hour: int, tokens: int) -> Spent:
        """Returns the new total."""
        totals = self._hour(hour)
        totals[key, origin] += tokens
        self._by_key[key][hour] += tokens
        return Spent(key, origin, hour, totals[key, origin])

    def between(self, key: str, start: float, end: float) -> int:
        return sum(tokens for hour, tokens in self._by_key[key].items() if start <= hour < end)

    def _hour(self, hour: int) -> Counter[tuple[str, str]]:
        if hour not in self._by_origin:
            self._forget_before(time.time() - KEPT_SECONDS)
            self._by_origin[hour] = Counter()
        return self._by_origin[hour]

    def _forget_before(self, oldest: float) -> None:
        for hour in [hour for hour in self._by_origin if hour < oldest]:
            for key, _ in self._by_origin.pop(hour):
                self._by_key[key].pop(hour, None)
