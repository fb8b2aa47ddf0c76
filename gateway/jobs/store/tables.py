"""The store's format, and the way from each version of it to the next."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Row,
    Table,
    Text,
    insert,
    inspect,
    literal_column,
    select,
    update,
)

T = TypeVar("T")

# Each takes the tables from one version to the next, beginning with version 1.
MIGRATIONS: list[Callable[[Connection], None]] = []

schema = MetaData()


def _table(name: str, *columns: Column[Any], **options: Any) -> Table:
    """The prefix lets the database be one that something else uses too."""
    return Table(f"pacelane_{name}", schema, *columns, **options)


def _columns(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


# `nouns` says what the columns mean.
version = _table("version", Column("version", Integer))
owners = _table(
    "owners",
    Column("id", Text, primary_key=True),
    Column("name", Text),  # its key's
    Column("missed_at", Double),  # when a gateway last ran without it, unless it has come back since
)
secrets = _table(
    "secrets",
    Column("name", Text, primary_key=True),
    Column("fingerprint", LargeBinary, primary_key=True),
    Column("owner", ForeignKey(owners.c.id)),
)
files = _table(
    "files",
    Column("id", Text, primary_key=True),
    Column("owner", Text, index=True),
    Column("state", Text, index=True),
    Column("expires_at", Double, index=True),
    Column("created_at", Double),
    *_columns(Text, "purpose filename"),
    *_columns(BigInteger, "bytes chunks"),
)
# The key that a file's chunks are encrypted with. Apart from them, so that this table is quick to rewrite.
file_keys = _table("file_keys", Column("file", Text, primary_key=True), Column("key", LargeBinary))
chunks = _table(
    "chunks",
    Column("file", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("data", LargeBinary),
)
jobs = _table(
    "jobs",
    Column("id", Text, primary_key=True),
    Column("owner", Text, index=True),
    Column("status", Text, index=True),
    Column("holder", Text),  # the replica that is checking its file
    *_columns(Text, "key endpoint input_file output_file error_file completion_window"),
    *_columns(JSON, "labels problems models"),
    *_columns(Double, "created_at due_at expires_at keep_seconds started_at ended_at"),
    *_columns(BigInteger, "total completed failed expired input_tokens cached_tokens output_tokens reasoning_tokens"),
)
parts = _table(
    "parts",
    Column("number", Integer, primary_key=True),
    Column("job", ForeignKey(jobs.c.id), index=True),
    Column("model", Text),
    *_columns(BigInteger, "lines_left bytes_left"),
    *_columns(Double, "lines_done bytes_done seconds progressed_at"),
    sqlite_autoincrement=True,  # a line that still runs must not be taken for one of a later part
)
lines = _table(
    "lines",
    Column("part", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("holder", Text),  # the replica that has claimed it
    *_columns(Integer, "run fork new_bytes start size tries"),
)
holders = _table("holders", Column("id", Text, primary_key=True), Column("until", Double))

IS_HELD = lines.c.holder.is_not(None)
Index("pacelane_held_lines", lines.c.holder, sqlite_where=IS_HELD, postgresql_where=IS_HELD)
IS_TRIED = lines.c.tries > literal_column("0")  # written out, as a partial index must match the query's text
Index("pacelane_tried_lines", lines.c.part, sqlite_where=IS_TRIED, postgresql_where=IS_TRIED)


class NewerFormat(Exception):
    pass


def create_or_migrate(connection: Connection) -> None:
    """In one transaction, so that a migration that fails leaves the store as it was."""
    current = len(MIGRATIONS) + 1
    if not inspect(connection).has_table(version.name):
        schema.create_all(connection)
        connection.execute(insert(version).values(version=current))
    found = connection.execute(select(version.c.version)).scalar_one()
    if found > current:
        raise NewerFormat(f"it has format {found}, and this Pacelane reads {current}. Upgrade Pacelane")
    for migrate in MIGRATIONS[found - 1 :]:
        migrate(connection)
        connection.execute(update(version).values(version=version.c.version + 1))


def rows_as(kind: type[T], rows: Iterable[Row[*tuple[Any, ...]]]) -> list[T]:
    return [msgspec.convert(row, kind, from_attributes=True) for row in rows]
