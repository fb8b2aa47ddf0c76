"""Replicas on one PostgreSQL agree on each key's owner, though their configs differ during a rollout."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.config.models import Key
from gateway.jobs.owners import Owners
from gateway.jobs.store.database import Database, Unavailable, postgresql_url
from gateway.jobs.store.owners import FORGOTTEN_SECONDS

REMOVED = None


def keys(secret):
    return {"ops": Key(key="the-operators-key")} | ({"tax": Key(key=secret)} if secret else {})


@pytest.fixture
async def replica(postgres):
    """`replica(secret)` starts one whose key `tax` has that secret."""
    async with AsyncExitStack() as stack:

        def start(secret):
            database = Database(postgresql_url(postgres.url, None))
            stack.push_async_callback(database.close)
            return Owners(database, [keys(secret)])

        yield start


async def owner(replica):
    return (await replica.held()).get("tax")


async def reload(replica, secret):
    replica.note(keys(secret))
    return await owner(replica)


async def test_a_new_key_and_a_new_secret_have_one_owner_whichever_replica_is_first(replica):
    first, second, behind = replica("anns"), replica("anns"), replica(REMOVED)
    ann, also = await asyncio.gather(owner(first), owner(second))
    assert ann and also == ann
    assert await owner(behind) is None
    assert await reload(behind, "anns") == ann

    assert await reload(first, "anns-next") == ann
    await second.keep_agreed()
    assert [await owner(second), await owner(replica("anns-next")), await reload(second, "anns-next")] == [ann] * 3


async def test_a_replica_that_is_behind_does_not_undo_a_removal(replica):
    ahead, behind = replica("anns"), replica("anns")
    ann = await owner(behind)
    await reload(ahead, REMOVED)
    await behind.keep_agreed()
    ben = await reload(behind, "bens")  # it never saw the file without the name
    assert ben != ann
    assert await reload(ahead, "bens") == ben


async def test_a_replica_that_restarts_with_the_old_config_does_not_undo_a_removal(replica):
    ahead = replica(REMOVED)
    await owner(ahead)
    ann = await owner(replica("anns"))
    await ahead.keep_agreed()
    assert await owner(replica("bens")) != ann


async def test_a_removal_is_forgotten_once_its_rollout_has_been_undone(replica, postgres):
    staying = replica("anns")
    ann = await owner(staying)
    await owner(replica(REMOVED))
    postgres.sql(f"UPDATE pacelane_owners SET missed_at = missed_at - {FORGOTTEN_SECONDS + 1}")  # in place of waiting
    await staying.keep_agreed()
    assert await owner(replica("anns-next")) == ann


async def test_a_removal_counts_though_the_store_was_away(replica, postgres):
    gateway = replica("anns")
    ann = await owner(gateway)
    await asyncio.to_thread(postgres.stop)
    for secret in (REMOVED, "bens"):
        with pytest.raises(Unavailable):
            await reload(gateway, secret)
    await asyncio.to_thread(postgres.start)
    assert await owner(gateway) not in (ann, None)
