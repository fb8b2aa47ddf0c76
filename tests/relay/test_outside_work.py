"""Requests that reach an engine directly are seen, gone round and not learned from."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from gateway.simulator import Curve, Script
from tests.engines.test_servers import sglang
from tests.harness import Client, leave, until
from tests.relay.pausing import LOW

pytestmark = pytest.mark.virtual_clock

FAST = {"slots": 4, "curve": Curve({1: 100, 2: 60, 4: 25}, 5000)}
TELLING = pytest.mark.parametrize("dialect", ["llama.cpp", "vllm"])


@asynccontextmanager
async def outsiders(engine, count):
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(engine.url))
        for _ in range(count):
            await stack.enter_async_context(client.running("m", max_tokens=30_000))
        yield


async def warm(gateway, times=4):
    for number in range(times):
        assert (await gateway.chat("chat", f"Hello {number}", max_tokens=60, stream=True)).whole


async def outside_streams(gateway):
    return [lane["outside_streams"] for lane in (await gateway.status())["lanes"]]


def censuses(engine):
    return sum(probe.path.startswith("/slots") for probe in engine.probes)


@TELLING
@pytest.mark.parametrize("idle", [0, 600])
async def test_people_go_round_it_and_come_back(engines, front, dialect, idle):
    fast = await engines(dialect=dialect, **FAST)
    gateway = await front(fast, await engines(curve=Curve({1: 60, 4: 60})), floor=40)
    await warm(gateway)
    await asyncio.sleep(idle)
    async with outsiders(fast, 3):
        await asyncio.sleep(0.1 if idle else 1.5)
        assert (await gateway.chat("chat", max_tokens=60)).lane == "b"
        status = await gateway.status()
        assert [lane["outside_streams"] for lane in status["lanes"]] == [3, 0]
        assert status["lanes"][0]["streams"] == []
        assert [each["lane"] for each in status["findings"] if each["code"] == "outside_work"] == ["a"]
        assert await gateway.metric("pacelane_lane_outside_streams", lane="a") == 3
    await asyncio.sleep(4)
    assert (await gateway.chat("chat", "Again", max_tokens=60)).lane == "a"


@TELLING
async def test_it_teaches_the_profile_nothing_and_is_in_the_record(engines, front, dialect):
    engine = await engines(dialect=dialect, **FAST)
    gateway = await front(engine)
    await warm(gateway)
    before = (await gateway.lanes())["a"]
    async with gateway.running("chat", max_tokens=400) as reply, outsiders(engine, 3):
        await reply.read()
        await warm(gateway)
    after = (await gateway.lanes())["a"]
    assert after["speed"]["decode"] == pytest.approx(before["speed"]["decode"], rel=0.02)
    assert [point for point in after["curve"] if point["measured"]] == [pytest.approx(after["curve"][0])]
    assert (await gateway.record(reply))["outside_streams"] == 3
    await asyncio.sleep(4)
    predicted = (await gateway.chat("chat")).headers["x-pacelane-predicted-speed"]
    assert float(predicted) == pytest.approx(100, rel=0.05)


@TELLING
async def test_our_own_requests_are_never_taken_for_it(engines, front, dialect):
    engine = await engines(dialect=dialect, slots=4, curve=Curve({1: 100, 4: 70}, 500))
    gateway, records = await front(engine), []

    async def client(number):
        for turn in range(12):
            fields = {"max_tokens": 5 + 17 * turn, "stream": turn % 2 == 0, "n": 1 + (turn % 5 == 4)}
            task = asyncio.create_task(gateway.chat("chat", f"{number} {turn} river " * 40 * (turn % 4), **fields))
            await asyncio.wait([task], timeout=0.3 * number if turn % 3 == 1 else None)
            records.append(await gateway.record(await task)) if task.done() else await leave(task)

    await asyncio.gather(*map(client, range(1, 6)))
    assert censuses(engine) > 10 or dialect == "vllm"
    assert {record["outside_streams"] for record in records} == {0}


async def test_it_is_counted_while_our_requests_start_and_end(engines, front):
    engine = await engines(slots=8, curve=Curve({1: 100, 8: 80}))
    gateway, counts = await front(engine), []

    async def client():
        for _ in range(20):
            await gateway.chat("chat", max_tokens=47, stream=True)
            counts.append(await outside_streams(gateway))

    async with outsiders(engine, 2):
        await asyncio.gather(client(), client(), client())
    assert counts[9:] == [[2]] * 51, "from the first census on, which comes within a second"


@pytest.mark.parametrize(("floor", "wait"), [(0, 1), (40, 12)])
async def test_a_request_with_nowhere_else_to_go_is_not_shut_out(engines, front, floor, wait):
    engine = await engines(**FAST)
    gateway = await front(engine, floor=floor)
    await warm(gateway)
    async with outsiders(engine, 3):
        await asyncio.sleep(1.5)
        record = await gateway.record(await gateway.chat("chat", max_tokens=30, stream=True))
    assert (record["status"], record["below_floor"]) == (200, bool(floor))
    assert record["wait"] < wait
    assert not floor or "3 did not come through the gateway" in record["reasons"][0]["message"]


async def test_a_floor_that_may_not_be_missed_waits_and_says_why(engines, front):
    engine = await engines(**FAST)
    gateway = await front(engine, max_wait=15)
    await warm(gateway)
    async with outsiders(engine, 3):
        await asyncio.sleep(1.5)
        reply = await gateway.chat("chat@40")
    assert reply.status == 429 and "3 did not come through the gateway" in reply.error["message"]


async def test_where_it_has_every_slot_a_request_joins_the_engines_queue(engines, front):
    engine = await engines(slots=1, curve=Curve({1: 100}))
    gateway = await front(engine)
    await warm(gateway)
    async with outsiders(engine, 1):
        await asyncio.sleep(1.5)
        task = asyncio.create_task(gateway.chat("chat", stream=True))
        await asyncio.sleep(40)
        status = await gateway.status()
        assert (status["queued"], status["lanes"][0]["state"]) == (0, "up")
    assert (await task).whole


async def test_batch_work_gives_way_when_it_endangers_a_floor(engines, front):
    engine = await engines(slots=4, curve=Curve({1: 100, 2: 60, 3: 35, 4: 25}, 5000))
    gateway = await front(engine)
    await asyncio.gather(*(warm(gateway) for _ in range(3)))
    async with (
        gateway.running("chat", "Batch", max_tokens=3000, headers=LOW),
        gateway.running("chat@45", max_tokens=900) as person,
        outsiders(engine, 1),
    ):
        assert (await gateway.record(await person.read()))["floor_kept"]


async def test_a_lane_that_is_often_called_directly_is_left_to_work_with_no_floor(engines, front):
    fast = await engines(**FAST)
    gateway = await front(fast, await engines(slots=4, curve=Curve({1: 80, 2: 60})), floor=70)
    await warm(gateway)
    for _ in range(3):
        async with outsiders(fast, 1):
            await until(lambda: gateway.metric("pacelane_lane_outside_streams", lane="a"))
        await asyncio.sleep(1.5)
    assert await outside_streams(gateway) == [0, 0]
    assert (await gateway.chat("chat", "New", max_tokens=200)).lane == "b"
    await asyncio.sleep(70)
    assert (await gateway.chat("chat", "Newer", max_tokens=200)).lane == "a"


async def test_an_idle_llama_cpp_is_left_to_fall_asleep(engines, front):
    engine = await engines()
    gateway = await front(engine)
    await warm(gateway, 1)
    await asyncio.sleep(5)
    before = censuses(engine)
    await asyncio.sleep(300)
    assert censuses(engine) == before
    began = time.monotonic()
    while time.monotonic() < began + 600:  # as the dashboard does
        await gateway.status()
        await asyncio.sleep(2)
    assert censuses(engine) - before <= 10


async def test_a_drain_does_not_wait_for_it(engines, front):
    engine = await engines()
    gateway = await front(engine)
    await warm(gateway, 1)
    async with outsiders(engine, 1):
        await gateway.until_status(lambda status: status["lanes"][0]["outside_streams"] == 1)
        assert (await gateway.post("/admin/lanes/a/drain")).json["streams"] == 0


def page(value, status=200):
    return Script([json.dumps(value).encode()], status, "application/json")


@pytest.mark.parametrize("answer", [page({"error": {}}, 501), page({"slots": 2}), page([{"is_processing": "yes"}])])
async def test_a_page_that_is_closed_or_odd_is_asked_for_once(engines, front, answer):
    engine = await engines(scripts={"/slots": answer})
    gateway = await front(engine)
    await warm(gateway)
    await asyncio.sleep(5)
    await warm(gateway)
    assert (censuses(engine), await outside_streams(gateway)) == (1, [None])


async def test_a_slow_page_delays_one_request_a_little(engines, front):
    gateway = await front(await engines(scripts={"/slots": Script([60.0])}))
    began = time.monotonic()
    await warm(gateway, 10)
    assert time.monotonic() - began < 1.5


async def test_sglang_tells_by_its_loads(engines, front):
    loads = {"loads": [{"num_running_reqs": 2, "num_waiting_reqs": 0}, {"num_running_reqs": 1, "num_waiting_reqs": 1}]}
    gateway = await front(await engines(dialect="vllm", scripts=sglang() | {"/v1/loads": page(loads)}))
    await gateway.until_status(lambda status: status["lanes"][0]["outside_streams"] == 4)


async def test_a_gauge_that_an_idle_vllm_has_left_up_is_not_believed(engines, front):
    stale = Script([b"vllm:num_requests_running 1\nvllm:iteration_tokens_total_count 500\n"], content_type="text/plain")
    gateway = await front(await engines(dialect="vllm", scripts={"/metrics": stale}))
    await warm(gateway, 1)
    await asyncio.sleep(5)
    assert await outside_streams(gateway) == [0]


async def test_where_the_engine_does_not_tell_it_is_named_as_a_likely_cause(engines, front):
    engine = await engines(dialect="ollama", **FAST)
    gateway = await front(engine, floor=40)
    async with outsiders(engine, 3):
        await warm(gateway, 6)
        status = await gateway.status()
    assert status["lanes"][0]["outside_streams"] is None
    [advice] = [each["message"] for each in status["findings"] if each["code"] == "below_floor"]
    assert advice.index("call its engine directly") < advice.index("faster model")


async def test_once_it_has_gone_our_own_prefills_do_not_stand_in_for_it(engines, front):
    engine = await engines(slots=4, curve=Curve({1: 100, 4: 80}, 500))
    gateway = await front(engine)

    async def client(number):
        for turn in range(1000):
            await gateway.chat("chat", f"{number} {turn} river " * 100, max_tokens=1)

    async with AsyncExitStack() as stack:
        async with outsiders(engine, 2):
            await gateway.until_status(lambda status: status["lanes"][0]["outside_streams"] == 2)
            for number in range(6):
                stack.push_async_callback(leave, asyncio.create_task(client(number)))
            await asyncio.sleep(15)
            assert await outside_streams(gateway) == [2]
        await asyncio.sleep(15)
        assert await outside_streams(gateway) == [0]


async def test_a_request_of_ours_that_vllm_still_counts_after_an_abort_is_not_taken_for_it(engines, front):
    engine = await engines(dialect="vllm", **FAST)
    gateway, counts = await front(engine), set()
    async with gateway.running("chat", max_tokens=3000):
        await asyncio.sleep(2.2)
        stale = b"vllm:num_requests_running 1\nvllm:iteration_tokens_total_count 5000\n"
        engine.scripts = {"/metrics": Script([stale], content_type="text/plain")}
    for _ in range(30):
        await asyncio.sleep(0.2)
        counts.update(await outside_streams(gateway))
    assert counts == {0}


@pytest.mark.parametrize(
    ("dialect", "second"), [("llama.cpp", {}), ("vllm", {}), ("llama.cpp", {"model": "x"}), ("vllm", {"api_key": "k"})]
)
async def test_two_lanes_on_one_engine_do_not_take_each_other_for_it(engines, configure, dialect, second):
    engine = await engines(dialect=dialect, **FAST)
    lanes = {"a": {"url": engine.url}, "b": {"url": engine.url, **second}}
    gateway = await configure({"lanes": lanes, "routes": {"chat": {"lanes": ["a"]}, "code": {"lanes": ["b"]}}})
    async with gateway.running("chat", max_tokens=3000), gateway.running("code", max_tokens=3000):
        await asyncio.sleep(3)
        assert await outside_streams(gateway) == [0, 0]
        async with outsiders(engine, 1):
            await asyncio.sleep(1.5)
            assert await outside_streams(gateway) == [1, 1]


async def test_direct_callers_who_keep_the_engine_full_do_not_leave_us_one_slot(engines, front):
    engine = await engines(slots=4, curve=Curve({1: 100, 4: 50}, 5000))
    gateway = await front(engine, max_wait=30)
    await warm(gateway)

    async def caller():
        async with Client(engine.url) as client:
            for _ in range(60):
                await client.chat("m", max_tokens=200)

    async with AsyncExitStack() as stack:
        for _ in range(6):
            stack.push_async_callback(leave, asyncio.create_task(caller()))
        await asyncio.sleep(3)
        replies = await asyncio.gather(*(gateway.chat("chat", f"Hello {n}", max_tokens=200) for n in range(8)))
    assert [reply.status for reply in replies] == [200] * 8


async def test_a_lane_has_not_hung_when_it_takes_the_slot_that_we_thought_was_free(engines, front):
    engine = await engines(slots=2, curve=Curve({1: 100, 2: 80}))
    gateway = await front(engine)
    await warm(gateway)
    async with outsiders(engine, 1):
        await asyncio.sleep(1.5)
        await warm(gateway, 1)
        async with outsiders(engine, 1):
            task = asyncio.create_task(gateway.chat("chat", stream=True))
            await asyncio.sleep(40)
            assert (await gateway.lanes())["a"]["state"] == "up"
    assert (await task).whole
