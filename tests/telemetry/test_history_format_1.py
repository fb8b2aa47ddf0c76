"""A history of format 1 opens whole. The fixtures are as its release wrote them: never update them."""

import json
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from gateway.telemetry.history import database
from gateway.telemetry.history.database import COPY_NAME, FILE_NAME, Database
from gateway.telemetry.history.salvage import salvage
from gateway.telemetry.history.usage import hour_of
from tests.cli.running import pacelane
from tests.harness import chat_config
from tests.harness.misses import ask_with_the_time

FIXTURES = Path(__file__).parents[1] / "fixtures"
DUMP = (FIXTURES / "history_format_1.sql").read_text()
USAGE = {"key": "tax", "requests": 1, "prompt_tokens": 700, "completion_tokens": 30, "wait": 1.5}
NO_MISSES = {"cache_miss_tokens": 0, "cache_miss_seconds": 0}


def write_format_1(folder):
    """Its times are moved to an hour ago, or it would be too old to keep."""
    then = hour_of(time.time()) - 3600
    for name in (FILE_NAME, COPY_NAME):
        for old in folder.glob(f"{name}*"):
            old.unlink()
        with closing(sqlite3.connect(folder / name)) as connection:
            connection.executescript(f"""
                {DUMP} PRAGMA journal_mode = WAL;
                UPDATE usage SET hour = {then}; UPDATE requests SET time = {then};
                UPDATE outages SET began = {then}, seen = {then + 100};
            """)


def layout(path):
    with closing(sqlite3.connect(path)) as connection:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_schema ORDER BY name")]
        questions = ["user_version", *(f"{what}({name})" for name in names for what in ("table_info", "index_info"))]
        return {each: connection.execute(f"PRAGMA {each}").fetchall() for each in questions}


async def test_a_gateway_migrates_it_and_adds_to_it(engines, serve, tmp_path):
    keys = {"tax": {"key": "tax", "admin": True, "quota": {"tokens": 10**6, "per": "month"}}}
    gateway = await serve(chat_config(await engines(), keys=keys), headers={"authorization": "Bearer tax"})
    gateway.send_signal(signal.SIGTERM)
    await gateway.exited()
    write_format_1(gateway.state_dir)
    await gateway.start()

    answer = (await gateway.get("/admin/usage")).json
    assert "incomplete" not in answer
    assert answer["usage"][0].items() >= (USAGE | NO_MISSES).items()
    assert (await gateway.get("/admin/requests/req_old")).json["completion_tokens"] == 30
    assert "connection refused" in [each["detail"] for each in (await gateway.get("/admin/outages")).json["outages"]]

    _, record = [await ask_with_the_time(gateway, hour) for hour in range(2)]
    (row,) = (await gateway.get("/admin/usage")).json["usage"]
    assert (row["requests"], row["cache_miss_tokens"]) == (3, record["cache_miss"]["tokens"])
    assert (await gateway.status())["history"]["problem"] is None
    Database.open(new := tmp_path / "new").close()
    assert layout(gateway.state_dir / FILE_NAME) == layout(gateway.state_dir / COPY_NAME) == layout(new / FILE_NAME)


async def test_the_file_that_its_gateway_left_gains_users_and_tags(engines, serve):
    """That gateway answered `tax` with 5 and 7 tokens and `ops` with 11, and refused one more request."""
    config = chat_config(await engines(), keys={"tax": {"key": "tax", "admin": True}}, limits={"history_days": 36_500})
    gateway = await serve(config, headers={"authorization": "Bearer tax"})
    gateway.send_signal(signal.SIGTERM)
    await gateway.exited()
    for each in gateway.state_dir.glob("*.sqlite3*"):
        each.unlink()
    shutil.copy(FIXTURES / "history_format_1.sqlite3", gateway.state_dir / FILE_NAME)

    async def from_the_file(*arguments):
        return json.loads((await pacelane(*arguments, "--json", "--state-dir", gateway.state_dir)).stdout)

    async def usage():
        rows = (await from_the_file("usage", "--by", "key,user,tag"))["usage"]
        return [(row["key"], row["user"], row["tag"], row["requests"], row["completion_tokens"]) for row in rows]

    old = [("ops", None, None, 2, 11), ("tax", None, None, 2, 12)]
    assert await usage() == old
    assert (await from_the_file("requests", "--user", "ann"))["requests"] == []

    await gateway.start()
    await gateway.chat("chat", max_tokens=3, user="ann", headers={"x-pacelane-tag": "204"})
    assert "incomplete" not in (await gateway.get("/admin/usage?by=user")).json
    assert await usage() == [*old, ("tax", "ann", "204", 1, 3)]
    assert len((await from_the_file("requests"))["requests"]) == 5
    assert len((await from_the_file("requests", "--user", "ann"))["requests"]) == 1
    assert (await gateway.get("/admin/requests/old-7")).json["completion_tokens"] == 7


@pytest.mark.parametrize("read_only_disk", [False, True])
async def test_the_commands_read_it_and_leave_it_as_it_is(tmp_path, read_only_disk):
    write_format_1(tmp_path)
    before = (tmp_path / FILE_NAME).read_bytes()
    if read_only_disk:
        (tmp_path / f"{FILE_NAME}-wal").symlink_to("no/such/folder")
    (row,) = json.loads((await pacelane("usage", "--json", "--state-dir", tmp_path)).stdout)["usage"]
    assert row.items() >= (USAGE | NO_MISSES).items()
    assert "700" in (await pacelane("requests", "req_old", "--state-dir", tmp_path)).stdout
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_migration_that_fails_halfway_changes_nothing(tmp_path, monkeypatch):
    write_format_1(tmp_path)
    before = layout(tmp_path / FILE_NAME)
    monkeypatch.setitem(database.ADDED_IN_FORMAT_2["requests"], "lane", "TEXT")  # which it has already
    with pytest.raises(sqlite3.OperationalError):
        Database.open(tmp_path)
    assert layout(tmp_path / FILE_NAME) == before


def test_its_totals_can_be_salvaged(tmp_path):
    write_format_1(tmp_path)
    remains = salvage(tmp_path / FILE_NAME)
    assert ([(row.prompt_tokens, row.cache_miss_tokens) for row in remains.usage], remains.all_usage) == (
        [(700, 0)],
        True,
    )
