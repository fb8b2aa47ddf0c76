"""Continuous batching: slots, chunked prefill, a prompt cache and the decode loop."""

import asyncio
import random
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.simulator.device import Device
from gateway.simulator.settings import Settings
from gateway.simulator.text import count_tokens


class PoolExhausted(Exception):
    """The running requests outgrew the context that they share."""


@dataclass(eq=False)
class Job:
    """One request's work. It holds its slots until its handler lets go, even with nothing left to generate."""

    prompt: str
    prompt_tokens: int
    length: int
    choices: int = 1
    salt: str = ""
    """It finds only what was cached with the same salt."""
    uses_cache: bool = True
    cached: int = 0
    unread: int = 0
    started_at: float | None = None
    token_times: list[float] = field(default_factory=list)
    evicted: bool = False
    _progress: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def context_tokens(self) -> int:
        return self.prompt_tokens + len(self.token_times) * self.choices

    @property
    def has_work(self) -> bool:
        return not self.evicted and (self.unread > 0 or len(self.token_times) < self.length)

    async def reach(self, tokens: int) -> None:
        """Wait until the prompt is read and this many tokens exist."""
        while self.started_at is None or self.unread or len(self.token_times) < tokens:
            if self.evicted:
                raise PoolExhausted
            self._progress.clear()
            await self._progress.wait()

    def notify(self) -> None:
        self._progress.set()


class Batch:
    """The requests inside one engine."""

    def __init__(self, settings: Settings) -> None:
        self.running: list[Job] = []
        self.waiting: list[Job] = []
        self.peak = 0
        self.steps = 0
        self.read = self.written = 0  # tokens
        self._settings = settings
        self._device = settings.device or Device()
        self._random = random.Random(settings.seed)
        self._cache: list[tuple[str, str]] = []  # each a salt and a text
        self._loop: asyncio.Task[None] | None = None

    @contextmanager
    def hold(self, job: Job, answer: str) -> Iterator[None]:
        """Run `job` for as long as the block lasts. What it has read and written then stays in the cache."""
        self.waiting.append(job)
        self.peak = max(self.peak, sum(each.choices for each in self.running + self.waiting))
        self._fill_slots()
        try:
            yield
        finally:
            if job in self.waiting:
                self.waiting.remove(job)
            else:
                self.running.remove(job)
                self._keep(job, answer)
            self._fill_slots()

    def _keep(self, job: Job, answer: str) -> None:
        """As on the real engines, half a prompt stays too, and a text takes the place of those that it extends."""
        read = len(job.prompt) * (job.prompt_tokens - job.unread) // max(job.prompt_tokens, 1)
        if text := job.prompt[:read] if job.unread else job.prompt + answer:
            room = self._settings.cached_prompts or self._settings.slots
            others = ((salt, old) for salt, old in self._cache if salt != job.salt or not text.startswith(old))
            self._cache = [*others, (job.salt, text)][-room:]

    async def stop(self) -> None:
        self._cache.clear()
        if self._loop:
            self._loop.cancel()
            await asyncio.wait([self._loop])

    def _fill_slots(self) -> None:
        while self.waiting and self._has_room(self.waiting[0]):
            job = self.waiting.pop(0)
            job.started_at = time.monotonic()
            # The last prompt token is always read again, since it yields the first token of the answer.
            job.cached = max(0, min(self._cached_tokens(job), job.prompt_tokens - 1))
            job.unread = max(1, job.prompt_tokens - job.cached)
            self.read += job.unread
            self.running.append(job)
        if self.running and (self._loop is None or self._loop.done()):
            self._loop = asyncio.create_task(self._run())

    def _has_room(self, job: Job) -> bool:
        return not self.running or sum(each.choices for each in self.running) + job.choices <= self._settings.slots

    def _cached_tokens(self, job: Job) -> int:
        if not (self._settings.prompt_cache and job.uses_cache):
            return 0
        prompt, texts = job.prompt, [text for salt, text in self._cache if salt == job.salt]
        if self._settings.dialect == "vllm":  # its blocks serve others as soon as they are read
            texts += (each.prompt for each in self.running if not each.unread and each.salt == job.salt)
        usable = (old for old in texts if not self._settings.hybrid or prompt.startswith(old))
        return count_tokens(prompt[: max((_shared_prefix(prompt, old) for old in usable), default=0)])

    async def _run(self) -> None:
        clock = time.monotonic()
        while jobs := [job for job in self.running if job.has_work]:
            clock = await self._step(jobs, clock)
            self._enforce_pool()
            for job in self.running:
                job.notify()

    async def _step(self, jobs: list[Job], ready_at: float) -> float:
        """Read one chunk of the oldest unread prompt, and decode a token for each stream, which so waits for it."""
        settings = self._settings
        decoding = [job for job in jobs if not job.unread]
        reader = next((job for job in jobs if job.unread), None)
        chunk = min(reader.unread, settings.prefill_chunk) if reader else 0
        seconds = chunk / settings.curve.prefill + settings.curve.step_seconds(
            sum(job.choices for job in decoding), sum(job.context_tokens for job in decoding)
        )
        seconds *= settings.slowdown * (1 + self._random.uniform(-settings.jitter, settings.jitter))
        end = await self._device.run(seconds, ready_at=ready_at)
        if reader:
            reader.unread -= chunk
            if not reader.unread and reader.length:
                decoding.append(reader)
        for job in decoding:
            job.token_times.append(time.monotonic())
        self.steps += 1
        self.written += len(decoding)
        return end

    def _enforce_pool(self) -> None:
        # vLLM preempts when its pool is full; llama.cpp fails every running request.
        pool = self._settings.pool if self._settings.dialect == "llama.cpp" else None
        if pool is not None and sum(job.context_tokens for job in self.running) > pool:
            for job in self.running:
                job.evicted = True


def _shared_prefix(one: str, other: str) -> int:
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda size: one[:size] != other[:size])
