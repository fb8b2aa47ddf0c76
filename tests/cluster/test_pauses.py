"""While Redis stands still, the replicas together stay within a lane's slots."""

import asyncio
import json

import pytest

from gateway.domain import Refusal, State
from gateway.simulator import Script
from tests.harness import until
from tests.runtime.replica import config_of


class Load:
    """Clients of several replicas, and the most slots that they have held at once."""

    def __init__(self):
        self.held = self.peak = self.served = 0

    def count(self, slots):
        self.held += slots
        self.peak = max(self.peak, self.held)

    async def ask(self, replica, choices=1):
        for _ in range(1000):
            admission = await replica.ask(choices=choices)
            self.count(choices)
            await asyncio.sleep(0.05)
            self.count(-choices)
            replica.release(admission)
            self.served += 1


@pytest.fixture
async def load():
    load = Load()
    load.clients = []
    yield load
    for client in load.clients:
        client.cancel()
    await asyncio.gather(*load.clients, return_exceptions=True)


@pytest.mark.parametrize(
    ("how", "slots", "holdings", "choices"),
    [
        ("SIGSTOP", 4, [3, 0], 1),
        ("CLIENT PAUSE", 4, [3, 0], 1),
        ("SIGSTOP", 2, [0, 0, 0], 1),
        ("CLIENT PAUSE", 4, [3, 0], 2),
    ],
    ids=["over its share", "client pause", "fewer slots than replicas", "several choices"],
)
async def test_a_pause_exceeds_no_lanes_slots(engines, redis, join, load, how, slots, holdings, choices):
    config = config_of(a={"url": await engines(slots=slots)})
    replicas = [await join(config) for _ in holdings]
    lasting = [await replica.ask() for replica, count in zip(replicas, holdings, strict=True) for _ in range(count)]
    load.count(len(lasting))
    await until(lambda: all(replica.leases() == len(lasting) for replica in replicas), every=0.005)

    if how == "SIGSTOP":
        redis.freeze()
    else:
        await redis.send("CLIENT", "PAUSE", 3000, "ALL")
    load.clients = [asyncio.create_task(load.ask(replica, choices)) for replica in replicas * 3]
    await until(lambda: not any(replica.ledger.connected for replica in replicas))
    if choices == 1:
        await until(lambda: load.served >= 6)  # the free slots are still used
    redis.thaw()
    await until(lambda: all(replica.ledger.sharers is None for replica in replicas))
    load.count(-len(lasting))
    for admission in lasting:
        replicas[0].release(admission)
    served = load.served
    await until(lambda: load.served >= served + 6)
    assert load.peak == slots


async def test_a_pause_that_only_one_replica_notices_exceeds_no_lanes_slots(engines, redis, path, join):
    config = config_of(a={"url": await engines(slots=2)})
    troubled, unaware = await join(config, path.url), await join(config)
    await until(lambda: troubled.ledger.shared, every=0.005)
    path.cut = True
    await until(lambda: not troubled.ledger.connected, every=0.005)
    path.cut = False
    asked = [replica.ask() for replica in (troubled, unaware, unaware)]
    await until(lambda: troubled.ledger.sharers is None and sum(task.done() for task in asked) >= 2)
    assert sum(task.done() for task in asked) == 2


async def outcomes(asked):
    return await asyncio.gather(*asked, return_exceptions=True)


def admitted(results):
    return sum(not isinstance(each, Refusal) for each in results)


@pytest.fixture
def lasting_soon(monkeypatch):
    monkeypatch.setattr("gateway.cluster.outage.LONGEST_PAUSE", 0.2)
    monkeypatch.setattr("gateway.cluster.redis.NOTICED_IN", 0.1)


async def lose(redis, *replicas):
    await until(lambda: all(replica.ledger.shared for replica in replicas), every=0.005)
    redis.kill()
    await until(lambda: not any(replica.ledger.connected for replica in replicas), every=0.005)


@pytest.mark.parametrize(("slots", "holdings"), [(2, [0, 0, 0]), (5, [0, 0]), (4, [3, 0])])
async def test_a_long_outage_fills_a_lane_and_no_more(engines, redis, join, lasting_soon, slots, holdings):
    config = config_of(a={"url": await engines(slots=slots)})
    replicas = await asyncio.gather(*(join(config) for _ in holdings))
    held = [await replica.ask() for replica, count in zip(replicas, holdings, strict=True) for _ in range(count)]
    await until(lambda: all(replica.leases() == len(held) for replica in replicas), every=0.005)
    await lose(redis, *replicas)
    results = await outcomes(replica.ask(max_wait=1) for replica in replicas * slots)
    assert len(held) + admitted(results) == slots


async def test_in_a_long_outage_a_replica_with_no_slot_sends_its_clients_on(engines, redis, join, lasting_soon):
    config = config_of(a={"url": await engines(slots=1)})
    holder, other = await asyncio.gather(join(config), join(config))
    stream = await holder.ask()
    await until(other.leases, every=0.005)
    await lose(redis, holder, other)
    await other.until_state(State.DOWN)
    with pytest.raises(Refusal, match="Redis cannot be reached") as refusal:
        await other.ask()
    assert refusal.value.status == 503

    holder.release(stream)
    holder.release(await holder.ask())
    await redis.up()
    await other.until_state(State.UP)
    await other.ask()


@pytest.mark.parametrize(("slots", "early"), [(2, 2), (7, 2), (2, 1)])
async def test_replicas_that_start_in_an_outage_overfill_no_lane(engines, redis, join, lasting_soon, slots, early):
    config = config_of(a={"url": await engines(slots=slots)})
    replicas = await asyncio.gather(*(join(config, expected=3) for _ in range(early)))
    redis.kill()
    await until(lambda: not any(replica.ledger.connected for replica in replicas), every=0.005)
    replicas += [await join(config, expected=3, wait=False) for _ in range(3 - early)]
    assert admitted(await outcomes(replica.ask(max_wait=1) for replica in replicas * slots)) == slots


async def test_choices_that_exceed_a_replicas_slots_wait_no_longer_than_max_wait_and_hold_nothing(
    engines, redis, join, monkeypatch
):
    monkeypatch.setattr("gateway.cluster.outage.LONGEST_PAUSE", 600)
    config = config_of(a={"url": await engines(slots=4)})
    replica, other = await asyncio.gather(join(config), join(config))
    await lose(redis, replica, other)
    patient = replica.ask(choices=3, max_wait=600)
    await asyncio.wait_for(replica.ask(), 10)
    for choices in (2, 3):  # more than it has free, and more than it has
        with pytest.raises(Refusal) as refusal:
            await asyncio.wait_for(replica.ask(choices=choices, max_wait=0.1), 10)
        assert refusal.value.code == "queue_timeout"
    await redis.up()
    await asyncio.wait_for(patient, 10)


async def test_a_model_and_its_adapter_are_dealt_one_set_of_slots(engines, redis, join, lasting_soon):
    cards = [{"id": "m", "owned_by": "vllm"}, {"id": "tuned", "owned_by": "vllm", "parent": "m"}]
    engine = await engines(dialect="vllm", scripts={"/v1/models": Script([json.dumps({"data": cards}).encode()])})
    config = config_of(a={"url": engine, "model": "m", "slots": 2}, b={"url": engine, "model": "tuned", "slots": 2})
    replicas = await asyncio.gather(join(config), join(config))
    await lose(redis, *replicas)
    assert admitted(await outcomes(replica.ask(lane, max_wait=1) for replica in replicas for lane in "ab")) == 2


async def test_a_stream_that_must_have_ended_does_not_keep_another_replicas_share(engines, redis, join, monkeypatch):
    monkeypatch.setattr("gateway.cluster.outage.LONGEST_PAUSE", 600)
    config = config_of(a={"url": await engines(slots=2)})
    holder, other = await join(config), await join(config)
    holder.knows("a", {1: 100, 2: 100})
    for max_tokens in (None, 5):
        await holder.ask(max_tokens=max_tokens)
    await until(lambda: other.leases() == 2, every=0.005)
    redis.freeze()
    await asyncio.wait_for(other.ask(), 10)
    assert not other.ledger.connected


async def test_a_flushed_release_is_not_counted_in_a_pause(engines, redis, path, join, monkeypatch):
    monkeypatch.setattr("gateway.cluster.outage.LONGEST_PAUSE", 600)
    config = config_of(a={"url": await engines(slots=2)})
    holder, other = await join(config, path.url), await join(config)
    streams = [await holder.ask() for _ in range(2)]
    await until(lambda: other.leases() == 2 and holder.ledger.shared, every=0.005)
    path.delay = 0.05
    for stream in streams:
        holder.release(stream)
    await holder.ledger.flush()
    await redis.send("PING")  # it may answer the holder just before it tells the other, and must not stop in between
    redis.freeze()
    holder.release(await asyncio.wait_for(holder.ask(), 10))
    await asyncio.wait_for(holder.ledger.flush(), 10)
    await asyncio.wait_for(other.ask(), 10)
