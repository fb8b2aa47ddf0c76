"""Replicas as a Redis user that has only the rights in the manual."""

import asyncio
import re
from pathlib import Path

import pytest

from gateway.cluster.link import TROUBLE, connect
from gateway.cluster.names import DEFAULT_NAMES
from gateway.cluster.questions import Questions
from gateway.cluster.usage import UsageBoard
from gateway.cluster.wire import read_offer
from gateway.simulator import Curve, words
from tests.harness import chat_config, until
from tests.relay.pausing import HIGH, LOW, WORK, attempts
from tests.runtime.replica import config_of

ROOT = Path(__file__).parents[2]
[LINE] = re.findall(r"^ACL SETUSER .*", (ROOT / "docs" / "replicas.md").read_text(), re.MULTILINE)
GRANTED = {word[1:] for word in LINE.split() if word.startswith("+")}
SCRIPTS = "".join(path.read_text() for path in (ROOT / "gateway" / "cluster").glob("*.lua"))
IN_SCRIPTS = {name.lower() for name in re.findall(r"redis\.call\('(\w+)'", SCRIPTS)}


async def make_user(redis, *changes):
    """Returns its URL. Database 0 would need no SELECT."""
    await redis.send(*LINE.split(), *changes)
    return f"redis://pacelane:PASSWORD@127.0.0.1:{redis.port}/1"


def test_every_command_in_a_script_is_granted():
    """Some run only after an eviction, or once a list is full."""
    assert not IN_SCRIPTS - GRANTED


async def test_the_manuals_rights_are_enough_for_everything_and_each_is_used(engines, serve, redis):
    url, engine = await make_user(redis), await engines(slots=1, curve=Curve({1: 50}))
    config = chat_config({"url": engine, "speed": {"decode": 50, "prefill": 10000}})
    quota = {"tokens": 1, "per": "month"}
    config["keys"] = {"ops": {"key": "ops-" * 8, "admin": True}, "tax": {"key": "tax-" * 8, "quota": quota}}
    ops, tax = ({"authorization": f"Bearer {key['key']}"} for key in config["keys"].values())
    one, other = await asyncio.gather(*(serve(config, "--redis", url, headers=ops) for _ in range(2)))

    # Leases and pauses
    async with one.running("chat", f"{WORK} [[tokens=200]]", headers=LOW) as work:
        await other.until_status(lambda now: now["lanes"][0]["streams"])
        async with other.running("chat", "[[tokens=5000]]", headers=HIGH | {"x-pacelane-pause": "never"}):
            assert [each.outcome for each in attempts(engine)] == ["cancelled"]
            engine.slowdown = 0.01
        await work.read()
    assert (work.text, engine.peak) == (words(200), 1)

    # Questions, usage and quotas
    reply = await one.chat("chat", headers=tax)
    assert (await other.record(reply))["key"] == "tax"
    listed, usage = (await other.get("/admin/requests")).json, await other.get("/admin/usage")
    assert not listed.get("incomplete") and not usage.json.get("incomplete") and b"tax" in usage.body
    assert (await other.chat("chat", headers=tax)).status == 429

    await one.post("/admin/lanes/a/drain")
    await other.until_state("a", "drained")

    # The prompts' secret, which the older replica has sealed to the younger
    async with connect(url, None) as client:
        state = await client.hgetall(DEFAULT_NAMES.start + "state")
    offers = [read_offer(value) for field, value in state.items() if field.endswith(" secret")]
    assert len(offers) == 2 and offers[0].made_at == offers[1].made_at

    async with redis.client() as client:
        refused = {entry["object"] for entry in await client.acl_log()}
        used = {name.removeprefix("cmdstat_") for name in await client.info("commandstats")}
    assert refused - {"client|setinfo"} == set()
    assert GRANTED - used - IN_SCRIPTS == set()
    assert "lacks a right" not in one.log + other.log


def warnings_in(caplog):
    return [message for message in caplog.messages if "Redis" in message and "sharing" not in message]


@pytest.mark.parametrize("change", ["-evalsha", "-hsetnx", "-select", "-subscribe", "resetkeys", "resetchannels"])
async def test_a_right_that_leases_lack_is_logged_and_can_be_granted_later(engines, redis, join, caplog, change):
    replica = await join(config_of(a={"url": await engines()}), await make_user(redis, change), wait=False)
    await until(lambda: any("lacks a right to share leases" in message for message in caplog.messages))
    assert all("ACL LOG" in message and "PASSWORD" not in message for message in warnings_in(caplog))

    await make_user(redis)
    await until(lambda: replica.ledger.connected)


async def test_a_right_that_usage_lacks_is_logged_once(redis, caplog):
    async with connect(await make_user(redis, "-zcount"), None) as client:
        board = UsageBoard(client, DEFAULT_NAMES)
        for _ in range(2):
            with pytest.raises(TROUBLE):
                await board.exchange([])
    [warning] = warnings_in(caplog)
    assert "lacks a right to share usage" in warning


@pytest.mark.parametrize("change", ["-publish", "-subscribe", "-blpop", "-multi", "-exec", "-rpush"])
async def test_a_right_that_questions_lack_is_logged(redis, caplog, monkeypatch, change):
    monkeypatch.setattr("gateway.cluster.questions.PATIENCE", 0.2)

    async def echo(question):
        return question.encode()

    async with connect(await make_user(redis, change), None) as client:
        asker = Questions(client, DEFAULT_NAMES, "asker")
        answering = asyncio.create_task(Questions(client, DEFAULT_NAMES, "other").answer(echo))

        async def warned():
            await asker.ask(b"who is there")
            return warnings_in(caplog)

        try:
            [warning] = await until(warned, timeout=10)
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)
    assert "lacks a right to ask or answer other replicas" in warning
