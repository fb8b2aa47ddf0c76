"""The usage of all replicas, past and present, as Redis holds it. It travels apart from the leases."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from gateway.cluster.link import CONNECTING
from gateway.cluster.names import Names
from gateway.cluster.rights import RightsWarning
from gateway.telemetry.history.usage import IDENTITY, NAMES, TOTALS, UsageRow

log = logging.getLogger("pacelane")

Entry = list[UsageRow]  # all rows of one origin, hour and key

# Format 1 has no `version`, no cache misses, which are read as 0, and no `named`. Its release reads past the fields
# that it lacks, so it still counts each request once.
FORMAT_VERSION = 2
BATCH = 100  # entries each way in one turn, so that no replica's claim waits long behind it
MOST_ENTRIES = 50_000
LIFE = 62 * 86400  # seconds after its hour for which an entry is kept


class _Stored(UsageRow):
    named: Sequence[Sequence[Any]] = ()  # the named rows of its route and lane, as the values of `_NAMED_FIELDS`


_NAMED_FIELDS = NAMES + TOTALS  # with no names, since an entry may have thousands; a new field must come last
_read_stored = msgspec.json.Decoder(list[_Stored]).decode


class News(NamedTuple):
    rows: list[UsageRow]  # of whole entries
    lost: bool  # Redis may lack what this replica has handed in before, or has in its history
    more: bool


class UsageBoard:
    def __init__(self, client: Redis, names: Names) -> None:
        self._keys = names.usage_keys
        self._rights = RightsWarning("share usage")
        self._script = client.register_script(files("gateway.cluster").joinpath("usage.lua").read_text())
        self._epoch = ""  # changes when Redis loses the usage
        self._seen = 0  # the number of the last change that was read

    def start_again(self) -> None:
        self._epoch, self._seen = "", 0

    async def exchange(self, entries: Sequence[Entry]) -> News:
        """Hands in at most `BATCH` entries. Raises one of `link.TROUBLE`."""
        ask = {
            "entries": [_written(entry) for entry in entries], "epoch": self._epoch, "seen": self._seen,
            "batch": BATCH, "most": MOST_ENTRIES, "life": LIFE,
        }  # fmt: skip
        with self._rights.watching():
            async with asyncio.timeout(CONNECTING):
                self._epoch, self._seen, lost, values = await self._script(self._keys, [msgspec.json.encode(ask)])
        return News([row for value in values for row in _read(value)], bool(lost), len(values) == BATCH)


def entries_of(rows: Iterable[UsageRow]) -> list[Entry]:
    """The newest hours first."""
    entries: dict[tuple[int, str, str], Entry] = defaultdict(list)
    for row in rows:
        entries[row.hour, row.origin, row.key].append(row)
    return [entries[name] for name in sorted(entries, reverse=True)]


def _written(entry: Entry) -> tuple[str, int, int, str]:
    first, requests = entry[0], sum(row.requests for row in entry)
    named: dict[tuple[str, str], list[list[object]]] = defaultdict(list)
    for row in entry:
        if row.is_named:
            named[row.route, row.lane].append([getattr(row, name) for name in _NAMED_FIELDS])
    value = msgspec.json.encode([
        _fields(row, IDENTITY + TOTALS) | {"named": named[row.route, row.lane], "version": FORMAT_VERSION}
        for row in entry if not row.is_named
    ])  # fmt: skip
    return f"{first.origin} {first.hour} {first.key}", first.hour, requests, value.decode()


def _fields(row: UsageRow, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names}


def _read(value: str) -> Entry:
    try:
        rows = []
        for stored in _read_stored(value.partition(" ")[2]):
            rows.append(whole := _fields(stored, IDENTITY + TOTALS))
            place = {name: whole[name] for name in IDENTITY}
            rows += [place | dict(zip(_NAMED_FIELDS, values, strict=False)) for values in stored.named]
        return msgspec.convert(rows, Entry)
    except ValueError:
        log.warning("ignoring usage in Redis that cannot be read")
        return []
