"""A dry run of admission, with each lane's verdict."""

from typing import Any

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.route import Route
from gateway.core.model.timeline import Timeline
from gateway.core.policy.decision import Decision
from gateway.core.policy.limits import unable
from gateway.core.policy.options import Newcomer, Option, earliest, price
from gateway.core.policy.order import Waiter
from gateway.core.policy.repair import cause_of
from gateway.core.queue import Queue
from gateway.domain import Code, Demand, Priority, Reason, Refusal

CHOSEN = "chosen"


def explain(queue: Queue, route: Route, demand: Demand, now: float) -> dict[str, Any]:
    waiter = queue.waiter_for(demand, now)
    decision = queue.decide(waiter, now)
    refusal, start = decision.refusal, queue.predicted_start(waiter, decision)
    late = None if start is None or demand.start_within is None else start > demand.start_within
    if not refusal and (too_late := queue.too_late(waiter, decision, now)):
        # The prediction and the lanes' reasons, which its own message gives, follow below.
        refusal = Refusal(too_late.status, too_late.code, "Its route refuses a request that would be late.")
    best = decision.best
    chosen = best if best and not (best.obstacle or refusal) else None
    verdict, message = _outcome(refusal or chosen, route, waiter)
    if start is not None and best and best.newcomer.prefill_seconds is not None:
        target = f", {'over' if late else 'within'} its target of {demand.start_within:g} s" if late is not None else ""
        message += f" Its first token is predicted in {start:.1f} s{target}."
    estimating = chosen.lane if chosen else next(iter(route.all_lanes), None)
    return {
        "route": route.name,
        "floor": demand.floor,
        "prompt_tokens": estimating.prompt_tokens(demand) if estimating else None,
        "outcome": verdict,
        "lane": chosen.lane.name if chosen else None,
        "message": message,
        "predicted_start": start,
        "start_within": demand.start_within,
        "late": late,
        "pauses": [_victim(lease, chosen.lane, demand, now) for lease in chosen.victims] if chosen else [],
        "lanes": [_verdict(lane, route, waiter, decision, chosen, now) for lane in route.all_lanes],
        "parts": [],
    }


def _outcome(outcome: Option | Refusal | None, route: Route, waiter: Waiter) -> tuple[str, str]:
    """In one word, and in a sentence."""
    if isinstance(outcome, Refusal):
        return "refuse", f"It would be refused with {outcome.status} {outcome.code}: {outcome.message}"
    if outcome is None:
        limit = f": {waiter.key_limit.message}" if waiter.key_limit else ""
        return "wait", f"It would wait, for {route.settings.max_wait:g} s at most{limit}."
    floor = waiter.demand.floor
    below = f", below the floor of {floor:g} tok/s, which no lane reaches" if outcome.newcomer.floor < floor else ""
    pauses = f", pausing {len(outcome.victims)} of the running requests" if outcome.victims else ""
    return "start", f"It would start now on {outcome.lane.name}{below}{pauses}."


def _victim(lease: Lease, wanted: Lane, demand: Demand, now: float) -> dict[str, Any]:
    return {
        "id": lease.request,
        "route": lease.route,
        "key": lease.key or None,
        "lane": next(lane.name for lane in wanted.around if lease in lane.leases),
        "priority": Priority(lease.priority).name.lower(),
        "cause": cause_of(lease, demand, now),
        "price": price(lease, now),
    }


def _verdict(
    lane: Lane, route: Route, waiter: Waiter, decision: Decision, chosen: Option | None, now: float
) -> dict[str, Any]:
    demand, loaded = waiter.demand, {"loaded": lane.loaded}
    result: Option | Reason | None = chosen if chosen and chosen.lane is lane else decision.obstacles.get(lane)
    result = result or next((option for option in decision.options if option.lane is lane), None)
    result = result or unable(lane, demand, demand.floor, now)
    result = result or earliest(Newcomer.of(waiter, lane, demand.floor), Timeline(lane, now))
    result = result if isinstance(result, Reason) else result.obstacle or result
    if isinstance(result, Reason):
        return {"lane": lane.name, "code": result.code, "message": result.message, "predicted_speed": None} | loaded
    speed = result.speed
    message = f"{speed:.1f} tok/s, done in about {result.end:.1f} s" if speed else "its speed is not known yet"
    if result is not chosen:
        spare = lane not in route.members and not (chosen and chosen.lane not in route.members)
        message = f"{'a fallback, which is not needed' if spare else 'able, but not the best'}: {message}"
    if result.loading.seconds:
        evicts = ", which evicts another" if result.loading.eviction is not None else ""
        message += f", after about {result.loading.seconds:.0f} s to load its model{evicts}"
    code = CHOSEN if result is chosen else Code.NOT_CHOSEN
    return {"lane": lane.name, "code": code, "message": message, "predicted_speed": speed} | loaded
