"""The order of the queue: by priority, then in turn between keys, then by arrival.

Waiters that the same lanes can serve stand in one first-come line, so that only the front of each need be looked at.
"""

import heapq
import math
from bisect import insort
from collections import Counter
from collections.abc import Hashable, Iterable

from gateway.core.route import Route
from gateway.core.rules import needed_context
from gateway.core.waiter import Waiter
from gateway.domain import Demand, RouteId

FRONT = 16  # waiters per line that are looked at


class Lines:
    def __init__(self) -> None:
        self._by_route: dict[RouteId, dict[Hashable, list[Waiter]]] = {}

    @property
    def routes(self) -> list[RouteId]:
        return list(self._by_route)

    def routes_with_key(self, key: str) -> list[RouteId]:
        return [name for name, lines in self._by_route.items() if any(n[0].demand.key == key for n in lines.values())]

    def place(self, waiter: Waiter, route: Route) -> bool:
        """Gives it its line and turn. Returns whether it would be at the front of that line."""
        demand = waiter.demand
        waiter.line = _line_of(demand, route)
        line = self._by_route.get(demand.route, {}).get(waiter.line, [])
        if demand.retry:  # it has had its turn and lost the lane, so it goes back to its place by arrival
            waiter.turn = max((each.turn for each in line if each.demand.arrived <= demand.arrived), default=0)
            return True
        waiter.turn = self._next_turn(demand, route)
        return len(line) < FRONT

    def add(self, waiter: Waiter) -> None:
        line = self._by_route.setdefault(waiter.demand.route, {}).setdefault(waiter.line, [])
        insort(line, waiter, key=lambda each: each.demand.arrived)

    def remove(self, waiter: Waiter) -> None:
        lines = self._by_route[waiter.demand.route]
        lines[waiter.line].remove(waiter)
        if not lines[waiter.line]:
            del lines[waiter.line]
        if not lines:
            del self._by_route[waiter.demand.route]

    def fronts(self, routes: Iterable[RouteId], now: float) -> Iterable[Waiter]:
        """In the order in which they are to be served."""
        fronts = [line[:FRONT] for name in routes for line in self._by_route.get(name, {}).values()]
        return fronts[0] if len(fronts) == 1 else heapq.merge(*fronts, key=lambda waiter: waiter.order(now))

    def last_of_largest_key(self, key: str) -> Waiter | None:
        """The last waiter of the key with the most, if that key has more than `key`."""
        lines = [line for by_route in self._by_route.values() for line in by_route.values()]
        sizes: Counter[str] = Counter()
        for line in lines:
            sizes[line[0].demand.key] += len(line)
        ((largest, size),) = sizes.most_common(1)
        backs = (line[-1].demand for line in lines if line[-1].demand.key == largest)
        last = max(backs, key=lambda back: (-back.priority, back.arrived))
        return next(line[-1] for line in lines if line[-1].demand is last) if size > sizes[key] else None

    def _next_turn(self, demand: Demand, route: Route) -> float:
        """After its key's other waiters for the same hardware, or with none, level with the first of anyone's."""
        first, own = math.inf, -math.inf
        for name in route.rivals if self._by_route else ():
            for line in self._by_route.get(name, {}).values():
                if line[0].demand.priority == demand.priority:
                    first = min(first, line[0].turn)
                    if line[0].demand.key == demand.key:
                        own = max(own, line[-1].turn)
        if own > -math.inf:
            return own + 1
        return first if first < math.inf else 0


def _line_of(demand: Demand, route: Route) -> Hashable:
    # Lanes differ in context only for a prompt of some size, and most are smaller than any context.
    too_small = 0
    if demand.prompt.length + demand.prompt.fixed > route.least_context:
        too_small = sum(needed_context(lane, demand) >= lane.context for lane in route.all_lanes if lane.context)
    excluded = (frozenset(demand.failed), demand.only, too_small)
    return demand.key, demand.priority, demand.floor, demand.own_floor, demand.api, demand.needs, excluded
