"""Simulated engines that note what they did, and for whom. The invariants go by these notes."""

import asyncio
import re
import time
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gateway.simulator import Curve, Engine
from gateway.simulator.batch import Batch, Job
from tests.simulation.scenario import JITTER, PREFILL_CHUNK, Lane

CACHED_PROMPTS = 32  # by any engine but Ollama, which keeps one for each slot
_received = ContextVar("received")  # by the task that is serving it


@dataclass(eq=False)
class Stay:
    """The time that one engine request spent in its engine, running or waiting for its model to load."""

    lane: Lane
    number: int | None  # of the client's request
    topic: int | None  # all that a slice of a shared prefix shows of whose it is
    job: Job | None  # None for a load
    began: float
    streamed: bool  # the engine was asked to
    ended: float = float("inf")
    abandoned: bool = False  # the gateway hung up

    @property
    def token_times(self):
        return self.job.token_times if self.job else []

    @property
    def is_probe(self):
        return self.number is None and self.topic is None

    def __str__(self):
        whose = f"request {self.number}" if self.topic is None else f"topic {self.topic}"
        if self.is_probe:
            return "a probe" if self.job else "a load"
        return whose if self.job else f"a load for {whose}"


class WatchedEngine(Engine):
    """One server. Each of its models has a batch of its own, and loading one may evict another, as on Ollama."""

    @classmethod
    def of(cls, lanes, stays, **settings):
        first = lanes[0]
        engine = cls(
            dialect=first.server.dialect,
            models=[lane.model for lane in lanes],
            preloaded=first.server.room is None,
            load_seconds=first.server.load_seconds,
            slots=first.slots,
            cached_prompts=None if first.server.dialect == "ollama" else CACHED_PROMPTS,
            curve=Curve({batch: 1 / first.step_seconds(batch) for batch in (1, 4)}, first.prefill),
            prefill_chunk=PREFILL_CHUNK,
            jitter=JITTER,
            **settings,
        )
        engine._batches = {engine.listed_name(lane.model): WatchedBatch(engine, lane, stays) for lane in lanes}
        engine.batch = engine._batches[engine.names[0]]
        engine._room, engine._one_load = first.server.room, asyncio.Lock()
        engine._by_last_use = {}
        return engine

    def batch_of(self, model):
        return self._batches.get(model, self.batch)

    async def load(self, name, context=None):
        self._by_last_use[name] = time.monotonic()
        if self._room is None or name in self.loaded:
            await super().load(name, context)
            return
        with self.batch_of(name).noting(str(_received.get().body), None):
            async with self._one_load:
                while name not in self.loaded and len(self.loaded) >= self._room:
                    await self._evict_one()
                await super().load(name, context)
        self._by_last_use[name] = time.monotonic()

    async def kill(self):
        await super().kill()
        for batch in self._batches.values():
            await batch.stop()

    async def _evict_one(self):
        """The idle model that was used longest ago, once there is one."""
        await asyncio.sleep(0.01)  # in which the requests that waited for the last load begin
        if idle := [name for name in self.loaded if not self._batches[name].running]:
            self.unload(name := min(idle, key=self._by_last_use.get))
            await self._batches[name].stop()

    async def _read_body(self, request, received):
        _received.set(received)
        await super()._read_body(request, received)


class WatchedBatch(Batch):
    def __init__(self, engine, lane, stays):
        super().__init__(engine)
        self._lane, self._stays = lane, stays

    @contextmanager
    def hold(self, job, answer):
        with self.noting(job.prompt, job), super().hold(job, answer):
            yield

    @contextmanager
    def noting(self, prompt, job):
        number = _number_after("Request", prompt)
        topic = _number_after("Topic", prompt) if number is None else None
        streamed = bool(_received.get().body.get("stream"))
        self._stays.append(stay := Stay(self._lane, number, topic, job, time.monotonic(), streamed))
        try:
            yield
        except asyncio.CancelledError:
            stay.abandoned = True
            raise
        finally:
            stay.ended = time.monotonic()


def _number_after(word, prompt):
    found = re.search(rf"{word} (\d+)\.", prompt)
    return int(found[1]) if found else None
