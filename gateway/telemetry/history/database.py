"""The history's SQLite file. Every call blocks, and may raise `sqlite3.Error`."""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, Self

from msgspec.structs import astuple

from gateway.telemetry.history.outages import CONFIRM_EVERY, Outage
from gateway.telemetry.history.query import Filter, UsageQuery
from gateway.telemetry.history.sums import summing
from gateway.telemetry.history.usage import IDENTITY, NAMES, TOTALS, UsageRow, hour_of
from gateway.telemetry.names import OTHERS, shortened
from gateway.telemetry.record import Record

FORMAT_VERSION = 2
ADDED_IN_FORMAT_2 = {  # the last columns of these tables
    "usage": {"cache_miss_tokens": "INTEGER NOT NULL DEFAULT 0", "cache_miss_seconds": "REAL NOT NULL DEFAULT 0"},
    "requests": {"user": "TEXT", "tag": "TEXT"},
}
Row = tuple[object, ...]

FILE_NAME = "history.sqlite3"
COPY_NAME = "totals.sqlite3"  # in the same format, with only the usage
LOCK_PATIENCE = 2  # seconds to wait for another process's write
PRUNE_STEP = 2000  # records deleted at a time, so that no write waits long behind it
ROWS_AT_ONCE = 64  # in one statement, since each statement takes the interpreter's lock from the event loop and back
MOST_OUTAGES = 1000

CONDITIONS = {
    "key": "key = :key",
    "user": "user = :user",
    "tag": "tag = :tag",
    "route": "route = :route",
    "lane": "lane = :lane",
    "model": ":model IN (route, model)",
    "status": "status = :status",
    "since": "time >= :since",
    "until": "time < :until",
}
MISSED = {"floor": "floor_kept = 0", "start": "start_kept = 0", "any": "good = 0"}
STORE_USAGE, STORE_NAMED_USAGE = (
    f"""
    INSERT INTO {table} VALUES ({", ".join("?" * len(identity + TOTALS))})
    ON CONFLICT ({", ".join(identity)}) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in TOTALS)}
    WHERE excluded.requests > requests
    """
    for table, identity in (("usage", IDENTITY), ("named_usage", IDENTITY + NAMES))
)
USAGE_TABLES = ("usage", "named_usage")


class NewerFormat(sqlite3.NotSupportedError):
    """The file is a later release's."""


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @classmethod
    def open(cls, state_dir: Path | None, name: str = FILE_NAME) -> Self:
        """Makes the file if need be, for its owner alone. With no folder, it is in memory."""
        if state_dir:
            state_dir.mkdir(parents=True, exist_ok=True)
            if not (path := state_dir / name).exists():
                path.touch(0o600)
        connection = sqlite3.connect(path if state_dir else ":memory:", LOCK_PATIENCE, check_same_thread=False)
        try:
            if _version_of(connection) == 0:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.executescript(_schema())
            # What has been committed outlives the process. Only a power cut can lose the last of it.
            for setting in ("journal_mode = WAL", "synchronous = NORMAL", f"journal_size_limit = {2**23}"):
                connection.execute(f"PRAGMA {setting}")
            if _version_of(connection) == 1:
                _migrate(connection)
        except sqlite3.Error:
            connection.close()
            raise
        return cls(connection)

    @classmethod
    def read_only(cls, state_dir: Path) -> Self:
        path = (state_dir / FILE_NAME).resolve()
        try:
            return cls._reading(f"{path.as_uri()}?mode=ro")
        except sqlite3.OperationalError:
            # Even a reader makes files beside it, which a full or read-only disk refuses. With an empty journal,
            # the file itself has everything, and can be read without them.
            journal = Path(f"{path}-wal")
            if journal.exists() and journal.stat().st_size:
                raise
            return cls._reading(f"{path.as_uri()}?immutable=1")

    @classmethod
    def _reading(cls, uri: str) -> Self:
        connection = sqlite3.connect(uri, LOCK_PATIENCE, uri=True)
        try:
            if _version_of(connection) == 1:
                _show_as_migrated(connection)
        except sqlite3.Error:
            connection.close()
            raise
        return cls(connection)

    def close(self) -> None:
        self._connection.close()

    def write(
        self,
        records: Iterable[tuple[Record, bytes]] = (),
        usage: Iterable[UsageRow] = (),
        outages: Iterable[Outage] = (),
    ) -> None:
        """All or nothing. Each record comes with its JSON."""
        rows = list(usage)
        with self._connection as connection:
            for some in _batches([_row(record, line) for record, line in records]):
                values = ",".join(["(?,?,?,?,?,?,?,?,?,?,?,?,CAST(? AS TEXT),?,?)"] * len(some))
                connection.execute(f"INSERT INTO requests VALUES {values}", list(chain.from_iterable(some)))
            connection.executemany(STORE_USAGE, (astuple(row)[: -len(NAMES)] for row in rows if not row.is_named))
            connection.executemany(STORE_NAMED_USAGE, (astuple(row) for row in rows if row.is_named))
            connection.executemany("REPLACE INTO outages VALUES (?,?,?,?,?,?,?)", map(astuple, outages))

    def prune(self, records_before: float, totals_before: float, most_bytes: int) -> bool:
        """Deletes some of the oldest, and returns whether there may be more to delete."""
        too_large = self._size() > most_bytes
        oldest = "SELECT rowid FROM requests WHERE time < ? ORDER BY time LIMIT ?"
        # Over the limit, at most a tenth goes, or a small history would be emptied.
        step = min(PRUNE_STEP, most_bytes // 20_000 + 1) if too_large else PRUNE_STEP
        with self._connection as connection:
            before = math.inf if too_large else records_before
            deleted = connection.execute(f"DELETE FROM requests WHERE rowid IN ({oldest})", (before, step)).rowcount
            for table in USAGE_TABLES:
                connection.execute(f"DELETE FROM {table} WHERE hour < ?", (totals_before,))
            connection.execute("DELETE FROM outages WHERE began < ?1 AND seen < ?1", (totals_before,))
        if deleted:
            connection.executescript("PRAGMA incremental_vacuum")  # `execute` would free one page
        return deleted == step

    def _size(self) -> int:
        query = """
            SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size
        """
        return int(self._connection.execute(query).fetchone()[0])

    def find(self, name: str) -> bytes | None:
        """By the gateway's id, else the reply's, else the client's. Of several with that id, the newest."""
        for column in ("id", "reply_id", "client_id"):
            query = f"SELECT CAST(record AS BLOB) FROM requests WHERE {column} = ? ORDER BY rowid DESC LIMIT 1"
            if row := self._connection.execute(query, (name,)).fetchone():
                return bytes(row[0])
        return None

    def search(self, wanted: Filter) -> list[bytes]:
        """Newest first."""
        values = {name: getattr(wanted, name) for name in CONDITIONS if getattr(wanted, name) is not None}
        names = {name: shortened(values[name]) for name in NAMES if name in values}
        if names and _version_of(self._connection) == 1:  # which has no users and no tags
            return []
        conditions = [CONDITIONS[name] for name in values] + ([MISSED[wanted.missed]] if wanted.missed else [])
        query = f"""
            SELECT CAST(record AS BLOB) FROM requests INDEXED BY by_{next(iter(names), "time")}
            WHERE {" AND ".join(conditions) or "1"} ORDER BY time DESC LIMIT :limit
        """
        return [record for (record,) in self._connection.execute(query, values | names | {"limit": wanted.limit})]

    def usage(self, query: UsageQuery) -> list[dict[str, Any]]:
        """Of every hour that the period touches, in order of name or of time."""
        rows = self._connection.execute(*summing(query))
        return [dict(zip((*query.by, *TOTALS), row, strict=True)) for row in rows]

    def may_hide(self, query: UsageQuery) -> bool:
        """Whether some usage of the users or tags that it asks for may have been counted among the others."""
        wider = {name: [*query.only[name], OTHERS] for name in NAMES if query.only.get(name, [OTHERS]) != [OTHERS]}
        rows = self.usage(query._replace(by=list(wider), only={**query.only, **wider})) if wider else []
        return any(row[name] == OTHERS for row in rows for name in wider)

    def usage_rows(self, since: float, named: bool) -> list[UsageRow]:
        queries = [f"SELECT * FROM {table} WHERE hour >= ?" for table in (USAGE_TABLES if named else ["usage"])]
        return [UsageRow(*row) for query in queries for row in self._connection.execute(query, (hour_of(since),))]

    def usage_rows_of(self, hours: Iterable[int]) -> list[UsageRow]:
        queries = [f"SELECT * FROM {table} WHERE hour = ?" for table in USAGE_TABLES]
        return [
            UsageRow(*row) for hour in hours for query in queries for row in self._connection.execute(query, (hour,))
        ]

    def requests_by_hour(self) -> dict[int, int]:
        """For comparing two files: named ones count twice. It reads every page of usage, and so finds any damage."""
        requests = Counter[int]()
        for table in USAGE_TABLES:
            requests.update(dict(self._connection.execute(f"SELECT hour, sum(requests) FROM {table} GROUP BY hour")))
        return requests

    def outages(self, since: float | None = None, until: float | None = None) -> list[dict[str, Any]]:
        """Newest first. One whose process has died ends when it was last seen."""
        query = """
            SELECT lane, state, detail, began, CASE WHEN over OR seen < :stale THEN seen END AS ended FROM outages
            WHERE began < :until AND (ended IS NULL OR ended >= :since) ORDER BY began DESC LIMIT :limit
        """
        period = {"since": since or 0, "until": math.inf if until is None else until}
        rows = self._connection.execute(
            query, period | {"stale": time.time() - 3 * CONFIRM_EVERY, "limit": MOST_OUTAGES}
        )
        return [dict(zip(("lane", "state", "detail", "began", "ended"), row, strict=True)) for row in rows]


def _version_of(connection: sqlite3.Connection) -> int:
    """0 for a new file."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise NewerFormat(f"it has format {version}, and this Pacelane reads format {FORMAT_VERSION}")
    return version


def _schema() -> str:
    return files(__package__).joinpath("schema.sql").read_text()


def _migrate(connection: sqlite3.Connection) -> None:
    """From format 1, all or nothing. No row is rewritten."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _version_of(connection) == 1:  # another process may have been first
            for table, columns in ADDED_IN_FORMAT_2.items():
                for name, kind in columns.items():
                    connection.execute(f"ALTER TABLE {table} ADD COLUMN {name} {kind}")
            for statement in _schema().split(";\n"):  # which adds what is missing; `executescript` would commit first
                connection.execute(statement)


def _show_as_migrated(connection: sqlite3.Connection) -> None:
    """A reader must not change a file of format 1, whose gateway may still run. The view hides the table."""
    added = ", ".join(f"0 AS {name}" for name in ADDED_IN_FORMAT_2["usage"])
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute(f"CREATE TEMP VIEW usage AS SELECT *, {added} FROM main.usage")
    connection.execute("CREATE TEMP VIEW named_usage AS SELECT *, '' AS user, '' AS tag FROM usage WHERE 0")


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    """Sizes are powers of two. Each size is a statement, which SQLite keeps with a copy of its last rows."""
    done = 0
    while left := len(rows) - done:
        size = min(2 ** (left.bit_length() - 1), ROWS_AT_ONCE)
        yield rows[done : done + size]
        done += size


def _row(record: Record, line: bytes) -> Row:
    ids = (record.id, record.reply_id, record.client_id)
    names = (record.key, record.route, record.lane, record.model)
    verdicts = (record.floor_kept, record.start_kept, record.good)
    return (record.time, *ids, *names, record.status, *verdicts, line, record.user, record.tag)
