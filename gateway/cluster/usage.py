"""The usage of all replicas, past and present, as Redis holds it. It travels apart from the leases."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

import msgspec
from redis.asyncio import Redis

from gateway.cluster.link import CONNECTING
from gateway.cluster.names import Names
from gateway.cluster.rights import RightsWarning
from gateway.telemetry.history.usage import UsageRow

log = logging.getLogger("pacelane")

Entry = list[UsageRow]  # all rows of one origin, hour and key

# Format 1 has no `version` and no cache misses, which are read as 0. Its release reads past the fields that it lacks.
FORMAT_VERSION = 2
BATCH = 100  # entries each way in one turn, so that no replica's claim waits long behind it
MOST_ENTRIES = 50_000
LIFE = 62 * 86400  # seconds after its hour for which an entry is kept

_read_entry = msgspec.json.Decoder(Entry).decode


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
    value = msgspec.json.encode([msgspec.structs.asdict(row) | {"version": FORMAT_VERSION} for row in entry])
    return f"{first.origin} {first.hour} {first.key}", first.hour, requests, value.decode()


def _read(value: str) -> Entry:
    try:
        return _read_entry(value.partition(" ")[2])
    except ValueError:
        log.warning("ignoring usage in Redis that cannot be read")
        return []
