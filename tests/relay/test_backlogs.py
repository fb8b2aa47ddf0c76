"""Batch work that waits: it gives way under overload, and outlasts its lane's absence."""

import asyncio

import pytest

from gateway.simulator import Fault, words
from tests.relay.pausing import HIGH, LOW, WORK, attempts, lane_of, one_slot, until_written

pytestmark = pytest.mark.virtual_clock

UNPAUSED = {"x-pacelane-pause": "never"}


@pytest.fixture
async def engine(engines):
    return await one_slot(engines)


def send(gateway, count, headers, **fields):
    prompt = f"{WORK} [[tokens=20]]"
    return [asyncio.create_task(gateway.chat("chat", prompt, headers=headers, **fields)) for _ in range(count)]


async def test_a_full_queue_sheds_batch_work_for_a_person(engine, front):
    gateway = await front(lane_of(engine), limits={"max_queue": 4})
    async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH | UNPAUSED):
        batch = send(gateway, 4, LOW)
        await gateway.until_queued(4)
        (person,) = send(gateway, 1, {})
        await asyncio.sleep(1)
    assert (await person).whole
    assert [reply.code for reply in await asyncio.gather(*batch)].count("queue_full") == 1


async def test_no_person_is_shed_for_another_keys_batch_work(engine, front):
    keys = {"admin": {"key": "secret", "admin": True}, "batch": {"key": "batch-secret", "priority": "low"}}
    gateway = await front(lane_of(engine), limits={"max_queue": 4}, keys=keys)
    async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH | UNPAUSED):
        people = send(gateway, 4, {})
        await gateway.until_queued(4)
        assert (await gateway.chat("chat", headers={"authorization": "Bearer batch-secret"})).code == "queue_full"
    assert all(reply.whole for reply in await asyncio.gather(*people))


async def test_batch_work_outlasts_a_drain_and_a_person_is_told_at_once(engine, front):
    gateway = await front(lane_of(engine), max_wait=300)
    await gateway.post("/admin/lanes/a/drain")
    batch = send(gateway, 3, LOW)
    await asyncio.sleep(100)
    assert (await gateway.chat("chat")).code == "no_lane_available"
    assert [waiter["cause"] for waiter in (await gateway.status())["queue"]] == ["drained"] * 3
    await gateway.post("/admin/lanes/a/resume")
    assert all(reply.whole for reply in await asyncio.gather(*batch))


@pytest.mark.parametrize("stream", [True, False])
async def test_batch_work_outlasts_a_slow_restart(engine, front, stream):
    gateway = await front(lane_of(engine), max_wait=300)
    batch = send(gateway, 3, LOW, stream=stream)
    await until_written(engine, 5)
    await engine.kill()
    await asyncio.sleep(100)
    await engine.start()
    assert [(reply.whole, reply.text) for reply in await asyncio.gather(*batch)] == [(True, words(20))] * 3


async def test_it_outlasts_a_restart_behind_a_proxy_whose_health_pages_stay_green(engine, front):
    gateway = await front(lane_of(engine), max_wait=300)
    engine.fault = Fault("status", status=502)
    batch = send(gateway, 5, LOW)
    await asyncio.sleep(20)
    engine.fault = None
    assert all(reply.whole for reply in await asyncio.gather(*batch))


async def test_it_is_told_why_once_max_wait_is_over(engine, front):
    gateway = await front(lane_of(engine), max_wait=30)
    await gateway.post("/admin/lanes/a/drain")
    reply = await gateway.chat("chat", headers=LOW)
    assert (reply.status, reply.code) == (503, "no_lane_available")


async def test_a_request_that_keeps_killing_its_lane_is_given_up(engine, front):
    gateway = await front(lane_of(engine), max_wait=300)
    engine.fault = Fault("cut", after=2, marker=WORK)
    (work,) = send(gateway, 1, LOW)
    assert ((await work).code, len(attempts(engine))) == ("lane_failed", 3)


async def test_a_drain_outlives_a_new_name_and_ends_under_it(engine, front):
    gateway = await front(lane_of(engine))
    await gateway.post("/admin/lanes/a/drain")
    await gateway.reload({"lanes": {"z": lane_of(engine)}, "routes": {"chat": {"lanes": ["z"]}}})
    assert (await gateway.chat("chat")).code == "no_lane_available"
    await gateway.post("/admin/lanes/z/resume")
    assert (await gateway.chat("chat")).whole
