"""Redis late, frozen, flushed, restarted or gone: no request hangs, and the counts heal."""

import asyncio

import pytest

from gateway.domain import Code, Refusal, State
from tests.harness import until
from tests.runtime.replica import config_of

PROMPTLY = 5  # seconds; far more than a request needs, and far less than a hang


@pytest.fixture
async def config(engines):
    return config_of(a={"url": await engines(slots=4)}, b={"url": await engines()})


async def healed(*replicas, leases):
    def agree():
        return all(n.ledger.connected and n.ledger.sharers is None and n.leases() == leases for n in replicas)

    await until(agree, describe=lambda: [(n.ledger.connected, n.ledger.sharers, n.leases()) for n in replicas])


@pytest.mark.parametrize("trouble", ["frozen", "restarted", "late"])
async def test_in_an_outage_each_replica_serves_its_share_and_then_the_counts_heal(config, redis, path, join, trouble):
    one, two = [await join(config, path.url if trouble == "late" else None) for _ in range(2)]
    ending, lasting = await one.ask(), await two.ask()
    await healed(one, two, leases=2)
    path.delay = 0.5
    if trouble != "late":
        (redis.freeze if trouble == "frozen" else redis.kill)()

    begun = await asyncio.wait_for(one.ask(), PROMPTLY)
    one.release(ending)
    await until(lambda: not two.ledger.connected)
    await asyncio.wait_for(two.ask(), PROMPTLY)
    over_its_share = await two.waits(Code.SLOTS)
    await one.set_drained({"b"}, True)

    path.delay = 0
    redis.thaw()
    if trouble == "restarted":
        await redis.up()
    await over_its_share
    await healed(one, two, leases=4)
    await two.until_state(State.DRAINED, "b")
    one.release(begun)
    two.release(lasting)
    await healed(one, two, leases=2)


async def test_a_flush_frees_no_slot_and_forgets_no_drain(config, redis, path, join, patient):
    one, two = await join(config, path.url), await join(config)
    streams = [await one.ask() for _ in range(4)]
    await one.set_drained({"b"}, True)
    await two.until_state(State.DRAINED, "b")
    waiting = await two.waits(Code.SLOTS)

    path.delay = 0.2  # so that the replica with the waiter is the first to register again
    await redis.send("FLUSHALL")
    await two.set_drained({"another"}, True)
    await until(lambda: redis_has(redis, " stream ", 4))
    path.delay = 0
    late = await join(config)
    assert (late.leases(), late.lane("b").state) == (4, State.DRAINED)
    assert not waiting.done()
    one.release(streams[0])
    await waiting
    await healed(one, two, late, leases=4)


async def redis_has(redis, kind, count):
    return sum(kind in field for field in await redis.send("HKEYS", "{pacelane:v1}:state")) >= count


async def test_a_redis_that_comes_back_with_an_old_copy_is_corrected(config, redis, join):
    one, two = await join(config), await join(config)
    old = [await one.ask() for _ in range(3)]
    await redis.send("SAVE")
    for stream in old:
        one.release(stream)
    await two.ask()
    await healed(one, two, leases=1)
    redis.kill()
    await until(lambda: not (one.ledger.connected or two.ledger.connected))
    await redis.up()
    await healed(one, two, leases=1)


async def test_with_refuse_an_outage_refuses_requests_and_waiters_and_ends_no_stream(config, redis, join):
    replica = await join(config, refuse=True)
    streams = [await replica.ask() for _ in range(4)]
    waiting = await replica.waits(Code.SLOTS)
    redis.freeze()
    for asking in (replica.ask("b"), waiting):
        with pytest.raises(Refusal, match="Redis cannot be reached") as refusal:
            await asyncio.wait_for(asking, PROMPTLY)
        assert (refusal.value.status, refusal.value.code) == (503, "no_lane_available")
    replica.release(streams[0])
    redis.thaw()
    await replica.until_state(State.UP)
    await replica.ask()
    await healed(replica, leases=4)


async def test_a_replica_starts_without_redis_and_joins_when_it_comes(config, stopped_redis, join, caplog):
    early = await join(config, expected=4, wait=False)
    await asyncio.wait_for(early.ask(), PROMPTLY)
    await early.waits(Code.SLOTS)
    await stopped_redis.up()
    await healed(early, await join(config), leases=2)
    assert "Redis cannot be reached" in caplog.text


@pytest.mark.parametrize("refuse", [False, True])
async def test_a_replica_that_is_still_connecting_neither_overfills_a_lane_nor_refuses(
    config, path, join, patient, refuse
):
    running = await join(config)
    streams = [await running.ask() for _ in range(4)]
    path.delay = 0.05
    starting = await join(config, path.url, refuse=refuse, wait=False)
    waiting = await starting.waits(Code.SLOTS)
    running.release(streams[0])
    await waiting


async def test_a_replica_that_is_cut_off_loses_its_leases_and_registers_them_again(config, path, join, monkeypatch):
    monkeypatch.setattr("gateway.cluster.redis.LEASE_LIFE", 2)
    lost, other = await join(config, path.url), await join(config)
    await lost.ask(choices=3)
    await lost.waits(Code.SLOTS, choices=2)
    await until(lambda: other.lane().reservations)
    path.cut = True
    await until(lambda: other.ledger.connected and not (other.leases() or other.lane().reservations))
    path.cut = False
    await until(lambda: other.leases() and other.leases() == lost.leases())


async def test_a_lost_subscription_is_made_again(config, redis, join):
    one, two = await join(config), await join(config)
    assert await redis.send("CLIENT", "KILL", "TYPE", "pubsub") >= 1
    await one.ask()
    await until(lambda: subscribers(redis, 2))
    await healed(one, two, leases=1)


async def subscribers(redis, count):
    return sum(listening for _, listening in await redis.send("PUBSUB NUMSUB", "{pacelane:v1}:0")) == count


async def test_what_cannot_be_read_in_redis_stops_nothing(config, redis, join, patient):
    one = await join(config)
    await redis.send("HSET", "{pacelane:v1}:state", "x stream 1", b"\xff{", "x wants", '{"lanes": 1}', "odd", "")
    await redis.send("RPUSH", "{pacelane:v1}:log", "not a change")
    await redis.send("HINCRBY", "{pacelane:v1}:meta", "seq", 1)
    await redis.send("PUBLISH", "{pacelane:v1}:0", b"\xff")
    await asyncio.wait_for(one.ask(), PROMPTLY)
    two = await join(config)
    await two.ask()
    await healed(one, two, leases=2)


async def test_a_resume_during_an_outage_outlasts_the_others_memory_of_the_drain(config, redis, join):
    one, two = await join(config), await join(config)
    await one.set_drained({"b"}, True)
    await two.until_state(State.DRAINED, "b")
    redis.kill()
    await until(lambda: not (one.ledger.connected or two.ledger.connected))
    await one.set_drained({"b"}, False)
    await redis.up()
    await healed(one, two, leases=0)
    for replica in (two, one):
        await replica.until_state(State.UP, "b")
