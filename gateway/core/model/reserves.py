"""A stream's reserve: the seconds that it can stand still and still keep its floor."""

from gateway.domain import FLOOR_TOKENS, Demand, Lease

FLOOR_MARGIN = 1.03  # reserves are reckoned against a slightly higher floor, for jitter on the way to the client
DEFENCE_MARGIN = 0.3  # seconds to notice that a reserve is running out, and for a pause to reach the engine
SPARE = 1.0  # seconds of a reserve that less urgent work may not spend
HORIZON = 256  # tokens that a stream with no limit is expected to write still, when its floor is judged lost


def reserve(lease: Lease, step: float, now: float) -> float:
    """It holds even if the reply ends as early as a floor can apply. `step` is its seconds per token."""
    # What each token earns: the margin is given up on a lane that only just reaches the floor.
    pace = 1 / (lease.floor * FLOOR_MARGIN)
    if step > pace:
        pace = min(step, 1 / lease.floor)
    if lease.carried is not None:  # the client's clock has run since an earlier attempt's first token
        tokens = 1 if lease.first_at is None else lease.tokens_at(now)
        return lease.carried + (tokens - 1) * pace - (now - lease.admitted_at)
    if lease.first_at is None:
        return _tokens_to_come(lease.max_tokens, 1) * (pace - step)
    tokens, elapsed = lease.tokens_at(now), now - lease.first_at
    return (tokens - 1) * pace - max(elapsed, 0) + _tokens_to_come(lease.max_tokens, tokens) * (pace - step)


def carried_reserve(demand: Demand, now: float) -> float | None:
    """What is left of the reserve of an answer that has been paused."""
    resume = demand.resume
    if not (demand.floor and resume and resume.first_at is not None):
        return None
    return resume.first_at + resume.written / (demand.floor * FLOOR_MARGIN) - now


def first_reserve(demand: Demand, floor: float, step: float, now: float) -> float:
    """What a request would have at its first token."""
    if (carried := carried_reserve(demand, now)) is not None:
        return max(carried, 0)
    return _tokens_to_come(demand.max_tokens, 1) * max(1 / (floor * FLOOR_MARGIN) - step, 0)


def is_lost(lease: Lease, reserve_left: float, fastest_step: float, now: float) -> bool:
    """Whether it could not make up its delay even with the hardware to itself."""
    to_write = HORIZON if lease.max_tokens is None else min(lease.max_tokens - lease.tokens_at(now), HORIZON)
    return reserve_left + max(to_write, 0) * max(1 / lease.floor - fastest_step, 0) < -SPARE


def _tokens_to_come(max_tokens: int | None, tokens: float) -> float:
    shortest = max_tokens if max_tokens and max_tokens < FLOOR_TOKENS else FLOOR_TOKENS
    return shortest - tokens if tokens < shortest else 0
