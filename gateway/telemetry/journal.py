"""Where records go: to standard output, to the metrics, and to a list of recent ones."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

import msgspec

from gateway.telemetry.output import Output
from gateway.telemetry.record import Record

log = logging.getLogger("pacelane")

RECENT = 2000  # records
BATCH = 0.1  # seconds; records are handled together, which costs far less than one at a time


class Journal:
    def __init__(self, output: Output | None, on_record: Callable[[Record, bytes], None]) -> None:
        self._on_record = on_record
        self._output = output
        self._readable = bool(output and output.is_terminal)
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._pending: list[Record] = []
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
        return [msgspec.Raw(line) for line in islice(reversed(self._recent.values()), count)]

    def flush(self) -> None:
        records, self._pending, lines = self._pending, [], []
        for record in records:
            self._recent[record.id] = line = msgspec.json.encode(record)
            self._on_record(record, line)
            lines.append((record.describe().encode() if self._readable else line) + b"\n")
        while len(self._recent) > RECENT:
            self._recent.popitem(last=False)
        if lines and self._output:
            self._output.write(lines)
        if self.dropped and not self._warned:
            self._warned = True
            log.warning("nothing reads standard output, so request records are being dropped")

    def close(self) -> None:
        self.flush()
        if self._output:
            self._output.drain()
