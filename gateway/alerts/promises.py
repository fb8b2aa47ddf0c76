"""Which routes miss their floors or start targets, going by this replica's latest requests."""

import time
from collections import Counter, defaultdict

from gateway.alerts.news import Sight
from gateway.telemetry.record import Record

MINUTES = 5  # that are looked back on
LEAST_MISSES, LEAST_SHARE = 3, 0.1  # of the requests that had a promise


class PromiseWatch:
    def __init__(self) -> None:
        self._counts: defaultdict[int, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, route: str, record: Record) -> None:
        if (record.floor_kept, record.start_kept) != (None, None):
            floor, start = record.floor_kept is False, record.start_kept is False
            counts = self._counts[_minute()][route]
            counts.update(requests=1, missed=int(floor or start), floors_missed=int(floor), starts_missed=int(start))

    def look(self) -> dict[str, Sight]:
        """By route. It also forgets what is too old."""
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for minute in [minute for minute in self._counts if minute <= _minute() - MINUTES]:
            del self._counts[minute]
        for by_route in self._counts.values():
            for route, counts in by_route.items():
                totals[route].update(counts)
        return {
            route: Sight({"route": route, **counts})
            for route, counts in totals.items()
            if counts["missed"] >= max(LEAST_MISSES, LEAST_SHARE * counts["requests"])
        }


def _minute() -> int:
    return int(time.monotonic() // 60)
