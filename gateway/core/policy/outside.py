"""Outside work obeys no queue, so a request waits for it only for a while, and then takes its chance beside it."""

from collections.abc import Container

from gateway.core.fleet.lease import Lease
from gateway.core.fleet.route import Route
from gateway.core.model.timeline import Timeline
from gateway.core.policy import repair, tuning
from gateway.core.policy.options import Newcomer, Option, earliest
from gateway.domain import Demand, Priority


def despite(blocked: Option, route: Route, now: float, leaving: Container[Lease]) -> Option:
    """The option of starting with no floor, or in the engine's own queue, once that is due. Until then, `blocked`."""
    newcomer, lane, waiter = blocked.newcomer, blocked.lane, blocked.newcomer.waiter
    busy_since = [each.outside.since for each in lane.around if each.outside.streams]
    if not busy_since or waiter.demand.synthetic or (newcomer.floor and not route.serves_below_floor(waiter.demand)):
        return blocked
    if (due_in := min(waiter.waiting_since, *busy_since) + _patience(newcomer, route) - now) > 0:
        return _looked_at_again(blocked, due_in)
    leases = [lease for each in lane.around for lease in each.leases]
    without_outside = Timeline(lane, now, [lease for lease in leases if lease.is_outside])
    has_floors = any(lease.state.floor for lease in leases)
    if has_floors and earliest(newcomer, without_outside, only_now=True).obstacle:
        return blocked  # by our own streams, which are worth waiting for
    floorless = newcomer._replace(floor=0)
    option = repair.best_option(floorless, now, leaving)
    if not option.obstacle:
        return option
    if not all(lease.is_outside for lease in leases):
        # A slot that one of ours frees may go to the engine's queue, so waiting here alone would leave us one slot.
        if has_floors or waiter.demand.priority is Priority.LOW:
            return blocked
        if (due_in := waiter.waiting_since + _longest_wait(waiter.demand) - now) > 0:
            return _looked_at_again(blocked, due_in)
    queued = earliest(floorless, without_outside, only_now=True)
    if queued.obstacle:
        return blocked
    return queued._replace(first_token=max(queued.first_token, option.first_token), step=option.step)


def _looked_at_again(blocked: Option, within: float) -> Option:
    assert blocked.obstacle
    retry_in = min(within, blocked.obstacle.retry_in or within)
    return blocked._replace(obstacle=blocked.obstacle._replace(retry_in=retry_in))


def _patience(newcomer: Newcomer, route: Route) -> float:
    """Seconds. With no floor to keep and no other lane to hope for, waiting would gain nothing."""
    return _longest_wait(newcomer.waiter.demand) if newcomer.floor or len(route.lanes) != 1 else 0


def _longest_wait(demand: Demand) -> float:
    return min(tuning.OUTSIDE_PATIENCE, demand.max_wait / 2, (demand.start_within or demand.max_wait) / 2)
