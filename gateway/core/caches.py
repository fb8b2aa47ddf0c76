"""Keeps the lanes' caches in step with the leases that begin and end. It alone changes a cache, or a `Reuse`."""

from collections.abc import Iterable

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.messages import Dropped, Grant, Outcome, Paused
from gateway.core.model import prefill, prefixes, reuse
from gateway.core.model.cache import LEAST_MISS
from gateway.core.model.reuse import Endings, Reuse
from gateway.core.policy import spells
from gateway.domain import CacheChange, CachedPrompt, Demand, Lesson

LONG_ENOUGH = 0.5  # seconds of prefill, for the time to a first token to tell a hit from a miss


class Caches:
    def __init__(self) -> None:
        self._endings = Endings()
        self._warm_since: dict[Lease, float] = {}  # of the conversations that this replica's leases are turns of

    def expect(self, lane: Lane, demand: Demand, lease: Lease, others: Iterable[Lane]) -> Reuse:
        """Before its lease begins. `others` are the lanes that it might have had."""
        cache, tokens, skips = lane.cache, lease.prompt_tokens, reuse.must_skip_cache(lane, demand)
        expected = Reuse(tokens, lease.state.prefill.cached, skips_cache=skips)
        expected.among_others = lane.server.engine.skips_cache and cache.has_other_groups(demand.cache_group)
        expected.resumes = cache.has_paused(demand.id) and not skips
        held, known, foreign = cache.look_up(demand)
        if held.entry and not skips:
            left = held.entry.prompt  # a later turn may hold its answer too
            expected.at_most = reuse.tokens_before(held.length, left.size)[1] if held.is_fork else left.tokens
            expected.checkpoint = left.checkpoint if left.checkpoint <= held.length else 0
        if not demand.reuses_prefixes:
            return expected
        if known.entry and not skips:
            expected.known, expected.depth = known, cache.depth_of(known.entry)
            expected.fork = known.length if known.is_fork else 0
        if demand.run and demand.run.followers and known.length <= demand.run.fork < demand.prompt.length:
            expected.fork = demand.run.fork
        if tokens >= LEAST_MISS and demand.prompt.blocks and not demand.resume:
            match, cause = reuse.longest_known(lane, demand, others)
            expected.changed = self._endings.changed(demand, match, tokens)
            if not (skips and foreign >= match.length):  # or it is read again to keep groups apart
                expected.lost = reuse.Miss(cause, round(tokens * match.length / demand.prompt.length))
        return expected

    def begin(self, grant: Grant, now: float) -> CacheChange:
        lane, lease, demand = grant.lane, grant.lease, grant.demand
        if (warm_since := spells.warm_since(lane, demand, now)) is not None:
            self._warm_since[lease] = warm_since
        prompt = _as_cached(grant, demand.prompt.blocks, lease.prompt_tokens, lease.prompt_tokens, demand.id)
        change = CacheChange(
            lane.id,
            lease.name,
            prompt,
            warm_for=None if warm_since is None else now - warm_since,
            idle_slots=lane.slots - len(lane.leases),
            endings=tuple(ending.name for ending in demand.prompt.endings),
        )
        self.apply(lane, change, now)
        return change

    def end(self, grant: Grant, outcome: Outcome, now: float) -> CacheChange:
        lease, usage, blocks = grant.lease, outcome.usage, grant.demand.prompt.blocks
        size = usage.prompt or lease.prompt_tokens
        if grant.progress.events or usage.prompt:
            tokens = size + (usage.completion or round(grant.progress.tokens))
        else:
            has_run = isinstance(outcome, Paused) or (isinstance(outcome, Dropped) and outcome.sent)
            share = prefill.share_prefilled(grant, now) if has_run else lease.state.prefill.cached / max(size, 1)
            blocks, tokens = prefixes.within(blocks, share * grant.demand.prompt.length), round(share * size)
            tokens = max(tokens, isinstance(outcome, Paused))
        prompt = _as_cached(grant, blocks, tokens, size, grant.demand.id if isinstance(outcome, Paused) else "")
        warm_since = self._warm_since.pop(lease, None)
        warm_for = None if warm_since is None else now - warm_since
        change = CacheChange(lease.lane, lease.name, prompt, warm_for, lesson=_learn(grant, grant.reuse.found(usage)))
        self.apply(grant.lane, change, now)
        return change

    def apply(self, lane: Lane, change: CacheChange, now: float) -> None:
        lane.cache.apply(change, now)
        self._endings.note(change.prompt.group, change.endings)

    def note_slice(self, grant: Grant, done: int, total: int, read: int) -> None:
        if grant.reuse.found_by_slice is None:
            grant.reuse.found_by_slice, grant.reuse.first_slice = max(done - read, 0), done
        most = reuse.tokens_before(grant.reuse.fork, (grant.demand.prompt.length, total))[1]
        if 0 < prefill.checkpoint_at(grant, total) <= done <= most:
            grant.reuse.checkpoint = grant.reuse.fork

    def note_follower(self, leader: Grant, length: int) -> None:
        """A waiter shares so many bytes with it. A checkpoint before what it has cached would cut that."""
        if leader.reuse.known.length <= length < leader.demand.prompt.length:
            leader.reuse.fork = max(leader.reuse.fork, length)


def _as_cached(grant: Grant, blocks: bytes, tokens: int, prompt_tokens: int, request: str) -> CachedPrompt:
    demand = grant.demand
    size = demand.prompt.length, prompt_tokens
    return CachedPrompt(blocks, demand.cache_group, tokens, size, grant.reuse.checkpoint, request, demand.priority)


def _learn(grant: Grant, found: int | None) -> Lesson | None:
    """A resume on the same lane shows what a preemption loses, and any other attempt what the cache holds."""
    lease, planned, resume, cache = grant.lease, grant.lease.state.prefill, grant.demand.resume, grant.lane.cache
    if found is None and grant.progress.events and planned.whole_stall > (0 if resume else LONG_ENOUGH):
        seconds = grant.progress.first_at - (lease.admitted_at if resume else planned.begins_at)
        found = round(planned.tokens * min(max(1 - seconds / planned.whole_stall, 0), 1))
        if not resume:  # which is too rough to show a rewind, or any but a large part
            is_large = grant.reuse.known.length > 0.8 * grant.demand.prompt.length
            return grant.reuse.lesson(planned.tokens * (found > planned.tokens / 4), cache.rewind) if is_large else None
    if found is None:
        return None
    if not resume:
        return grant.reuse.lesson(found, cache.rewind)
    if (
        grant.reuse.resumes
        and grant.demand.uses_cache
        and resume.read >= prefill.FIRST_SLICE
        and not planned.slice_tokens
    ):
        cache.note_resume(lost=max(1 - found / min(resume.read, planned.tokens), 0))
    return None
