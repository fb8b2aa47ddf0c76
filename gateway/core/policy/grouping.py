"""Waiters are served by model: one that would evict a model lets that model's requests go first, for a bounded time."""

from gateway.core.fleet.lane import Lane
from gateway.core.model import loading
from gateway.core.policy import forecast
from gateway.core.policy.lines import Lines
from gateway.core.policy.rules import Offer
from gateway.core.policy.waiter import Waiter
from gateway.domain import Code, Demand, Reason, State

LONGEST_PATIENCE = 30  # seconds, from a waiter's arrival or the server's last load, whichever is later
START_MARGIN = 2  # seconds, for the running answers to end


def defer(lane: Lane, verdict: Offer | Reason, waiter: Waiter, lines: Lines, now: float) -> Reason | None:
    """A waiter that defers holds nothing meanwhile, or it would keep those requests out."""
    swaps = verdict.code is Code.RESIDENCY if isinstance(verdict, Reason) else verdict.loading.eviction is not None
    if not swaps or (seconds := _patient_until(lane, waiter, now) - now) <= 0:
        return None
    demand, victims = waiter.demand, () if isinstance(verdict, Reason) else verdict.victims
    if loading.would_reload(lane, demand, now):
        in_force = loading.context_in_force(lane)
        others = lines.waiting(lane.routes, demand.priority)
        if _is_running(lane, demand) or any(lane.context_for(other) == in_force for other in others):
            message = f"requests for the `num_ctx` that is loaded go first for {seconds:.0f} s at most"
            return Reason(Code.RESIDENCY, lane.name, message, seconds)
        return None
    for sibling in lane.siblings:
        at_risk = isinstance(verdict, Reason) or all(lease in victims for lease in sibling.leases)
        if not (at_risk and sibling.state is State.UP and loading.is_resident(sibling, now)):
            continue
        other_routes = (name for name in sibling.routes if name != demand.route)
        if _is_running(sibling, demand) or lines.waiting(other_routes, demand.priority):
            message = f"requests for {sibling.model}, which is loaded, go first for {seconds:.0f} s at most"
            return Reason(Code.RESIDENCY, lane.name, message, seconds)
    return None


def _is_running(lane: Lane, demand: Demand) -> bool:
    """With work that is at least as urgent."""
    return any(lease.priority >= demand.priority for lease in lane.leases)


def _patient_until(lane: Lane, waiter: Waiter, now: float) -> float:
    demand, residency = waiter.demand, lane.server.residency
    # Counted from the last load too, or a long queue would have every waiter out of patience, and swap for each.
    until = max(demand.arrived, residency.swapped_at) + LONGEST_PATIENCE
    if demand.max_wait < float("inf"):
        until = min(until, demand.deadline - demand.max_wait / 2)
    needs = forecast.earliest_start([lane], demand, now)
    can_start_in_time = now + needs <= waiter.start_by
    return min(until, waiter.start_by - needs - START_MARGIN) if can_start_in_time else until
