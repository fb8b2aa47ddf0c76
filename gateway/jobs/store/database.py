"""The connection to the store, and the one thread that uses it."""

import asyncio
import errno
import fcntl
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine, StaticPool, create_engine, delete, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from gateway.domain import Refusal
from gateway.jobs.store import tables

log = logging.getLogger("pacelane")

P = ParamSpec("P")
T = TypeVar("T")

SQLITE_PRAGMAS = ("auto_vacuum = FULL", "journal_mode = WAL", "synchronous = FULL", "secure_delete = ON")
# A server that has gone silent must not hold the thread for ever.
POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "5", "tcp_user_timeout": "15000"}
POSTGRESQL_SETTINGS = ("lock_timeout = '20s'", "idle_in_transaction_session_timeout = '15s'")
CREATION_LOCK = int.from_bytes(b"pacelane")  # any number that other programs are unlikely to lock
HANDOVER_SECONDS = 30  # for a gateway that is ending to let go of its file
DISK_FULL = {"sqlite_errorname": "SQLITE_FULL", "sqlstate": "53100", "errno": errno.ENOSPC}  # by an error's attribute


class Unavailable(Refusal):
    """The store cannot be used just now. Whether the transaction took effect is not known."""


def postgresql_url(text: str, password: str | None) -> URL:
    """Raises a ValueError, which does not repeat the text, as that may hold a password."""
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise ValueError("Write it as postgresql://user@host:5432/database.")
    query = POSTGRESQL_DEFAULTS | dict(url.query)
    return url.set(drivername="postgresql+psycopg", password=password or url.password, query=query)


class Database:
    """`place` is a PostgreSQL's address, a SQLite file, or None for memory alone."""

    def __init__(self, place: URL | Path | None) -> None:
        self.is_shared = isinstance(place, URL)
        self.trouble: str | None = None  # why the last transaction failed
        self._place = place
        self._thread = ThreadPoolExecutor(1, "jobs")
        self._engine: Engine | None = None
        self._lock: IO[bytes] | None = None
        self._gives_up_at = math.inf  # on getting that lock

    async def run(self, work: Callable[Concatenate[Connection, P], T], *arguments: P.args, **named: P.kwargs) -> T:
        """Runs `work` as one transaction. Raises its own Refusal, or `Unavailable`."""

        def transaction() -> T:
            with self._open().begin() as connection:
                return work(connection, *arguments, **named)

        return await self._in_thread(transaction)

    async def erase_deleted_keys(self) -> None:
        """A deleted row's bytes stay on the disk until they are written over. This does so for files' keys."""
        await self._in_thread(self._erase)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown(wait=False)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (SQLAlchemyError, OSError, tables.NewerFormat) as error:
            refusal, words = _unavailable(error)
        if refusal.message != self.trouble:
            log.warning("the store of jobs cannot be used: %s", words)
        self.trouble = refusal.message
        raise refusal

    def _open(self) -> Engine:
        if self._engine is None:
            engine = _postgresql(self._place) if isinstance(self._place, URL) else self._sqlite(self._place)
            try:
                with engine.begin() as connection:
                    self._prepare(connection)
            except BaseException:
                engine.dispose()
                raise
            self._engine = engine
        return self._engine

    def _prepare(self, connection: Connection) -> None:
        if self.is_shared:
            connection.execute(select(func.pg_advisory_xact_lock(CREATION_LOCK)))
        tables.create_or_migrate(connection)
        if not self.is_shared:  # whoever had the file before has ended, and its leases need not be waited out
            connection.execute(delete(tables.holders))

    def _sqlite(self, path: Path | None) -> Engine:
        if path:
            self._take_for_this_process(path)
        engine = create_engine(
            URL.create("sqlite", database=str(path) if path else None), poolclass=StaticPool, hide_parameters=True
        )
        event.listen(engine, "connect", partial(_set_up, [f"PRAGMA {pragma}" for pragma in SQLITE_PRAGMAS]))
        # Python's driver would begin a transaction only at its first write, and never for a migration.
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    def _take_for_this_process(self, path: Path) -> None:
        """Two gateways may have different keys of the same name, so they must not see each other's files."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or path.with_suffix(".lock").open("ab")
        taken = OSError("another Pacelane has it. Give each its own --state-dir")
        if time.monotonic() > self._gives_up_at:  # or it would take the file when that one restarts
            raise taken
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._gives_up_at = min(self._gives_up_at, time.monotonic() + HANDOVER_SECONDS)
            raise taken from None
        self._gives_up_at = math.inf
        path.touch(0o600)
        path.chmod(0o600)  # a restored copy may have another mode. SQLite gives its journal the same.

    def _erase(self) -> None:
        with self._open().connect() as connection:
            if self.is_shared:
                # Every job waits behind this rewrite, which waits behind a backup. So it gives up, until the next try.
                connection.exec_driver_sql("SET LOCAL lock_timeout = '1s'")
                connection.exec_driver_sql(f"CLUSTER {tables.file_keys.name} USING {tables.file_keys.name}_pkey")
                connection.commit()
            else:
                driver: Any = connection.connection.driver_connection  # this cannot run in a transaction
                with suppress(driver.OperationalError):  # a full disk; the next deletion tries again
                    driver.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _close(self) -> None:
        if self._engine:
            self._engine.dispose()
        if self._lock:
            self._lock.close()


def _postgresql(url: URL) -> Engine:
    engine = create_engine(url, pool_size=1, pool_pre_ping=True, hide_parameters=True)
    event.listen(engine, "connect", partial(_set_up, [f"SET {setting}" for setting in POSTGRESQL_SETTINGS]))
    return engine


def _set_up(statements: list[str], driver: Any, _: object) -> None:
    for statement in statements:
        driver.execute(statement)
    driver.commit()


def _unavailable(error: Exception) -> tuple[Unavailable, str]:
    """And the words for the log. A driver's may name a host and a user, and after their first line may quote a row."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    words = (getattr(cause, "strerror", None) or str(cause)).partition("\n")[0].rstrip(".")
    if any(getattr(cause, attribute, None) == code for attribute, code in DISK_FULL.items()):
        message = "The disk of the store of jobs is full. Delete files, or make room."
        return Unavailable(507, "store_full", message), words
    why = "The gateway's log says why" if isinstance(error, SQLAlchemyError) else words[:1].upper() + words[1:]
    return Unavailable(503, "store_unavailable", f"The store of jobs cannot be used. {why}.", retry_after=2), words
