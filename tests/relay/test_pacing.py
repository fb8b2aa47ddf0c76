"""Heartbeats keep a slow lane's client connected, and a slow client holds no lane."""

import asyncio

import pytest

from gateway.simulator import Fault, words
from tests.harness import until

QUICK = {"heartbeat": 0.05}


async def test_a_slow_first_token_brings_headers_and_comments(engines, front):
    engine = await engines(fault=Fault("pause"))
    async with (await front(engine, timeouts=QUICK)).stream("chat") as reply:
        reading = asyncio.create_task(reply.read())
        await until(lambda: reply.comments >= 3)
        assert (reply.status, reply.events) == (200, [])
        engine.fault.release()
        assert ((await reading).whole, reply.text) == (True, words(16))


async def test_after_a_heartbeat_failover_still_works_and_the_record_names_the_lane(engines, front):
    engine = await engines(fault=Fault("hang"))
    gateway = await front(engine, fallback=[await engines(model="other")], timeouts=QUICK)
    async with gateway.stream("chat") as reply:
        await engine.kill()
        await reply.read()
    assert (reply.whole, reply.text, (await gateway.record(reply))["lane"]) == (True, words(16), "b")


async def test_after_a_heartbeat_an_error_is_an_event(engines, front):
    engine = await engines(fault=Fault("hang"))
    async with (await front(engine, timeouts=QUICK)).stream("chat") as reply:
        await engine.kill()
        await reply.read()
    assert (reply.status, reply.code, reply.done, reply.cut) == (200, "lane_failed", False, False)


@pytest.mark.virtual_clock
async def test_a_queued_request_is_sent_nothing(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1)), max_wait=0.4, timeouts=QUICK)
    async with gateway.running("chat"):
        assert (await gateway.chat("chat", stream=True)).status == 429


@pytest.mark.virtual_clock
async def test_nor_is_one_that_does_not_stream(engines, front):
    gateway = await front(await engines(fault=Fault("hang")), timeouts=QUICK | {"first_token": 0.4})
    assert (await gateway.chat("chat")).status == 504


def flood(megabytes):
    """Settings for an answer too large for the sockets between the gateway and its client to hold."""
    return {"answer": ("x" * 2**16 + " ") * 16 * megabytes, "prompt_cache": False}


async def test_a_client_that_stops_reading_frees_the_lane_and_loses_nothing(engines, front):
    engine = await engines(**flood(16))
    gateway = await front(engine, limits={"max_buffer_bytes": 32 * 2**20})
    async with gateway.stream("chat") as reply:
        await gateway.until_idle()
        await reply.read()
    assert (reply.whole, reply.text == engine.answer) == (True, True)


async def test_one_that_falls_too_far_behind_is_told_so(engines, front):
    engine = await engines(**flood(64))
    gateway = await front(engine, limits={"max_buffer_bytes": 2**19})
    async with gateway.stream("chat") as reply:
        await gateway.until_idle()
        await until(lambda: engine.requests[0].outcome == "cancelled")
        await reply.read()
    assert (reply.code, reply.done, engine.answer.startswith(reply.text)) == ("client_too_slow", False, True)
    assert (await gateway.record(reply))["error"] == "client_too_slow"
