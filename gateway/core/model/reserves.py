"""A stream's reserve: the seconds that it can stand still and still keep its floor."""

import math

from gateway.core.fleet.lease import Lease
from gateway.domain import FLOOR_TOKENS, Demand

FLOOR_MARGIN = 1.03  # reserves are reckoned against a slightly higher floor, for jitter on the way to the client


def reserve(lease: Lease, step: float, now: float, later: float = 0, decoded: float = 0) -> float:
    """Its reserve `later` seconds from now, if it has `decoded` so many more tokens by then.

    `step` is its seconds per token. The result holds even if the reply ends as early as a floor can apply. Each
    admission asks this of every stream, so it makes as few calls as it can.
    """
    state = lease.state
    pace, first_at = _pace(state.floor, step), state.first_at
    tokens = state.tokens if state.watched else lease.tokens_at(now)
    tokens = (tokens if tokens > 1 else 1) + decoded
    if lease.resume_by is not None:  # the client's clock has run since an earlier attempt's first token
        return lease.resume_by + (tokens - 1) * pace - (now + later)
    if first_at is None:
        first_at = now + lease.stall_left(now)
    credit = _tokens_to_come(lease.max_tokens, tokens) * (pace - step)
    elapsed = now + later - first_at
    return (tokens - 1) * pace - (elapsed if elapsed > 0 else 0) + credit


def seconds_to_earn(lease: Lease, seconds: float, step: float, tokens: float) -> float:
    """How long a stream that has so many `tokens` must decode to add `seconds` to its reserve."""
    gain = _pace(lease.state.floor, step) - step  # for each token
    credited = 0 if lease.resume_by is not None else _tokens_to_come(lease.max_tokens, max(tokens, 1))
    return (credited + seconds / gain) * step if gain > 0 else math.inf


def first_reserve(demand: Demand, floor: float, step: float) -> float:
    """What a new answer has at its first token."""
    return _tokens_to_come(demand.max_tokens, 1) * max(_pace(floor, step) - step, 0)


def resume_by(demand: Demand) -> float | None:
    """When the reserve of a preempted answer runs out, if it has one."""
    resume = demand.resume
    if not (demand.floor and resume and resume.had_floor and resume.first_at is not None):
        return None
    return resume.first_at + resume.written / (demand.floor * FLOOR_MARGIN)


def _pace(floor: float, step: float) -> float:
    """The seconds that each token earns. The margin is given up on a lane that only just reaches the floor."""
    with_margin = 1 / (floor * FLOOR_MARGIN)
    return with_margin if step <= with_margin else min(step, 1 / floor)


def _tokens_to_come(max_tokens: int | None, tokens: float) -> float:
    shortest = max_tokens if max_tokens and max_tokens < FLOOR_TOKENS else FLOOR_TOKENS
    return shortest - tokens if tokens < shortest else 0
