"""Trouble with the history's file is a warning, and its limits hold."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

from gateway.config.models import Limits
from gateway.telemetry.history.database import FILE_NAME, Database
from gateway.telemetry.history.keeper import DAY, History
from gateway.telemetry.history.query import Filter, parse_time
from gateway.telemetry.record import Record

pytestmark = pytest.mark.virtual_clock


@asynccontextmanager
async def kept(folder, **limits):
    history = History(folder, Limits(**limits))
    task = asyncio.create_task(history.run(dict))
    try:
        yield history
    finally:
        task.cancel()
        await history.close()


def add(history, count=1, days_ago=0):
    for number in range(count):
        record = Record(f"req_{number}", "chat/completions", time.time() - days_ago * DAY + number / 1e4, key="tax")
        history.add(record, msgspec.json.encode(record))


async def counts(history):
    """Of records, and of requests in the totals."""
    records = await history.ask(lambda database: database.search(Filter(limit=10_000)))
    return len(records), sum(row["requests"] for row in await history.ask(lambda database: database.usage("key")))


@pytest.mark.parametrize("damaged_from", [0, 5000], ids=["its header", "its tables"])
async def test_a_damaged_file_is_set_aside(tmp_path, caplog, damaged_from):
    async with kept(tmp_path) as history:
        add(history, 100)
    whole = (path := tmp_path / FILE_NAME).read_bytes()
    path.write_bytes(damaged := whole[:damaged_from] + b"\xa5" * (len(whole) - damaged_from))
    async with kept(tmp_path) as history:
        add(history)
        assert await counts(history) == (1, 1)
        assert "damaged" in history.status()["problem"] in caplog.text
    assert [each.read_bytes() for each in tmp_path.glob("history.damaged-*.sqlite3")] == [damaged]


async def test_a_later_releases_file_is_left_alone(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    async with kept(tmp_path) as history:
        add(history)
        assert (await counts(history), "format 2" in history.status()["problem"]) == ((1, 1), True)
    assert path.read_bytes() == before


async def test_what_a_full_disk_refuses_is_written_once_there_is_room(tmp_path, caplog):
    async def allow(pages):
        await history.ask(lambda database: database._connection.execute(f"PRAGMA max_page_count = {pages}").fetchall())

    async with kept(tmp_path) as history:
        await allow(1)  # SQLite then fails as it does on a full disk
        add(history, 200)
        await asyncio.sleep(5)
        assert (await counts(history), caplog.text.count("disk is full")) == ((0, 0), 1)
        assert "disk is full" in history.status()["problem"]
        await allow(10**6)
        assert (await counts(history), history.status()["problem"]) == ((200, 200), None)


async def test_a_folder_that_cannot_be_made_yet(tmp_path):
    (folder := tmp_path / "state").write_text("in the way")
    async with kept(folder) as history:
        add(history, 3)
        await asyncio.sleep(1)
        assert "cannot be written" in history.status()["problem"]
        folder.unlink()
        assert await counts(history) == (3, 3)


async def test_a_file_that_is_deleted_is_made_again(tmp_path):
    async with kept(tmp_path) as history:
        await asyncio.sleep(1)
        (tmp_path / FILE_NAME).unlink()
        add(history, 2)
    assert len(Database.read_only(tmp_path).search(Filter())) == 2


async def test_two_gateways_on_one_folder_lose_nothing(tmp_path):
    async with kept(tmp_path) as first, kept(tmp_path) as second:
        add(first, 2)
        add(second, 3)
        await asyncio.sleep(1)
        assert await counts(first) == (5, 5)
        assert (first.status()["problem"], "Another Pacelane" in second.status()["problem"]) == (None, True)


async def test_old_records_go_and_their_totals_stay(tmp_path):
    async with kept(tmp_path) as history:
        add(history, 2, days_ago=70)
        add(history, 2500, days_ago=31)
        add(history, 3, days_ago=29)
        await asyncio.sleep(1)
        assert await counts(history) == (3, 2503)
        history.configure(Limits(history_days=0))
        add(history)
        await asyncio.sleep(1)
        assert await counts(history) == (0, 2504)


async def test_the_file_keeps_to_its_size_by_losing_the_oldest(tmp_path):
    async with kept(tmp_path, history_bytes="1 MiB") as history:
        add(history, 5000)
        await asyncio.sleep(1)
        assert await history.ask(lambda database: (database.find("req_0"), bool(database.find("req_4999")))) == (
            None,
            True,
        )
    assert 0.8 * 2**20 < (tmp_path / FILE_NAME).stat().st_size <= 2**20


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        (" 7D", 10**9 - 7 * DAY),
        ("1.5h", 10**9 - 5400),
        ("2001-09-09", 10**9 - 6400),
        ("2001-09-09 03:46:40+02:00", 10**9),
        ("2001-09-09t01:46:40z", 10**9),
        ("1000000000.5", 10**9 + 0.5),
    ],
)
async def test_times_as_people_type_them(text, moment):
    assert parse_time(text, now=10**9) == moment


async def test_a_stopped_gateways_history_is_read_where_no_file_can_be_made(tmp_path):
    async with kept(tmp_path) as history:
        add(history, 2)
    (tmp_path / f"{FILE_NAME}-wal").symlink_to("no/such/folder")  # as on a read-only disk, even for root
    with closing(Database.read_only(tmp_path)) as database:
        assert len(database.search(Filter())) == 2


def test_writes_of_every_size_share_a_few_statements(tmp_path):
    """SQLite keeps each statement, with a copy of the records that it last wrote, so each one costs memory."""
    Database.open(tmp_path).close()
    record = Record("req_1", "chat/completions")
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        prepared = []  # the authorizer is asked as a statement is prepared, and not when it is used again
        connection.set_authorizer(lambda *action: prepared.append(action[:2]) or sqlite3.SQLITE_OK)
        for size in range(101):
            Database(connection).write([(record, b"{}")] * size)
        assert connection.execute("SELECT count(*) FROM requests").fetchone() == (sum(range(101)),)
    assert 0 < prepared.count((sqlite3.SQLITE_INSERT, "requests")) < 10
