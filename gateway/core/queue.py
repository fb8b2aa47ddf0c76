"""The queue: decides for each waiter, in order, whether it starts, waits on, or is refused.

When a lane changes, only the fronts of the lines that want it are looked at again, so the cost of an admission does not
grow with the queue or the fleet.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import DEFAULT_SETTINGS, Route
from gateway.core.leases import LeaseBook
from gateway.core.model.reserves import resume_by
from gateway.core.model.timeline import Timeline
from gateway.core.policy import following, outside, repair, reservations, spells, swaps, tiers, tuning
from gateway.core.policy.decision import Decision, predicted_start, refusal_as_late
from gateway.core.policy.limits import unable
from gateway.core.policy.options import Newcomer, Option, choose, earliest
from gateway.core.policy.order import Lines, Waiter
from gateway.core.policy.reservations import Reservations
from gateway.core.policy.tiers import Tier, describe
from gateway.domain import Code, Demand, OwnRoute, Priority, Reason, Refusal, RouteId

CAUSES_WITH_NO_OPTION = (Code.CACHE, Code.HELD, Code.RESIDENCY, Code.LOADING, Code.SLOTS, *tiers.OUT)


class Queue:
    def __init__(self, fleet: Fleet, book: LeaseBook) -> None:
        self.waiters: dict[Demand, Waiter] = {}
        self.reservations = Reservations()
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
        group, lanes = self._book.group(route.group if route else "", now), route.lane_ids if route else frozenset()
        waiter = Waiter(demand, group, lanes, route.expected_tokens(demand) if route else 0, resume_by(demand))
        waiter.user = group.sharer(demand.priority, demand.key, demand.user)
        waiter.look_at_reserve(now)
        return waiter

    def arrive(self, waiter: Waiter, now: float) -> Decision:
        """Unless it starts or is refused, it now waits until it is removed."""
        demand = waiter.demand
        if (route := self._route_of(demand)) is None:
            return _route_removed(demand)
        waiter.group.level(demand.priority, demand.key)
        if self._lines.would_be_at_front(waiter, route) or demand.refuse_late:
            decision = self._decide_and_reserve(waiter, now)
        else:
            waiter.cause, decision = Code.HELD, Decision(tiers.hopeless(route, demand, now))
        if not (decision.refusal or decision.starts):
            self.waiters[demand] = waiter
            self._lines.add(waiter, route)
            waiter.group.begin_waiting(demand.priority, demand.key, waiter.user)
            waiter.accrue_share(not self._key_limit(waiter), now)
        return decision

    def remove(self, waiter: Waiter, now: float) -> None:
        self._cancel_reservation(waiter)
        self._cancel_key_reservation(waiter)
        self._claim(waiter, None)
        if self.waiters.pop(waiter.demand, None):
            self._lines.remove(waiter)
            waiter.group.count(now)
            waiter.accrue_share(False, now)
            waiter.group.end_waiting(waiter.demand.priority, waiter.demand.key, waiter.user)

    def advance(self, now: float, everyone: bool, act: Callable[[Waiter, Decision, float], None]) -> None:
        """Decides for the waiters that want a lane that has changed, or for `everyone`, and has `act` do it."""
        while self.waiters and (self._changed or everyone):
            scope, self._changed = None if everyone else self._changed, {}
            self._book.count_shares(now)
            moved_up = self._look_at_fronts(scope, act, now)
            everyone = everyone and moved_up
            if moved_up and scope:
                self._changed |= scope
        self._changed.clear()

    def _look_at_fronts(
        self, scope: Collection[Lane] | None, act: Callable[[Waiter, Decision, float], None], now: float
    ) -> bool:
        """Returns whether a waiter has left the queue."""
        depths: Counter[RouteId | None] = Counter()  # waiters that have been looked at behind reservations
        moved_up, settled = False, set[Hashable]()
        offers = len(scope or ()) - len(self.reservations.holders(scope or ()))  # of a lane that nobody has reserved
        for waiter in self._lines.fronts(self._routes_wanting(scope), self.reservations.holders(scope)):
            if waiter.line in settled:  # the first that waits for the same thing still does
                continue
            if scope and self._still_follows(waiter, now):
                settled.add(waiter.line)
                continue
            lanes = scope or (route.all_lanes if (route := self._route_of(waiter.demand)) else ())
            if lanes and all(lane.removed or self.reservations.ahead_of(waiter, lane) for lane in lanes):
                depths[among := None if scope else waiter.demand.route] += 1
                is_too_deep = depths[among] > tuning.BACKFILL_DEPTH
                if scope and (is_too_deep or not any(lane.has_free_slot for lane in scope)):
                    break
                if is_too_deep and not waiter.reserved:
                    continue
            if scope and (waiter.reserved or offers <= 0) and self._gains_nothing(waiter, scope, now):
                continue
            offers -= not waiter.reserved
            line, decision = waiter.line, self._decide_and_reserve(waiter, now, scope)
            act(waiter, decision, now)
            if waiter.aside and waiter.line == line and not decision.refusal:
                settled.add(line)
            if decision.starts:
                return True  # its key's standing has changed, and with it the order
            moved_up = moved_up or decision.refusal is not None
        return moved_up

    def _still_follows(self, waiter: Waiter, now: float) -> bool:
        """Whether it is batch work whose leader has not let go of their prefix. The look at everyone is soon enough.

        A job keeps a follower waiting for every slot, and deciding each at every event took three quarters of its CPU.
        """
        leader = waiter.leader
        if not (leader and waiter.aside and waiter.demand.priority is Priority.LOW):
            return False
        lane = self._fleet.by_id.get(leader.lane)
        return bool(lane and leader in lane.leases and (not lane.server.engine.shares_cache or leader.in_prefill(now)))

    def _gains_nothing(self, waiter: Waiter, changed: Collection[Lane], now: float) -> bool:
        """Whether the lanes that have changed are all full for it.

        That spares most waiters a look at all their lanes, each time that one of those is freed and filled again.
        """
        if waiter.reserved in changed or waiter.aside or waiter.key_limit or not waiter.is_blocked:
            return False
        newcomers = (Newcomer.of(waiter, lane, waiter.demand.floor, len(self.waiters)) for lane in changed)
        return all(repair.is_full_for(newcomer, now) for newcomer in newcomers)

    # One decision

    def decide(self, waiter: Waiter, now: float, scope: Collection[Lane] | None = None) -> Decision:
        """Finds the waiter's best option. It changes nothing but the waiter's reasons. `scope` is what has changed."""
        demand = waiter.demand
        if (route := self._route_of(demand)) is None:
            return _route_removed(demand)
        tier = self._tier_of(waiter, route, now)
        obstacles: dict[Lane, Reason] = {}
        if isinstance(tier, Refusal) or tier.lanes is not route.lanes:
            obstacles = {lane: why for lane in route.all_lanes if (why := unable(lane, demand, demand.floor, now))}
        waiter.key_limit = None if isinstance(tier, Refusal) else self._key_limit(waiter)
        if isinstance(tier, Refusal) or waiter.key_limit:
            decision = Decision(tier if isinstance(tier, Refusal) else None, obstacles=obstacles)
        else:
            decision = self._survey(waiter, route, tier, scope, obstacles, now)
        for option in decision.options:
            waiter.reasons.pop(option.lane.name, None)
        waiter.reasons |= {lane.name: reason for lane, reason in decision.obstacles.items()}
        return decision

    def _tier_of(self, waiter: Waiter, route: Route, now: float) -> Tier | Refusal:
        """A preempted answer may end on its own lane, as a running one would, though that is drained or removed."""
        demand = waiter.demand
        tier = tiers.choose_tier(route, demand, now, has_queued=demand.has_queued or waiter.cause is not None)
        has_no_lane = isinstance(tier, Refusal) or not tier.lanes
        if has_no_lane and (home := self._home_of(demand)) and not unable(home, demand, 0, now, resuming=True):
            return Tier((home,), demand.floor, resuming=True)
        return tier

    def _survey(
        self,
        waiter: Waiter,
        route: Route,
        tier: Tier,
        scope: Collection[Lane] | None,
        obstacles: dict[Lane, Reason],
        now: float,
    ) -> Decision:
        options: list[Option] = []
        deferred: list[Option] = []
        ready, is_large = 0, len(tier.lanes) > tuning.LARGE_ROUTE
        for lane in tiers.candidates(route, tier, waiter, scope):
            floor = 0 if tier.resuming else tier.floor
            if lane is not tier.known_able and (reason := unable(lane, waiter.demand, floor, now, tier.resuming)):
                obstacles[lane] = reason
                continue
            only_now = is_large and len(options) - ready >= tuning.ENOUGH_OPTIONS
            option = self._option_on(Newcomer.of(waiter, lane, tier.floor, len(self.waiters)), route, only_now, now)
            obstacles.pop(lane, None)
            deferral = swaps.deferral(option, self._lines, now) or spells.deferral(option, tier.lanes, now)
            if reason := deferral or option.obstacle:
                obstacles[lane] = reason
            (deferred if deferral else options).append(option)
            ready += option.is_ready and not deferral
            if is_large and ready >= tuning.ENOUGH_OPTIONS:
                break
        if not options:
            return Decision(obstacles=obstacles, deferred=deferred)
        best, seconds = choose(options, now)
        if wait := following.better_than(best, options, partial(self._lines.all_aside, waiter, route), now):
            reason = wait.option.obstacle
            assert reason
            obstacles |= {each.lane: reason._replace(lane=each.lane.name) for each in options}
            return Decision(obstacles=obstacles, deferred=[wait.option], following=wait)
        best = next((each for each in options if _awaits_first_probe(each, beside=best.lane)), best)
        if best.obstacle:
            obstacles |= {each.lane: _passed_over(each, best, seconds) for each in options if not each.obstacle}
        elif best.victims:
            obstacles[best.lane] = Reason(Code.PAUSING, best.lane.name, "other work is being paused for it")
        return Decision(None, best, options, obstacles)

    def _option_on(self, newcomer: Newcomer, route: Route, only_now: bool, now: float) -> Option:
        """With `only_now`, no option that starts later or preempts anyone is worked out."""
        lane, waiter = newcomer.lane, newcomer.waiter
        if reserved := self.reservations.ahead_of(waiter, lane):
            option = reservations.behind(newcomer, reserved, now, only_now, self._book.leaving)
        elif only_now:
            option = earliest(newcomer, Timeline(lane, now), only_now=True)
        else:
            option = repair.best_option(newcomer, now, self._book.leaving)
            option = outside.despite(option, route, now, self._book.leaving) if option.obstacle else option
        if self._book.others_wait and reservations.is_reserved_elsewhere(lane, waiter):
            held = Reason(Code.HELD, lane.name, "held for an earlier request on another replica")
        elif self.reservations.is_claimed(lane, waiter):
            held = Reason(Code.HELD, lane.name, "held for a more urgent request")
        else:
            return option
        return option._replace(obstacle=option.obstacle or held, victims=())

    def _decide_and_reserve(self, waiter: Waiter, now: float, scope: Collection[Lane] | None = None) -> Decision:
        waiter.look_at_reserve(now)
        waiter.aside_until = now if waiter.aside else waiter.aside_until
        decision, demand = self.decide(waiter, now, scope), waiter.demand
        waiter.accrue_share(demand in self.waiters and not waiter.key_limit, now)
        if not decision.refusal and (refusal := self.too_late(waiter, decision, now)):
            return decision._replace(refusal=refusal)
        if decision.starts and decision.best and (route := self._fleet.route(demand.route)):
            route.note_choice(demand.prompt, decision.best.lane, decision.options[-1].lane)
        if not (decision.refusal or decision.starts):
            self._keep_in_line(waiter, decision, now)
            self._reserve(waiter, decision, now)
        return decision

    def _reserve(self, waiter: Waiter, decision: Decision, now: float) -> None:
        """Gives a waiter what it waits for: its key's next stream, its best option, or nothing."""
        self._claim(waiter, decision)
        waiter.is_blocked = all(option.obstacle for option in decision.options)
        if waiter.key_limit:
            waiter.behind, waiter.cause = waiter.key_limit, Code.KEY_LIMIT
            self._cancel_reservation(waiter)
            self.reservations.reserve_key(waiter)
            return
        self._cancel_key_reservation(waiter)
        best = decision.best
        is_first = best is not None and not self.reservations.ahead_of(waiter, best.lane)
        if not (best and is_first and waiter.reserved is best.lane):
            self._cancel_reservation(waiter)
        if best and is_first:
            waiter.behind = reason = decision.obstacles[best.lane]
            waiter.cause = reason.code
            self.reservations.reserve(best, reason)
            if best.to_preempt or (reason.code is Code.RESIDENCY and waiter.start_by < math.inf and not waiter.late):
                waiter.go_before(best.to_preempt, now)  # as it does those for whose model it has waited all that it may
        else:
            codes = {reason.code for reason in waiter.reasons.values()}
            waiter.cause = next((code for code in CAUSES_WITH_NO_OPTION if code in codes), Code.HELD)

    def _keep_in_line(self, waiter: Waiter, decision: Decision, now: float) -> None:
        """Moves it if it now waits for something else, or could no longer meet its target even on idle hardware."""
        alone = (option.loading.seconds + (option.newcomer.prefill_seconds or 0) for option in decision.options)
        late, aside = waiter.late or now + min(alone, default=0) > waiter.start_by, decision.aside
        waiter.leader = decision.following.leader if decision.following else None
        if (late, aside) != (waiter.late, waiter.aside):
            self._move(waiter, late, aside, now, follows=decision.following is not None)

    def rejoin(self, waiter: Waiter, now: float) -> None:
        """Puts one that stands aside back in its line, where it is decided anew."""
        if waiter.aside:
            waiter.aside_until = now
            self._move(waiter, waiter.late, None, now)
            waiter.moved_at = 0  # so that those behind it are looked at, should it step aside again

    def _move(self, waiter: Waiter, late: bool, aside: Hashable, now: float, follows: bool = False) -> None:
        route = self._route_of(waiter.demand) if waiter.demand in self.waiters else None
        if route:
            self._lines.remove(waiter)
        waiter.late, waiter.aside = late, aside
        if follows and waiter.follows_since is None:
            waiter.follows_since = now
        if route:
            self._lines.add(waiter, route)
            if waiter.moved_at < now:  # only once, or two waiters could make each other move for ever
                self._changed |= dict.fromkeys(route.all_lanes)
        waiter.moved_at = now

    # Predictions and refusals

    def predicted_start(self, waiter: Waiter, decision: Decision) -> float | None:
        route = self._route_of(waiter.demand)
        return predicted_start(decision, self._lines.ahead_of(waiter, route)) if route else None

    def too_late(self, waiter: Waiter, decision: Decision, now: float) -> Refusal | None:
        if not waiter.demand.refuse_late:
            return None
        return refusal_as_late(waiter, decision, self.predicted_start(waiter, decision) or 0, now)

    def crowded_out_by(self, newcomer: Waiter) -> Waiter | None:
        """Who must go, if it has overfilled the queue. The least important goes first."""
        demand = newcomer.demand
        if len(self.waiters) <= self._fleet.config.limits.max_queue or demand.retry or demand not in self.waiters:
            return None
        of_another_key = self._lines.to_shed(demand.priority, demand.key, joins=False)
        return of_another_key or self._lines.to_shed_within_key(newcomer)

    def to_shed(self, priority: Priority, key: str) -> Waiter | None:
        """Who must go, so that a request that has not queued yet can have its memory or its connection."""
        return self._lines.to_shed(priority, key, joins=True)

    def refusal(self, waiter: Waiter, code: str, message: str, now: float) -> Refusal:
        """A 429, with the lanes' reasons as they are now, and its predicted start as the time to retry."""
        decision = self.decide(waiter, now)
        seconds = self.predicted_start(waiter, decision) or 1
        return decision.refusal or Refusal(429, code, f"{message} {describe(waiter.obstacles)}", retry_after=seconds)

    def has_able_lane(self, demand: Demand, now: float) -> bool:
        route = self._route_of(demand)
        tier = tiers.choose_tier(route, demand, now) if route else None
        return isinstance(tier, Tier) and bool(tier.lanes)

    def _home_of(self, demand: Demand) -> Lane | None:
        return self._fleet.by_id.get(demand.resume.lane) if demand.resume else None

    def _route_of(self, demand: Demand) -> Route | None:
        if (route := self._fleet.route(demand.route)) or not (home := self._home_of(demand)):
            return route
        return Route(str(demand.route), DEFAULT_SETTINGS, (home,))

    def _routes_wanting(self, lanes: Collection[Lane] | None) -> Iterable[RouteId]:
        if lanes is None:
            return self._lines.routes
        names: list[RouteId] = [name for lane in lanes for name in lane.routes]
        return dict.fromkeys(names + [OwnRoute(lane.id) for lane in lanes])

    def _key_limit(self, waiter: Waiter) -> Reason | None:
        key, limit = waiter.demand.key, waiter.demand.max_streams
        if not limit:
            return None
        promised = sum(other.place < waiter.place for other in self._book.key_reservations.get(key, ()))
        if self._book.streams[key] + promised >= limit:
            return Reason(Code.KEY_LIMIT, "key", f"the key `{key}` is at its limit of {limit} streams")
        return None

    def _cancel_reservation(self, waiter: Waiter) -> None:
        if lane := self.reservations.cancel(waiter):
            self.touch(lane)

    def _claim(self, waiter: Waiter, decision: Decision | None) -> None:
        best = decision and decision.best
        claims = reservations.claims_of(best, decision.options, decision.obstacles) if decision and best else []
        for lane in self.reservations.claim(waiter, claims):
            self.touch(lane)

    def _cancel_key_reservation(self, waiter: Waiter) -> None:
        if self.reservations.cancel_key(waiter):
            self.touch_key(waiter.demand.key)


def _awaits_first_probe(option: Option, beside: Lane) -> bool:
    """A probe needs idle hardware, which a lane would never get again once its neighbour is under steady load."""
    lane = option.lane
    is_new = option.obstacle is not None and option.obstacle.code is Code.UNMEASURED and not lane.profile.count
    return is_new and lane in beside.neighbours and lane.probeable and lane.idle


def _passed_over(option: Option, best: Option, seconds: float) -> Reason:
    """Why a lane that could take the request now does not get it, for so many seconds at most."""
    if option.loading.begins and not best.loading.begins:
        code, advantage = Code.RESIDENCY, "has the model loaded"
    elif option.newcomer.prefill.uncached > 2 * best.newcomer.prefill.uncached:
        code, advantage = Code.CACHE, "has this prompt cached"
    else:
        code, advantage = Code.NOT_CHOSEN, "is better"
    message = f"free, but {best.lane.name} {advantage} and is waited for, {seconds:.1f} s at most"
    return Reason(code, option.lane.name, message, seconds)


def _route_removed(demand: Demand) -> Decision:
    return Decision(Refusal(404, "model_not_found", f"The route `{demand.route}` has been removed.", param="model"))
