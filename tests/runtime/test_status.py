"""What /admin/status says of a lane that is silent, or drained and down."""

import asyncio

import pytest

from gateway.simulator import Curve, Fault
from tests.cli.test_status import shown

pytestmark = pytest.mark.virtual_clock


async def only_lane(gateway):
    return (await gateway.status())["lanes"][0]


async def test_speed_counts_up_to_now_and_new_arrivals_do_not_hide_silence(engines, front):
    engine = await engines(slots=4, curve=Curve({1: 20, 4: 20}))
    gateway = await front(engine)
    engine.fault = Fault("hang", after=41)
    async with gateway.stream("chat", max_tokens=1000) as running:
        await running.read(41)
        engine.fault = Fault("hang")
        healthy = await gateway.status()
        assert healthy["lanes"][0]["streams"][0]["speed"] == pytest.approx(20, rel=0.01)
        assert healthy["lanes"][0]["silent_since"] is None
        await asyncio.sleep(2)
        late = asyncio.create_task(gateway.chat("chat", stream=True))
        await asyncio.sleep(67)
        lane = await only_lane(gateway)
        late.cancel()
    assert lane["streams"][0]["speed"] == pytest.approx(40 / 71, rel=0.01)
    assert (lane["state"], len(lane["streams"])) == ("down", 2)
    assert lane["silent_since"] == pytest.approx(healthy["time"], abs=0.2)


async def test_a_long_prefill_is_not_silence_for_itself_or_the_streams_that_it_freezes(engines, front):
    gateway = await front(await engines(slots=2, curve=Curve({1: 20}, prefill=50), context=32768))
    async with gateway.running("chat", max_tokens=20_000):
        reader = asyncio.create_task(gateway.chat("chat", "word " * 5000, stream=True, max_tokens=2))
        await asyncio.sleep(80)
        lane = await only_lane(gateway)
        assert (await reader).whole
    assert [stream["tokens"] > 0 for stream in lane["streams"]] == [True, False]
    assert lane["silent_since"] is None


async def test_draining_and_resuming_a_lane_that_is_down_keep_its_cause_and_time(engines, front):
    engine = await engines()
    gateway = await front(engine)
    await engine.kill()
    await gateway.until_status(lambda now: now["lanes"][0]["state"] == "down")
    down = await only_lane(gateway)
    await asyncio.sleep(60)
    await gateway.post(f"/admin/lanes/{down['name']}/drain")
    drained = await only_lane(gateway)
    assert (drained["state"], drained["since"]) == ("drained", down["since"])
    assert drained["health"] == {"state": "down", "detail": down["detail"], "since": down["since"]}
    assert drained["drained_since"] == pytest.approx(down["since"] + 60, abs=1)

    await gateway.post(f"/admin/lanes/{down['name']}/resume")
    assert await only_lane(gateway) == down


async def test_a_drained_lane_is_seen_to_go_down_and_to_come_back(engines, front):
    engine = await engines()
    gateway = await front(engine)
    await gateway.post(f"/admin/lanes/{(await only_lane(gateway))['name']}/drain")
    drained = await only_lane(gateway)
    for change, health in ((engine.kill, "down"), (engine.start, "up")):
        await change()
        await gateway.until_status(lambda now, health=health: now["lanes"][0]["health"]["state"] == health)
        lane = await only_lane(gateway)
        assert (lane["state"], lane["since"]) == ("drained", drained["since"])


async def test_a_waiter_has_the_reason_of_each_of_many_lanes(engines, front):
    gateway = await front(*[await engines(slots=1, curve=Curve({1: 1})) for _ in range(22)])
    requests = [asyncio.create_task(gateway.chat("chat", stream=True, max_tokens=500)) for _ in range(23)]
    await gateway.until_status(lambda now: now["queued"] == 1 and all(lane["streams"] for lane in now["lanes"]))
    (waiter,) = (await gateway.status())["queue"]
    for request in requests:
        request.cancel()
    assert (len(waiter["reasons"]), waiter["unlisted_reasons"]) == (22, 0)


async def test_a_floor_that_is_given_up_is_still_shown_and_outlasts_a_pause(engines, front):
    engine = await engines(slots=1, curve=Curve({1: 50}))
    gateway = await front(engine)
    terms = {"x-pacelane-floor": "30", "x-pacelane-priority": "low"}
    async with gateway.running("chat", max_tokens=300, headers=terms) as slowed:
        await slowed.read(20)
        assert (await only_lane(gateway))["streams"][0]["defended"]
        engine.curve = Curve({1: 5})
        await slowed.read(120)
        (stream,) = (await only_lane(gateway))["streams"]
        assert (stream["floor"], stream["defended"]) == (30, False) and stream["speed"] < 10
        assert "is slow" in shown(await gateway.status())

        engine.curve = Curve({1: 50})
        async with gateway.running("chat", max_tokens=1000) as urgent:
            status = await gateway.status()
        (waiter,) = status["queue"]
        assert "tokens, for chat" in shown(status)
        assert (waiter["floor"], waiter["paused"]["cause"]) == (30, "priority")
        assert waiter["paused"]["for"] == urgent.headers["x-request-id"]

        await slowed.read(waiter["paused"]["tokens"] + 40)
        (stream,) = (await only_lane(gateway))["streams"]
        assert stream["tokens"] == pytest.approx(waiter["paused"]["tokens"] + 40, abs=2)
        assert stream["floor"] == 30 and stream["speed"] < 10  # as its client has had it
