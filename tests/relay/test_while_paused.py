"""What may happen to a request, its lane and the gateway while the request is paused."""

import asyncio
import signal

import pytest

from gateway.simulator import Fault, words
from tests.harness import chat_config, leave, until
from tests.relay.pausing import HIGH, LONG, LOW, WORK, attempts, lane_of, one_slot, paused_work

pytestmark = pytest.mark.virtual_clock

STREAMED = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
async def engine(engines):
    return await one_slot(engines)


async def assert_whole(work):
    reply = await work
    assert (reply.whole, reply.text) == (True, words(40)), reply
    return reply


async def test_a_paused_stream_gets_heartbeats(engine, front):
    gateway = await front(lane_of(engine), timeouts={"heartbeat": 1})
    async with paused_work(gateway, engine) as work:
        await asyncio.sleep(10)
    assert (await assert_whole(work)).comments >= 9


async def test_so_does_one_that_was_paused_before_its_first_token(engine, front):
    gateway = await front(lane_of(engine), timeouts={"heartbeat": 1})
    async with gateway.stream("chat", f"[[tokens=40]]{LONG}", headers=LOW) as reply:
        async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reply.read(), 10)
            assert (reply.text, reply.comments >= 9) == ("", True)
        await assert_whole(reply.read())


async def test_a_client_that_leaves_is_not_resumed(engine, front):
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine) as work:
        await leave(work)
        await gateway.until_queued(0)
    await gateway.until_idle()
    assert (len(attempts(engine)), (await gateway.lanes())["a"]["paused"]) == (1, 0)


@STREAMED
async def test_if_its_lane_dies_it_goes_on_elsewhere(engine, engines, front, stream):
    second = await one_slot(engines)
    gateway = await front(lane_of(engine), lane_of(second))
    async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH) as blocker:
        other, home = (engine, second) if blocker.lane == "a" else (second, engine)
        async with paused_work(gateway, home, stream=stream) as work:
            await home.kill()
            await asyncio.sleep(5)
    await assert_whole(work)
    assert attempts(other)[0].body["messages"][-1]["role"] == "assistant"


async def test_an_answer_that_nobody_has_seen_starts_afresh_on_another_model(engine, engines, front):
    gateway = await front(lane_of(engine), fallback=[lane_of(await one_slot(engines, model="other"))])
    async with paused_work(gateway, engine, stream=False) as work:
        await engine.kill()
        assert (await assert_whole(work)).lane == "b"


@STREAMED
async def test_if_its_only_lane_dies_it_gets_an_error(engine, front, stream):
    gateway = await front(lane_of(engine), max_wait=50)
    async with paused_work(gateway, engine, stream=stream) as work, asyncio.timeout(120):
        await engine.kill()
        reply = await work
    assert reply.code == ("lane_failed" if stream else "no_lane_available")
    assert "a: " in reply.error["message"]


async def test_a_fallback_with_the_same_model_finishes_it(engine, engines, front):
    gateway = await front(lane_of(engine), fallback=[lane_of(spare := await one_slot(engines))])
    async with paused_work(gateway, engine) as work:
        await engine.kill()
        await assert_whole(work)
    assert attempts(spare)[0].body["messages"][-1]["role"] == "assistant"


async def test_it_outlives_a_new_name_for_its_lane(engine, front):
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine) as work:
        await gateway.reload({"lanes": {"z": lane_of(engine)}, "routes": {"chat": {"lanes": ["z"]}}})
    await assert_whole(work)


@pytest.mark.parametrize("continuation", ["same-model", "any"])
async def test_no_other_model_finishes_it_under_its_lanes_name(engine, engines, front, continuation):
    gateway, other = await front(lane_of(engine), continuation=continuation), await one_slot(engines, model="other")
    async with paused_work(gateway, engine) as work:
        await gateway.reload(chat_config(lane_of(other), continuation=continuation))
        await asyncio.sleep(5)
    await assert_whole(work)
    assert not attempts(other)


async def test_a_drained_lane_counts_it_and_takes_it_back(engine, front):
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine) as work:
        assert (await gateway.post("/admin/lanes/a/drain")).json["streams"] == 2
        await asyncio.sleep(15)
        assert (await gateway.lanes())["a"]["paused"] == 1
    await assert_whole(work)
    assert (await gateway.lanes())["a"]["paused"] == 0


@pytest.mark.parametrize("removed", ["lane", "route", "key"])
async def test_it_outlives_a_reload(engine, engines, front, removed):
    keys = {"admin": {"key": "secret", "admin": True}, "batch": {"key": "batch-secret"}}
    gateway = await front(lane_of(engine), keys=keys)
    config = chat_config(lane_of(engine), keys=keys)
    if removed == "lane":
        config["lanes"] = {"z": lane_of(await one_slot(engines, model="other"))}
        config["routes"]["chat"]["lanes"] = ["z"]
    elif removed == "route":
        config["routes"] = {"other": config["routes"]["chat"]}
    else:
        config["keys"] = {"admin": keys["admin"]}
    async with paused_work(gateway, engine, headers={"authorization": "Bearer batch-secret"}) as work:
        await gateway.reload(config)
        await asyncio.sleep(15)
    async with asyncio.timeout(3):
        await assert_whole(work)


async def test_it_finishes_within_the_grace_of_a_shutdown(engine, serve):
    gateway = await serve(chat_config(lane_of(engine)))
    async with paused_work(gateway, engine) as work:
        gateway.send_signal(signal.SIGTERM)
        await asyncio.sleep(3)
    await assert_whole(work)


async def test_it_gets_an_error_when_that_grace_is_cut_short(engine, serve):
    gateway = await serve(chat_config(lane_of(engine)))
    async with paused_work(gateway, engine) as work:
        gateway.send_signal(signal.SIGTERM)
        gateway.send_signal(signal.SIGTERM)
        reply = await work
    assert (reply.code, reply.whole) == ("shutting_down", False)


@STREAMED
async def test_once_it_has_used_up_max_wait_it_goes_first_and_is_left_alone(engine, front, stream):
    gateway = await front(lane_of(engine), max_wait=5)
    async with paused_work(gateway, engine, stream=stream) as work:
        await asyncio.sleep(20)
        person = asyncio.create_task(gateway.chat("chat", headers=HIGH))
        await gateway.until_queued(2)
    await assert_whole(work)
    assert (await person).whole
    assert len(attempts(engine)) == 2
    assert attempts(engine)[-1].token_times[-1] <= engine.requests[-1].at


async def test_a_full_queue_does_not_push_it_out(engine, front):
    keys = {"admin": {"key": "secret", "admin": True}, "batch": {"key": "batch-secret"}}
    gateway = await front(lane_of(engine), limits={"max_queue": 1}, keys=keys)
    async with paused_work(gateway, engine, headers={"authorization": "Bearer batch-secret"}) as work:
        assert (await gateway.chat("chat", headers=HIGH)).code == "queue_full"
    await assert_whole(work)


@STREAMED
@pytest.mark.parametrize(
    "fault",
    [{"status": 429, "times": 4}, {"status": 500, "message": "Context size has been exceeded.", "times": 1}],
    ids=["busy", "pool full"],
)
async def test_a_lane_with_no_room_for_it_yet_does_not_lose_the_answer(engine, front, stream, fault):
    gateway = await front(lane_of(engine), max_wait=1)
    async with paused_work(gateway, engine, stream=stream) as work:
        await asyncio.sleep(65)
        engine.fault = Fault("status", marker=WORK, **fault)
    await assert_whole(work)
    assert len(attempts(engine)) == 2 + fault["times"]
    assert attempts(engine)[-1].body["messages"][-1]["role"] == "assistant"


async def test_a_lane_that_never_has_room_again_ends_it_with_an_error(engine, front):
    gateway = await front(lane_of(engine), max_wait=5)
    async with paused_work(gateway, engine) as work:
        engine.fault = Fault("status", status=429)
    assert (await asyncio.wait_for(work, 200)).code == "lane_failed"


async def test_a_lane_that_refuses_the_rest_of_an_unseen_answer_writes_all_of_it(engine, front):
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine, stream=False) as work:
        engine.fault = Fault("status", status=400, marker="w0 w1")
    await until(lambda: len(attempts(engine)) == 3)
    assert (await assert_whole(work)).usage["completion_tokens"] == 40
