"""A lane that stops answering is left, and one that is only busy is not."""

import asyncio
import time
from contextlib import suppress

import pytest

from gateway.simulator import Curve, Fault, Script, words
from tests.harness import TOOLS, leave, until
from tests.relay.pausing import HIGH, LOW, lane_of, one_slot

pytestmark = pytest.mark.virtual_clock

WITHIN = 15  # seconds
KINDS = pytest.mark.parametrize(
    "fields",
    [{"stream": True}, {"stream": True, "tools": TOOLS}, {"tools": TOOLS}],
    ids=["streamed", "tools", "unseen"],
)


@pytest.fixture
async def fleet(engines, front):
    """A lane that has served a request, and its fallback."""
    engine = await engines(slots=4, curve=Curve({1: 50}, 2000))
    gateway = await front(engine, fallback=[await engines()])
    assert (await gateway.chat("chat", "river " * 100)).lane == "a"
    return gateway, engine


@KINDS
async def test_a_waiting_request_goes_elsewhere(fleet, fields):
    gateway, engine = fleet
    engine.fault = Fault("hang")
    async with asyncio.timeout(WITHIN):
        reply = await gateway.chat("chat", **fields)
    assert reply.whole and (reply.text == words(16) or reply.tool_calls)


@KINDS
@pytest.mark.parametrize("gap", [0.5, 3])
async def test_it_is_left_though_every_client_gives_up_first(fleet, fields, gap):
    gateway, engine = fleet
    engine.fault, began = Fault("hang"), time.monotonic()
    while time.monotonic() < began + WITHIN:
        with suppress(TimeoutError):
            await asyncio.gather(asyncio.wait_for(gateway.chat("chat", **fields), gap), asyncio.sleep(gap))
    assert (await asyncio.wait_for(gateway.chat("chat"), 1)).lane == "b"


async def test_it_stays_out_until_it_answers_and_shows_in_outages(fleet):
    gateway, engine = fleet
    engine.fault = Fault("hang")
    await gateway.chat("chat")
    await asyncio.sleep(300)
    assert (await gateway.lanes())["a"]["state"] == "down"
    assert b"has hung" in (await gateway.get("/admin/outages")).body
    engine.fault = None
    await gateway.until_state("a", "up")
    assert (await gateway.chat("chat")).lane == "a"


async def test_a_long_prefill_on_a_lanes_only_slot_is_not_cut(engines, front):
    engine = await engines(slots=1, dialect="ollama", curve=Curve({1: 50}, 2000))
    gateway = await front(engine, fallback=[await engines()])
    await gateway.chat("chat", "river " * 100)
    engine.curve = Curve({1: 50}, 40)  # as deep in a context on a CPU
    assert (await gateway.chat("chat", "stone " * 4000)).lane == "a"


async def test_the_silence_of_a_prefill_that_was_paused_brings_no_question(engines, front):
    engine = await engines(slots=1, dialect="vllm", curve=Curve({1: 50}, 400))
    gateway = await front({"url": engine, "slots": 1, "speed": {"decode": 50, "prefill": 400}})
    batch = asyncio.create_task(gateway.chat("chat", "stone " * 12000, headers=LOW))
    await asyncio.sleep(20)
    assert (await gateway.chat("chat", "river " * 600, headers=HIGH)).whole
    assert (await gateway.record(await batch))["pauses"] == 1
    assert [each for each in engine.requests if each.body.get("max_tokens") == 1] == []


async def test_a_lane_that_hung_under_a_prefill_is_left_by_the_request_that_pauses_it(engines, front):
    engine = await engines(slots=1, dialect="vllm", curve=Curve({1: 50}, 400))
    lane = {"url": engine, "slots": 1, "speed": {"decode": 50, "prefill": 400}}
    gateway = await front(lane, fallback=[await engines()])
    engine.fault = Fault("hang")
    batch = asyncio.create_task(gateway.chat("chat", "stone " * 12000, headers=LOW))
    await asyncio.sleep(20)
    async with asyncio.timeout(WITHIN + 3 * 2048 / 400):  # both waits allow 1.5 times the prefill's last step
        assert (await gateway.chat("chat", headers=HIGH)).lane == "b"
    assert (await batch).lane == "b"


@pytest.mark.parametrize("slots", [1, 4])
async def test_a_long_reply_that_cannot_be_seen_is_not_cut(engines, front, slots):
    engine = await engines(slots=slots, curve=Curve({1: 10, 4: 10}))
    gateway = await front(engine, fallback=[await engines()])
    reply = await gateway.chat("chat", "[[tokens=1000]]", tools=TOOLS, tool_choice="none")
    assert reply.text == words(1000)
    assert (reply.whole, reply.lane, engine.peak <= slots) == (True, "a", True)


async def test_a_routes_only_lane_is_waited_for(engines, front):
    engine = await engines(slots=1)
    gateway = await front(engine, max_wait=100)
    engine.fault = Fault("pause")  # as while a direct client has its slot
    first = asyncio.create_task(gateway.chat("chat"))
    await asyncio.sleep(30)
    second = asyncio.create_task(gateway.chat("chat"))
    await asyncio.sleep(30)
    engine.fault.release()
    assert (await first).whole and (await second).whole


@pytest.mark.parametrize(("dialect", "slots"), [("llama.cpp", 4), ("llama.cpp", 1), ("ollama", 4)])
async def test_a_lane_that_is_full_of_tool_calls_is_left_once_their_clients_retry(engines, front, dialect, slots):
    engine = await engines(slots=slots, dialect=dialect)
    gateway = await front({"url": engine, "slots": slots}, fallback=[await engines()])
    await gateway.chat("chat", "river " * 100)
    engine.fault = Fault("hang")

    async def agent():
        with suppress(TimeoutError):
            return await asyncio.wait_for(gateway.chat("chat", stream=True, tools=TOOLS), 50)
        return await asyncio.wait_for(gateway.chat("chat", stream=True, tools=TOOLS), WITHIN)

    assert all(reply.whole for reply in await asyncio.gather(*(agent() for _ in range(slots))))


async def test_a_question_that_the_hang_has_swallowed_does_not_keep_the_only_slot(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine), fallback=[await engines()])
    engine.fault = Fault("hang", times=2)  # the request and the first question
    assert (await gateway.chat("chat")).lane == "b"
    await asyncio.sleep(WITHIN)
    assert (await gateway.chat("chat")).lane == "a"


async def test_a_load_is_not_counted_as_silence(engines, front):
    engine = await one_slot(engines, dialect="ollama", preloaded=False, load_seconds=20)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", "stone " * 1000, headers=LOW))
    await asyncio.sleep(21)
    assert (await gateway.chat("chat", "lamp " * 1000, headers=HIGH)).whole  # which has no load to excuse it
    assert (await work).whole and engine.peak == 1


async def test_a_question_loads_no_model_on_a_server_that_has_just_come_back(engines, front):
    engine = await one_slot(engines, dialect="ollama")
    gateway = await front(lane_of(engine), fallback=[await engines()])
    engine.fault = Fault("hang")
    await gateway.chat("chat")
    await engine.kill()
    engine.fault = None
    await asyncio.sleep(WITHIN)
    engine.scripts["/api/tags"] = Script([b"{}"], status=500)  # so that no health check sees it first
    await engine.start()
    engine.unload()
    await asyncio.sleep(WITHIN)
    engine.scripts.clear()
    await gateway.until_state("a", "up")
    assert engine.loads == []


async def test_a_model_that_is_making_room_for_another_is_not_asked(engines, configure):
    engine = await one_slot(engines, dialect="ollama", models=["m", "n"], load_seconds=20)
    engine.unload("n")
    gateway = await configure({"lanes": {"a": lane_of(engine, max_loaded=1)}})
    engine.fault = Fault("hang")
    stuck = asyncio.create_task(gateway.chat("m"))
    await asyncio.sleep(WITHIN)
    await leave(stuck)
    other = asyncio.create_task(gateway.chat("n"))
    await until(lambda: engine.loads)
    before = len(engine.requests)
    await asyncio.sleep(WITHIN)
    assert engine.requests[before:] == []
    await leave(other)
