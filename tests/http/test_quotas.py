"""A key's quota of tokens."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest
from click.testing import CliRunner

from gateway.cli import requests, usage
from gateway.runtime.quotas import period_of
from gateway.simulator import Fault
from gateway.telemetry.history.database import COPY_NAME, FILE_NAME
from tests.harness import chat_config, until

TAX = {"authorization": "Bearer tax"}
ADMIN = {"authorization": "Bearer ops"}


def keys(tokens, per="month"):
    tax = {"key": "tax"} | ({"quota": {"tokens": tokens, "per": per}} if tokens else {})
    return {"tax": tax, "ops": {"key": "ops", "admin": True}}


async def spent(gateway):
    (quota,) = (await gateway.status())["quotas"]
    return quota["spent"]


@pytest.mark.parametrize(
    ("per", "now", "start", "end"),
    [
        ("hour", "2026-12-31T23:59:59", "2026-12-31T23:00", "2027-01-01T00:00"),
        ("day", "2027-03-01T00:00:00", "2027-03-01", "2027-03-02"),
        ("month", "2028-02-29T12:30:00", "2028-02-01", "2028-03-01"),
        ("month", "2026-12-31T23:59:59", "2026-12-01", "2027-01-01"),
    ],
)
def test_periods_are_the_calendars_in_utc(per, now, start, end):
    period = period_of(per, datetime.fromisoformat(f"{now}Z").timestamp())
    assert [moment.replace(tzinfo=None) for moment in period] == [*map(datetime.fromisoformat, (start, end))]


@pytest.mark.virtual_clock
async def test_a_spent_key_is_refused_in_each_apis_shape_and_no_other_key_is(engines, front):
    engine = await engines()
    gateway = await front(engine, keys=keys(5))
    usage = (await gateway.chat("chat", headers=TAX, max_tokens=10)).usage
    asked = len(engine.requests)
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
    chat = await gateway.post("/v1/chat/completions", body | {"stream": True}, TAX)
    responses = await gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}, TAX)
    messages, ollama = [await gateway.post(path, body, TAX) for path in ("/v1/messages", "/api/chat")]
    for reply in (chat, responses, messages, ollama):
        assert (reply.status, reply.headers["x-should-retry"]) == (429, "false")
        assert f"renews at {period_of('month', time.time())[1]:%Y-%m}-01 00:00:00 UTC".encode() in reply.body
    assert (chat.code, responses.code, messages.json["type"]) == ("quota_exceeded", "quota_exceeded", "error")
    assert isinstance(ollama.json["error"], str)
    assert len(engine.requests) == asked
    assert (await gateway.chat("chat")).whole

    renews = period_of("month", time.time())[1].timestamp()
    quota = {"key": "tax", "tokens": 5, "per": "month", "spent": usage["total_tokens"], "renews": renews}
    assert (await gateway.status())["quotas"] == [quota]
    for kind in ("prompt", "completion"):
        assert await gateway.metric("pacelane_key_tokens_total", key="tax", kind=kind) == usage[f"{kind}_tokens"]


@pytest.mark.virtual_clock
async def test_requests_that_wait_when_it_is_spent_do_not_start(engines, front):
    gateway = await front(await engines(slots=1, fault=(pause := Fault("pause", after=1))), keys=keys(5))
    asking = [asyncio.create_task(gateway.chat("chat", headers=TAX, max_tokens=10)) for _ in range(6)]
    await gateway.until_queued(5)
    pause.release()
    assert sorted(reply.status for reply in await asyncio.gather(*asking)) == [200, *[429] * 5]


@pytest.mark.virtual_clock
@pytest.mark.parametrize("dialect", ["llama.cpp", "ollama", "vllm"])
async def test_a_request_whose_client_leaves_counts_by_estimate(engines, front, dialect):
    gateway = await front(await engines(dialect=dialect, fault=Fault("hang", after=3)), keys=keys(100))
    async with gateway.running("chat", "word " * 300, headers=TAX) as reply:
        pass
    await gateway.record(reply)
    assert 200 < await spent(gateway) < 600
    (row,) = (await gateway.get("/admin/usage?key=tax")).json["usage"]
    assert row["prompt_tokens"] + row["completion_tokens"] == await spent(gateway)
    assert (await gateway.chat("chat", headers=TAX)).code == "quota_exceeded"


@pytest.mark.virtual_clock
async def test_a_route_of_steps_finishes_and_each_step_counts_once(engines, configure):
    config = chat_config(await engines(), keys=keys(1))
    config["routes"]["twice"] = {"steps": [{"route": "chat", "max_tokens": 7}, {"route": "chat", "max_tokens": 9}]}
    gateway = await configure(config)
    reply = await gateway.chat("twice", headers=TAX)
    record = await gateway.record(reply)
    assert (reply.status, record["completion_tokens"]) == (200, 16)
    assert await spent(gateway) == record["prompt_tokens"] + 16


@pytest.mark.virtual_clock
async def test_a_quota_from_a_reload_counts_what_was_used_and_renews(engines, front, monkeypatch):
    engine = await engines()
    gateway = await front(engine, keys=keys(None))
    assert (await gateway.chat("chat", headers=TAX, max_tokens=10)).whole
    await gateway.reload(chat_config(engine, keys=keys(5, "day")))
    assert (await gateway.chat("chat", headers=TAX)).code == "quota_exceeded"
    today = time.time
    monkeypatch.setattr(time, "time", lambda: today() + 86400)
    assert await spent(gateway) == 0
    assert (await gateway.chat("chat", headers=TAX)).whole


@pytest.mark.virtual_clock
async def test_the_first_request_after_a_restart_finds_it_spent(engines, rig):
    config = chat_config(await engines(), keys=keys(5))
    first = await rig.serve(config, headers=ADMIN)
    used = (await first.chat("chat", headers=TAX, max_tokens=10)).usage["total_tokens"]
    await first.stop()
    second = rig.gateway_class(first.config_path.parent, ADMIN)
    rig.gateways[:] = [second]
    await second.start()
    assert (await second.chat("chat", headers=TAX)).code == "quota_exceeded"
    assert await until(lambda: spent(second)) == used


@pytest.mark.virtual_clock
async def test_tokens_that_are_written_unseen_count_when_the_client_leaves(engines, front):
    lane = {"url": await engines(fault=Fault("hang")), "speed": {"decode": 10, "prefill": 1000}}
    gateway = await front(lane, keys=keys(1000))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(gateway.chat("chat", headers=TAX, max_tokens=20, logprobs=True, n=2), 60)
    await gateway.until_idle()
    (record,) = (await gateway.status())["requests"]
    assert (record["completion_tokens"], record["estimated_completion_tokens"]) == (0, 20)
    assert await spent(gateway) == record["estimated_prompt_tokens"] + 20


@pytest.mark.virtual_clock
async def test_a_request_that_is_left_before_it_is_sent_spends_nothing(engines, front, monkeypatch):
    gateway = await front(await engines(), keys=keys(1000))
    delays = iter((0, 60))  # before admission, and after it
    monkeypatch.setattr("gateway.relay.lanes.next_stage", lambda: asyncio.sleep(next(delays)))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(gateway.chat("chat", headers=TAX), 10)
    await gateway.until_idle()
    (record,) = (await gateway.status())["requests"]
    assert (len(record["attempts"]), await spent(gateway)) == (1, 0)


@pytest.mark.virtual_clock
async def test_it_is_spent_again_once_a_history_that_was_unreadable_at_the_start_can_be_read(engines, rig):
    first = await rig.serve(chat_config(await engines(), keys=keys(5)), headers=ADMIN)
    used = (await first.chat("chat", headers=TAX, max_tokens=10)).usage["total_tokens"]
    await first.stop()
    (first.state_dir / COPY_NAME).unlink()
    path = first.state_dir / FILE_NAME
    aside = path.rename(path.with_name("aside"))
    path.mkdir()  # SQLite cannot open this, as it cannot a file on a full disk
    second = rig.gateway_class(first.config_path.parent, ADMIN)
    rig.gateways[:] = [second]
    await second.start()
    assert (await second.get("/admin/usage")).code == "history_unavailable"
    assert (await second.status())["quotas"][0]["incomplete"]
    path.rmdir()
    aside.replace(path)
    assert await until(lambda: spent(second)) == used
    assert "incomplete" not in (await second.status())["quotas"][0]


@pytest.mark.virtual_clock
@pytest.mark.parametrize("mishap", ["overwritten", "emptied", "not to be opened"])
async def test_it_stays_spent_whatever_becomes_of_the_historys_file(engines, rig, mishap):
    gateway = await rig.serve(chat_config(await engines(), keys=keys(5)), headers=ADMIN)
    await gateway.chat("chat", headers=TAX, max_tokens=10)
    await gateway.stop()
    (path := gateway.state_dir / FILE_NAME).unlink()
    if mishap == "not to be opened":
        path.mkdir()
    else:
        path.write_bytes(b"\xa5" * 9000 if mishap == "overwritten" else b"")
    for _ in range(2):
        gateway = rig.gateway_class(gateway.config_path.parent, ADMIN)
        rig.gateways[:] = [gateway]
        await gateway.start()
        assert (await gateway.chat("chat", headers=TAX)).code == "quota_exceeded"
        await gateway.stop()


@pytest.mark.virtual_clock
async def test_usage_and_requests_say_that_they_are_short_while_the_history_is_locked(engines, front, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.history.database.LOCK_PATIENCE", 0)
    gateway = await front(await engines(), keys=keys(1000))

    async def marks():
        pages = [await gateway.get(f"/admin/{page}", headers=ADMIN) for page in ("usage", "requests")]
        return [page.json.get("incomplete") for page in pages]

    assert await marks() == [None, None]
    with closing(sqlite3.connect(gateway.state_dir / FILE_NAME)) as other:
        other.execute("BEGIN EXCLUSIVE")
        await gateway.chat("chat", headers=TAX, max_tokens=10)
        assert await marks() == [True, True]
        table = CliRunner().invoke(usage.command, ["--state-dir", str(gateway.state_dir), "--csv"])
        assert (table.stdout.split()[0].endswith(",incomplete"), "may be incomplete" in table.stderr) == (True, True)
        listed = CliRunner().invoke(requests.command, ["--state-dir", str(gateway.state_dir), "--json"])
        assert json.loads(listed.stdout)["incomplete"]
    assert await marks() == [None, None]


@pytest.mark.virtual_clock
async def test_a_request_refused_in_the_queue_for_its_quota_is_no_missed_promise(engines, front):
    gateway = await front(
        await engines(slots=1, fault=(pause := Fault("pause", after=1, marker="Hello"))), keys=keys(5)
    )
    asking = [asyncio.create_task(gateway.chat("chat@1", headers=TAX, max_tokens=10)) for _ in range(2)]
    await gateway.until_queued(1)
    pause.release()
    (refused,) = [reply for reply in await asyncio.gather(*asking) if reply.status == 429]
    record = await gateway.record(refused)
    assert (record["error"], record["floor"], record["good"]) == ("quota_exceeded", 1, None)


@pytest.mark.virtual_clock
async def test_steps_that_straddle_midnight_count_in_the_day_in_which_they_end(engines, configure, monkeypatch):
    pause = Fault("pause", after=1, marker="[[pause]]")
    engine = await engines(fault=pause)
    config = chat_config(engine, keys=keys(1000, "day"))
    steps = [{"route": "chat", "max_tokens": 7}, {"route": "chat", "max_tokens": 9, "prompt": "[[pause]]"}]
    config["routes"]["twice"] = {"steps": steps}
    gateway = await configure(config)
    asking = asyncio.create_task(gateway.chat("twice", headers=TAX))
    await until(lambda: len(engine.requests) == 2)
    today = time.time
    monkeypatch.setattr(time, "time", lambda: today() + 86400)
    pause.release()
    record = await gateway.record(await asking)
    assert await spent(gateway) == record["prompt_tokens"] + 16  # as in the usage, from which other replicas count
