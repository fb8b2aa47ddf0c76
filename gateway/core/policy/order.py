"""Who goes next: a waiter's rank, then its key's share of lane time, then its user's, then its due time."""

import heapq
import math
from bisect import bisect, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.route import Route
from gateway.core.messages import Wait
from gateway.core.policy import tuning
from gateway.core.policy.limits import needed_context
from gateway.core.policy.shares import Group, Lanes
from gateway.domain import Code, Demand, Place, Priority, Reason, RouteId

# Ranks above the priorities:
ON_ITS_TURN = Priority.HIGH + 1  # its priority is owed lane time, which can as well be paid a little later
FLOOR_AT_RISK = Priority.HIGH + 2  # a preempted answer whose reserve is being spent
OVERDUE = Priority.HIGH + 3  # it has been kept back for as long as any request may be

LineName = tuple[Hashable, Hashable, str]  # what its waiters need of a lane, their `aside`, and their `user`

_due, _order = attrgetter("due"), attrgetter("order")


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in the queue."""

    demand: Demand
    group: Group
    lanes: Lanes
    expected_tokens: float
    resume_by: float | None  # when the reserve of its preempted answer runs out
    user: str = ""  # whose share it draws on; see `Group.sharer`
    floor_at_risk: bool = False
    accrues_share: bool = False  # for its priority; see `shares`
    late: bool = False  # it can no longer meet its start target
    out_of_time: bool = False  # it has been preempted for all of its `max_wait`
    displaced: int | None = None  # the highest rank of those that it has preempted, whom it goes before
    line: LineName = (None, None, "")
    aside: Hashable = None  # what it waits for by choice, in a line of its own: a prefix, or room in a cache
    aside_until: float = 0  # when it last did
    is_blocked: bool = True  # it has passed over no lane that could take it
    moved_at: float = -math.inf  # when it last changed its line
    leader: Lease | None = None  # the one that it now waits for
    follows_since: float | None = None  # when it first waited for a leader
    reserved: Lane | None = None
    reasons: dict[str, Reason] = field(default_factory=dict)  # the latest for each lane, by its name
    key_limit: Reason | None = None  # while its key is at its limit
    cause: Code | None = None  # the limit that it last waited on
    behind: Reason | None = None  # the same in words, if it had a reservation then

    @property
    def waiting_since(self) -> float:
        return self.demand.resume.paused_at if self.demand.resume else self.demand.arrived

    @property
    def start_by(self) -> float:
        """When its first token is due, if it has a target and has had none."""
        demand = self.demand
        has_begun = demand.resume is not None and demand.resume.first_at is not None
        return math.inf if demand.start_within is None or has_begun else demand.arrived + demand.start_within

    @property
    def promised_by(self) -> float:
        """When it must have its next token, to meet its start target or to keep its floor. Infinite with neither."""
        return self.start_by if self.resume_by is None else self.resume_by

    @property
    def due(self) -> float:
        """What orders it among its user's waiters. One that is late anyway lets others be on time, within bounds."""
        demand = self.demand
        seconds = demand.start_within or tuning.ASSUMED_START
        if self.late:
            seconds = max(tuning.LATE_FACTOR * seconds, tuning.ASSUMED_START)
        if self.follows_since is not None and demand.priority is Priority.LOW:  # before its prefix is evicted
            seconds -= min(tuning.FOLLOWER_LEAD, demand.max_wait / 4)
        return (demand.run.began if demand.run else demand.arrived) + seconds

    def waited_by_choice(self, now: float) -> float:
        return 0 if self.follows_since is None else now - self.follows_since

    @property
    def turn(self) -> float:
        return self.group.turn(self.demand.priority, self.lanes)

    @property
    def rank(self) -> tuple[int, bool]:
        """Higher goes first."""
        if self.out_of_time or self.floor_at_risk:
            own = OVERDUE if self.out_of_time else FLOOR_AT_RISK
        else:
            own = ON_ITS_TURN if self.turn else self.demand.priority
        return (own, False) if self.displaced is None else (max(own, self.displaced), True)

    @property
    def order(self) -> tuple[int, bool, tuple[int, int], float]:
        """Lower goes first."""
        rank, has_preempted = self.rank
        standing = self.group.standing(self.demand.priority, self.demand.key, self.user)
        return -rank, not has_preempted, standing, self.due

    @property
    def place(self) -> Place:
        """Its order as replicas compare it, which is without the shares that each keeps for itself."""
        rank, has_preempted = self.rank
        return Place(-rank, not has_preempted, self.due)

    def go_before(self, victims: Iterable[Lease], now: float) -> None:
        """Keeps those that it preempts from taking their places back."""
        has_floor = any(victim.has_running_floor(now) for victim in victims)
        self.displaced = max(self.displaced or 0, FLOOR_AT_RISK if has_floor else self.demand.priority)

    def look_at_reserve(self, now: float) -> None:
        self.floor_at_risk = self.resume_by is not None and self.resume_by - now < tuning.AMPLE_RESERVE

    def accrue_share(self, accrues: bool, now: float) -> None:
        if accrues != self.accrues_share:
            self.accrues_share = accrues
            self.group.count(now)
            self.group.note_earner(self.demand.priority, self.lanes, 1 if accrues else -1)

    @property
    def obstacles(self) -> list[Reason]:
        return [*self.reasons.values(), self.key_limit] if self.key_limit else list(self.reasons.values())

    def account(self) -> Wait:
        """Why it waited, and then why other lanes were not taken."""
        reasons = dict.fromkeys([self.behind, *self.obstacles]) if self.behind else self.obstacles
        return Wait(self.cause, tuple(reasons))


class Lines:
    """A user's waiters that the same lanes can serve stand in one line, so that only its front need be looked at."""

    def __init__(self) -> None:
        self._by_route: dict[RouteId, dict[LineName, list[Waiter]]] = {}

    @property
    def routes(self) -> list[RouteId]:
        return list(self._by_route)

    def of(self, routes: Iterable[RouteId]) -> Iterator[list[Waiter]]:
        return (line for name in routes for line in self._by_route.get(name, {}).values())

    def routes_with_key(self, key: str) -> list[RouteId]:
        return [name for name in self._by_route if any(line[0].demand.key == key for line in self.of([name]))]

    def would_be_at_front(self, waiter: Waiter, route: Route) -> bool:
        if not (lines := self._by_route.get(waiter.demand.route)) or waiter.demand.retry:
            return True
        return (
            bisect(lines.get((_line_of(waiter.demand, route), None, waiter.user), []), waiter.due, key=_due)
            < tuning.FRONT
        )

    def all_aside(self, waiter: Waiter, route: Route, aside: Hashable) -> int:
        """How many wait by choice for this, with the waiter. 0 if some other waiter could use a free slot instead."""
        lines = self._by_route.get(waiter.demand.route, {})
        if any(not each.aside and each is not waiter for line in lines.values() for each in line[:2]):
            return 0
        kind = _line_of(waiter.demand, route), aside
        return sum(len(line) for name, line in lines.items() if name[:2] == kind) + (waiter.aside != aside)

    def add(self, waiter: Waiter, route: Route) -> None:
        waiter.line = _line_of(waiter.demand, route), waiter.aside, waiter.user
        insort(self._by_route.setdefault(waiter.demand.route, {}).setdefault(waiter.line, []), waiter, key=_due)

    def remove(self, waiter: Waiter) -> None:
        lines = self._by_route[waiter.demand.route]
        lines[waiter.line].remove(waiter)
        if not lines[waiter.line]:
            del lines[waiter.line]
        if not lines:
            del self._by_route[waiter.demand.route]

    def fronts(self, routes: Iterable[RouteId], holders: Iterable[Waiter]) -> Iterator[Waiter]:
        """In the order in which they are to be served. Waiters may leave their lines meanwhile.

        The `holders` of reservations are among them wherever they stand in line, as nobody else can use their lanes.
        """
        first = dict.fromkeys(sorted(holders, key=_order))
        fronts = [[waiter for waiter in line[: tuning.FRONT] if waiter not in first] for line in self.of(routes)]
        fronts.append(list(first))
        if len(fronts) <= tuning.FRONT:
            return iter(sorted((waiter for front in fronts for waiter in front), key=_order))
        return heapq.merge(*fronts, key=_order)  # which spares working out the order of all but the first few

    def ahead_of(self, waiter: Waiter, route: Route) -> Iterator[tuple[Waiter, int]]:
        """How many of each line that wants the same hardware will go first, with that line's first.

        Keys take turns, so no more of another key's go first than the waiter has before it of its own, and one. So do a
        key's users.
        """
        demand, equals = waiter.demand, []
        for line in self.of(route.rivals):
            if line[0].demand.priority > demand.priority:
                yield line[0], len(line)
            elif line[0].demand.priority == demand.priority:
                equals.append(line)
        own = [line for line in equals if line[0].demand.key == demand.key]
        ahead = [
            (line[0], bisect(line, waiter.due, key=_due) - (line[0].line == waiter.line))
            for line in own
            if line[0].user == waiter.user
        ]
        colleagues = (line for line in own if line[0].user != waiter.user)
        ahead += _taking_turns(colleagues, attrgetter("user"), waiter, sum(count for _, count in ahead))
        others = (line for line in equals if line[0].demand.key != demand.key and not line[0].key_limit)
        yield from ahead + _taking_turns(others, attrgetter("demand.key"), waiter, sum(count for _, count in ahead))

    def to_shed(self, priority: Priority, key: str, joins: bool) -> Waiter | None:
        """The waiter that gives way to a newcomer: of the lowest priority, the last of the key that has the most.

        `joins` if the newcomer is not in a line yet. A request that has had a lane is never chosen.
        """
        lines, sizes = list(self.of(self._by_route)), Counter({(priority, key): int(joins)})
        for line in lines:
            sizes[line[0].demand.priority, line[0].demand.key] += len(line)

        def importance(priority: Priority, key: str) -> tuple[int, int]:
            return priority, -sizes[priority, key]

        ranked = {back: importance(back.demand.priority, back.demand.key) for back in _backs(lines)}
        last = min(ranked, key=lambda back: (ranked[back], -back.due), default=None)
        return self.to_shed_within_key(last) if last and ranked[last] < importance(priority, key) else None

    def to_shed_within_key(self, chosen: Waiter) -> Waiter:
        """The one that was chosen, unless another user of its key has more waiting: then the last of those."""
        alike = chosen.demand.priority, chosen.demand.key
        lines = [line for line in self.of(self._by_route) if (line[0].demand.priority, line[0].demand.key) == alike]
        sizes = Counter[str]()
        for line in lines:
            sizes[line[0].user] += len(line)
        last = max(_backs(lines), key=lambda back: (sizes[back.user], back.due), default=chosen)
        return last if sizes[last.user] > sizes[chosen.user] else chosen


def _backs(lines: Iterable[list[Waiter]]) -> Iterator[Waiter]:
    """The last of each line that has not had a lane."""
    return filter(None, (next((each for each in reversed(line) if not each.demand.retry), None) for line in lines))


def _taking_turns(
    lines: Iterable[list[Waiter]], owner_of: Callable[[Waiter], str], waiter: Waiter, turns: int
) -> list[tuple[Waiter, int]]:
    """How many of each line go before a waiter that has so many turns to wait for, with that line's first."""
    taken, ahead = Counter[str](), []
    for line in lines:
        owner = owner_of(line[0])
        count = max(min(len(line), turns + (line[0].order < waiter.order) - taken[owner]), 0)
        taken[owner] += count
        ahead.append((line[0], count))
    return ahead


def _line_of(demand: Demand, route: Route) -> Hashable:
    # Lanes differ in context only for a prompt of some size, and most are smaller than any context.
    too_small = 0
    if demand.prompt.length + demand.prompt.fixed > route.least_context:
        too_small = sum(needed_context(lane, demand) >= lane.context for lane in route.all_lanes if lane.context)
    excluded = (frozenset(demand.failed), demand.only, demand.continues, demand.model, too_small)
    paused_on = demand.resume and demand.resume.lane
    asks = (demand.floor, demand.own_floor, demand.api, demand.needs, demand.context)
    return demand.key, demand.priority, asks, excluded, paused_on
