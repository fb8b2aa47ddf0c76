"""Waiters are served by model: one that would evict a model lets that model's requests go first, for a bounded time."""

from gateway.core import forecast, loading
from gateway.core.lane import Lane
from gateway.core.lines import Lines
from gateway.core.rules import Offer
from gateway.core.waiter import Waiter
from gateway.domain import Code, Reason, State

LONGEST_PATIENCE = 30  # seconds, from a waiter's arrival or the server's last load, whichever is later
START_MARGIN = 2  # seconds, for the running answers to end


def defer(lane: Lane, verdict: Offer | Reason, waiter: Waiter, lines: Lines, now: float) -> Reason | None:
    """A waiter that defers holds nothing meanwhile, or it would keep those requests out."""
    if not (at_risk := _could_be_evicted(lane, verdict, now)):
        return None
    if (seconds := _patient_until(lane, waiter, now) - now) <= 0:
        return None
    priority = waiter.demand.priority
    for sibling in at_risk:
        running = any(lease.priority >= priority for lease in sibling.leases)
        other_routes = (name for name in sibling.routes if name != waiter.demand.route)
        if running or lines.has_waiter(other_routes, priority):
            message = f"requests for {sibling.model}, which is loaded, go first for {seconds:.0f} s at most"
            return Reason(Code.RESIDENCY, lane.name, message, seconds)
    return None


def _could_be_evicted(lane: Lane, verdict: Offer | Reason, now: float) -> list[Lane]:
    if isinstance(verdict, Reason):
        siblings = lane.siblings if verdict.code is Code.RESIDENCY else ()
    elif verdict.loading.eviction is None:
        siblings = ()
    else:
        siblings = tuple(each for each in lane.siblings if all(lease in verdict.victims for lease in each.leases))
    return [each for each in siblings if each.state is State.UP and loading.is_resident(each, now)]


def _patient_until(lane: Lane, waiter: Waiter, now: float) -> float:
    demand, residency = waiter.demand, lane.server.residency
    # Counted from the last load too, or a long queue would have every waiter out of patience, and swap for each.
    until = max(demand.arrived, residency.swapped_at) + LONGEST_PATIENCE
    if demand.max_wait < float("inf"):
        until = min(until, demand.deadline - demand.max_wait / 2)
    needs = forecast.earliest_start([lane], demand, now)
    can_start_in_time = now + needs <= waiter.start_by
    return min(until, waiter.start_by - needs - START_MARGIN) if can_start_in_time else until
