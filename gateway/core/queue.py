"""Who goes next: by priority, then fairly between keys, then by arrival.

Waiters that the same lanes can serve stand in one first-come line. After a change, only the front of the lines
that want the changed lanes is looked at, so the cost of an admission does not grow with the queue or the fleet.
"""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile

from gateway.core.lane import Lane, Route
from gateway.core.ranking import (
    ENOUGH_OFFERS,
    LARGE_ROUTE,
    Tier,
    best,
    cache_patience,
    choose_tier,
    finish_after_waiting,
    note_home,
    shortlist,
)
from gateway.core.rules import Offer, consider, needed_context, unable
from gateway.core.speed.curve import KNOWN
from gateway.domain import Code, Demand, Hold, Priority, Reason, Refusal

KEY = "key "  # with a key's name, what a hold or a claim covers in place of a lane
AGEING = 60  # seconds of waiting that raise priority one level
FRONT = 16  # waiters per line that are looked at
# Only these are cured by keeping the neighbours clear. A waiter for a slot has no claim on other lanes.
WIDE = frozenset({Code.EXCLUSIVE, Code.UNMEASURED, Code.SPEED, Code.STALL})


@dataclass(slots=True, eq=False)
class Waiter:
    demand: Demand
    arrived: float
    turn: float | None = None  # its place in the rotation between keys; kept when it is retried
    reasons: dict[str, Reason] = field(default_factory=dict)  # the latest for each lane
    cause: Code | None = None  # the rule that it last waited on
    behind: Reason | None = None  # the same in words, if it held a lane then
    hold: Lane | None = None
    wide: bool = False
    line: Hashable = None

    def priority(self, now: float) -> int:
        return min(self.demand.priority + int((now - self.arrived) / AGEING), Priority.HIGH)

    def account(self) -> list[Reason]:
        """Why it waited, and then why other lanes were not taken."""
        return list(dict.fromkeys([self.behind, *self.reasons.values()])) if self.behind else [*self.reasons.values()]

    def order(self, now: float) -> tuple[int, float, float]:
        return -self.priority(now), self.turn or 0, self.arrived


class Queue:
    def __init__(
        self, routes: Mapping[str, Route], streams: Mapping[str, int], holds: Mapping[str, list[Hold]] | None = None
    ) -> None:
        self._routes = routes
        self._streams = streams  # key name -> leases, across replicas
        self._lines: dict[str, dict[Hashable, OrderedDict[Waiter, None]]] = {}  # by route
        self._holders: dict[Lane, Waiter] = {}
        self._others = {} if holds is None else holds  # other replicas', by what they hold
        self._key_holders: dict[str, Waiter] = {}  # key name -> its first waiter at the key's limit
        self._count = 0
        # For the caller to act on, and clear:
        self.changed: set[Lane] = set()  # lanes whose waiters should be looked at again
        self.retries: dict[Lane, float] = {}  # the same, after so many seconds
        self.to_probe: dict[Lane, bool] = {}  # lane -> whether a request waits for the result

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Waiter]:
        return (waiter for lines in self._lines.values() for line in lines.values() for waiter in line)

    def holds(self, now: float) -> list[Hold]:
        lanes = [Hold(lane.id, w.wide, w.priority(now), w.arrived) for lane, w in self._holders.items()]
        return lanes + [Hold(KEY + key, False, w.priority(now), w.arrived) for key, w in self._key_holders.items()]

    def last_of_largest_key(self, key: str) -> Waiter | None:
        """The last waiter of the key with the most, if that key has more than `key`."""
        lines = [line for by_route in self._lines.values() for line in by_route.values()]
        sizes: Counter[str] = Counter()
        for line in lines:
            sizes[next(iter(line)).demand.key] += len(line)
        ((largest, size),) = sizes.most_common(1)
        backs = (back for line in lines if (back := next(reversed(line))).demand.key == largest)
        return max(backs, key=lambda back: (-back.demand.priority, back.arrived)) if size > sizes[key] else None

    def touch(self, lane: Lane) -> None:
        """Something changed on this lane, which its neighbours and partners feel too."""
        if self._count:
            self.changed.add(lane)
            self.changed.update(lane.neighbours, lane.partners)

    def touch_key(self, key: str) -> None:
        for name, lines in self._lines.items():
            if name in self._routes and any(next(iter(line)).demand.key == key for line in lines.values()):
                self.changed.update(self._routes[name].all_lanes)

    def arrive(self, waiter: Waiter, now: float) -> Offer | Refusal | None:
        """None means that it now waits, until `advance` yields it or it is removed."""
        demand = waiter.demand
        again = waiter.turn is not None  # it has had its turn, and lost the lane
        if not again:
            waiter.turn = self._next_turn(demand) if self._count else 0
        lines = None if again else self._lines.get(demand.route)
        if lines and demand.route in self._routes and len(lines.get(self._line_of(demand), ())) >= FRONT:
            tier = choose_tier(self._routes[demand.route], demand, now)
            outcome: Offer | Refusal | None = tier if isinstance(tier, Refusal) else None
            waiter.cause = Code.HELD
        else:
            outcome = self.decide(waiter, now)
        if outcome is None:
            self._add(waiter, front=again)
        return outcome

    def _next_turn(self, demand: Demand) -> float:
        """After its key's other waiters for the same lanes, or with none, level with the first of anyone's."""
        route, first, own = self._routes.get(demand.route), None, None
        for name in route.rivals if route else ():
            for line in self._lines.get(name, {}).values():
                front, back = next(iter(line)), next(reversed(line))
                if front.demand.priority == demand.priority:
                    first = min(front.turn or 0, math.inf if first is None else first)
                    if front.demand.key == demand.key:
                        own = max(back.turn or 0, own or 0)
        return first or 0 if own is None else own + 1

    def _add(self, waiter: Waiter, front: bool) -> None:
        demand = waiter.demand
        waiter.line = self._line_of(demand)
        line = self._lines.setdefault(demand.route, {}).setdefault(waiter.line, OrderedDict())
        line[waiter] = None
        if front:  # back to its place by arrival, since `advance` relies on a line being in order
            earlier = list(takewhile(lambda other: other is not waiter and other.arrived <= waiter.arrived, line))
            for each in reversed([*earlier, waiter]):
                line.move_to_end(each, last=False)
            following = next(islice(line, len(earlier) + 1, None), waiter)
            waiter.turn = max(min(waiter.turn or 0, following.turn or 0), earlier[-1].turn or 0 if earlier else 0)
        self._count += 1

    def remove(self, waiter: Waiter) -> None:
        self._let_go(waiter)
        self._let_key_go(waiter)
        lines = self._lines.get(waiter.demand.route, {})
        if waiter in (line := lines.get(waiter.line, OrderedDict())):
            del line[waiter]
            self._count -= 1
            if not line:
                del lines[waiter.line]
            if not lines:
                del self._lines[waiter.demand.route]

    def advance(self, now: float, everyone: bool = False) -> Iterator[tuple[Waiter, Offer | Refusal]]:
        """Yields the waiters whose wait has ended. The caller must record an offer's lease before asking for more."""
        while self._count and (self.changed or everyone):
            scope, self.changed, thorough, everyone = self.changed, set(), everyone, False
            names = self._lines.keys() if thorough else {name for lane in scope for name in lane.routes}
            fronts = [list(islice(line, FRONT)) for name in names for line in self._lines.get(name, {}).values()]
            for waiter in fronts[0] if len(fronts) == 1 else heapq.merge(*fronts, key=lambda w: w.order(now)):
                if not thorough and all(self._closed(lane, waiter, now) for lane in scope):
                    break
                if (outcome := self.decide(waiter, now, None if thorough else scope)) is not None:
                    self.remove(waiter)
                    self.changed |= scope  # the line has moved up
                    everyone = thorough
                    yield waiter, outcome
        self.changed.clear()

    def decide(
        self, waiter: Waiter, now: float, scope: Collection[Lane] | None = None, dry: bool = False
    ) -> Offer | Refusal | None:
        """Looks at the lanes in `scope`, or at all. A dry run takes no hold and asks for no probe."""
        demand = waiter.demand
        if (route := self._routes.get(demand.route)) is None:
            return Refusal(404, "model_not_found", f"The route `{demand.route}` has been removed.", param="model")
        tier = choose_tier(route, demand, now, queued_since=waiter.arrived if waiter.cause else now)
        if isinstance(tier, Refusal) or tier.lanes is not route.lanes:
            scope = None
            self._note_unable(waiter, route, now, dry)
        if isinstance(tier, Refusal):
            return tier
        if demand.max_streams and self._at_key_limit(waiter, demand.max_streams, now, dry):
            return None
        lanes: Iterable[Lane] = tier.lanes
        if scope is not None:
            lanes = sorted(filter(route.members.__contains__, {*scope, waiter.hold}), key=route.members.__getitem__)  # type: ignore[arg-type]
        large = len(tier.lanes) > LARGE_ROUTE and tier.lanes is route.lanes
        if large and scope is None:
            lanes = shortlist(route, demand, dry)
        offers, blocked = self._survey(waiter, tier, lanes, now, dry)
        offer = best(offers, demand) if offers else None
        if offer and (
            other := self._better_cached(waiter, offer, blocked, now, dry) or _never_measured(offer, blocked)
        ):
            offer, blocked = None, {other: blocked[other]}
        if offer and large and not dry:
            note_home(route, demand, offer.lane)
        if not (offer or dry):
            self._hold(waiter, blocked, now)
            if waiter.hold is None:
                waiter.cause = Code.HELD if tier.lanes else Code.LOADING
        return offer

    def _at_key_limit(self, waiter: Waiter, limit: int, now: float, dry: bool) -> bool:
        """Such a waiter holds no lane. It holds its key's next stream, or other replicas would take each one."""
        key = waiter.demand.key
        promised = sum(_is_earlier(hold, waiter, now) for hold in self._others.get(KEY + key, ()))
        if self._streams.get(key, 0) + promised < limit:
            waiter.reasons.pop("", None)
            self._let_key_go(waiter)
            return False
        reason = Reason(Code.KEY_LIMIT, "key", f"the key `{key}` is at its limit of {limit} streams")
        waiter.reasons[""], waiter.behind, waiter.cause = reason, reason, reason.code
        self._let_go(waiter)
        if not dry and waiter.order(now) <= self._key_holders.get(key, waiter).order(now):
            self._key_holders[key] = waiter
        return True

    def _let_key_go(self, waiter: Waiter) -> None:
        if self._key_holders.get(waiter.demand.key) is waiter:
            del self._key_holders[waiter.demand.key]
            self.touch_key(waiter.demand.key)

    def _survey(
        self, waiter: Waiter, tier: Tier, lanes: Iterable[Lane], now: float, dry: bool
    ) -> tuple[list[Offer], dict[Lane, Reason]]:
        """The lanes that pass, and those that do not yet but could be held."""
        offers, blocked, demand = [], {}, waiter.demand
        for lane in lanes:
            verdict: Offer | Reason | None = unable(lane, demand, tier.floor, now)
            if verdict is None and self._holders and self._held_here(lane, waiter, now):
                verdict = Reason(Code.HELD, lane.name, "held for an earlier request")
            elif verdict is None:
                verdict = consider(lane, demand, tier.floor, now)
                if isinstance(verdict, Offer) and _held_elsewhere(lane, waiter, now):
                    verdict = Reason(Code.HELD, lane.name, "held for an earlier request on another replica")
                if isinstance(verdict, Reason):
                    blocked[lane] = verdict
            if isinstance(verdict, Offer):
                offers.append(verdict)
                waiter.reasons.pop(lane.name, None)
                if (lane.profile.fallen or lane.profile.suspect) and not dry:
                    self.to_probe.setdefault(lane, False)
                if len(offers) >= ENOUGH_OFFERS and len(tier.lanes) > LARGE_ROUTE:
                    break
            else:
                self._note(waiter, lane, verdict, dry)
        return offers, blocked

    def _note_unable(self, waiter: Waiter, route: Route, now: float, dry: bool) -> None:
        for lane in route.all_lanes:
            if reason := unable(lane, waiter.demand, waiter.demand.floor, now):
                self._note(waiter, lane, reason, dry)

    def _note(self, waiter: Waiter, lane: Lane, reason: Reason, dry: bool) -> None:
        waiter.reasons[lane.name] = reason
        if dry:
            return
        if reason.retry_in:
            self.retries[lane] = min(self.retries.get(lane, reason.retry_in), reason.retry_in)
        if reason.code is Code.SPEED and len(lane.leases) == 1 and lane.profile.count >= lane.next_pair:
            unknown = lane.profile.curve.evidence(2) < KNOWN and not any(n.leases for n in lane.neighbours)
            lane.batch_wanted = 2 if unknown else 0
        if reason.code is Code.UNMEASURED and waiter.demand.choices > 1 and lane.idle and lane.profile.solos:
            lane.batch_wanted = min(waiter.demand.choices, lane.slots)
        if reason.code in (Code.TOO_SLOW, Code.UNMEASURED):
            self.to_probe[lane] = reason.code is Code.UNMEASURED or self.to_probe.get(lane, False)

    def _better_cached(
        self, waiter: Waiter, offer: Offer, blocked: dict[Lane, Reason], now: float, dry: bool
    ) -> Lane | None:
        for lane, reason in blocked.items():
            left = cache_patience(offer, lane, reason, waiter.demand, now) - (now - waiter.arrived)
            if left > 0:
                message = f"free, but {lane.name} has this prompt cached and is waited for, {left:.1f} s at most"
                self._note(waiter, offer.lane, Reason(Code.CACHE, offer.lane.name, message, left), dry)
                return lane
        return None

    def _hold(self, waiter: Waiter, blocked: dict[Lane, Reason], now: float) -> None:
        """A waiter keeps the lane that it has: moving would let others in on both, and could starve it."""
        if waiter.hold not in blocked:
            self._let_go(waiter)
            if not blocked:
                return
            lane = min(blocked, key=lambda each: finish_after_waiting(each, blocked[each], waiter.demand, now))
            if later := self._holders.get(lane):
                later.hold = None
            waiter.hold, waiter.wide, self._holders[lane] = lane, False, waiter
        assert waiter.hold is not None
        waiter.behind = blocked[waiter.hold]
        waiter.cause = waiter.behind.code
        waiter.wide = waiter.wide or waiter.cause in WIDE

    def _let_go(self, waiter: Waiter) -> None:
        if lane := waiter.hold:
            waiter.hold = None
            del self._holders[lane]
            self.touch(lane)

    def _held_here(self, lane: Lane, waiter: Waiter, now: float) -> bool:
        for each in (lane, *lane.neighbours, *lane.partners):
            holder = self._holders.get(each)
            if holder and holder is not waiter and (holder.wide or each is lane):  # noqa: SIM102
                if holder.order(now) < waiter.order(now):
                    return True
        return False

    def _closed(self, lane: Lane, waiter: Waiter, now: float) -> bool:
        """Whether nothing on this lane could change for this waiter or any later one."""
        return not lane.routes or self._held_here(lane, waiter, now)

    def _line_of(self, demand: Demand) -> Hashable:
        route = self._routes.get(demand.route)
        # Lanes differ in context only for a prompt of some size, and most are smaller than any context.
        large = route and demand.prompt.length + demand.prompt.fixed > route.least_context
        too_small = (
            route and large and sum(needed_context(n, demand) >= n.context for n in route.all_lanes if n.context)
        )
        excluded = (frozenset(demand.failed), demand.only, too_small or 0)
        return demand.key, demand.priority, demand.floor, demand.own_floor, demand.api, demand.needs, excluded


def _held_elsewhere(lane: Lane, waiter: Waiter, now: float) -> bool:
    for each in (lane, *lane.neighbours, *lane.partners):
        for hold in each.holds:
            if (hold.wide or each is lane) and _is_earlier(hold, waiter, now):
                return True
    return False


def _is_earlier(hold: Hold, waiter: Waiter, now: float) -> bool:
    return (-hold.priority, hold.since) < (-waiter.priority(now), waiter.arrived)


def _never_measured(offer: Offer, blocked: dict[Lane, Reason]) -> Lane | None:
    """An idle neighbour gets its first probe now. Under steady load it would never be idle again."""
    unknown = (lane for lane, reason in blocked.items() if reason.code is Code.UNMEASURED and not lane.profile.count)
    return next((lane for lane in unknown if lane.probeable and lane.idle and lane in offer.lane.neighbours), None)
