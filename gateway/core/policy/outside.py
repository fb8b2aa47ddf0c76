"""Outside work obeys no queue, so a request waits for it only for a while, and then takes its chance beside it."""

from collections.abc import Container

from gateway.core.fleet.lease import Lease
from gateway.core.fleet.route import Route
from gateway.core.model.timeline import Timeline
from gateway.core.policy import repair, tuning
from gateway.core.policy.options import Newcomer, Option, earliest


def despite(blocked: Option, route: Route, now: float, leaving: Container[Lease]) -> Option:
    """The option of starting with no floor, or in the engine's own queue, once that is due. Until then, `blocked`."""
    newcomer, lane, waiter = blocked.newcomer, blocked.lane, blocked.newcomer.waiter
    busy_since = [each.outside.since for each in lane.around if each.outside.streams]
    if not busy_since or waiter.demand.synthetic or (newcomer.floor and not route.serves_below_floor(waiter.demand)):
        return blocked
    assert blocked.obstacle
    if (due_in := min(waiter.waiting_since, *busy_since) + _patience(newcomer, route) - now) > 0:
        retry_in = min(due_in, blocked.obstacle.retry_in or due_in)
        return blocked._replace(obstacle=blocked.obstacle._replace(retry_in=retry_in))
    leases = [lease for each in lane.around for lease in each.leases]
    without_outside = Timeline(lane, now, [lease for lease in leases if lease.is_outside])
    if any(lease.state.floor for lease in leases) and earliest(newcomer, without_outside, only_now=True).obstacle:
        return blocked  # by our own streams, which are worth waiting for
    floorless = newcomer._replace(floor=0)
    option = repair.best_option(floorless, now, leaving)
    if option.obstacle and all(lease.is_outside for lease in leases):
        queued = earliest(floorless, without_outside, only_now=True)
        option = queued._replace(first_token=max(queued.first_token, option.first_token), step=option.step)
    return blocked if option.obstacle else option


def _patience(newcomer: Newcomer, route: Route) -> float:
    """Seconds. With no floor to keep and no other lane to hope for, waiting would gain nothing."""
    demand = newcomer.waiter.demand
    if not newcomer.floor and len(route.lanes) == 1:
        return 0
    return min(tuning.OUTSIDE_PATIENCE, demand.max_wait / 2, (demand.start_within or demand.max_wait) / 2)
