"""A dry run of admission, with each lane's verdict."""

from typing import Any

from gateway.core.lane import Lane
from gateway.core.queue import Queue
from gateway.core.ranking import finish
from gateway.core.route import Route
from gateway.core.rules import Offer, consider, unable
from gateway.core.waiter import Waiter
from gateway.domain import Code, Demand, Reason, Refusal

CHOSEN = "chosen"


def explain(queue: Queue, route: Route, demand: Demand, now: float) -> dict[str, Any]:
    waiter = queue.waiter_for(demand, now)
    decision = queue.decide(waiter, now)
    outcome = decision.verdict or decision.after_pauses
    chosen = outcome if isinstance(outcome, Offer) else None
    if chosen:
        below = (
            f", below the floor of {demand.floor:g} tok/s, which no lane reaches" if chosen.floor < demand.floor else ""
        )
        pauses = f", pausing {len(chosen.victims)} of the requests there" if chosen.victims else ""
        verdict, message = "start", f"It would start now on {chosen.lane.name}{below}{pauses}."
    elif isinstance(outcome, Refusal):
        verdict, message = "refuse", f"It would be refused with {outcome.status} {outcome.code}: {outcome.message}"
    else:
        limit = waiter.key_limit
        verdict, message = (
            "wait",
            f"It would wait, for {route.settings.max_wait:g} s at most" + (f": {limit.message}." if limit else "."),
        )
    estimating = chosen.lane if chosen else next(iter(route.all_lanes), None)
    return {
        "route": route.name,
        "floor": demand.floor,
        "prompt_tokens": estimating.prompt_tokens(demand) if estimating else None,
        "outcome": verdict,
        "lane": chosen.lane.name if chosen else None,
        "message": message,
        "predicted_start": queue.predicted_start(waiter, chosen, now),
        "start_within": demand.start_within,
        "pauses": len(chosen.victims) if chosen else 0,
        "lanes": [_verdict(lane, route, waiter, chosen, now) for lane in route.all_lanes],
        "parts": [],
    }


def _verdict(lane: Lane, route: Route, waiter: Waiter, chosen: Offer | None, now: float) -> dict[str, Any]:
    demand = waiter.demand
    result: Offer | Reason | None = chosen if chosen and chosen.lane is lane else waiter.reasons.get(lane.name)
    result = result or unable(lane, demand, demand.floor, now) or consider(lane, demand, demand.floor, now)
    if isinstance(result, Reason):
        return {"lane": lane.name, "code": result.code, "message": result.message, "predicted_speed": None}
    speed = result.speed
    message = (
        f"{speed:.1f} tok/s, done in about {finish(result, demand):.1f} s" if speed else "its speed is not known yet"
    )
    if result is not chosen:
        spare = lane not in route.members and not (chosen and chosen.lane not in route.members)
        message = f"{'a fallback, which is not needed' if spare else 'able, but not the first to finish'}: {message}"
    code = CHOSEN if result is chosen else Code.NOT_CHOSEN
    return {"lane": lane.name, "code": code, "message": message, "predicted_speed": speed}
