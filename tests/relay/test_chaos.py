"""2,000 requests while lanes die, hang and slow down, clients leave, and the config is reloaded."""

import asyncio
import json
import random
from collections import Counter

import psutil
import pytest

from gateway.simulator import Fault, words
from tests.harness import chat_config, until

SEED, REQUESTS, CLIENTS = 4, 2000, 24
REQUESTS_PER_MISHAP = 40
EXPLICIT = {"lane_failed", "lane_timeout", "no_lane_available", "queue_timeout"}


class Chaos:
    """The requests and mishaps follow from the seed. How they interleave is up to the machine."""

    def __init__(self, gateway, engines):
        self.outcomes = Counter()
        self._gateway, self._engines = gateway, engines
        self._random = random.Random(SEED)
        self._numbers = iter(range(REQUESTS))
        self._one_mishap = asyncio.Lock()

    async def client(self):
        for number in self._numbers:
            if number % REQUESTS_PER_MISHAP == 0:
                async with self._one_mishap:
                    await self._mishap(self._random.choice(self._engines))
            self.outcomes[await self._request(number, random.Random(SEED * REQUESTS + number))] += 1

    async def mend(self):
        for engine in self._engines:
            engine.fault, engine.slowdown = None, 1
            await engine.start()

    async def _mishap(self, engine):
        await self.mend()
        match self._random.choice(["kill", "slow", "reload", "hang", "cut", "error", "vanish", "status", "stale"]):
            case "kill":
                await engine.kill()
            case "slow":
                engine.slowdown = 20
            case "reload":
                await self._gateway.reload(config(self._random.sample(self._engines, self._random.choice([4, 5]))))
            case kind:
                engine.fault = Fault(kind, after=self._random.randrange(6), times=self._random.randint(1, 4))

    async def _request(self, number, dice):
        length, stream, leaves = dice.randint(1, 12), dice.random() < 0.7, dice.random() < 0.15
        prompt = f"Request {number} [[tokens={length}]]"
        request = asyncio.create_task(self._gateway.chat("chat", prompt, stream=stream))
        await asyncio.wait([request], timeout=dice.uniform(0, 0.1) if leaves else None)
        if request.cancel():
            await asyncio.wait([request])
            return "left"
        reply = request.result()
        if reply.whole:
            assert reply.text == words(length), reply
            assert len({each["id"] for each in reply.objects}) == 1, reply
            return "whole"
        assert reply.code in EXPLICIT and not reply.done and not reply.cut, reply
        assert words(length).startswith(reply.text), reply
        return reply.code


def config(engines):
    """Lanes are named by position, so a new order renames them all."""
    return chat_config(*({"url": engine, "slots": 4} for engine in engines), timeouts={"first_token": 1, "idle": 1})


@pytest.mark.timeout(400)
async def test_every_reply_is_whole_or_an_explicit_error_and_nothing_is_left(engines, serve):
    lanes = [
        await engines(dialect=dialect, slots=4, keep_alive=0.5)
        for dialect in ("llama.cpp", "ollama", "vllm", "vllm", "ollama")
    ]
    gateway = await serve(config(lanes))
    process = psutil.Process(gateway.process.pid)
    tasks, files = (await gateway.status())["process"]["tasks"], process.num_fds()

    chaos = Chaos(gateway, lanes)
    await asyncio.gather(*(chaos.client() for _ in range(CLIENTS)))
    await chaos.mend()
    await gateway.reload(config(lanes))

    assert chaos.outcomes.total() == REQUESTS
    assert chaos.outcomes["whole"] > REQUESTS / 2 and chaos.outcomes["left"] > 20, chaos.outcomes
    assert await gateway.metric("pacelane_failovers_total") and await gateway.metric("pacelane_continuations_total")
    await gateway.until_idle()
    await until(lambda: not any(engine.active for engine in lanes))
    await gateway.until_status(lambda now: now["process"]["tasks"] <= tasks and not now["process"]["held"])
    await until(lambda: process.num_fds() <= files, describe=lambda: f"{files} files: {process.net_connections()}")
    ids = [
        record["id"]
        for line in gateway.log.splitlines()
        if line.startswith("{") and "attempts" in (record := json.loads(line))
    ]
    assert REQUESTS - chaos.outcomes["left"] <= len(ids) == len(set(ids)) <= REQUESTS
