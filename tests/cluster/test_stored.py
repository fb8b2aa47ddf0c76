"""What outlasts the replicas in Redis 1 opens whole. The names and values here are as released: never update them."""

import json

import pytest

from gateway.cluster.names import Kept
from gateway.domain import State
from gateway.telemetry.history.usage import UsageRow, hour_of
from tests.harness import until
from tests.runtime.replica import config_of
from tests.runtime.test_store import FORMAT_1

pytestmark = pytest.mark.usefixtures("patient")

START = "{pacelane:v1}:"
RECORD = '{"id":"req-1","lane":"a","status":200}'
USAGE = {
    "origin": "gone", "key": "tax", "route": "chat", "lane": "a", "requests": 13, "errors": 1, "prompt_tokens": 900,
    "completion_tokens": 70, "floors": 8, "floors_kept": 7, "starts": 6, "starts_kept": 5, "judged": 10, "good": 9,
    "wait": 2.5,
}  # fmt: skip


@pytest.fixture
async def config(engines):
    return config_of(a={"url": await engines()}, b={"url": await engines()})


async def test_drains_profiles_and_records(config, redis, join):
    lane = (await join(config)).lane()
    await redis.send("HSET", START + "state", "all drain b", "1")
    await redis.send("HSET", START + "profiles", lane.id, json.dumps(FORMAT_1 | {"identity": lane.identity}))
    await redis.send("HSET", START + "records", "req-1", RECORD)

    replica = await join(config)
    await until(lambda: replica.lane().profile.count == FORMAT_1["count"])
    assert 1 / replica.lane().profile.curve.predict(4, 0)[0] == pytest.approx(50, abs=1)
    assert [replica.lane(name).state for name in "ab"] == [State.UP, State.DRAINED]
    assert await replica.ledger.fetch(Kept.RECORDS, "req-1") == RECORD.encode()


async def test_usage(config, redis, join):
    now, _ = await redis.send("TIME")
    row = USAGE | {"hour": hour_of(now)}
    name = f"gone {row['hour']} tax"
    await redis.send("HSET", START + "usage:meta", "epoch", "1.1", "change", 1, "size", 1)
    await redis.send("HSET", START + "usage:entries", name, f"13 {json.dumps([row])}")
    await redis.send("ZADD", START + "usage:changes", 1, name)
    await redis.send("ZADD", START + "usage:hours", row["hour"], name)

    news = await (await join(config)).ledger.usage.exchange([])
    assert news.rows == [UsageRow(**row, cache_miss_tokens=0, cache_miss_seconds=0)]
