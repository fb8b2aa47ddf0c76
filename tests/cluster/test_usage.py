"""Usage, quotas and records across replicas."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest

from gateway.cluster import usage
from gateway.cluster.names import DEFAULT_NAMES
from gateway.cluster.questions import Questions
from gateway.cluster.redis import RedisLedger, connect
from gateway.cluster.usage import UsageBoard
from gateway.config.models import Limits
from gateway.runtime.usage_sharing import UsageSharing
from gateway.simulator import Fault
from gateway.telemetry.history.keeper import History
from gateway.telemetry.history.query import UsageQuery
from gateway.telemetry.history.usage import HOUR, UsageRow, hour_of
from gateway.telemetry.record import Record
from tests.harness import chat_config, until
from tests.harness.misses import ask_with_the_time

TAX = {"authorization": "Bearer tax"}
KEYS = {"tax": {"key": "tax", "quota": {"tokens": 5, "per": "month"}}, "ops": {"key": "ops", "admin": True}}


async def test_gateways_share_a_quota_their_usage_and_their_records(engines, serve, redis):
    pause = Fault("pause", after=1, marker="[[pause]]")
    config = chat_config(await engines(slots=1, fault=pause), keys=KEYS)
    one, two = await asyncio.gather(
        *(serve(config, "--redis", redis.url, headers={"authorization": "Bearer ops"}) for _ in range(2))
    )
    oldest = await two.chat("chat", headers={"x-request-id": "mine"})

    # One waits on another replica for the place of the request that spends the quota.
    async with one.running("chat", "[[pause]]", headers=TAX, max_tokens=10) as running:
        waiting = asyncio.create_task(two.chat("chat", headers=TAX))
        await two.until_queued(1)
        pause.release()
        assert (await running.read()).whole
    assert (await waiting).code == "quota_exceeded"
    ids = [reply.headers["x-request-id"] for reply in (await waiting, running, oldest)]

    for gateway in (one, two):
        (row,) = (await gateway.get("/admin/usage?key=tax")).json["usage"]
        assert (row["requests"], row["completion_tokens"]) == (2, 10)
        assert (await gateway.status())["quotas"][0]["spent"] == row["prompt_tokens"] + 10
        page = (await gateway.get("/admin/requests")).json
        assert ([record["id"] for record in page.pop("requests")], page) == (ids, {"more": False})
        page = (await gateway.get("/admin/requests?key=tax&limit=1")).json
        assert ([record["id"] for record in page["requests"]], page["more"]) == (ids[:1], True)

    await redis.send("DEL", DEFAULT_NAMES.start + "records")  # so that only its own replica has the record
    for name in (ids[2], oldest.json["id"], "mine"):
        assert (await one.get(f"/admin/requests/{name}")).json["id"] == ids[2]

    redis.kill()
    assert (await two.chat("chat", headers=TAX)).code == "quota_exceeded"
    page = (await one.get("/admin/requests")).json
    assert ([record["id"] for record in page["requests"]], page["incomplete"]) == (ids[1:2], True)


async def test_every_replica_counts_the_cache_misses_of_all(engines, serve, redis):
    config = chat_config({"url": await engines(), "speed": {"decode": 200, "prefill": 5000}})
    one, two = await asyncio.gather(*(serve(config, "--redis", redis.url) for _ in range(2)))
    _, record = [await ask_with_the_time(one, hour) for hour in range(2)]
    (row,), miss = (await two.get("/admin/usage")).json["usage"], record["cache_miss"]
    assert (row["cache_miss_tokens"], row["cache_miss_seconds"]) == (miss["tokens"], pytest.approx(miss["seconds"]))
    entries = await redis.send("HVALS", DEFAULT_NAMES.usage_keys[1])
    assert {row["version"] for entry in entries for row in json.loads(entry.split(maxsplit=1)[1])} == {2}


async def test_every_replica_has_the_users_and_tags_of_all_and_charges_their_tokens_once(engines, serve, redis):
    keys = {"tax": {"key": "tax", "admin": True, "quota": {"tokens": 10**6, "per": "month"}}}
    config = chat_config(await engines(), keys=keys)
    one, two = await asyncio.gather(*(serve(config, "--redis", redis.url, headers=TAX) for _ in range(2)))
    for gateway, user, tokens in ((one, "ann", 2), (two, "ann", 3), (one, "bob", 7), (one, None, 11)):
        await gateway.chat("chat", max_tokens=tokens, user=user, headers={"x-pacelane-tag": "204"} if user else {})
    for gateway in (one, two):
        rows = (await gateway.get("/admin/usage?by=user,tag")).json["usage"]
        found = [(row["user"], row["tag"], row["completion_tokens"]) for row in rows]
        assert found == [(None, None, 11), ("ann", "204", 5), ("bob", "204", 7)]
        assert (await gateway.status())["quotas"][0]["spent"] == sum(row["prompt_tokens"] for row in rows) + 23
        assert len((await gateway.get("/admin/requests?user=ann")).json["requests"]) == 2
    # A release that knows no users reads only these fields, and must find each request once.
    entries = await redis.send("HVALS", DEFAULT_NAMES.usage_keys[1])
    assert sum(row["requests"] for entry in entries for row in json.loads(entry.split(maxsplit=1)[1])) == 4


class Sharer:
    """The parts of a replica that share usage."""

    def __init__(self, client):
        self.history, self.ledger = History(None, Limits()), RedisLedger(client, None, False)
        self.sharing = UsageSharing(self.history, self.ledger)
        self.task = asyncio.create_task(self.sharing.run())

    def use(self, tokens, key="tax"):
        self.sharing.note(self.history.add(Record("id", "chat/completions", key=key, prompt_tokens=tokens), b"{}"))

    @property
    def spent(self):
        return self.ledger.spending.between("tax", 0, float("inf"))

    async def stored(self):
        return sum(
            row["prompt_tokens"] for row in await self.history.ask(lambda database: database.usage(UsageQuery()))
        )

    async def stop(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


@pytest.fixture
async def client(redis):
    async with connect(redis.url, None) as client:
        yield client


@pytest.fixture
async def sharer(client, monkeypatch):
    monkeypatch.setattr("gateway.runtime.usage_sharing.SHARE_EVERY", 0.01)
    async with AsyncExitStack() as stack:

        async def start():
            sharer = Sharer(client)
            stack.push_async_callback(sharer.history.close)
            stack.push_async_callback(sharer.stop)
            await sharer.sharing.recalled.wait()
            return sharer

        yield start


async def test_a_new_replica_knows_all_of_the_past_before_its_first_request(sharer, client):
    old, keys = await sharer(), 2 * usage.BATCH + 1
    for number in range(keys):
        old.use(1, key=f"team {number}")
    old.use(7)
    await until(
        lambda: client.zscore(DEFAULT_NAMES.usage_keys[3], f"{old.history.book.origin} {hour_of(time.time())} tax")
    )
    await old.stop()
    new = await sharer()
    assert (new.spent, await new.stored()) == (7, keys + 7)


@pytest.mark.parametrize("lost", [DEFAULT_NAMES.usage_keys, *([key] for key in DEFAULT_NAMES.usage_keys)])
async def test_what_redis_loses_is_refilled_even_for_a_replica_that_has_gone(sharer, client, lost):
    gone, survivor = await sharer(), await sharer()
    gone.use(7)
    await until(lambda: survivor.spent == 7)
    await gone.stop()
    await client.delete(*lost)
    new = await sharer()
    await until(lambda: new.spent)
    assert (new.spent, survivor.spent, await new.stored(), await survivor.stored()) == (7, 7, 7, 7)


async def test_what_is_used_during_an_outage_is_shared_after_it(sharer, redis):
    one, two = await sharer(), await sharer()
    redis.kill()
    one.use(7)
    two.use(3)
    await redis.up()
    await until(lambda: (one.spent, two.spent) == (3, 7))
    assert (await one.stored(), await two.stored()) == (10, 10)


async def test_redis_keeps_the_later_of_two_totals_and_only_the_newest_hours(client, monkeypatch):
    monkeypatch.setattr(usage, "MOST_ENTRIES", 3)
    now = hour_of(time.time())

    def entry(hours_ago, requests):
        return [UsageRow("origin", now - hours_ago * HOUR, "tax", "chat", "a", requests)]

    board = UsageBoard(client, DEFAULT_NAMES)
    assert (await board.exchange([entry(63 * 24, 1), entry(0, 5), entry(0, 4)])).rows == entry(0, 5)
    await board.exchange([entry(hours, 1) for hours in (3, 1, 4, 2)])
    assert (await UsageBoard(client, DEFAULT_NAMES).exchange([])).rows == entry(0, 5) + entry(1, 1) + entry(2, 1)
    assert all([await client.ttl(key) > 0 for key in await client.keys()])


async def test_a_replica_that_does_not_answer_leaves_the_answers_incomplete(client, monkeypatch):
    monkeypatch.setattr("gateway.cluster.questions.PATIENCE", 0.5)

    async def listeners():
        (channel,) = await client.pubsub_channels() or [""]
        return (await client.pubsub_numsub(channel))[0][1] == 2

    async def echo(question):
        return question.encode()

    answerers = {"quick": echo, "stuck": lambda _: asyncio.Event().wait()}
    tasks = [
        asyncio.create_task(Questions(client, DEFAULT_NAMES, name).answer(answerer))
        for name, answerer in answerers.items()
    ]
    try:
        await until(listeners)
        assert await Questions(client, DEFAULT_NAMES, "asker").ask(b"who is there") == (["who is there"], False)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
