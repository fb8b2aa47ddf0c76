"""How replicas reach Redis, what they keep there, and what that costs."""

import asyncio

import pytest
import trustme
from redis.crc import key_slot

from gateway.cluster.names import DEFAULT_NAMES, Kept
from gateway.cluster.redis import RedisLedger, connect
from tests.harness import until
from tests.runtime.replica import Replica, config_of

pytestmark = pytest.mark.usefixtures("patient")

PASSWORD = "s3cr3t/#@"


@pytest.fixture
async def config(engines):
    return config_of(a={"url": await engines()})


async def share_a_lease(one, two):
    await one.ask()
    await until(lambda: two.leases() == 1)


async def test_the_password_is_in_the_url_or_apart_and_never_in_the_log(config, stopped_redis, join, caplog):
    redis = await stopped_redis.up("--requirepass", PASSWORD)
    in_url = await join(config, redis.url.replace("//", "//:s3cr3t%2F%23%40@"))
    await share_a_lease(in_url, await join(config, password=PASSWORD))
    wrong = await join(config, password="s3cr3t-but-wrong", wait=False)
    await until(lambda: "invalid username-password" in caplog.text)
    assert not wrong.ledger.connected
    assert "s3cr3t" not in caplog.text


async def test_tls_trusts_the_given_ca_and_no_stranger(config, stopped_redis, join, tmp_path, caplog):
    authority, pem, ca = trustme.CA(), tmp_path / "redis.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    tls = "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"
    redis = await stopped_redis.up("--port", 0, "--tls-port", stopped_redis.port, *tls)
    url = redis.url.replace("redis:", "rediss:")
    await share_a_lease(*[await join(config, f"{url}?ssl_ca_certs={ca}") for _ in range(2)])
    doubter = await join(config, url, wait=False)
    await until(lambda: "certificate verify failed" in caplog.text)
    assert not doubter.ledger.connected


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("127.0.0.1:1", "redis://"),
        ("redis://:s3cr3t/x@127.0.0.1:1", "percent-encode"),
        ("redis://127.0.0.1:1/zero", "database"),
        ("redis://127.0.0.1:1/0?colour=blue", "colour"),
        ("rediss://127.0.0.1:1/0?ssl_ca_certs=/no/such.pem", "ssl_ca_certs"),
    ],
)
def test_a_bad_url_is_refused_without_repeating_its_password(url, words):
    with pytest.raises(ValueError, match=words) as error:
        connect(url, None)
    assert "s3cr3t" not in str(error.value)


async def test_fleets_in_different_databases_do_not_meet(config, redis, join):
    one, two = await join(config), await join(config)
    stranger = await join(config, redis.url.replace("/0", "/1"))
    await share_a_lease(one, two)
    await stranger.ask()
    assert (stranger.leases(), stranger.ledger.shared, two.ledger.shared) == (1, False, True)


async def test_every_key_is_versioned_in_one_cluster_slot_and_expires(config, redis, join):
    replica = await join(config)
    await replica.ask()
    for kind in Kept:
        replica.ledger.keep(kind, "name", b"{}")

    async def all_expire():
        return all([await redis.send("TTL", key) > 0 for key in DEFAULT_NAMES.ledger_keys])

    await until(all_expire)
    keys = await redis.contents()
    assert set(keys) == set(DEFAULT_NAMES.ledger_keys)  # a script may touch only the keys that it is given
    assert len({key_slot(key.encode()) for key in keys}) == 1
    assert all(key.startswith("{pacelane:v1}:") for key in keys)


async def test_an_enormous_max_tokens_still_counts_on_the_others(config, redis, join):
    one, two = await join(config), await join(config)
    await one.ask(max_tokens=10**30)
    await until(lambda: two.leases() == 1)


async def test_a_request_costs_two_round_trips_and_a_token_none(config, redis, join):
    one, two = await join(config), await join(config)
    one.knows("a", {1: 1000, 2: 1000})
    await share_a_lease(two, one)
    async with redis.client() as client, client.monitor() as monitor:
        for _ in range(10):
            admission = await one.ask(floor=1)
            for _ in range(10):
                one.write(admission, 20)
                await asyncio.sleep(0.008)
            one.release(admission)
            one.ledger.keep(Kept.RECORDS, admission.demand.id, b"{}")
            await until(lambda: two.leases() == 1, every=0.005)
        await redis.send("ECHO", "the end")
        trips = []
        while (seen := await monitor.next_command())["command"] != "ECHO the end":
            trips += [seen["command"]] * (seen["client_type"] != "lua")
    trips = [trip for trip in trips if trip.startswith("EVAL") and '"renew":true' not in trip]
    assert 10 <= len([trip for trip in trips if '"reread":true' not in trip]) <= 20


async def test_a_replica_that_stops_leaves_nothing_behind_but_its_records(config, redis, join):
    other = await join(config)
    async with Replica.open(config, RedisLedger(connect(redis.url, None), None, False)) as leaving:
        await share_a_lease(leaving, other)
        leaving.ledger.keep(Kept.RECORDS, "last", b'{"id":"last"}')
    left = sorted(field.split() for field in await redis.send("HKEYS", "{pacelane:v1}:state"))
    assert left == [[left[0][0], "here"], [left[0][0], "secret"]]  # the other replica's
    await until(lambda: not (other.leases() or other.ledger.shared))
    assert await other.ledger.fetch(Kept.RECORDS, "last") == b'{"id":"last"}'


async def test_only_recent_records_are_kept(config, redis, join):
    ledger = (await join(config)).ledger
    for batch in range(6):
        for number in range(1000):
            ledger.keep(Kept.RECORDS, f"{batch}-{number}", b"{}")
        await until(lambda: ledger.fetch(Kept.RECORDS, f"{batch}-400"))  # noqa: B023
    await until(lambda: ledger.fetch(Kept.RECORDS, "5-999"))
    assert await ledger.fetch(Kept.RECORDS, "0-0") is None
    assert await redis.send("HLEN", "{pacelane:v1}:records") < 6000


async def test_a_new_replica_starts_from_anothers_profile(config, redis, join):
    veteran = await join(config)
    veteran.knows("a", {1: 100, 2: 70})
    await veteran.save()
    await until(lambda: veteran.ledger.fetch(Kept.PROFILES, veteran.lane().id))
    recruit = await join(config)
    await until(lambda: recruit.lane().profile.count)
    assert recruit.lane().profile.curve.predict(2, 0) == pytest.approx(veteran.lane().profile.curve.predict(2, 0))
