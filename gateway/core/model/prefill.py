"""What a prompt's prefill would take on a lane, how soon it could be stopped, and what a preempted request keeps."""

import math

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease, Prefill
from gateway.core.messages import Grant
from gateway.core.model import reuse
from gateway.core.model.cache import LEAST_MISS, NEAR_CHECKPOINT
from gateway.core.model.prefixes import BLOCK
from gateway.domain import SOUND, SOUND_TOKENS, Api, Demand, Priority, Resume, Way

SHORT_PROMPT = 64  # tokens; prefilled too quickly to matter, at any speed
SLICE_SECONDS = 1.0
LONG_STEP = 1.5  # seconds; an engine that stops sooner than this needs no slices
# Slices end on multiples of this. Attention works in tiles, and on a CPU llama.cpp took ten times as long over a part.
TILE = 64  # tokens
FIRST_SLICE = 128  # tokens, while the lane's speed is unknown
UNMEASURED_SOUND = 0.25  # seconds that a second of sound is taken to hold the hardware, until that is measured
REWINDS = 0.97  # a lane that reuses less of a prefix than this at a fork has a model that cannot rewind


def plan_prefill(lane: Lane, demand: Demand, cached: int | None = None) -> tuple[Prefill, float | None]:
    """Also returns the seconds to its first token on idle hardware, or None if the lane's speed is unknown.

    `cached` is in bytes, for a time other than now.
    """
    if demand.api in SOUND:
        return _plan_sound(lane, demand)
    profile, resume = lane.profile, demand.resume
    tokens = (resume.sliced_prompt if resume and resume.lane == lane.id else 0) or lane.prompt_tokens(demand)
    uncached = max(tokens - cached_tokens(lane, demand, tokens, cached), 1)
    seconds = profile.prefill_seconds(uncached)
    if seconds is not None and resume and resume.lane == lane.id and resume.slice_tokens:
        seconds = max(seconds, uncached * SLICE_SECONDS / resume.slice_tokens)  # as slow as its last slices
    whole = max((seconds if uncached == tokens else profile.prefill_seconds(tokens)) or 0, seconds or 0)
    step = whole * min(lane.server.engine.read_step / max(tokens, 1), 1)
    too_long = uncached > 2 * FIRST_SLICE if seconds is None else min(step, seconds) > LONG_STEP
    slice_tokens = 0
    if too_long and _can_slice(lane, demand) and _others_may_be_urgent(lane, demand):
        step, slice_tokens = SLICE_SECONDS, _first_slice(lane, demand, tokens)
    factor = profile.stall_factor
    return Prefill(tokens, uncached, (seconds or 0) * factor, whole * factor, step * factor, slice_tokens), seconds


def _plan_sound(lane: Lane, demand: Demand) -> tuple[Prefill, float | None]:
    """It is taken to freeze its neighbours for all of its time, and nothing of it is cached."""
    tokens = demand.prompt.fixed
    seconds = lane.profile.sound.seconds(demand.api, tokens)
    stall = UNMEASURED_SOUND * tokens / SOUND_TOKENS if seconds is None else seconds
    return Prefill(tokens, tokens, stall, stall, stall * min(lane.server.engine.read_step / tokens, 1)), seconds


def cached_tokens(lane: Lane, demand: Demand, tokens: int, cached: int | None) -> int:
    known = tokens * (reuse.cached_bytes(lane, demand) if cached is None else cached) / max(demand.prompt.length, 1)
    if demand.resume and lane.cache.has_paused(demand.id) and not reuse.must_skip_cache(lane, demand):
        known = max(known, min(demand.resume.read, tokens) * (1 - lane.cache.loss))
    return math.ceil(known)


def slice_at(tokens_per_second: float) -> int:
    return max(round(tokens_per_second * SLICE_SECONDS / TILE), 1) * TILE


def _first_slice(lane: Lane, demand: Demand, prompt_tokens: int) -> int:
    """Tokens. Later ones go by the time that the one before took, as prefill slows down deep in a prompt."""
    if demand.resume and demand.resume.lane == lane.id and demand.resume.slice_tokens:
        return demand.resume.slice_tokens
    tokens = min(prompt_tokens, lane.server.engine.read_step)
    seconds = lane.profile.prefill_seconds(tokens)
    return slice_at(tokens / seconds) if seconds else FIRST_SLICE


def _can_slice(lane: Lane, demand: Demand) -> bool:
    return (lane.facts is None or lane.facts.slices) and _takes_prefixes(lane, demand)


def _takes_prefixes(lane: Lane, demand: Demand) -> bool:
    """A prefix is followed by a request that uses the cache, which must find no more of another group's than of it."""
    plain = demand.choices == 1 and demand.reuses_prefixes and not demand.synthetic
    if not (lane.server.engine.slices and demand.api in (Api.CHAT, Api.COMPLETIONS) and plain):
        return False
    return reuse.foreign_bytes(lane, demand) < BLOCK or not reuse.must_skip_cache(lane, demand)


def can_checkpoint(lane: Lane, demand: Demand) -> bool:
    """Whether the lane needs a checkpoint at a fork, and can be given one."""
    return _wants_checkpoint(lane, demand) and _takes_prefixes(lane, demand)


def _wants_checkpoint(lane: Lane, demand: Demand) -> bool:
    """A job does not wait to learn that a model cannot rewind, since every slot would read a document twice first."""
    return lane.cache.rewind < REWINDS or bool(demand.run and demand.run.followers)


def may_need_checkpoint(grant: Grant) -> bool:
    """It has a fork, or is long enough for followers that have not arrived yet."""
    has_much_to_read = grant.lease.state.prefill.uncached >= 2 * LEAST_MISS
    return can_checkpoint(grant.lane, grant.demand) and bool(
        has_much_to_read or checkpoint_at(grant, grant.lease.prompt_tokens)
    )


def checkpoint_at(grant: Grant, tokens: int) -> int:
    """The least of a prompt's tokens that lie before its fork, if that is to have a checkpoint. Usually none."""
    fork, checkpoint = grant.reuse.fork, grant.reuse.checkpoint
    if not fork or (checkpoint and 0 <= fork - checkpoint <= NEAR_CHECKPOINT):
        return 0
    if not _wants_checkpoint(grant.lane, grant.demand):
        return 0
    before = reuse.tokens_before(fork, (grant.demand.prompt.length, tokens))[0]
    return before if before >= LEAST_MISS else 0


def _others_may_be_urgent(lane: Lane, demand: Demand) -> bool:
    if demand.priority is Priority.LOW or demand.floor or demand.start_within:
        return True
    hardware = (lane, *lane.neighbours)
    return any(each.urgent or any(lease.state.floor for lease in each.leases) for each in hardware)


def work_lost(lease: Lease, now: float) -> float:
    """The seconds of work that would have to be done again, were the lease preempted now."""
    state = lease.state
    if lease.in_prefill(now):
        return max(state.prefill.whole_stall - lease.stall_left(now), 0) * lease.loss
    if state.way is Way.RESTART:
        return state.prefill.whole_stall * lease.loss + lease.tokens_at(now) * state.step
    return state.prefill.whole_stall * (1 + state.tokens / max(lease.prompt_tokens, 1)) * lease.loss


def share_prefilled(grant: Grant, now: float) -> float:
    """How much of its prompt the lane has: by its last slice, or else by the time that it has had."""
    lease, prefill, resume = grant.lease, grant.lease.state.prefill, grant.demand.resume
    planned = 1 - prefill.uncached / max(prefill.tokens, 1)
    if prefill.slice_tokens or not prefill.whole_stall:
        return planned
    by_time = max(1 - lease.stall_left(now) / prefill.whole_stall, 0)
    # An overdue prefill has probably missed the cache. One that has only just decoded there is more likely slow, and a
    # slice from further back would cut its cache short.
    return max(by_time, planned) if resume and resume.was_decoding else by_time


def resume_after(grant: Grant, now: float, restarts: bool = False) -> Resume:
    """What a request that is preempted now takes to its next attempt. One that `restarts` keeps none of its answer."""
    lease, progress, earlier = grant.lease, grant.progress, grant.demand.resume
    before = earlier or Resume(lease.lane, now)
    written = 0 if restarts else round(progress.tokens)
    share = 1 if progress.events else share_prefilled(grant, now)
    read = round(lease.prompt_tokens * share) + written
    was_counted = grant.reuse.first_slice or (before.sliced_prompt and before.lane == lease.lane)
    kept = Resume(
        lane=lease.lane,
        paused_at=now,
        read=read,
        slice_tokens=lease.state.prefill.slice_tokens,
        sliced_prompt=0 if progress.events or not was_counted else lease.prompt_tokens,
        waited=earlier.waited + lease.admitted_at - earlier.paused_at if earlier else 0,
        wasted=before.wasted + lease.loss * read / max(lease.prompt_tokens + written, 1),
        restarts=before.restarts + restarts,
        asked_floor=lease.asked_floor,
    )
    if restarts:
        return kept
    return kept._replace(
        had_floor=bool(lease.state.floor),
        was_decoding=bool(progress.events),
        first_at=progress.first_at if before.first_at is None and progress.events else before.first_at,
        written=before.written + written,
        checked=lease.lane if progress.events else before.checked,
    )
