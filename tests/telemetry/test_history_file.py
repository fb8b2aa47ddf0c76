"""Trouble with the history's file is a warning, and its limits hold."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

from gateway.config.models import Limits
from gateway.domain import Refusal
from gateway.telemetry.history import keeper
from gateway.telemetry.history.database import COPY_NAME, FILE_NAME, Database
from gateway.telemetry.history.gaps import Gaps
from gateway.telemetry.history.keeper import DAY, History
from gateway.telemetry.history.query import Filter, UsageQuery, parse_time
from gateway.telemetry.history.usage import HOUR, UsageBook, UsageRow, hour_of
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
    return len(records), sum(
        row["requests"] for row in await history.ask(lambda database: database.usage(UsageQuery()))
    )


@pytest.mark.parametrize("damaged_from", [0, 5000], ids=["its header", "its tables"])
async def test_a_damaged_file_is_set_aside(tmp_path, caplog, damaged_from):
    async with kept(tmp_path) as history:
        add(history, 100)
    whole = (path := tmp_path / FILE_NAME).read_bytes()
    path.write_bytes(damaged := whole[:damaged_from] + b"\xa5" * (len(whole) - damaged_from))
    async with kept(tmp_path) as history:
        add(history)
        assert await counts(history) == (1, 101)
        assert "damaged" in history.status()["problem"] in caplog.text
    assert [each.read_bytes() for each in tmp_path.glob("history.damaged-*.sqlite3")] == [damaged]


async def wholeness(history, since=None):
    """Of the records, and of the totals."""
    records = await history.ask_about(bool, lambda gaps, _: gaps.in_records(since, None))
    return records.whole, (await history.ask_about(bool, lambda gaps, _: gaps.in_usage(since, None))).whole


def damage(path, table):
    """Zeroes the first page of a table or an index."""
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))


@pytest.mark.parametrize("name", [FILE_NAME, COPY_NAME])
async def test_totals_survive_damage_to_any_one_page_through_restarts(tmp_path, name):
    async with kept(sound := tmp_path / "sound") as history:
        add(history, 30)
    files = {each: (sound / each).read_bytes() for each in (FILE_NAME, COPY_NAME)}
    for start in range(0, len(files[name]), 4096):
        (folder := tmp_path / str(start)).mkdir()
        for each, data in files.items():
            (folder / each).write_bytes(data[:start] + bytes(4096) + data[start + 4096 :] if each == name else data)
        for _ in range(2):
            async with kept(folder) as history:
                await asyncio.sleep(1)
                (records, requests), (all_records, all_usage) = await counts(history), await wholeness(history)
                assert (requests, all_usage, all_records) == (30, True, records == 30), start


@pytest.mark.parametrize("table", ["requests", "by_time", "outages"])
async def test_they_do_so_in_a_folder_that_has_no_copy_of_them_yet(tmp_path, table):
    async with kept(tmp_path) as history:
        add(history, 30)
    (tmp_path / COPY_NAME).unlink()
    damage(tmp_path / FILE_NAME, table)
    for _ in range(2):
        async with kept(tmp_path) as history:
            await asyncio.sleep(1)
            assert (await counts(history), await wholeness(history)) == ((0, 30), (False, True))


async def test_totals_that_neither_file_has_are_said_to_be_missing_for_their_period(tmp_path):
    async with kept(tmp_path) as history:
        add(history, 30)
    for name in (FILE_NAME, COPY_NAME):
        damage(tmp_path / name, "usage")
    for _ in range(2):
        async with kept(tmp_path) as history:
            assert (await counts(history), await wholeness(history)) == ((0, 0), (False, False))
            assert await wholeness(history, since=time.time() + 2 * HOUR) == (True, True)


async def test_the_totals_on_both_sides_of_a_damaged_page_are_kept(tmp_path):
    hours = range(hour_of(time.time()) - 599 * HOUR, hour_of(time.time()) + 1, HOUR)
    with closing(Database.open(tmp_path)) as database:
        database.write(usage=[UsageRow("old", hour, "tax", f"route {n}", "a", 1) for n, hour in enumerate(hours)])
    data = (path := tmp_path / FILE_NAME).read_bytes()
    start = data.rindex(b"route 300") // 4096 * 4096
    path.write_bytes(data[:start] + bytes(4096) + data[start + 4096 :])
    async with kept(tmp_path) as history:
        left = await history.ask(Database.requests_by_hour)
        assert (min(left), max(left), 400 < len(left) < 600) == (hours[0], hours[-1], True)
        assert await wholeness(history) == (False, False)


async def test_a_lock_that_outlasts_the_gateway_loses_records_and_no_totals(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.history.database.LOCK_PATIENCE", 0)
    async with kept(tmp_path) as history:
        add(history, 2)
        assert await wholeness(history) == (True, True)
        (other := sqlite3.connect(tmp_path / FILE_NAME)).execute("BEGIN EXCLUSIVE")
        add(history, 3)
        assert await wholeness(history) == (False, False)
    assert Gaps(tmp_path).in_usage(None, None)  # as the commands see it, from the folder
    async with kept(tmp_path) as history:
        assert await history.recall(0, lambda rows: sum(row.requests for row in rows)) == (5, 0)
        assert await wholeness(history) == (False, False)
        other.close()
        assert (await counts(history), await wholeness(history)) == ((2, 5), (False, True))


async def test_records_that_were_dropped_stay_missing_when_the_disk_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_UNWRITTEN", 5)
    (folder := tmp_path / "state").write_text("in the way")
    async with kept(folder) as history:
        add(history, 8)
        await asyncio.sleep(1)
        folder.unlink()
        assert await counts(history) == (5, 8)
    async with kept(folder) as history:
        assert await wholeness(history) == (False, True)


async def test_a_disk_that_hangs_is_reported_and_holds_up_no_question(tmp_path, monkeypatch):
    loop = asyncio.get_running_loop()
    async with kept(tmp_path) as history:
        monkeypatch.setattr(loop, "run_in_executor", lambda *_: loop.create_future())
        add(history)
        await asyncio.sleep(1)
        with pytest.raises(Refusal, match="does not answer"):
            await counts(history)
        assert "does not answer" in history.status()["problem"]


def test_a_request_counts_in_the_hour_in_which_its_key_was_charged():
    book, turn = UsageBook(), 1000 * HOUR
    early, late, straddling = (Record("req_1", "chat/completions", turn + at, key="tax") for at in (-9, 0, -5))
    straddling.seconds, straddling.charged_at = 5.1, turn - 0.1
    rows = [book.add(each)[0] for each in (early, late, straddling)]
    assert [(row.hour, row.requests) for row in rows[1:]] == [(turn, 1), (turn - HOUR, 2)]


async def test_a_later_releases_file_is_left_alone(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 3")
    before = path.read_bytes()
    async with kept(tmp_path) as history:
        add(history)
        assert (await counts(history), "format 3" in history.status()["problem"]) == ((1, 1), True)
        assert await wholeness(history) == (False, False)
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
        assert await wholeness(history) == (False, False)
        await allow(10**6)
        assert await wholeness(history) == (True, True)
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
        add(history, 2, days_ago=401)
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
