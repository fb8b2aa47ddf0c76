"""A client that leaves stops the engine, in every phase, and leaves no lease behind."""

import asyncio

import pytest

from gateway.simulator import Fault, Script
from tests.harness import leave, until

FORMS = pytest.mark.parametrize(
    "fields", [{"stream": True}, {}, {"logprobs": True}], ids=["streamed", "assembled", "whole"]
)


async def assert_settled(gateway, *engines):
    await until(lambda: not any(engine.active for engine in engines))
    await gateway.until_idle()
    await gateway.until_status(lambda now: now["requests"] and now["requests"][0]["status"] == 499)


@FORMS
async def test_in_the_queue(engines, front, fields):
    engine = await engines(slots=1, fault=Fault("hang", after=1))
    gateway = await front(engine)
    async with gateway.running("chat"):
        waiter = asyncio.create_task(gateway.chat("chat", **fields))
        await gateway.until_queued(1)
        await leave(waiter)
        await gateway.until_queued(0)
    await assert_settled(gateway, engine)
    assert len(engine.requests) == 1


@FORMS
@pytest.mark.parametrize(
    "fault",
    [Fault("hang", opened=False), Fault("hang"), Fault("hang", after=3)],
    ids=["before headers", "before the first token", "in mid-answer"],
)
async def test_on_a_lane(engines, front, fault, fields):
    engine, spare = await engines(fault=fault), await engines()
    gateway = await front(engine, fallback=[spare])
    request = asyncio.create_task(gateway.chat("chat", **fields))
    await until(lambda: engine.active and len(engine.requests[0].token_times) == fault.after)
    await leave(request)
    await assert_settled(gateway, engine)
    assert spare.requests == []


async def test_while_tokens_flow(engines, front):
    engine = await engines()
    gateway = await front(engine)
    async with gateway.running("chat", max_tokens=30_000):
        pass
    await assert_settled(gateway, engine)
    assert engine.requests[0].outcome == "cancelled"


async def test_while_its_prompt_is_counted(engines, front):
    engine = await engines(context=512, scripts={"/apply-template": Script([3600])})
    gateway = await front(engine)
    request = asyncio.create_task(gateway.chat("chat", " elephant" * 495))
    await until(lambda: engine.probes[-1].path == "/apply-template")
    counting = engine.probes[-1]
    await leave(request)
    await until(lambda: counting.outcome == "cancelled")
    await assert_settled(gateway, engine)
    assert engine.requests == []


@pytest.mark.parametrize("after", [0, 3], ids=["failover", "continuation"])
async def test_on_its_second_lane(engines, front, after):
    first, second = await engines(fault=Fault("pause", after=after)), await engines(fault=Fault("hang"))
    gateway = await front(first, second)
    await gateway.post("/admin/lanes/b/drain")
    request = asyncio.create_task(gateway.chat("chat", stream=True))
    await gateway.until_status(lambda now: first.active and now["lanes"][0]["streams"][0]["tokens"] >= after)
    await gateway.post("/admin/lanes/b/resume")
    await first.kill()
    await until(lambda: second.active)
    await leave(request)
    await assert_settled(gateway, second)


async def test_a_crowd_that_leaves_at_every_moment_leaves_the_lane_whole(engines, front):
    engine = await engines(slots=2)
    gateway = await front(engine)

    async def visit(number):
        request = asyncio.create_task(gateway.chat("chat", stream=number % 2 == 0, max_tokens=5))
        await asyncio.sleep(number / 500)
        request.cancel()
        await asyncio.wait([request])

    await asyncio.gather(*map(visit, range(100)))
    await gateway.until_idle()
    await until(lambda: engine.active == 0)
    assert (await gateway.chat("chat", n=2)).whole
