"""When the scheduler must next look at what, so that its driver needs only one timer."""

import heapq
import math
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

SPARE_ENTRIES = 64  # cancelled ones that may lie in the heap, besides one for each that is live


class Agenda(Generic[T]):
    def __init__(self) -> None:
        self._due: dict[T, float] = {}
        self._heap: list[tuple[float, int, T]] = []  # an entry counts only while `_due` agrees with it
        self._order = count()

    def __contains__(self, item: T) -> bool:
        return item in self._due

    @property
    def next_time(self) -> float:
        heap = self._heap
        while heap and self._due.get(heap[0][2]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def add(self, item: T, when: float) -> None:
        """An item that is due sooner already stays so."""
        if when < self._due.get(item, math.inf):
            self._due[item] = when
            heapq.heappush(self._heap, (when, next(self._order), item))

    def cancel(self, item: T) -> None:
        self._due.pop(item, None)
        if len(self._heap) > 2 * len(self._due) + SPARE_ENTRIES:
            self._heap = sorted(entry for entry in self._heap if self._due.get(entry[2]) == entry[0])

    def pop_due(self, now: float) -> Iterator[T]:
        while self.next_time <= now:
            item = heapq.heappop(self._heap)[2]
            del self._due[item]
            yield item
