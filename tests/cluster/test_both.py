"""What must hold with either ledger. With the local one, the three replicas are one and the same."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest

from gateway.core.messages import Limitation
from gateway.domain import Code, Priority, Refusal, State
from gateway.simulator import Curve
from tests.harness import leave, until
from tests.runtime.replica import Replica, config_of, demand_for


@pytest.fixture(params=["local", "redis"])
async def fleet(request, engines, stopped_redis, join, patient):
    """`await fleet(a={...}, b={...})` gives three replicas in front of these lanes."""

    async def start(**lanes):
        config = config_of(
            **{name: {"url": await engines(curve=Curve({1: 120})), **lane} for name, lane in lanes.items()}
        )
        if request.param == "local":
            return [await stack.enter_async_context(Replica.open(config))] * 3
        await stopped_redis.up()
        return [await join(config) for _ in range(3)]

    async with AsyncExitStack() as stack:
        yield start


def queued(replicas):
    return sum(len(replica.waiters) for replica in set(replicas))


async def until_held(holder, seen_by, lane="a"):
    await until(lambda: holder is seen_by or seen_by.lane(lane).reservations, every=0.005)


@pytest.mark.parametrize(
    ("lane", "fields", "running"),
    [
        ({"slots": 2}, {}, 2),
        ({"slots": 5}, {"choices": 2}, 2),
        ({"experts": {"total": 8, "active": 2, "max_touched": 0.5}}, {}, 2),
        ({"context_pool": 3500}, {"prompt": 1000, "max_tokens": 100}, 3),
        ({}, {"floor": 45}, 3),
        ({}, {"key": "k", "max_streams": 4}, 4),
    ],
    ids=["slots", "choices", "sparsity", "pool", "floor", "key"],
)
async def test_a_limit_does_not_multiply_with_replicas(fleet, lane, fields, running):
    replicas = await fleet(a=lane)
    for replica in replicas:
        replica.knows("a", {1: 100, 2: 70, 3: 52, 4: 40})
    asked = {replica.ask(**fields): replica for replica in replicas * 4}
    while asked:
        await until(lambda: sum(task.done() for task in asked) + queued(replicas) == len(asked), every=0.005)
        await until(lambda: sum(task.done() for task in asked) >= min(running, len(asked)), every=0.005)
        admitted = [task for task in asked if task.done()]
        assert len(admitted) == min(running, len(asked))
        asked.pop(admitted[0]).release(admitted[0].result())


async def test_a_floor_binds_a_neighbour(fleet):
    one, two, _ = await fleet(a={"gpus": [0]}, b={"gpus": [0]}, apart={"gpus": [1]})
    for replica in (one, two):
        replica.knows("a", {1: 100})
        replica.knows("b", {1: 100})
    stream = await one.ask("a", floor=60)
    waiting = await two.waits(Code.SPEED, "b")
    await two.ask("apart")
    one.release(stream)
    await waiting


@pytest.mark.parametrize(
    ("lane", "fields"), [({"exclusive": "card"}, {}), ({}, {"key": "k", "max_streams": 1})], ids=["exclusive", "key"]
)
async def test_a_limit_that_spans_hosts_holds_in_a_race(fleet, lane, fields):
    one, two, _ = replicas = await fleet(a={"host": "x", **lane}, b={"host": "y", **lane})
    for _ in range(3):
        asked = {one.ask("a", **fields): one, two.ask("b", **fields): two}
        [first], [second] = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        await until(lambda: queued(replicas) == 1, every=0.005)
        asked[first].release(first.result())
        asked[second].release(await second)
        await until(lambda: not any(each.leases("a") or each.leases("b") for each in replicas), every=0.005)


async def test_a_long_prompt_waits_for_a_reserve_and_starts_when_it_has_grown(fleet):
    one, two, _ = await fleet(a={})
    for replica in (one, two):
        replica.knows("a", {1: 200, 2: 200}, prefill=100)
    stream = await one.ask(floor=10)
    one.write(stream)
    long = await two.waits(Code.STALL, prompt=3000)
    one.write(stream, 2000)
    await long


async def test_a_reserve_that_is_only_credited_is_spent_once(fleet):
    one, two, three = replicas = await fleet(a={})
    for replica in replicas:
        replica.knows("a", {1: 10, 2: 10, 3: 10}, prefill=100)
    silent = await one.ask(floor=0.1)  # it has about 146 s in hand by its sixteenth token
    silent.limited(Limitation.UNSEEN)
    await until(
        lambda: all(each.leases() and not each.lane().leases[0].state.watched for each in replicas), every=0.005
    )
    reading = await two.ask(prompt=10_000)
    await until(lambda: one.leases() == three.leases() == 2, every=0.005)
    for replica in replicas:
        [lease] = (lease for lease in replica.lane().leases if not lease.state.watched)
        assert 99 < lease.state.counted_at - reading.lease.admitted_at < 110


@pytest.mark.parametrize("ending", ["served", "leaves"])
async def test_a_hold_keeps_later_requests_off_the_lane_until_its_waiter_has_gone(fleet, ending):
    one, two, three = await fleet(a={"slots": 2})
    stream = await one.ask()
    large = await two.waits(Code.SLOTS, choices=2)
    await until_held(two, three)
    small = await three.waits(Code.HELD)
    if ending == "leaves":
        await leave(large)
    else:
        one.release(stream)
        admission = await large
        assert not small.done()
        two.release(admission)
    await small


async def test_a_high_priority_goes_first_wherever_it_arrives(fleet):
    one, two, _ = await fleet(a={"slots": 1})
    stream = await one.ask()
    one.write(stream)  # so that it can no longer be paused
    await until(lambda: two.leases() and two.lane().leases[0].state.first_at, every=0.005)
    low = await one.waits(Code.SLOTS, priority=Priority.LOW)
    high = await two.waits(Code.SLOTS, priority=Priority.HIGH)
    await until_held(two, one)
    one.release(stream)
    admission = await high
    assert not low.done()
    two.release(admission)
    await low


async def test_a_drain_and_a_resume_reach_every_replica(fleet):
    one, two, three = await fleet(a={"slots": 1})
    stream = await two.ask()
    waiting = await three.waits(Code.SLOTS)
    await one.set_drained({"a"}, True)
    with pytest.raises(Refusal, match="drained"):
        await waiting
    await two.until_state(State.DRAINED)
    assert two.leases() == 1
    two.release(stream)
    await two.set_drained({"a"}, False)
    await one.until_state(State.UP)
    await one.ask()


async def test_a_lane_that_is_too_slow_is_found_out_by_probes_and_never_by_a_request(fleet, monkeypatch):
    monkeypatch.setattr("gateway.core.model.speed.profile.AGREEMENT_FACTOR", 100)  # probes agree on a busy machine
    replicas = await fleet(a={})
    outcomes = await asyncio.gather(
        *(replica.ask(floor=10**5, own_floor=True, max_wait=10) for replica in replicas), return_exceptions=True
    )
    assert [getattr(outcome, "code", "admitted") for outcome in outcomes] == ["floor_unreachable"] * 3


async def test_no_replica_starves(fleet):
    busy, quiet, _ = await fleet(a={"slots": 1})
    served = []

    async def use(replica, name):
        admission = await replica.ask()
        served.append(name)
        await asyncio.sleep(0.005)
        replica.release(admission)

    async def keep_busy():
        while served.count("quiet") < 5 and len(served) < 600:
            await use(busy, "busy")

    async with asyncio.TaskGroup() as group:
        for _ in range(4):
            group.create_task(keep_busy())
        for _ in range(5):
            await use(quiet, "quiet")
    assert len(served) < 150


async def test_however_requests_end_each_lease_is_released_once_and_no_limit_is_passed(fleet):
    replicas = await fleet(a={"slots": 2, "exclusive": "card"}, b={"slots": 3, "exclusive": "card"})
    chance, running, endings, seen = random.Random(1), Counter(), Counter(), set()

    async def request(replica, lane):
        admission = await replica.take(demand_for(lane, max_wait=chance.choice([0, 0.01, 30])))
        try:
            running[lane] += 1
            seen.add((running["a"], running["b"]))
            await asyncio.sleep(chance.choice([0, 0.003]))
        finally:
            running[lane] -= 1
            replica.release(admission)
            replica.release(admission)

    async def client():
        for _ in range(30):
            task = asyncio.create_task(request(chance.choice(replicas), chance.choice("ab")))
            if chance.random() < 0.4:
                for _ in range(chance.randrange(30)):
                    await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait([task])
            with suppress(Refusal):
                endings["left" if task.cancelled() else task.result() or "served"] += 1

    await asyncio.gather(*(client() for _ in range(8)))
    assert endings["left"] and endings["served"]
    assert seen <= {(1, 0), (2, 0), (0, 1), (0, 2), (0, 3)}
    assert not queued(replicas)
    await until(
        lambda: not any(lane.leases or lane.reservations for each in replicas for lane in each.fleet.lanes.values())
    )
    assert not any(count for replica in replicas for count in replica.scheduler.book.streams.values())
