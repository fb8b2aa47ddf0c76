"""Where records go: to standard output, to the metrics, and to a list of recent ones."""

import asyncio
import logging
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TextIO

import msgspec

from gateway.telemetry.record import Record

log = logging.getLogger("pacelane")

RECENT = 2000  # records
BATCH = 0.1  # seconds; records are handled together, which costs far less than one at a time
UNWRITTEN = 600  # batches that may wait for a reader of the output


class Journal:
    def __init__(self, output: TextIO | None, on_record: Callable[[Record, bytes], None]) -> None:
        self._on_record = on_record
        self._output = output
        self._readable = bool(output and output.isatty())
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._pending: list[Record] = []
        self._lines: queue.Queue[str | None] = queue.Queue(UNWRITTEN)
        self._dropping = False
        # A thread, so that a full pipe stops no stream.
        self._writer = threading.Thread(target=self._write, name="records", daemon=True)
        self._writer.start()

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
            lines.append(record.describe() if self._readable else line.decode())
        while len(self._recent) > RECENT:
            self._recent.popitem(last=False)
        if lines and self._output:
            try:
                self._lines.put_nowait("\n".join(lines) + "\n")
            except queue.Full:
                if not self._dropping:
                    log.warning("nothing reads standard output, so request records are being dropped")
                self._dropping = True

    def close(self) -> None:
        self.flush()
        with suppress(queue.Full):
            self._lines.put_nowait(None)
            self._writer.join(1)

    def _write(self) -> None:
        while (text := self._lines.get()) and self._output:
            with suppress(OSError, ValueError):
                self._output.write(text)
                self._output.flush()
