"""A lane that is busy, restarting or watched by a stalled gateway has not failed."""

import asyncio
import signal

import pytest

from gateway.simulator import Curve, Fault, Script, words
from tests.harness import CHAT, chat_config, until

JSON = "application/json"


@pytest.mark.virtual_clock
async def test_a_lane_that_says_it_is_busy_is_waited_for(engines, front):
    engine = await engines(dialect="openai", fault=Fault("status", status=429, message="Too many requests", times=4))
    gateway = await front(engine)
    assert all(reply.whole for reply in await asyncio.gather(*(gateway.chat("chat") for _ in range(4))))
    assert "rests for" not in gateway.log


@pytest.mark.virtual_clock
async def test_a_lane_that_stays_busy_gives_a_429(engines, front):
    gateway = await front(await engines(dialect="openai", fault=Fault("status", status=429)), max_wait=0.7)
    reply = await gateway.chat("chat")
    assert (reply.status, reply.code) == (429, "queue_timeout")
    assert (await gateway.lanes())["a"]["state"] == "up"


async def test_a_lane_that_is_busy_with_our_own_streams_is_not_left_for_its_fallback(engines, front):
    engine, spare = await engines(dialect="openai", fault=(pause := Fault("pause", after=1))), await engines()
    gateway = await front(engine, fallback=[spare])
    async with gateway.running("chat") as first:
        engine.fault = Fault("status", status=429, times=1)
        second = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        pause.release()
        assert (await first.read()).whole
    assert ((await second).lane, spare.requests) == ("a", [])


async def test_an_engines_remedy_reaches_the_caller(engines, front):
    remedy = b'{"error": {"message": "maximum context length is 9 tokens; raise --max-model-len", "code": 400}}'
    gateway = await front(await engines(dialect="openai", scripts={CHAT: Script([remedy], 400, JSON)}))
    reply = await gateway.chat("chat")
    assert (reply.code, "raise --max-model-len" in reply.error["message"]) == ("context_length_exceeded", True)


@pytest.mark.virtual_clock
async def test_waiters_ride_out_a_restart_of_their_lane(engines, front):
    engine = await engines(slots=1, fault=Fault("hang", after=1, times=1))
    gateway = await front(engine)
    async with gateway.running("chat"):
        waiters = asyncio.gather(*(gateway.chat("chat") for _ in range(5)))
        await gateway.until_queued(5)
        await engine.kill()
        await gateway.until_state("a", "down")
        assert (await gateway.chat("chat")).code == "no_lane_available"  # a newcomer has lost nothing yet
        await engine.start()
        assert [reply.text for reply in await waiters] == [words(16)] * 5


async def test_a_stall_of_the_gateway_is_not_the_lanes_silence_or_its_speed(engines, serve):
    engine = await engines(curve=Curve({1: 100}))
    gateway = await serve(chat_config(engine, timeouts={"idle": 1}))
    async with gateway.running("chat", max_tokens=20) as reply:
        await reply.read(tokens=12)
        gateway.process.send_signal(signal.SIGSTOP)
        await until(lambda: not engine.active)
        await asyncio.sleep(1.5)
        gateway.process.send_signal(signal.SIGCONT)
        assert (await reply.read()).whole
    assert ((await gateway.lanes())["a"]["speed"]["decode"] or 100) > 30


async def test_a_pattern_that_backtracks_for_ever_fails_closed(engines, configure):
    config = chat_config(await engines(answer="a" * 60 + "!"))
    config["routes"]["gated"] = {"steps": [{"route": "chat", "require": "^(a|aa|aaa)+(?<=b)$"}, {"route": "chat"}]}
    gateway = await configure(config)
    async with asyncio.timeout(20):
        assert (await gateway.chat("gated")).code == "step_rejected"
