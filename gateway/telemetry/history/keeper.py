"""The gateway's history. It is written in a thread, and no trouble with it ever stops serving."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from gateway.config.models import Limits
from gateway.domain import Refusal, State
from gateway.telemetry.history.database import Database
from gateway.telemetry.history.gaps import Gaps
from gateway.telemetry.history.outages import Outage, OutageWatch
from gateway.telemetry.history.store import TROUBLE, Store
from gateway.telemetry.history.usage import DAY, Identity, UsageBook, UsageRow
from gateway.telemetry.record import Record

log = logging.getLogger("pacelane")

T = TypeVar("T")
Unwell = Mapping[str, tuple[State, str]]  # as for `OutageWatch.look`

WRITE_EVERY = 0.5  # seconds; with the journal's own delay, a killed process loses under one
PRUNE_EVERY, PRUNE_AFTER = 600, 100  # seconds, or records written
MOST_UNWRITTEN = 10_000  # records that wait for the disk; the oldest are dropped
MOST_BYTES_IN_MEMORY = 16 * 2**20
PATIENCE = 9  # seconds after which the disk is taken to hang; the commands wait 10 for an answer


class Answer(NamedTuple, Generic[T]):
    value: T
    whole: bool  # False if the history may lack some of what was asked about


class History:
    def __init__(self, state_dir: Path | None, limits: Limits) -> None:
        self._limits = limits
        self.book = UsageBook()
        self._store = Store(state_dir, self.book.origin)
        self._thread = ThreadPoolExecutor(1, "history")
        self._watch = OutageWatch(self.book.origin)
        # What is still to be written:
        self._records: deque[tuple[Record, bytes]] = deque(maxlen=MOST_UNWRITTEN)
        self._usage: dict[Identity, UsageRow] = {}
        self._outages: dict[tuple[str, float], Outage] = {}
        self._writing = asyncio.Lock()
        self._failure: str | None = None  # why the last write failed
        self._failures = 0
        self._dropped = 0
        self._dropped_between: tuple[float, float] | None = None  # the times of the first and the last of those
        self._calls: list[float] = []  # when each unfinished call was handed to the thread
        self._pruned_at, self._written_since = float("-inf"), 0

    def status(self) -> dict[str, Any]:
        path = self._store.path
        hangs = self._calls and time.monotonic() > self._calls[0] + PATIENCE
        hanging = f"The history in {path} does not answer. What is new is kept in memory meanwhile." if hangs else None
        problem = hanging or self._failure or self._store.notice
        return {"path": path and str(path), "problem": problem, "dropped": self._dropped}

    def add(self, record: Record, line: bytes) -> list[UsageRow]:
        """Returns the rows that it counts in."""
        if self._limits.history_days:
            if len(self._records) == MOST_UNWRITTEN:
                self._drop(self._records[0][0])
            self._records.append((record, line))
        rows = self.book.add(record)
        for row in rows:
            self._usage[row.identity] = row
        return rows

    def take_usage(self, rows: Iterable[UsageRow]) -> None:
        for row in rows:
            known = self._usage.get(identity := row.identity)
            if known is None or known.requests < row.requests:
                self._usage[identity] = row

    async def ask(self, question: Callable[[Database], T]) -> T:
        """For a question whose answer is of use even if the history lacks something. Raises as `ask_about` does."""
        return (await self.ask_about(question, lambda gaps, value: False)).value

    async def ask_about(self, question: Callable[[Database], T], lacks: Callable[[Gaps, T], bool]) -> Answer[T]:
        """Writes all that has been added, and then asks. `lacks` says whether a gap bears on the answer.

        Raises a Refusal if the file cannot be read, or hangs.
        """

        def answer(written: bool) -> Answer[T]:
            value = self._store.use(question)
            return Answer(value, whole=written and not lacks(self._store.gaps, value))

        with _refusing():
            async with asyncio.timeout(PATIENCE):
                return await self._in_thread(partial(answer, written=await self._write()))

    async def recall(self, since: float, read: Callable[[list[UsageRow]], T], named: bool = False) -> tuple[T, float]:
        """What `read` makes of the stored usage, and the time until which some is lost, or 0.

        With `named`, that includes the rows of users and tags. It waits however long that takes, and raises a
        Refusal if neither file can be read.
        """
        await self._write()
        store = self._store
        with _refusing():
            return await self._in_thread(lambda: (read(store.usage_rows(since, named)), store.usage_lost_until()))

    async def run(self, unwell_lanes: Callable[[], Unwell]) -> None:
        while True:
            self._look_at(unwell_lanes())
            await self._write()
            if time.monotonic() > self._pruned_at + PRUNE_EVERY or self._written_since >= PRUNE_AFTER:
                await self._prune()
            await asyncio.sleep(WRITE_EVERY)

    def configure(self, limits: Limits) -> None:
        self._limits, self._pruned_at = limits, float("-inf")

    async def close(self) -> None:
        self._look_at({})  # nothing is known of a lane from now on
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                if not await self._write():
                    await self._write()  # that failure may have been an earlier write's, without the latest
                await self._in_thread(self._store.close)
        self._thread.shutdown(wait=False)

    def _look_at(self, unwell: Unwell) -> None:
        self._outages |= {(each.lane, each.began): copy(each) for each in self._watch.look(unwell, time.time())}

    async def _write(self) -> bool:
        """Returns whether all that had been added is now in the file."""
        # A write that has been handed to the thread cannot be called back.
        return await asyncio.shield(self._write_in_turn())

    async def _write_in_turn(self) -> bool:
        failures = self._failures
        async with self._writing:
            if self._failures > failures:  # so that several questions do not each wait out a lock in turn
                return False
            if not (self._records or self._usage or self._outages):
                return True
            records, usage, outages = list(self._records), list(map(copy, self._usage.values())), self._outages
            self._records.clear()
            self._usage, self._outages = {}, {}
            dropped = self._dropped_between

            def write() -> None:
                if dropped:
                    self._store.note_dropped(*dropped)
                self._store.write(records, usage, outages.values())

            try:
                await self._in_thread(write)
            except TROUBLE as error:
                self._keep_for_later(records, usage, outages)
                self._note_failure(error)
                self._failures += 1
                return False
            self._failure = None
            self._written_since += len(records)
            return True

    def _drop(self, record: Record) -> None:
        self._dropped += 1
        times = (record.time, *(self._dropped_between or ()))
        self._dropped_between = min(times), max(times)

    def _keep_for_later(
        self, records: list[tuple[Record, bytes]], usage: list[UsageRow], outages: dict[tuple[str, float], Outage]
    ) -> None:
        waiting = [*records, *self._records]
        self._records = deque(waiting, MOST_UNWRITTEN)
        for record, _ in waiting[:-MOST_UNWRITTEN]:
            self._drop(record)
        self._outages = outages | self._outages
        self.take_usage(usage)

    def _note_failure(self, error: Exception) -> None:
        failure = f"The history cannot be written to {self._store.path} ({error}). It is kept in memory meanwhile."
        if self._failure is None:
            log.warning("%s", failure)
        self._failure = failure

    async def _prune(self) -> None:
        """Between its steps, what has come in is written."""
        self._pruned_at, self._written_since = time.monotonic(), 0
        days, size = self._limits.history_days, self._limits.history_bytes
        records_before, totals_before = (time.time() - DAY * n for n in (days, max(days, self._limits.usage_days)))
        most_bytes = size if self._store.path else min(size, MOST_BYTES_IN_MEMORY)
        try:
            while await self._in_thread(lambda: self._store.prune(records_before, totals_before, most_bytes)):
                await self._write()
        except TROUBLE as error:
            self._note_failure(error)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        self._calls.append(began := time.monotonic())
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._calls.remove(began)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except TROUBLE as error:
        cause = "it does not answer" if isinstance(error, TimeoutError) else error
        raise Refusal(503, "history_unavailable", f"The history cannot be read: {cause}.") from None
