"""Reads what is left of the usage and the outages in a damaged file."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from gateway.telemetry.history.outages import Outage
from gateway.telemetry.history.usage import UsageRow

Row = TypeVar("Row", UsageRow, Outage)


class Remains(NamedTuple):
    usage: list[UsageRow]
    outages: list[Outage]
    all_usage: bool


def salvage(path: Path) -> Remains:
    """Never raises, and leaves the file as it is."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(_uri(path), uri=True)) as connection:
        connection.execute("PRAGMA writable_schema = ON")  # or SQLite reads nothing of a file that has been cut short
        usage, all_usage = _read(connection, "usage", "hour", UsageRow)
        named, all_named = _read(connection, "named_usage", "hour", UsageRow)
        has_none = connection.execute("PRAGMA user_version").fetchone()[0] == 1  # that format has no such table
        outages, _ = _read(connection, "outages", "began", Outage)
        return Remains(usage + named, outages, all_usage and (all_named or has_none))
    return Remains([], [], all_usage=False)


def _uri(path: Path) -> str:
    """With no journal to read, it is opened in the way that needs no room on the disk."""
    journal = Path(f"{path}-wal")
    return f"{path.resolve().as_uri()}?{'mode=ro' if journal.exists() else 'immutable=1'}"


def _read(connection: sqlite3.Connection, table: str, order: str, kind: type[Row]) -> tuple[list[Row], bool]:
    """Reads from each end up to the damage. Returns the rows, some perhaps twice, and whether they are all."""
    rows: list[Row] = []
    for direction in ("ASC", "DESC"):
        with suppress(sqlite3.Error, msgspec.ValidationError):
            for row in connection.execute(f"SELECT * FROM {table} ORDER BY {order} {direction}"):
                fields = dict(zip(kind.__struct_fields__, row, strict=False))  # an older format lacks the last ones
                rows.append(msgspec.convert(fields, kind, strict=False))
            return rows, True
    return rows, False
