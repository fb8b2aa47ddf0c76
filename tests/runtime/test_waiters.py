"""What must not cost a request its place in the queue."""

import asyncio

import pytest

from gateway.domain import Code, Refusal, State
from gateway.simulator import Curve, Script
from tests.runtime.replica import Replica, config_of


async def test_one_failed_health_probe_refuses_no_waiter(engines):
    engine = await engines(slots=1)
    async with Replica.open(config_of(a={"url": engine})) as replica:
        running = await replica.ask()
        waiting = await replica.waits(Code.SLOTS)
        engine.scripts = {"/props": Script([b"Bad gateway"], status=502, content_type="text/plain")}
        await replica.discovery.watcher_of(replica.lane()).check()
        assert replica.lane().server.state is State.UP
        engine.scripts = {}
        replica.release(running)
        await waiting


async def test_a_key_that_fills_the_queue_gives_up_its_last_place(engines):
    config = config_of(a={"url": await engines(slots=1)})
    config = config.model_copy(update={"limits": config.limits.model_copy(update={"max_queue": 2})})
    async with Replica.open(config) as replica, asyncio.timeout(30):
        running = await replica.ask(key="greedy")
        first, last = await replica.waits(Code.SLOTS, key="greedy"), await replica.waits(Code.HELD, key="greedy")
        modest = await replica.waits(Code.SLOTS, key="modest")  # it is ahead while the other key is running
        for refused in (last, replica.ask(key="greedy")):
            with pytest.raises(Refusal, match="queue is full"):
                await refused
        replica.release(running)
        replica.release(await first)
        await modest


async def test_a_request_that_may_not_wait_outlasts_the_probe_for_its_floor(engines):
    engine = await engines(curve=Curve({1: 200}))
    async with Replica.open(config_of(a={"url": engine})) as replica:
        admission = await replica.ask(floor=10, max_wait=0)
    assert engine.requests
    assert admission.predicted_speed > 10
