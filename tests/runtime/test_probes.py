"""When a lane gets a speed probe, and what comes of it. Floors are far from the speeds, since these are timed."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest

from gateway.domain import Code, Refusal
from gateway.simulator import Curve, Fault
from tests.harness import until
from tests.runtime.replica import Replica, config_of

pytestmark = pytest.mark.virtual_clock


@pytest.fixture
async def behind(rig):
    """`await behind(engine, **settings)` gives a scheduler whose lane `a` is that engine."""
    async with AsyncExitStack() as stack:
        yield lambda engine, **lane: stack.enter_async_context(Replica.open(config_of(a={"url": engine, **lane})))


async def test_only_a_floor_causes_a_probe_and_only_the_first(engines, behind):
    replica = await behind(engine := await engines(curve=Curve({1: 200})))
    replica.release(await replica.ask())
    assert engine.requests == []
    replica.release(admission := await replica.ask(floor=10))
    assert admission.predicted_speed > 10
    probes = len(engine.requests)
    await replica.ask(floor=10)
    assert len(engine.requests) == probes > 0


async def test_a_busy_lane_or_its_neighbour_is_never_probed(engines):
    first, second = await engines(), await engines()
    async with Replica.open(config_of(a={"url": first}, b={"url": second})) as replica:
        running = await replica.ask("a")
        waiting = [await replica.waits(Code.UNMEASURED, "b", floor=10), replica.ask("a", floor=10)]
        await until(lambda: len(replica.waiters) == 2)
        assert (replica.leases("a"), replica.leases("b")) == (1, 0)
        replica.release(running)
        replica.release(await waiting[0])
        await waiting[1]


@pytest.mark.parametrize(
    "server", [{"dialect": "ollama"}, {"router": True}, {}], ids=["ollama", "router", "sleeping llama.cpp"]
)
async def test_a_probe_never_loads_a_model(engines, behind, server):
    replica = await behind(engine := await engines(preloaded=False, **server), speed={"decode": 20})
    replica.release(await replica.ask(floor=10))
    with pytest.raises(Refusal, match="No lane can reach"):
        await replica.ask(floor=50, own_floor=True)
    assert replica.leases() == 0  # a probe takes its lease at once
    assert engine.loads == engine.requests == []


async def test_nor_one_that_has_unloaded_since_it_was_last_seen(engines, behind):
    replica = await behind(engine := await engines(dialect="ollama"))
    engine.unload()
    await replica.ask(floor=10)
    assert engine.loads == []


async def test_a_verdict_lapses_when_the_model_unloads_and_the_next_request_is_its_trial(engines, behind):
    replica = await behind(engine := await engines(dialect="ollama"))
    replica.knows("a", {1: 5})
    engine.unload()
    await replica.discovery.watcher_of(replica.lane()).check()
    await replica.ask(floor=50, own_floor=True)
    assert engine.requests == []


async def test_a_floor_out_of_reach_is_refused_once_measured_and_refusals_bring_few_probes(
    engines, behind, monkeypatch
):
    monkeypatch.setattr("gateway.core.model.speed.profile.AGREEMENT_FACTOR", 100)  # probes agree on a busy machine
    replica = await behind(engine := await engines(curve=Curve({1: 100})))
    with pytest.raises(Refusal, match="No lane can reach"):
        await replica.ask(floor=5000, own_floor=True)
    measured = len(engine.requests)
    for _ in range(30):
        with suppress(Refusal):
            replica.release(await replica.ask(floor=5000, own_floor=True))
        await asyncio.sleep(0.02)
    assert len(engine.requests) <= measured + 2


async def test_a_declared_speed_that_is_too_low_is_corrected_by_one_probe(engines, behind):
    replica = await behind(engine := await engines(curve=Curve({1: 200})), speed={"decode": 2})
    with pytest.raises(Refusal, match="No lane can reach"):
        await replica.ask(floor=10, own_floor=True)
    await until(lambda: engine.requests and not replica.leases())
    await replica.ask(floor=10, own_floor=True)
    assert len(engine.requests) == 1


@pytest.mark.parametrize("trouble", [{"fault": Fault("status")}, {"answer": "No."}], ids=["fails", "stops early"])
async def test_where_probes_tell_nothing_the_request_is_the_trial(engines, behind, trouble):
    replica = await behind(engine := await engines(**trouble))
    await replica.ask(floor=10)
    assert 1 <= len(engine.requests) <= 8


async def test_a_floor_of_over_half_the_speed_still_finds_that_two_streams_fit(engines, behind):
    replica = await behind(await engines(curve=Curve({1: 100})))
    replica.knows("a", {1: 100})
    first = await replica.ask(floor=55)
    second = await replica.waits(Code.SPEED, floor=55)
    replica.release(first)
    await second
    assert 2 in replica.lane().profile.curve.batches


async def test_a_lane_that_slows_fivefold_is_left_within_three_requests_and_returns(engines, front):
    fast, steady = await engines(curve=Curve({1: 150})), await engines(curve=Curve({1: 70}))
    gateway = await front(fast, steady, floor=40)

    async def served_by():
        reply = await gateway.chat("chat", max_tokens=24)
        assert reply.whole, reply
        return reply.lane

    async def settled_on_the_fast_lane():
        return [await served_by() for _ in range(3)] == ["a"] * 3

    await until(settled_on_the_fast_lane)
    fast.slowdown = 5
    assert [await served_by() for _ in range(6)][3:] == ["b"] * 3
    fast.slowdown = 1
    await until(settled_on_the_fast_lane, timeout=60)


async def crowd(gateway, seconds):
    """The lanes that answer two clients, who ask without a break for so long."""
    loop = asyncio.get_running_loop()
    end, lanes = loop.time() + seconds, set()

    async def client():
        while loop.time() < end:
            lanes.add((await gateway.chat("chat", max_tokens=40)).lane)

    await asyncio.gather(client(), client())
    return lanes


async def test_a_lane_that_was_slow_from_its_first_request_returns_once_it_is_well(engines, front):
    steady, cold = [await engines(slots=1, curve=Curve({1: 100}), slowdown=factor) for factor in (1, 10)]
    gateway = await front(steady, cold)
    assert await crowd(gateway, 3) == {"a", "b"}
    assert await crowd(gateway, 3) == {"a"}
    cold.slowdown = 1
    assert await crowd(gateway, 20) == {"a", "b"}


async def test_a_lane_that_stays_slow_is_probed_ever_less_and_only_while_requests_wait(engines, front):
    steady, slow = [await engines(slots=1, curve=Curve({1: 20}), slowdown=factor) for factor in (1, 10)]
    gateway = await front(steady, slow)
    await crowd(gateway, 3)
    for _ in range(10):
        await gateway.chat("chat", max_tokens=40)
    assert len(slow.requests) == 1
    assert await crowd(gateway, 300) == {"a"}
    assert 2 <= len(slow.requests) - 1 <= 5


async def test_a_hiccup_at_the_end_of_one_reply_does_not_leave_a_lane_idle(engines, front):
    lanes = {name: await engines(slots=1, curve=Curve({1: 100})) for name in "ab"}
    gateway = await front(*lanes.values())
    assert await crowd(gateway, 3) == {"a", "b"}
    await asyncio.sleep(300)  # so that their speeds have held for long
    async with gateway.running("chat", max_tokens=120) as reply:
        await reply.read(tokens=100)
        lanes[reply.lane].slowdown = 4
        await reply.read()
    lanes[reply.lane].slowdown = 1
    assert await crowd(gateway, 3) == {"a", "b"}
