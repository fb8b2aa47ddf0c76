"""A lane's engine, as rates that hold from one event to the next, so that a token costs nothing to simulate.

An engine works in rounds: it prefills a chunk of the oldest prompt, and decodes a token for every stream. Lanes on
one device take turns at their rounds. So a prefill freezes the streams of its lane and of its neighbours.
"""

import math
from dataclasses import dataclass

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Grant
from gateway.core.model import prefixes
from gateway.core.model.cache import PromptCache
from gateway.core.model.prefill import TILE
from gateway.domain import CacheChange, CachedPrompt
from gateway.plan.speeds import Speeds
from gateway.plan.traffic import BYTES_PER_TOKEN

ROUNDING = 1e-6  # tokens or seconds
RETIME_TOKENS = 128  # after so many, a step is worked out again for the context that has grown


@dataclass(slots=True, eq=False)
class Job:
    """One attempt's work."""

    grant: Grant
    prompt: int  # tokens, as are the rest
    reply: int
    cached: int = 0
    prefilled: int = 0  # with those that were cached
    decoded: float = 0  # 1 as soon as the prefill has ended

    @property
    def whole_tokens(self) -> int:
        return min(int(self.decoded + ROUNDING), self.reply)


@dataclass(slots=True)
class Chunk:
    """A step of prefill that has begun. It takes its time even if its job is stopped."""

    job: Job
    tokens: int
    is_slice: bool
    began: float
    seconds: float  # with the device to itself
    left: float  # of those


class Engine:
    def __init__(self, lane: Lane, speeds: Speeds, pause_loss: float, cache_tokens: int | None) -> None:
        self.lane, self.speeds = lane, speeds
        self.neighbours: list[Engine] = []
        self.prefilling: list[Job] = []
        self.decoding: list[Job] = []
        self.chunk: Chunk | None = None
        self.decode_rate = 0.0  # tokens a second, for each stream
        self.next_event = math.inf
        self._pause_loss = pause_loss
        self._cache = PromptCache()  # the engine's own, which the scheduler's is a guess at
        self._cache.engine, self._cache.pool = lane.server.engine, lane.limits.context_pool
        self._cache.learned.tokens = cache_tokens
        self._step = 0.0  # seconds for a token of every stream, with the device to itself
        self._context = 0.0
        self._prefill_rate = 0.0  # the chunk's share of the device
        self._shared = False

    @property
    def busy(self) -> bool:
        return bool(self.chunk or self.prefilling or self.decoding)

    def begin(self, job: Job, cached_at_pause: int) -> None:
        """Queues the job's prefill. `cached_at_pause` is how many of its tokens this engine had when it paused it."""
        demand, cache = job.grant.demand, self._cache
        length = cache.look_up(demand).held.length
        for lender in self.decoding if cache.engine.shares_cache else ():
            length = max(
                length, prefixes.length(prefixes.common(demand.prompt.blocks, lender.grant.demand.prompt.blocks))
            )
        kept = round(cached_at_pause * (1 - self._pause_loss)) if cache.has_paused(demand.id) else 0
        job.cached = job.prefilled = min(max(length // BYTES_PER_TOKEN, kept), job.prompt - 1)
        self.prefilling.append(job)
        self._change_cache(job, job.prompt, idle_slots=self.lane.slots - len(self.prefilling) - len(self.decoding))

    def end(self, job: Job) -> None:
        (self.decoding if job.decoded else self.prefilling).remove(job)
        self._change_cache(job, job.prefilled + job.whole_tokens)

    def _change_cache(self, job: Job, tokens: int, idle_slots: int | None = None) -> None:
        demand = job.grant.demand
        blocks = prefixes.within(demand.prompt.blocks, tokens * BYTES_PER_TOKEN)
        request = demand.id if job.whole_tokens < job.reply else ""
        prompt = CachedPrompt(blocks, "", tokens, (demand.prompt.length, job.prompt), request=request)
        self._cache.apply(CacheChange(self.lane.id, job.grant.lease.name, prompt, idle_slots=idle_slots), now=0)

    def work(self, seconds: float) -> None:
        if self.chunk:
            self.chunk.left -= seconds * self._prefill_rate
        if self.decoding:
            self.speeds.note_use(seconds, len(self.decoding), self._context, self._shared)
            for job in self.decoding:
                job.decoded += seconds * self.decode_rate

    def finish_chunk(self) -> Chunk | None:
        """The chunk that has just been prefilled, unless there is none or its job has been stopped."""
        chunk = self.chunk
        if chunk is None or chunk.left > ROUNDING:
            return None
        self.chunk, job = None, chunk.job
        if job not in self.prefilling:
            return None
        job.prefilled += chunk.tokens
        if job.prefilled == job.prompt:
            job.decoded = 1
            self.prefilling.remove(job)
            self.decoding.append(job)
        elif chunk.is_slice:  # the next is a new request, which the engine takes after those that it has
            self.prefilling.remove(job)
            self.prefilling.append(job)
        return chunk

    def plan_round(self, now: float) -> None:
        """Works out the next round after a change. `set_rates` must follow, here and on the neighbours."""
        self._context = sum(job.prompt + job.decoded for job in self.decoding)
        self._step = self.speeds.step(len(self.decoding), self._context) if self.decoding else 0
        if self.prefilling and not self.chunk:
            self.chunk = self._next_chunk(self.prefilling[0], now)

    def _next_chunk(self, job: Job, now: float) -> Chunk:
        lease, left, uncached = job.grant.lease, job.prompt - job.prefilled, job.prompt - job.cached
        slice_tokens = lease.state.prefill.slice_tokens
        is_slice = slice_tokens > 0 and left >= 2 * TILE  # a tile is left for the request itself
        tokens = min(slice_tokens, left - TILE) if is_slice else min(self.lane.server.engine.read_step, left)
        seconds = self.speeds.prefill_seconds(uncached) * tokens / uncached
        seconds += self._step or (self.speeds.step(1, job.prompt) if tokens == left else 0)
        return Chunk(job, tokens, is_slice, now, seconds, seconds)

    def set_rates(self, now: float) -> None:
        self.next_event = math.inf
        if not self.busy:
            return
        turns = [self, *(engine for engine in self.neighbours if engine.busy)]
        self._shared = len(turns) > 1
        sharing = self.speeds.sharing if self._shared else 1
        own_round = self.chunk.seconds if self.chunk else self._step
        cycle = max(sharing * sum(each.chunk.seconds if each.chunk else each._step for each in turns), own_round)
        if self.chunk:
            self._prefill_rate = own_round / cycle
            self.next_event = now + self.chunk.left / self._prefill_rate
        if self.decoding:
            unhindered = 1 / max(sharing * sum(each._step for each in turns), self._step)
            freeze = max((each.speeds.freeze for each in turns if each.chunk), default=0)
            self.decode_rate = freeze / cycle + (1 - freeze) * unhindered
            tokens = min(min(job.reply - job.decoded for job in self.decoding), RETIME_TOKENS)
            self.next_event = min(self.next_event, now + max(tokens, 0) / self.decode_rate)
