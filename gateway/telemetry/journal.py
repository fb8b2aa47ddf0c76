"""Where records go: to standard output, to the metrics, to the findings about clients, and to a list of recent ones."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from gateway.hardware.findings import Finding
from gateway.telemetry.changing_prompts import ChangingPrompts
from gateway.telemetry.output import Output
from gateway.telemetry.record import Record

log = logging.getLogger("pacelane")

RECENT = 2000  # records
SHOWN_RECORDS = 50  # in status
BATCH = 0.1  # seconds; records are handled together, which costs far less than one at a time


class Sighting(msgspec.Struct):
    """What a lookup shows of an unfinished request."""

    id: str
    time: float  # of its arrival, in seconds since the epoch
    route: str | None
    reply_id: str | None


class Unfinished(NamedTuple):
    """A request that still waits or runs, and so is not in the journal yet."""

    record: Record
    reply_id: Callable[[], str | None]  # as far as its client has had one
    end: Callable[[], object]

    def has_id(self, name: str) -> bool:
        return name in (self.record.id, self.reply_id(), self.record.client_id)

    def sighting(self) -> Sighting:
        return Sighting(self.record.id, self.record.time, self.record.route, self.reply_id() or None)


class Journal:
    def __init__(self, output: Output | None, on_record: Callable[[Record, bytes], None]) -> None:
        self._on_record = on_record
        self._output = output
        self._readable = bool(output and output.is_terminal)
        self._recent: FIFOCache[str, bytes] = FIFOCache(RECENT)
        self._earlier: list[bytes] = []  # from before this process, newest first
        self._pending: list[Record] = []
        self._changing_prompts = ChangingPrompts()
        self._warned = False

    @property
    def dropped(self) -> int:
        """Records that never reached the output."""
        return self._output.dropped if self._output else 0

    def add(self, record: Record) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_later(BATCH, self.flush)
        self._pending.append(record)

    def find(self, request_id: str) -> bytes | None:
        self.flush()
        return self._recent.get(request_id)

    def latest(self, count: int) -> list[msgspec.Raw]:
        self.flush()
        own = [self._recent[each] for each in list(self._recent)[::-1][:count]]
        return [msgspec.Raw(line) for line in (own + self._earlier)[:count]]

    def follow_on_from(self, earlier: list[bytes]) -> None:
        """Takes the records, newest first, that `latest` lists after this process's own."""
        self._earlier = earlier

    def findings(self) -> list[Finding]:
        self.flush()
        return self._changing_prompts.findings()

    def flush(self) -> None:
        records, self._pending, lines = self._pending, [], []
        for record in records:
            self._recent[record.id] = line = msgspec.json.encode(record)
            self._on_record(record, line)
            self._changing_prompts.add(record)
            lines.append((record.describe().encode() if self._readable else line) + b"\n")
        if lines and self._output:
            self._output.write(lines)
        if self.dropped and not self._warned:
            self._warned = True
            log.warning("nothing reads standard output, so request records are being dropped")

    def close(self) -> None:
        self.flush()
        if self._output:
            self._output.drain()
