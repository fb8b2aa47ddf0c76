"""What reading a prompt would take on a lane, and how soon that could be stopped."""

import math
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.domain import Api, Demand, Feature, Priority

SLICE_SECONDS = 1.0
LONG_STEP = 1.5  # seconds; an engine that stops sooner than this needs no slices
# Slices end on multiples of this. Attention works in tiles, and on a CPU llama.cpp read a part of one ten times slower.
TILE = 64  # tokens
FIRST_SLICE = 128  # tokens, while the lane's speed is unknown
CHEAP_LOSS = 0.3  # a read is stopped and taken up at will only where a pause loses less than this share of it
MOST_WASTE = 2  # prompts' worth of reading that a request may lose to pauses, so that it is never paused in circles
MEDIA = frozenset({Feature.IMAGES, Feature.AUDIO})


class Read(NamedTuple):
    tokens: int
    uncached: int
    seconds: float | None  # for the uncached part; None if the lane's speed is unknown
    stall: float  # seconds for which that freezes other streams
    whole_stall: float  # the same, if the cache should miss
    step: float  # the same, for the part that cannot be stopped once it has begun
    sliced: bool
    resumable: bool  # it can be paused and taken up again at little cost


def plan_read(lane: Lane, demand: Demand, tokens: int, now: float) -> Read:
    uncached = max(tokens - cached_tokens(lane, demand, tokens), 1)
    seconds, factor = lane.profile.prefill_seconds(uncached), lane.profile.stall_factor
    if seconds is not None and (resume := demand.resume) and resume.lane == lane.id and resume.slice_tokens:
        seconds = max(seconds, uncached * SLICE_SECONDS / resume.slice_tokens)  # as slow as its last slices
    whole = (seconds if uncached == tokens else lane.profile.prefill_seconds(tokens)) or 0
    whole = max(whole, seconds or 0)
    step = whole * min(lane.server.engine.read_step / max(tokens, 1), 1)
    too_long = uncached > 2 * FIRST_SLICE if seconds is None else min(step, seconds) > LONG_STEP
    sliced = too_long and _can_slice(lane, demand) and _others_may_be_urgent(lane, demand)
    resumable = (
        demand.writes and not is_left_alone(demand, now) and lane.cache.loss < CHEAP_LOSS and not demand.synthetic
    )
    step = SLICE_SECONDS if sliced else step
    return Read(tokens, uncached, seconds, (seconds or 0) * factor, whole * factor, step * factor, sliced, resumable)


def cached_tokens(lane: Lane, demand: Demand, tokens: int) -> int:
    known = tokens * lane.cache.share_of(demand.prompt)
    if demand.resume and demand.resume.lane == lane.id:
        known = max(known, min(demand.resume.read, tokens) * (1 - lane.cache.loss))
    return math.ceil(known)


def first_slice(lane: Lane, demand: Demand, prompt_tokens: int) -> int:
    """Tokens. Later ones go by the time that the one before took, as reading slows down deep in a prompt."""
    if demand.resume and demand.resume.lane == lane.id and demand.resume.slice_tokens:
        return demand.resume.slice_tokens
    tokens = min(prompt_tokens, lane.server.engine.read_step)
    seconds = lane.profile.prefill_seconds(tokens)
    return slice_at(tokens / seconds) if seconds else FIRST_SLICE


def slice_at(tokens_per_second: float) -> int:
    return max(round(tokens_per_second * SLICE_SECONDS / TILE), 1) * TILE


def is_left_alone(demand: Demand, now: float) -> bool:
    """Whether it has been paused for as long, or at as high a price, as any request may be."""
    resume = demand.resume
    return resume is not None and (now >= demand.deadline or resume.wasted >= MOST_WASTE)


def _can_slice(lane: Lane, demand: Demand) -> bool:
    plain = demand.choices == 1 and MEDIA.isdisjoint(demand.needs) and not demand.synthetic
    able = lane.server.engine.slices and (lane.facts is None or lane.facts.slices)
    return able and demand.api in (Api.CHAT, Api.COMPLETIONS) and plain and demand.uses_cache


def _others_may_be_urgent(lane: Lane, demand: Demand) -> bool:
    if demand.priority is Priority.LOW or demand.floor or demand.start_within:
        return True
    return any(each.urgent or any(lease.floor for lease in each.leases) for each in (lane, *lane.neighbours))
