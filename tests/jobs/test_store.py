"""The store's version, and who may open it."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest

from gateway.jobs.store import jobs, tables
from gateway.jobs.store.database import Database, Unavailable, postgresql_url


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "jobs.sqlite3"
    return postgresql_url(request.getfixturevalue("postgres").url, None)


async def use(place, work=jobs.unfinished_parts):
    database = Database(place)
    try:
        return await database.run(work)
    finally:
        await database.close()


def add_column(connection):
    connection.exec_driver_sql("ALTER TABLE pacelane_jobs ADD COLUMN later TEXT")


def fail(connection):
    connection.exec_driver_sql("SELECT nothing FROM nowhere")


async def test_a_migration_is_whole_or_undone_and_a_newer_store_is_left_alone(place, monkeypatch):
    await use(place)
    with monkeypatch.context() as later_release:
        later_release.setattr(tables, "MIGRATIONS", [add_column, fail])
        with pytest.raises(Unavailable):
            await use(place)
        later_release.setattr(tables, "MIGRATIONS", [add_column])
        for _ in range(2):
            assert (
                await use(place, lambda connection: connection.exec_driver_sql("SELECT later FROM pacelane_jobs").all())
                == []
            )
    with pytest.raises(Unavailable, match="has format 2"):
        await use(place)


async def test_a_backup_of_postgresql_puts_off_erasing_keys_and_not_the_jobs(postgres):
    database = Database(postgresql_url(postgres.url, None))
    await database.run(jobs.unfinished_parts)
    with psycopg.connect(postgres.url) as backup:
        backup.execute("LOCK TABLE pacelane_file_keys IN ACCESS SHARE MODE")  # as pg_dump does
        with pytest.raises(Unavailable):
            await asyncio.wait_for(database.erase_deleted_keys(), 10)
    await database.erase_deleted_keys()
    await database.close()


async def test_a_folder_is_one_gateways_alone(tmp_path):
    first = Database(path := tmp_path / "jobs.sqlite3")
    await first.run(jobs.unfinished_parts)
    with pytest.raises(Unavailable, match="--state-dir"):
        await use(path)
    await first.close()
    assert await use(path) == []
    with closing(sqlite3.connect(path)) as plain:
        assert plain.execute("SELECT version FROM pacelane_version").fetchall() == [(1,)]


@pytest.mark.parametrize("text", ["sqlite:///jobs.db", "host:5432", "postgresql://user:SECRET@host:port/name"])
def test_an_address_that_is_no_postgresql_is_refused_without_its_password(text):
    with pytest.raises(ValueError, match=r"^Write it as postgresql://user@host:5432/database\.$"):
        postgresql_url(text, None)


@pytest.mark.virtual_clock
async def test_a_gateway_that_was_locked_out_does_not_take_the_file_when_its_owner_restarts(tmp_path):
    owner, other = (Database(tmp_path / "jobs.sqlite3") for _ in range(2))
    await owner.run(jobs.unfinished_parts)
    with pytest.raises(Unavailable):
        await other.run(jobs.unfinished_parts)
    await asyncio.sleep(60)
    await owner.close()
    with pytest.raises(Unavailable):
        await other.run(jobs.unfinished_parts)
    await other.close()
