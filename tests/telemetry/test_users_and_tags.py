"""Users and tags, from a client's request to a bill."""

import asyncio
import csv
import io
import json
import time
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.models import Limits
from gateway.protocols.fields import read_body
from gateway.relay.attribution import as_header, user_in_body, user_in_headers
from gateway.simulator import Curve
from gateway.telemetry.history import usage
from gateway.telemetry.history.database import FILE_NAME, Database
from gateway.telemetry.history.keeper import History
from gateway.telemetry.history.query import UsageQuery
from gateway.telemetry.history.report import usage_report
from gateway.telemetry.history.salvage import salvage
from gateway.telemetry.history.usage import DAY, MOST_NAMES, UsageBook
from gateway.telemetry.names import LONGEST_NAME, OTHERS, kept_name
from gateway.telemetry.record import Record
from tests.cli.running import pacelane
from tests.harness import chat_config
from tests.harness.jobs import ended, line, submit

DEVICE = "ab" * 32
SESSION = "54c1eb09-bc4c-4d2f-98eb-6d2ab2d5e2fe"
HELLO = [{"role": "user", "content": "Hello"}]
NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("headers", "user"),
    [
        ({"x-pacelane-user": "a%20b", "x-openwebui-user-email": "zoe@firm.example"}, "a%20b"),
        ({"x-openwebui-user-email": "zoe@firm.example", "x-openwebui-user-id": "7"}, "zoe@firm.example"),
        ({"x-pacelane-user": " ", "x-openwebui-user-id": "7", "x-openwebui-user-name": "Zoe"}, "7"),
        ({"x-openwebui-user-name": "Zo%C3%AB %E6%9D%8E"}, "Zoë 李"),
        ({"x-pacelane-user": as_header("Zoë")}, "Zoë"),
        ({"x-pacelane-user": "Zoë"}, "Zoë"),  # sent as Latin-1
    ],
)
def test_the_user_in_headers(headers, user):
    assert user_in_headers(headers) == user


@pytest.mark.parametrize(
    ("body", "user"),
    [
        ({"safety_identifier": "a", "user": "b"}, "a"),
        ({"safety_identifier": "", "user": 17}, "17"),
        ({"user": {"name": "a"}, "metadata": {"user_id": "b", "more": [1]}}, "b"),
        ({"user": True, "metadata": "b"}, None),
        ({"metadata": {"user_id": f"user_{DEVICE}_account__session_{SESSION}"}}, f"claude-code-{DEVICE[:16]}"),
        (
            {"metadata": {"user_id": json.dumps({"device_id": DEVICE, "account_uuid": "", "session_id": SESSION})}},
            f"claude-code-{DEVICE[:16]}",
        ),
    ],
)
def test_the_user_in_a_body(body, user):
    assert user_in_body(read_body(json.dumps(body).encode())) == user


@settings(derandomize=True, max_examples=50, database=None)
@given(st.sampled_from(["", "x" * 120, "李" * 5000]), st.text(), st.text())
def test_names_are_bounded_and_no_two_become_one(start, one, other):
    names = {(start + end).strip() for end in (one, other)} | {OTHERS}
    kept = {kept_name(name) for name in names}
    assert len(kept) == len(names) and OTHERS not in kept
    assert all(len(name or "") <= LONGEST_NAME for name in kept)


async def test_every_api_step_and_line_of_a_job_has_its_user_and_tag(engines, serve):
    config = chat_config(await engines())
    config["routes"]["twice"] = {"steps": [{"route": "chat"}, {"route": "chat"}]}
    gateway = await serve(config)
    bodies = {
        "/v1/chat/completions": {"model": "twice", "messages": HELLO, "user": "ann"},
        "/v1/completions": {"prompt": "Hello", "user": "ann"},
        "/v1/responses": {"input": "Hello", "safety_identifier": "ann"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 5, "metadata": {"user_id": "ann"}},
        "/v1/embeddings": {"input": "Hello", "user": "ann"},
        "/v1/audio/speech": {"input": "Hello", "voice": "alloy", "user": "ann"},
        "/infill": {"input_prefix": "a", "input_suffix": "b", "user": "ann"},
        "/api/chat": {"messages": HELLO},
    }
    for path, body in bodies.items():
        headers = {"x-pacelane-tag": "204"} | ({"x-openwebui-user-id": "ann"} if path == "/api/chat" else {})
        record = await gateway.record(await gateway.post(path, {"model": "chat"} | body, headers))
        assert (record["user"], record["tag"]) == ("ann", "204"), path
    await ended(gateway, await submit(gateway, [line("a", user="bob"), line("b")], metadata={"tag": "Müller"}))

    rows = (await gateway.get("/admin/usage?by=tag&by=user")).json["usage"]
    found = [(row["tag"], row["user"], row["requests"]) for row in rows]
    assert found == [("204", "ann", len(bodies)), ("Müller", None, 1), ("Müller", "bob", 1)]
    metrics = (await gateway.get("/metrics")).body
    assert b"pacelane_" in metrics and not any(name.encode() in metrics for name in ("Müller", "bob"))
    for query in ("by=user,nonsense", "user=", "&".join(["tag=a"] * 101)):
        assert (await gateway.get(f"/admin/usage?{query}")).status == 400


async def test_a_form_names_its_user(engines, front):
    gateway = await front(await engines())
    async with httpx.AsyncClient(trust_env=False) as client:
        fields, files = {"model": "chat", "user": "Zoë"}, {"file": ("memo.wav", b"RIFF")}
        reply = await client.post(f"{gateway.url}/v1/audio/transcriptions", data=fields, files=files)
    assert (await gateway.record(reply))["user"] == "Zoë"


async def test_a_request_without_a_valid_key_leaves_no_name(engines, serve):
    keys = {"ops": {"key": "ops", "admin": True}}
    gateway = await serve(chat_config(await engines(), keys=keys), headers={"authorization": "Bearer ops"})
    record = await gateway.record(await gateway.chat("chat", headers={"authorization": "no", "x-pacelane-user": "x"}))
    assert (record["status"], record["user"]) == (401, None)


async def test_names_stay_text_in_the_commands(engines, serve):
    gateway = await serve(chat_config(await engines()))
    names = ["=cmd|'/c calc'!A1", "\x1b[2Jx\n\x00y", "' OR 1=1 --", "long " * 100 + "a", "long " * 100 + "b"]
    for name in names:
        await gateway.chat("chat", max_tokens=2, user=name, headers={"x-pacelane-tag": "+204"})

    async def printed(*arguments):
        return (await pacelane(*arguments, "--url", gateway.url)).stdout

    table = list(csv.reader(io.StringIO(await printed("usage", "--by", "user", "--by", "tag", "--by", "day", "--csv"))))
    assert table[0][:4] == ["user", "tag", "day", "requests"] and len(table) == len(names) + 1
    assert all(user[0] in "'l" and tag == "'+204" for user, tag, *_ in table[1:])
    for arguments in (("usage", "--by", "user"), ("requests",), ("requests", "--tag", "+204")):
        assert "\\x1b[2Jx\\n\\x00y" in await printed(*arguments)
    for name in names:
        (row,) = json.loads(await printed("usage", "--user", name, "--json"))["usage"]
        (record,) = json.loads(await printed("requests", "--user", name, "--json"))["requests"]
        assert (row["requests"], record["user"]) == (1, kept_name(name))
    assert "+204" in await printed("requests", record["id"])


def asked(at, key="chat", user=None, tag=None):
    return Record("req_1", "chat/completions", at, key=key, user=user, tag=tag, completion_tokens=10)


def stored(records, folder=None):
    book, database = UsageBook(), Database.open(folder)
    database.write(usage={row.identity: row for record in records for row in book.add(record)}.values())
    return closing(database)


def requests_by(database, by, **only):
    return {row[by]: row["requests"] for row in database.usage(UsageQuery([by], only=only))}


@pytest.mark.parametrize(("random", "steady"), [("user", "tag"), ("tag", "user")])
def test_a_new_name_in_each_request_crowds_out_nothing_else(random, steady):
    flood = [asked(NEW_YEAR, **{random: f"r{n}", steady: f"s{n // 1000}"}) for n in range(MOST_NAMES + 2000)]
    later = [asked(NEW_YEAR, "other", **{random: "ann"}), asked(NEW_YEAR + DAY, **{random: "bob"})]
    with stored(flood + later) as database:
        counts = requests_by(database, random)
        assert (len(counts), sum(counts.values())) == (MOST_NAMES + 3, len(flood) + 2)
        assert (counts[OTHERS], counts["ann"], counts["bob"]) == (2000, 1, 1)
        assert requests_by(database, steady) == {None: 2} | {f"s{n}": 1000 for n in range(4)}
        assert usage_report(database, UsageQuery(only={random: ["r3000"]}))["incomplete"]
        for only in ({steady: ["s3"]}, {random: ["ann"], "key": ["other"]}):
            assert "incomplete" not in usage_report(database, UsageQuery(only=only))


def test_pairs_are_bounded_at_the_cost_of_the_more_numerous_name(monkeypatch):
    monkeypatch.setattr(usage, "MOST_PAIRS", 20)
    with stored(asked(NEW_YEAR, user=f"u{user}", tag=f"t{tag}") for user in range(30) for tag in range(3)) as database:
        assert requests_by(database, "tag") == {"t0": 30, "t1": 30, "t2": 30}
        assert requests_by(database, "user")[OTHERS] == 70


async def test_a_month_is_billed_to_the_second(tmp_path):
    february = NEW_YEAR + 31 * DAY
    with stored(
        (asked(at, user="ann", tag="204") for at in (NEW_YEAR - 1, NEW_YEAR, february - 1, february)), tmp_path
    ):
        period = ("--since", "2027-01-01", "--until", "2027-02-01", "--state-dir", tmp_path)
        (row,) = json.loads((await pacelane("usage", "--by", "month,user,tag", "--json", *period)).stdout)["usage"]
    assert (row["month"], row["user"], row["tag"], row["requests"]) == ("2027-01", "ann", "204", 2)
    assert sum(row.requests for row in salvage(tmp_path / FILE_NAME).usage if row.user == "ann") == 4


@pytest.mark.virtual_clock
@pytest.mark.parametrize(("limits", "left"), [({"history_bytes": 1000}, ["ann", "bob"]), ({"usage_days": 62}, ["bob"])])
async def test_names_outlive_their_records_and_the_loss_of_a_file(tmp_path, limits, left):
    async def users(*records):
        history = History(tmp_path, Limits(**limits))
        for record in records:
            history.add(record, b"{}")
        running = asyncio.create_task(history.run(dict))
        await asyncio.sleep(1)
        found = await history.ask(lambda database: list(requests_by(database, "user")))
        running.cancel()
        await history.close()
        return found

    ages = {"gone": 401, "ann": 390, "bob": 50}
    assert await users(*(asked(time.time() - days * DAY, user=user) for user, days in ages.items())) == left
    (tmp_path / FILE_NAME).unlink()
    assert await users() == left


@pytest.mark.virtual_clock
@pytest.mark.parametrize("shared", ["", "rule " * 1500], ids=["alone", "behind a shared prefix"])
async def test_a_heavy_user_of_a_chat_front_end_does_not_starve_a_colleague(engines, front, shared):
    gateway = await front(await engines(slots=2, curve=Curve({1: 40, 2: 30}, prefill=1000)), max_wait=600)

    async def chat(user, number=0):
        headers = {"x-openwebui-user-email": user}
        return await gateway.record(
            await gateway.chat("chat", f"{shared}{user} {number}", headers=headers, max_tokens=40)
        )

    backlog = asyncio.gather(*(chat("heavy", number) for number in range(60)))
    await gateway.until_status(lambda now: now["queued"] > 40)
    light = await chat("light")
    assert light["status"] == 200 and light["wait"] < max(record["wait"] for record in await backlog) / 6
