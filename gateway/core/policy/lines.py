"""Waiters that the same lanes can serve stand in one line, so that only the front of each need be looked at."""

from bisect import bisect, insort
from collections import Counter
from collections.abc import Hashable, Iterable
from operator import attrgetter

from gateway.core.fleet.route import Route
from gateway.core.policy.rules import needed_context
from gateway.core.policy.waiter import Waiter
from gateway.domain import Demand, Priority, RouteId

FRONT = 16  # waiters per line that are looked at

_due, _order = attrgetter("due"), attrgetter("order")


class Lines:
    def __init__(self) -> None:
        self._by_route: dict[RouteId, dict[Hashable, list[Waiter]]] = {}

    @property
    def routes(self) -> list[RouteId]:
        return list(self._by_route)

    def routes_with_key(self, key: str) -> list[RouteId]:
        return [name for name, lines in self._by_route.items() if any(n[0].demand.key == key for n in lines.values())]

    def waiting(self, routes: Iterable[RouteId], least_priority: int) -> list[Demand]:
        """The first of each line. Leaves out those that wait for their own key."""
        fronts = (line[0] for name in routes for line in self._by_route.get(name, {}).values())
        return [each.demand for each in fronts if each.demand.priority >= least_priority and not each.key_limit]

    def would_be_at_front(self, waiter: Waiter, route: Route) -> bool:
        if not (lines := self._by_route.get(waiter.demand.route)) or waiter.demand.retry:
            return True
        return bisect(lines.get(_line_of(waiter.demand, route), []), waiter.due, key=_due) < FRONT

    def add(self, waiter: Waiter, route: Route) -> None:
        waiter.line = _line_of(waiter.demand, route)
        insort(self._by_route.setdefault(waiter.demand.route, {}).setdefault(waiter.line, []), waiter, key=_due)

    def remove(self, waiter: Waiter) -> None:
        lines = self._by_route[waiter.demand.route]
        lines[waiter.line].remove(waiter)
        if not lines[waiter.line]:
            del lines[waiter.line]
        if not lines:
            del self._by_route[waiter.demand.route]

    def fronts(self, routes: Iterable[RouteId]) -> list[Waiter]:
        """In the order in which they are to be served."""
        lines = (line for name in routes for line in self._by_route.get(name, {}).values())
        return sorted((waiter for line in lines for waiter in line[:FRONT]), key=_order)

    def ahead_of(self, waiter: Waiter, route: Route) -> list[Waiter]:
        """Of those that want the same hardware."""
        lines = (line for name in route.rivals for line in self._by_route.get(name, {}).values())
        order = waiter.order
        return [other for line in lines for other in line if other is not waiter and other.order <= order]

    def to_shed(self, priority: Priority, key: str, joins: bool) -> Waiter | None:
        """The waiter that gives way to a newcomer: of the lowest priority, the last of the key that has the most.

        `joins` if the newcomer is not in a line yet. A request that has had a lane is never chosen.
        """
        lines = [line for by_route in self._by_route.values() for line in by_route.values()]
        sizes = Counter({(priority, key): int(joins)})
        for line in lines:
            sizes[line[0].demand.priority, line[0].demand.key] += len(line)

        def importance(priority: Priority, key: str) -> tuple[int, int]:
            return priority, -sizes[priority, key]

        backs = (next((each for each in reversed(line) if not each.demand.retry), None) for line in lines)
        ranked = {back: importance(back.demand.priority, back.demand.key) for back in backs if back}
        last = min(ranked, key=lambda back: (ranked[back], -back.due), default=None)
        return last if last and ranked[last] < importance(priority, key) else None


def _line_of(demand: Demand, route: Route) -> Hashable:
    # Lanes differ in context only for a prompt of some size, and most are smaller than any context.
    too_small = 0
    if demand.prompt.length + demand.prompt.fixed > route.least_context:
        too_small = sum(needed_context(lane, demand) >= lane.context for lane in route.all_lanes if lane.context)
    excluded = (frozenset(demand.failed), demand.only, demand.continues, demand.model, too_small)
    paused_on = demand.resume and demand.resume.lane
    asks = (demand.floor, demand.own_floor, demand.api, demand.needs, demand.context)
    return demand.key, demand.priority, asks, excluded, paused_on
