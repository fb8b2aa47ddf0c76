"""Every key has an expiry, so a Redis that is short of memory may evict any one of them."""

import asyncio

import pytest

from gateway.cluster.names import DEFAULT_NAMES, Kept
from gateway.domain import Code, State
from tests.harness import until
from tests.runtime.replica import config_of

PROMPTLY = 10  # seconds; far more than a request needs, and far less than a hang

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture
async def config(engines):
    return config_of(a={"url": await engines(slots=2)}, b={"url": await engines()})


async def leave_a_dead_replicas_lease(redis, replica, life):
    """As Redis has it when its replica was killed. It expires in `life` seconds."""
    [field] = [field for field in await redis.send("HKEYS", DEFAULT_NAMES.start + "state") if " stream " in field]
    lease = (await redis.send("HGET", DEFAULT_NAMES.start + "state", field)).replace(
        replica.lane().id, replica.lane("b").id
    )
    await redis.send("HSET", DEFAULT_NAMES.start + "state", "dead here", "1", "dead stream 1", lease)
    await redis.send("HSET", DEFAULT_NAMES.start + "meta", "dead", 1)
    await redis.send("ZADD", DEFAULT_NAMES.start + "alive", ((await redis.send("TIME"))[0] + life) * 1000, "dead")


@pytest.mark.parametrize("key", DEFAULT_NAMES.ledger_keys, ids=lambda key: key.removeprefix(DEFAULT_NAMES.start))
async def test_the_loss_of_any_one_key_heals(config, redis, join, key, monkeypatch):
    monkeypatch.setattr("gateway.cluster.redis.RENEW", 0.2)
    monkeypatch.setattr("gateway.cluster.redis.LEASE_LIFE", 2)
    one, two = await join(config), await join(config)
    for kind in Kept:
        one.ledger.keep(kind, "name", b"{}")
    await one.set_drained({"b"}, True)
    for replica in (one, two) * 30:
        replica.release(await replica.ask())
    lasting = await one.ask()
    await until(lambda: two.leases() == 1, every=0.005)
    await until(lambda: one.ledger.fetch(Kept.PROFILES, "name"), every=0.005)
    await leave_a_dead_replicas_lease(redis, one, life=1)

    assert await redis.send("DEL", key) == 1
    await asyncio.wait_for(two.ask(), PROMPTLY)
    late = await join(config)
    await until(lambda: (late.leases(), late.leases("b"), late.lane("b").state) == (2, 0, State.DRAINED))
    waiting = await late.waits(Code.SLOTS)
    one.release(lasting)
    await asyncio.wait_for(waiting, PROMPTLY)
    await until(lambda: [(n.leases(), n.lane("b").state) for n in (one, two, late)] == [(2, State.DRAINED)] * 3)


async def test_a_claim_that_crosses_the_loss_of_the_scopes_is_still_checked(config, redis, path, join):
    near, far = await join(config), await join(config, path.url)
    path.delay = 0.5
    crossing = far.ask(choices=2)
    await until(far.leases, every=0.005)
    await near.ask(choices=2)
    await redis.send("DEL", DEFAULT_NAMES.start + "scopes")
    await until(lambda: crossing.done() or len(far.waiters))
    assert not crossing.done()


async def test_records_whose_order_was_lost_still_make_room_for_new_ones(config, redis, join):
    ledger = (await join(config)).ledger
    await redis.send(
        "HSET", DEFAULT_NAMES.start + "records", *(part for number in range(5000) for part in (number, "{}"))
    )
    ledger.keep(Kept.RECORDS, "new", b"{}")
    await until(lambda: ledger.fetch(Kept.RECORDS, "new"))
    assert await redis.send("HLEN", DEFAULT_NAMES.start + "records") == 5000
