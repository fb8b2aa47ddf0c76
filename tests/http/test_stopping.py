"""Draining one lane, and stopping the gateway."""

import asyncio
import signal
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest

from gateway.simulator import Fault, words
from tests.harness import chat_config, until


async def test_a_drained_lane_finishes_its_streams_and_takes_no_more(engines, front):
    engine = await engines(fault=Fault("pause", after=1))
    gateway = await front(engine, fallback=[await engines()])
    async with gateway.running("chat") as reply:
        assert (await gateway.post("/admin/lanes/a/drain")).json == {"lane": "a", "state": "drained", "streams": 1}
        assert (await gateway.chat("chat")).lane == "b"
        engine.fault.release()
        assert (await reply.read()).whole
    assert (await gateway.post("/admin/lanes/a/resume")).json["state"] == "up"
    assert (await gateway.chat("chat")).lane == "a"


async def test_draining_the_last_lane_refuses_its_waiters(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1)))
    async with gateway.running("chat"), asyncio.timeout(30):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        await gateway.post("/admin/lanes/a/drain")
        reply = await waiter
    assert (reply.status, reply.code, "drained" in reply.error["message"]) == (503, "no_lane_available", True)


async def test_a_lane_is_drained_by_its_exact_name(engines, configure):
    gateway = await configure({"lanes": {"box": await engines(dialect="ollama", models=["org/x:7b", "y"])}})
    assert (await gateway.post(f"/admin/lanes/{quote('box/org/x:7b', safe='')}/drain")).status == 200
    assert [(await gateway.chat(model)).status for model in ("org/x:7b", "y")] == [503, 200]
    assert (await gateway.post("/admin/lanes/absent/drain")).status == 404


@asynccontextmanager
async def terminated_while_busy(gateway, engine):
    """Sends SIGTERM while a stream and a whole reply fill the engine's two slots, and a third request waits."""
    async with gateway.running("chat") as stream:
        whole = asyncio.create_task(gateway.chat("chat"))
        await until(lambda: engine.active == 2)
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        gateway.process.terminate()
        yield stream, whole, waiter


async def test_sigterm_turns_new_requests_away_and_lets_running_and_queued_ones_finish(engines, serve):
    engine = await engines(slots=2, fault=Fault("pause", after=1))
    gateway = await serve(chat_config(engine))
    async with terminated_while_busy(gateway, engine) as (stream, whole, waiter):
        await gateway.until_status(lambda now: now["state"] == "stopping")
        assert [(await gateway.get(path)).status for path in ("/readyz", "/health", "/healthz")] == [503, 503, 200]
        late = await gateway.chat("chat")
        assert (late.status, late.code) == (503, "shutting_down")
        engine.fault.release()
        for reply in (await stream.read(), await whole, await waiter):
            assert (reply.whole, reply.text) == (True, words(16))
    assert await gateway.exited() == 0


async def test_at_the_deadline_every_client_is_told(engines, serve):
    engine = await engines(slots=2, fault=Fault("hang", after=2))
    gateway = await serve(chat_config(engine, timeouts={"shutdown": 0.3}))
    async with terminated_while_busy(gateway, engine) as (stream, whole, waiter):
        await stream.read()
    assert (stream.text, stream.code, stream.done, stream.cut) == (words(2), "shutting_down", False, False)
    for reply in (await whole, await waiter):
        assert (reply.status, reply.code) == (503, "shutting_down")
    assert await gateway.exited() == 0
    assert stream.headers["x-request-id"] in gateway.log


@pytest.mark.virtual_clock
async def test_waiting_batch_work_is_sent_back_at_once_and_a_waiting_person_is_served(engines, serve):
    engine, low = await engines(slots=1, fault=Fault("pause", after=1)), {"x-pacelane-priority": "low"}
    gateway = await serve(chat_config(engine))
    async with gateway.running("chat") as stream:
        person, *batch = [asyncio.create_task(gateway.chat("chat", headers=each)) for each in (None, low, low)]
        await gateway.until_queued(3)
        gateway.send_signal(signal.SIGTERM)
        async with asyncio.timeout(5):
            assert [(reply.status, reply.code) for reply in await asyncio.gather(*batch)] == [
                (503, "shutting_down")
            ] * 2
        engine.fault.release()
        assert ((await stream.read()).whole, (await person).whole) == (True, True)
