"""Which of a route's lanes are in the running: its own, its fallbacks, or its fastest below the floor."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.core.policy.limits import unable
from gateway.core.policy.order import Waiter
from gateway.core.policy.tuning import EQUALLY_FAST, LARGE_ROUTE, RESTART
from gateway.domain import Code, Demand, Priority, Reason, Refusal, State

OUT = (Code.DOWN, Code.RESTING, Code.DRAINED)


class Tier(NamedTuple):
    """The lanes that a request may use now, and the floor that they must keep."""

    lanes: tuple[Lane, ...]
    floor: float
    resuming: bool = False  # only the lane on which the request was preempted, even if it is drained
    known_able: Lane | None = None  # one that has just been found able, which need not be asked again


def choose_tier(route: Route, demand: Demand, now: float, has_queued: bool = False) -> Tier | Refusal:
    """An empty tier means that a lane is loading, busy with others or perhaps restarting, and is worth waiting for."""
    reasons, after_trial = [], None
    for lanes in (route.lanes, route.fallback):
        for lane in lanes:
            if reason := unable(lane, demand, demand.floor, now):
                reasons.append(reason)
            elif lane.breaker.on_trial and lane.leases:  # it may hang again, so it is waited for only as the last hope
                after_trial = after_trial or Tier(lanes, demand.floor)
            else:
                return Tier(lanes, demand.floor, known_able=lane)
    if after_trial:
        return after_trial
    if demand.floor and route.serves_below_floor(demand):
        relaxed = {lane: unable(lane, demand, 0, now) for lane in route.all_lanes}
        speeds = {
            lane: lane.profile.solo_speed(lane.prompt_tokens(demand), now)[0] or 0
            for lane, reason in relaxed.items()
            if reason is None
        }
        if speeds:
            return Tier(tuple(lane for lane in speeds if speeds[lane] >= EQUALLY_FAST * max(speeds.values())), 0)
        reasons = [reason for reason in relaxed.values() if reason]
    restarting = {lane.name for lane in route.all_lanes if _may_be_back_soon(lane, demand, has_queued, now)}
    # A line that a lane has failed goes back to its job, which may send it to that lane again.
    goes_back = demand.run and any(reason.code is Code.FAILED for reason in demand.failed.values())
    is_batch = demand.priority is Priority.LOW and not (demand.synthetic or goes_back)
    if is_batch and now < demand.deadline and any(reason.code in OUT for reason in reasons):
        return Tier((), demand.floor)  # it outlasts a drain or a restart
    if any(r.code in (Code.LOADING, Code.SLOTS) or (r.code is Code.DOWN and r.lane in restarting) for r in reasons):
        return Tier((), demand.floor)
    return _refusal(demand, reasons)


def hopeless(route: Route, demand: Demand, now: float) -> Refusal | None:
    tier = choose_tier(route, demand, now)
    return tier if isinstance(tier, Refusal) else None


def any_able(route: Route | None, demand: Demand, now: float) -> Lane:
    """For work that needs no lease. Raises a Refusal if there is none."""
    tier = choose_tier(route, demand, now) if route else Tier((), 0)
    if isinstance(tier, Refusal):
        raise tier
    if able := [lane for lane in tier.lanes if not unable(lane, demand, 0, now)]:
        return max(able, key=lambda lane: lane.loaded)
    raise Refusal(503, "no_lane_available", f"The lanes of `{demand.route}` are loading.", retry_after=2)


def _may_be_back_soon(lane: Lane, demand: Demand, has_queued: bool, now: float) -> bool:
    """It went down under this request and may be restarting, or is silent and may be busy with a direct client."""
    if lane.server.state is State.DOWN:
        return has_queued and lane.condition.since > max(demand.arrived, now - RESTART)
    return lane.silence.hung and lane.server.report.responsive and not demand.synthetic


def _refusal(demand: Demand, reasons: list[Reason]) -> Refusal:
    codes, why = {reason.code for reason in reasons}, describe(reasons)
    if Code.FAILED in codes:
        return Refusal(502, "lane_failed", f"Every lane that could be tried failed. {why}")
    if codes.intersection(OUT) or not codes:
        return Refusal(503, "no_lane_available", f"No lane is available. {why}", retry_after=2)
    if Code.TOO_SLOW in codes:
        status = 400 if demand.own_floor else 503
        return Refusal(status, "floor_unreachable", f"No lane can reach {demand.floor:g} tok/s. {why}")
    if Code.CONTEXT in codes:
        return Refusal(400, "context_length_exceeded", f"The prompt fits no lane. {why}", param="messages")
    return Refusal(400, "invalid_request", f"No lane can serve this request. {why}")


def candidates(route: Route, tier: Tier, waiter: Waiter, changed: Collection[Lane] | None) -> Iterable[Lane]:
    """The lanes to look at, in order. On a large route, that is until there are enough options."""
    if tier.lanes is not route.lanes or len(route.lanes) <= LARGE_ROUTE:
        return tier.lanes
    first = [lane for lane in (route.home_of(waiter.demand.prompt), waiter.reserved) if lane]
    if changed is not None:
        return dict.fromkeys(lane for lane in (*first, *changed) if lane in route.members)
    return _in_rotation(route, list(dict.fromkeys(first)))


def _in_rotation(route: Route, first: list[Lane]) -> Iterator[Lane]:
    yield from (lane for lane in first if lane in route.members)
    for step in range(1, len(route.lanes) + 1):
        if (lane := route.lanes[(route.cursor + step) % len(route.lanes)]) not in first:
            yield lane


def describe(reasons: Iterable[Reason], most: int = 20) -> str:
    lines = [str(reason) for reason in reasons]
    more = f"; and {len(lines) - most} more" if len(lines) > most else ""
    return "; ".join(lines[:most]) + more + "." if lines else ""
