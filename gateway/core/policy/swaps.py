"""Waiters are served by model: one that would evict a model lets that model's requests go first, for a bounded time.

In order of arrival, twelve requests that alternate between two models take eleven loads, and this way one.
"""

import math

from gateway.core.fleet.lane import Lane
from gateway.core.model import loading
from gateway.core.policy import tuning
from gateway.core.policy.options import Option
from gateway.core.policy.order import Lines, Waiter
from gateway.domain import Code, Reason, State


def deferral(option: Option, lines: Lines, now: float) -> Reason | None:
    """Why the option is put off, if it is. Its waiter reserves nothing meanwhile, or it would keep the others out."""
    if option.loading.eviction is None or (seconds := _patient_until(option, now) - now) <= 0:
        return None
    lane, waiter = option.lane, option.newcomer.waiter
    if loading.would_reload(lane, waiter.demand, now):
        wanted = "the `num_ctx` that is loaded" if _is_wanted(lane, waiter, lines) else None
    else:
        resident = (each for each in lane.siblings if each.state is State.UP and loading.is_resident(each, now))
        at_risk = (each for each in resident if option.obstacle or all(n in option.victims for n in each.leases))
        wanted = next((f"{each.model}, which is loaded," for each in at_risk if _is_wanted(each, waiter, lines)), None)
    message = f"requests for {wanted} go first for {seconds:.0f} s at most"
    return Reason(Code.RESIDENCY, lane.name, message, seconds) if wanted else None


def _is_wanted(lane: Lane, rival: Waiter, lines: Lines) -> bool:
    """Whether work that is at least as urgent runs on the lane as it is loaded, or waits for it."""
    priority, context = rival.demand.priority, loading.context_in_force(lane)
    if any(lease.priority >= priority for lease in lane.leases):
        return True
    firsts = (line[0] for line in lines.of(lane.member_of) if not line[0].key_limit)
    others = (each.demand for each in firsts if each.demand.route != rival.demand.route or each.line != rival.line)
    return any(other.priority >= priority and lane.context_for(other) == context for other in others)


def _patient_until(option: Option, now: float) -> float:
    waiter = option.newcomer.waiter
    demand = waiter.demand
    # Counted from the last load too, or a long queue would have every waiter out of patience, and swap for each.
    until = max(demand.arrived, option.lane.server.residency.swapped_at) + tuning.SWAP_PATIENCE
    if demand.max_wait < math.inf:
        until = min(until, demand.deadline - demand.max_wait / 2)
    needs = option.loading.seconds + (option.newcomer.prefill_seconds or 0)
    can_start_in_time = now + needs <= waiter.start_by
    return min(until, waiter.start_by - needs - tuning.SWAP_MARGIN) if can_start_in_time else until
