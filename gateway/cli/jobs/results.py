"""A job's results, gathered on disk and put in the order of its input. Memory holds only where each line is."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from gateway.cli.jobs import lines
from gateway.cli.jobs.api import Jobs, Json


class Results:
    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets: dict[bytes, int] = {}  # by `_key`, in the order in which lines are to be written
        self.answered = self.failed = 0
        self.some_deleted = False
        self.in_order = False

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[bytes]:
        return map(self._line_at, self._offsets.values())

    def __contains__(self, line: object) -> bool:
        offset = self._offsets.get(_key(line)) if isinstance(line, bytes) else None
        return offset is not None and self._line_at(offset).strip() == line

    def download(self, jobs: Jobs, job: Json) -> None:
        self.answered = self._add(jobs, job.get("output_file_id"))
        self.failed = self._add(jobs, job.get("error_file_id"))

    def order_as(self, requests: IO[bytes]) -> None:
        keys = (_key(line) for _, line in lines.numbered(requests))
        ordered = {key: self._offsets.pop(key) for key in keys if key in self._offsets}
        self.in_order = not self._offsets
        self._offsets = ordered | self._offsets

    def _add(self, jobs: Jobs, file_id: str | None) -> int:
        before, offset = len(self), self._spool.tell()
        if file_id and not jobs.download(file_id, self._spool):
            self.some_deleted = True
        self._spool.seek(offset)
        for line in self._spool:
            self._offsets[_key(line)] = offset
            offset += len(line)
        return len(self) - before

    def _line_at(self, offset: int) -> bytes:
        self._spool.seek(offset)
        return self._spool.readline()


@contextmanager
def gathered(jobs: Jobs, job: Json, folder: Path | None, requests: IO[bytes] | None) -> Iterator[Results]:
    """The results so far. Without `requests`, the order is that of the gateway's copy, if it still has one."""
    with TemporaryFile(dir=folder) as spool:
        results = Results(spool)
        results.download(jobs, job)
        if requests:
            results.order_as(requests)
        elif results:
            with TemporaryFile(dir=folder) as copy:
                if jobs.download(job["input_file_id"], copy):
                    results.order_as(copy)
        yield results


def _key(line: bytes) -> bytes:
    """A digest, since an id may be long."""
    custom_id = lines.read(line).custom_id
    return hashlib.sha256(line if custom_id is None else custom_id.encode()).digest()
