"""The queue: decides for each waiter, in order, whether it starts, waits on, or is refused.

When a lane changes, only the fronts of the lines that want it are looked at again, so the cost of an admission does not
grow with the queue or the fleet.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import DEFAULT_SETTINGS, Route
from gateway.core.leases import LeaseBook
from gateway.core.policy import forecast, grouping, patience, pausing, ranking
from gateway.core.policy.holds import Holds
from gateway.core.policy.lines import Lines
from gateway.core.policy.ranking import Tier
from gateway.core.policy.rules import Offer, unable
from gateway.core.policy.waiter import Waiter
from gateway.domain import Code, Demand, OwnRoute, Priority, Reason, Refusal, RouteId


class Decision(NamedTuple):
    verdict: Offer | Refusal | None = None  # None: it waits
    obstacles: Mapping[Lane, Reason] = {}  # of the lanes that were looked at, those that did not pass
    offers: Sequence[Offer] = ()  # and those that did
    awaited: Mapping[Lane, Reason] = {}  # those of the obstacles that waiting can cure
    after_pauses: Offer | None = None  # what it will take once that offer's victims have gone
    starts_within: float = math.inf  # seconds to its first token at the latest, if it has put off such an offer

    @property
    def offer(self) -> Offer | None:
        """What it takes, now or after pauses."""
        return self.verdict if isinstance(self.verdict, Offer) else self.after_pauses


class Queue:
    def __init__(self, fleet: Fleet, book: LeaseBook) -> None:
        self.waiters: dict[Demand, Waiter] = {}
        self.holds = Holds(book)
        self._fleet = fleet
        self._book = book
        self._lines = Lines()
        self._changed: dict[Lane, None] = {}  # lanes whose waiters are to be looked at again

    def touch(self, lane: Lane) -> None:
        """Something has changed on this lane, which its neighbours and partners feel too."""
        if self.waiters:
            self._changed |= dict.fromkeys(lane.around)

    def touch_key(self, key: str) -> None:
        for name in self._lines.routes_with_key(key):
            if route := self._fleet.route(name):
                self._changed |= dict.fromkeys(route.all_lanes)

    def waiter_for(self, demand: Demand, now: float) -> Waiter:
        route = self._fleet.route(demand.route)
        lanes = route.lane_ids if route else frozenset()
        waiter = Waiter(demand, self._book.group(route.group if route else "", now), lanes)
        waiter.look_at_reserve(now)
        waiter.group.level(demand.priority, demand.key)
        return waiter

    def arrive(self, waiter: Waiter, now: float) -> Decision:
        """Unless it starts or is refused, it now waits until it is removed."""
        demand = waiter.demand
        if (route := self._route_of(demand)) is None:
            return _route_removed(demand)
        if self._lines.would_be_at_front(waiter, route):
            decision = self._decide_and_hold(waiter, now)
        else:
            waiter.cause = Code.HELD
            decision = Decision(ranking.hopeless(route, demand, now) or self.too_late(waiter, Decision(), now))
        if decision.verdict is None:
            self.waiters[demand] = waiter
            self._lines.add(waiter, route)
            waiter.group.begin_waiting(demand.priority, demand.key)
            waiter.earn(not self._key_limit(waiter), now)
        return decision

    def remove(self, waiter: Waiter, now: float) -> None:
        self._let_lane_go(waiter)
        self._let_key_go(waiter)
        if self.waiters.pop(waiter.demand, None):
            self._lines.remove(waiter)
            waiter.group.count(now)
            waiter.earn(False, now)
            waiter.group.end_waiting(waiter.demand.priority, waiter.demand.key)

    def predicted_start(self, waiter: Waiter, decision: Decision, now: float) -> float | None:
        """Seconds from now to its first token, counting the queue ahead. None while no lane is able."""
        if decision.offer:
            return decision.offer.first_token_in
        route, lanes = self._route_of(waiter.demand), self.able_lanes(waiter.demand, now)
        if not (route and lanes):
            return None
        ahead = self._lines.ahead_of(waiter, route)
        return min(forecast.likely_start(route, lanes, waiter.demand, ahead, now), decision.starts_within)

    def advance(self, now: float, everyone: bool = False) -> Iterator[tuple[Waiter, Decision]]:
        """The caller must remove a waiter that has a verdict, and record its lease, before asking for the next."""
        while self.waiters and (self._changed or everyone):
            scope, self._changed = None if everyone else self._changed, {}
            moved_up = False
            self._book.count_shares(now)
            for waiter in self._lines.fronts(self._routes_wanting(scope)):
                if scope is not None and all(self._is_closed(lane, waiter) for lane in scope):
                    break
                decision = self._decide_and_hold(waiter, now, scope)
                yield waiter, decision
                if moved_up := decision.verdict is not None:
                    break  # its key's standing has changed, and with it the order
            everyone = everyone and moved_up
            if moved_up and scope:
                self._changed |= scope
        self._changed.clear()

    def decide(self, waiter: Waiter, now: float, scope: Collection[Lane] | None = None) -> Decision:
        """Looks at the lanes in `scope`, or at all. It changes nothing but the waiter's reasons."""
        demand = waiter.demand
        if (route := self._route_of(demand)) is None:
            return _route_removed(demand)
        tier = ranking.choose_tier(route, demand, now, has_queued=demand.has_queued or waiter.cause is not None)
        has_no_lane = isinstance(tier, Refusal) or not tier.lanes
        if has_no_lane and (home := self._home_of(demand)) and not unable(home, demand, 0, now, True):
            tier = Tier((home,), demand.floor, resuming=True)
        obstacles: dict[Lane, Reason] = {}
        if isinstance(tier, Refusal) or tier.lanes is not route.lanes:
            scope = None
            obstacles = {lane: why for lane in route.all_lanes if (why := unable(lane, demand, demand.floor, now))}
        waiter.key_limit = None if isinstance(tier, Refusal) else self._key_limit(waiter)
        if isinstance(tier, Refusal) or waiter.key_limit:
            decision = Decision(tier if isinstance(tier, Refusal) else None, obstacles)
        else:
            decision = self._survey(waiter, tier, _candidates(route, tier, waiter, scope), obstacles, now)
            if scope is not None and any(map(ranking.is_long_read, decision.offers)):  # another lane may have it cached
                decision = self._survey(waiter, tier, _candidates(route, tier, waiter, None), obstacles, now)
        for offer in decision.offers:
            waiter.reasons.pop(offer.lane.name, None)
        for lane, reason in decision.obstacles.items():
            waiter.reasons[lane.name] = reason
        return decision

    def crowded_out_by(self, newcomer: Waiter) -> Waiter | None:
        """Who must go, if it has overfilled the queue. The least important goes first."""
        demand = newcomer.demand
        if len(self.waiters) <= self._fleet.config.limits.max_queue or demand.retry or demand not in self.waiters:
            return None
        return self._lines.to_shed(demand.priority, demand.key, joins=False) or newcomer

    def to_shed(self, priority: Priority, key: str) -> Waiter | None:
        """Who must go, so that a request that has not queued yet can have its memory or its connection."""
        return self._lines.to_shed(priority, key, joins=True)

    def refusal_when_shed(self, waiter: Waiter, now: float) -> Refusal:
        message = "The gateway is full, and a more important request has taken this one's place."
        return Refusal(429, "queue_full", message, retry_after=self._retry_after(waiter, now))

    def refusal_when_full(self, waiter: Waiter, now: float) -> Refusal:
        limit = self._fleet.config.limits.max_queue
        message = f"The queue is full, with {limit} waiting. {ranking.describe(waiter.obstacles)}"
        return Refusal(429, "queue_full", message, retry_after=self._retry_after(waiter, now))

    def refusal_when_late(self, waiter: Waiter, now: float) -> Refusal:
        if isinstance(verdict := self.decide(waiter, now).verdict, Refusal):  # also for the reasons as they are now
            return verdict
        message = f"No lane had room within {waiter.demand.max_wait:g} s. {ranking.describe(waiter.obstacles)}"
        return Refusal(429, "queue_timeout", message, retry_after=self._retry_after(waiter, now))

    def _retry_after(self, waiter: Waiter, now: float) -> float:
        """A guess: longer waits and longer queues clear more slowly."""
        route = self._fleet.route(waiter.demand.route)
        slots = sum(lane.slots for lane in route.lanes) if route else 0
        return max((now - waiter.demand.arrived) / 4, len(self.waiters) / max(slots, 1))

    def _home_of(self, demand: Demand) -> Lane | None:
        return self._fleet.by_id.get(demand.resume.lane) if demand.resume else None

    def _route_of(self, demand: Demand) -> Route | None:
        """A paused answer may end on its own lane, as a running one would, whatever a reload has removed."""
        if (route := self._fleet.route(demand.route)) or not (home := self._home_of(demand)):
            return route
        return Route(str(demand.route), DEFAULT_SETTINGS, (home,))

    def able_lanes(self, demand: Demand, now: float) -> list[Lane]:
        route = self._route_of(demand)
        tier = ranking.choose_tier(route, demand, now) if route else None
        if not isinstance(tier, Tier):
            return []
        able = (lane for lane in tier.lanes if not unable(lane, demand, tier.floor, now))
        return list(islice(able, ranking.LARGE_ROUTE))

    def too_late(self, waiter: Waiter, decision: Decision, now: float) -> Refusal | None:
        """Only before its first attempt: a request that has been paused or failed is never refused for it."""
        demand = waiter.demand
        if not demand.refuse_late or demand.retry or demand.start_within is None:
            return None
        if decision.offer and decision.offer.loading.begins:
            return None  # refused for the load's time, no request would ever load it
        if (start := now + (self.predicted_start(waiter, decision, now) or 0)) <= waiter.start_by:
            return None
        message = f"Its first token is predicted after {start - demand.arrived:.1f} s, over {demand.start_within:g} s."
        message = f"{message} {ranking.describe(waiter.obstacles)}"
        return Refusal(429, "start_unreachable", message, retry_after=start - waiter.start_by)

    def _note_if_late(self, waiter: Waiter, now: float) -> None:
        if waiter.late or waiter.start_by == math.inf:
            return
        if now + forecast.earliest_start(self.able_lanes(waiter.demand, now), waiter.demand, now) > waiter.start_by:
            route = self._route_of(waiter.demand) if waiter.demand in self.waiters else None
            if route:
                self._lines.remove(waiter)
            waiter.late = True
            if route:
                self._lines.add(waiter, route)
                self._changed |= dict.fromkeys(route.all_lanes)

    def _routes_wanting(self, lanes: Collection[Lane] | None) -> Iterable[RouteId]:
        if lanes is None:
            return self._lines.routes
        names: list[RouteId] = [name for lane in lanes for name in lane.routes]
        return dict.fromkeys(names + [OwnRoute(lane.id) for lane in lanes])

    def _is_closed(self, lane: Lane, waiter: Waiter) -> bool:
        """Whether nothing on this lane could change for this waiter or any later one."""
        return lane.removed or self.holds.held_here(lane, waiter)

    def _key_limit(self, waiter: Waiter) -> Reason | None:
        key, limit = waiter.demand.key, waiter.demand.max_streams
        if limit and self._book.streams[key] + self.holds.streams_promised_elsewhere(waiter) >= limit:
            return Reason(Code.KEY_LIMIT, "key", f"the key `{key}` is at its limit of {limit} streams")
        return None

    def _survey(
        self, waiter: Waiter, tier: Tier, lanes: Iterable[Lane], obstacles: dict[Lane, Reason], now: float
    ) -> Decision:
        demand, offers, awaited, held = waiter.demand, [], {}, {}
        floor = 0 if tier.resuming else tier.floor
        for lane in lanes:
            if lane is not tier.known_able and (reason := unable(lane, demand, floor, now, tier.resuming)):
                obstacles[lane] = reason
            elif self.holds.held_here(lane, waiter):
                obstacles[lane] = held[lane] = Reason(Code.HELD, lane.name, "held for an earlier request")
            else:
                verdict = self._consider(lane, waiter, tier.floor, now)
                if reason := grouping.defer(lane, verdict, waiter, self._lines, now):
                    obstacles[lane] = reason
                elif isinstance(verdict, Reason):
                    obstacles[lane] = awaited[lane] = verdict
                else:
                    obstacles.pop(lane, None)
                    offers.append(verdict)
            if len(offers) >= ranking.ENOUGH_OFFERS and len(tier.lanes) > ranking.LARGE_ROUTE:
                break
        if not offers:
            return Decision(None, obstacles, offers, awaited)
        best = ranking.best(offers, demand, waiter.start_by, now)
        if preferred := patience.worth_waiting_for(best, awaited | held, waiter, now):
            lane, why_not_best = preferred
            passed_over = f"free, but {lane.name} is waited for"
            obstacles |= {offer.lane: Reason(Code.NOT_CHOSEN, offer.lane.name, passed_over) for offer in offers}
            obstacles |= {best.lane: why_not_best} if why_not_best else {}
            return Decision(None, obstacles, offers, {lane: awaited[lane]} if lane in awaited else {})
        if best.victims:
            nearly_open = self._nearly_open(waiter, obstacles, best.floor, now)
            if sparing := patience.spare_equals(best, nearly_open, waiter, now):
                # It holds the offered lane, or a later request could take the slot that it would pause them for.
                at_latest = (sparing.retry_in or 0) + best.first_token_in
                awaited = {best.lane: sparing}
                return Decision(None, obstacles | awaited, offers, awaited, starts_within=at_latest)
            making_way = Reason(Code.PAUSING, best.lane.name, "other work is being paused for it")
            return Decision(None, obstacles | {best.lane: making_way}, offers, {best.lane: making_way}, best)
        return Decision(best, obstacles, offers)

    def _nearly_open(
        self, waiter: Waiter, obstacles: Mapping[Lane, Reason], floor: float, now: float
    ) -> Iterator[tuple[Lane, Reason]]:
        """Lanes that lack only a little of a reserve. The waiter's reasons may be stale, so each is looked at again."""
        for reason in (*obstacles.values(), *waiter.reasons.values()):
            lane = self._fleet.lanes.get(reason.lane) if patience.is_reserve_near(reason) else None
            if lane and not self._is_closed(lane, waiter):
                verdict = unable(lane, waiter.demand, floor, now) or self._consider(lane, waiter, floor, now)
                if isinstance(verdict, Reason) and patience.is_reserve_near(verdict):
                    yield lane, verdict

    def _consider(self, lane: Lane, waiter: Waiter, floor: float, now: float) -> Offer | Reason:
        verdict = pausing.consider(lane, waiter, floor, now, self._book.leaving)
        if isinstance(verdict, Offer) and self.holds.held_elsewhere(lane, waiter):
            return Reason(Code.HELD, lane.name, "held for an earlier request on another replica")
        return verdict

    def _decide_and_hold(self, waiter: Waiter, now: float, scope: Collection[Lane] | None = None) -> Decision:
        self._note_if_late(waiter, now)
        waiter.look_at_reserve(now)
        decision, demand = self.decide(waiter, now, scope), waiter.demand
        waiter.earn(demand in self.waiters and not waiter.key_limit, now)
        if not isinstance(decision.verdict, Refusal) and (refusal := self.too_late(waiter, decision, now)):
            return decision._replace(verdict=refusal, after_pauses=None)
        if isinstance(decision.verdict, Offer) and (route := self._fleet.route(demand.route)):
            ranking.note_choice(route, demand.prompt, decision.verdict.lane, decision.offers[-1].lane)
        if decision.verdict:
            return decision
        if waiter.key_limit:  # such a waiter holds no lane
            waiter.behind, waiter.cause = waiter.key_limit, Code.KEY_LIMIT
            self._let_lane_go(waiter)
            self.holds.take_key(waiter)
            return decision
        self._let_key_go(waiter)
        if decision.awaited:
            self._hold_one(waiter, decision.awaited, now)
        else:
            self._let_lane_go(waiter)
            codes = {reason.code for reason in waiter.reasons.values()} or {Code.HELD}
            waiter.cause = next(
                (code for code in (Code.HELD, Code.RESIDENCY, Code.LOADING, *ranking.OUT) if code in codes),
                Code.LOADING,
            )
        return decision

    def _hold_one(self, waiter: Waiter, awaited: Mapping[Lane, Reason], now: float) -> None:
        """A waiter keeps the lane that it has: moving would let others in on both, and could starve it."""
        lane = waiter.hold
        if lane is None or lane not in awaited:
            self._let_lane_go(waiter)
            lane = min(awaited, key=lambda each: ranking.finish_after_waiting(each, awaited[each], waiter.demand, now))
        self.holds.take(waiter, lane, awaited[lane])
        if awaited[lane].code is Code.RESIDENCY and waiter.start_by < math.inf and not waiter.late:
            waiter.claim_place_of(())  # it has deferred to the loaded model for all the time that its target allows

    def _let_lane_go(self, waiter: Waiter) -> None:
        if lane := self.holds.let_go(waiter):
            self.touch(lane)

    def _let_key_go(self, waiter: Waiter) -> None:
        if self.holds.let_key_go(waiter):
            self.touch_key(waiter.demand.key)


def _candidates(route: Route, tier: Tier, waiter: Waiter, scope: Collection[Lane] | None) -> Iterable[Lane]:
    if scope is not None:
        wanted = {lane for lane in (*scope, waiter.hold) if lane and lane in route.members}
        return sorted(wanted, key=route.members.__getitem__)
    if tier.lanes is route.lanes and len(route.lanes) > ranking.LARGE_ROUTE:
        return ranking.shortlist(route, waiter.demand.prompt)
    return tier.lanes


def _route_removed(demand: Demand) -> Decision:
    return Decision(Refusal(404, "model_not_found", f"The route `{demand.route}` has been removed.", param="model"))
