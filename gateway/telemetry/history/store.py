"""The history on disk: its file, a copy of its totals, and its gaps. It blocks, and belongs to one thread.

Quotas rest on the totals, so they are written to both files, and either file is refilled from the other.
"""

import sqlite3
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gateway.telemetry.history.database import COPY_NAME, FILE_NAME, Database
from gateway.telemetry.history.file import HistoryFile, is_damage
from gateway.telemetry.history.gaps import Gap, Gaps, Missing
from gateway.telemetry.history.outages import Outage
from gateway.telemetry.history.usage import HOUR, UsageRow
from gateway.telemetry.record import Record

T = TypeVar("T")
TROUBLE = (OSError, sqlite3.Error)


class Store:
    """Its methods raise one of `TROUBLE` when the history's own file fails. The copy's failures stop nothing."""

    def __init__(self, state_dir: Path | None, origin: str) -> None:
        self.gaps = Gaps(state_dir)
        self._origin = origin
        self._main = HistoryFile(state_dir, FILE_NAME)
        self._copy = HistoryFile(state_dir, COPY_NAME)
        self._owes_merge = True
        self._copy_is_behind = False  # a write to it has failed
        self._unwritten: list[Gap] = []  # for what the last write left with the caller
        self._dropped: list[Gap] = []  # at most one, which covers all the records that this process has dropped

    @property
    def path(self) -> Path | None:
        return self._main.path

    @property
    def notice(self) -> str | None:
        return self._main.notice or self._copy.notice

    def use(self, work: Callable[[Database], T]) -> T:
        def after_merging(database: Database) -> T:
            self._note_losses()
            if self._owes_merge:
                self._merge(database)
            return work(database)

        return self._main.use(after_merging)

    def write(
        self, records: Collection[tuple[Record, bytes]], usage: Collection[UsageRow], outages: Collection[Outage]
    ) -> None:
        """What cannot be written is a gap until the next write, which must include it, succeeds."""
        try:
            self.use(lambda database: database.write(records, usage, outages))
        except TROUBLE:
            times = [record.time for record, _ in records] + [outage.began for outage in outages]
            hours: list[float] = [moment for row in usage for moment in (row.hour, row.hour + HOUR - 1)]
            lacks = {Missing.RECORDS: times, Missing.UNMERGED if self._write_copy(usage) else Missing.USAGE: hours}
            self._note_unwritten([Gap.around(kind, each, self._origin) for kind, each in lacks.items() if each])
            raise
        self._write_copy(usage)
        self._note_unwritten([])

    def note_dropped(self, first: float, last: float) -> None:
        """Takes the times of the first and the last of all the records that will never be written."""
        # Under a name of its own, since the gap of a failed write can have the same times.
        gaps = [Gap.around(Missing.RECORDS, (first, last), f"{self._origin}_dropped")]
        if gaps != self._dropped:
            self.gaps.replace(self._dropped, gaps)
            self._dropped = gaps

    def usage_rows(self, since: float, named: bool) -> list[UsageRow]:
        """From the copy, while the history's own file cannot be opened or brought up to date."""
        try:
            rows = self.use(lambda database: database.usage_rows(since, named))
        except TROUBLE:
            if not (rows := self._copy.use(lambda copy: copy.usage_rows(since, named))):
                raise
            return rows
        return (self._owes_merge and self._on_copy(lambda copy: copy.usage_rows(since, named))) or rows

    def usage_lost_until(self) -> float:
        """The end of the latest period with usage that neither file nor this process has, or 0."""
        lost = self.gaps.all().difference(self._unwritten)
        return max((gap.until for gap in lost if gap.missing is Missing.USAGE), default=0)

    def prune(self, records_before: float, totals_before: float, most_bytes: int) -> bool:
        """Deletes some of the oldest, and returns whether there may be more to delete."""
        self._on_copy(lambda copy: copy.prune(records_before, totals_before, most_bytes))
        more = self.use(lambda database: database.prune(records_before, totals_before, most_bytes))
        self.gaps.forget(lambda gap: gap.until < (records_before if gap.missing is Missing.RECORDS else totals_before))
        return more

    def close(self) -> None:
        self._main.close()
        self._copy.close()

    def _note_unwritten(self, gaps: list[Gap]) -> None:
        self.gaps.replace(self._unwritten, gaps)
        self._unwritten = gaps

    def _write_copy(self, usage: Collection[UsageRow]) -> bool:
        """Returns whether the copy has the rows."""
        if not usage:
            return True
        try:
            self._copy.use(lambda copy: copy.write(usage=usage))
        except TROUBLE:
            self._copy_is_behind = True
            return False
        self._owes_merge |= self._copy_is_behind
        self._copy_is_behind = False
        return self._copy.path is not None

    def _on_copy(self, work: Callable[[Database], T]) -> T | None:
        with suppress(*TROUBLE):
            return self._copy.use(work)
        return None

    def _note_losses(self) -> None:
        """Notes what became of either file when it was last opened."""
        if self._main.left_alone and self._copy.path:
            self._copy.close()
            self._copy = HistoryFile(None, COPY_NAME)
            self.gaps.keep_in_memory()
            self._lose_the_past(Missing.RECORDS, Missing.USAGE)
        if self._main.set_aside:
            self._main.set_aside = False
            self._lose_the_past(Missing.RECORDS)
        if self._main.reopened or self._copy.reopened:
            self._owes_merge, self._main.reopened, self._copy.reopened = True, False, False

    def _lose_the_past(self, *kinds: Missing) -> None:
        for kind in kinds:
            self.gaps.add(Gap.around(kind, (0, time.time()), self._origin))

    def _merge(self, main: Database) -> None:
        """Gives each file the usage that only the other has. It stays owed while the history's own is unwritable."""
        ours, theirs = main.requests_by_hour(), self._on_copy(Database.requests_by_hour)
        whole = (ours and not self._main.lost_usage) or (theirs and not self._copy.lost_usage)
        if (self._main.lost_usage or self._copy.lost_usage) and not whole:
            self._lose_the_past(Missing.USAGE)
        self._main.lost_usage = self._copy.lost_usage = False
        if theirs is None:
            self._owes_merge = False  # until the copy has been opened again
            return
        self._copy.reopened = False
        differing = [hour for hour in ours.keys() | theirs.keys() if ours.get(hour) != theirs.get(hour)]
        self._write_copy(main.usage_rows_of(differing))
        merged = self._on_copy(Database.requests_by_hour) or theirs
        if behind := [hour for hour, requests in merged.items() if requests > ours.get(hour, 0)]:
            if not ours and not self._unwritten and not self.gaps.in_records(0, 1):
                self._lose_the_past(Missing.RECORDS)  # the file has been deleted or emptied
            self.gaps.add(Gap(Missing.UNMERGED, min(behind), max(behind) + HOUR, f"{self._origin}_merging"))
            if not self._refill(main, behind):
                return
        self.gaps.forget(lambda gap: gap.missing is Missing.UNMERGED)
        self._owes_merge = False

    def _refill(self, main: Database, hours: list[int]) -> bool:
        """Returns whether the history's own file now has the copy's usage of these hours."""
        rows = self._on_copy(lambda copy: copy.usage_rows_of(hours))
        try:
            main.write(usage=rows or ())
        except sqlite3.Error as error:
            if is_damage(error):
                raise
            return False
        return rows is not None
