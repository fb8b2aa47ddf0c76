"""When a request that has to wait is likely to get its first token."""

from collections.abc import Iterable, Sequence

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.core.model import loading, prefill
from gateway.core.policy import ranking
from gateway.core.policy.waiter import Waiter
from gateway.domain import Demand

LEAST_LEFT = 16  # tokens that a stream is still expected to write, however long it has run


def read_seconds(lane: Lane, demand: Demand) -> float:
    tokens = lane.prompt_tokens(demand)
    return lane.profile.prefill_seconds(tokens - prefill.cached_tokens(lane, demand, tokens)) or 0


def earliest_start(lanes: Iterable[Lane], demand: Demand, now: float) -> float:
    """Seconds from now, if it had the best of these lanes to itself."""
    return min((_load_seconds(lane, now) + read_seconds(lane, demand) for lane in lanes), default=0)


def likely_start(route: Route, lanes: Sequence[Lane], demand: Demand, ahead: Iterable[Waiter], now: float) -> float:
    """Seconds from now: until the first place comes free, the work of the waiters `ahead`, and its own prefill."""
    first = min(lanes, key=lambda lane: _until_room(route, lane, now) + read_seconds(lane, demand))
    streams, step = max(len(first.leases), 1), ranking.likely_step(first, now)
    work = sum(
        read_seconds(first, each.demand) + _reply(route, each.demand.max_tokens) * step / streams for each in ahead
    )
    return _until_room(route, first, now) + work / len(lanes) + read_seconds(first, demand)


def _until_room(route: Route, lane: Lane, now: float) -> float:
    leases = [lease for each in lane.around for lease in each.leases]
    left = (max(_reply(route, lease.max_tokens) - lease.tokens_at(now), LEAST_LEFT) for lease in leases)
    writing = min(left, default=0) * ranking.likely_step(lane, now)
    return sum(lease.stall_left(now) for lease in leases) + writing + _load_seconds(lane, now)


def _load_seconds(lane: Lane, now: float) -> float:
    return 0 if not lane.facts or loading.is_resident(lane, now) else lane.server.residency.load_seconds(lane.facts)


def _reply(route: Route, max_tokens: int | None) -> float:
    """Clients set limits far above what is written, so the route's own replies count for more."""
    if route.usual_reply is None:
        return ranking.reply_length(max_tokens)
    return route.usual_reply if max_tokens is None else min(max_tokens, route.usual_reply)
