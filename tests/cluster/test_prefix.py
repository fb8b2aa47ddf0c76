"""Several fleets on one Redis."""

import asyncio

import pytest
from click.testing import CliRunner
from redis.crc import key_slot

from gateway.cli.serve import command
from tests.harness import chat_config, until


async def test_fleets_with_different_prefixes_share_nothing(engines, serve, redis):
    config = chat_config(await engines())
    default, staging, staging_too = gateways = await asyncio.gather(
        serve(config, "--redis", redis.url),
        serve(config, "--redis", redis.url, "--redis-prefix", "team:staging"),
        serve(config, "--redis", redis.url, env={"PACELANE_REDIS_PREFIX": "team:staging"}),
    )
    for gateway in gateways:
        await gateway.until_status(lambda now: now["ledger"]["connected"])
    starts = "{pacelane:v1}:", "{team:staging:v1}:"
    channels = {start + name for start in starts for name in ("0", "0:questions")}

    async def all_listen():
        return [count for _, count in await redis.send("PUBSUB NUMSUB", *sorted(channels))] == [1, 1, 2, 2]

    await until(all_listen)
    assert set(await redis.send("PUBSUB CHANNELS")) == channels

    reply = await staging.chat("chat")
    await staging.post("/admin/lanes/a/drain")
    await staging_too.until_state("a", "drained")
    assert (await staging_too.record(reply))["lane"] == "a"
    assert (await default.get(f"/admin/requests/{reply.headers['x-request-id']}")).status == 404
    assert (await default.chat("chat")).whole

    keys = await redis.send("KEYS", "*")
    assert all(key.startswith(starts) for key in keys)
    assert [len({key_slot(key.encode()) for key in keys if key.startswith(start)}) for start in starts] == [1, 1]


@pytest.mark.parametrize("prefix", ["", "a}b", "{a}", "a*", "a b", "a\n", "é", "a" * 65])
def test_a_bad_prefix_is_explained(prefix):
    result = CliRunner().invoke(command, ["--redis-prefix", prefix])
    assert result.exit_code == 2
    assert "--redis-prefix" in result.output and "1 to 64 ASCII letters" in result.output
