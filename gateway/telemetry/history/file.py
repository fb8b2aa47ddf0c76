"""Opens one of the history's files, and opens it again after trouble. It blocks, and belongs to one thread."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from gateway.telemetry.history.database import FILE_NAME, Database, NewerFormat
from gateway.telemetry.history.salvage import Remains, salvage

log = logging.getLogger("pacelane")

T = TypeVar("T")
DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")  # how the names of those errors begin


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(DAMAGED)


class HistoryFile:
    def __init__(self, state_dir: Path | None, name: str) -> None:
        self.state_dir = state_dir  # None while the history is only in memory
        self.notice: str | None = None  # of trouble that does not keep it from being written
        self.left_alone = False  # it is a later release's
        # The caller resets these three when it has dealt with them.
        self.reopened = False
        self.set_aside = False
        self.lost_usage = False  # not all of it could be read from the file that was set aside
        self._name = name
        self._remains: Remains | None = None  # of that file, until the new one has them
        self._database: Database | None = None
        self._identity: int | None = None  # the inode of the file that is open
        self._lock: IO[bytes] | None = None

    @property
    def path(self) -> Path | None:
        return self.state_dir and self.state_dir / self._name

    def use(self, work: Callable[[Database], T]) -> T:
        """Raises an OSError or an `sqlite3.Error`. A damaged file is set aside, and the work done on a new one."""
        try:
            return work(self._open())
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self._set_aside(error)
        return work(self._open())

    def close(self) -> None:
        self._close_database()
        if self._lock:
            self._lock.close()

    def _open(self) -> Database:
        if self._inode() != self._identity:  # it has been deleted or replaced, and what is written would be lost
            self._close_database()
        if self._database is None:
            try:
                self._database = Database.open(self.state_dir, self._name)
            except NewerFormat as error:
                self._warn(f"{self.path} is left alone, since {error}. This run's history is kept only in memory.")
                self.state_dir, self._database, self.left_alone = None, Database.open(None), True
            self._identity, self.reopened = self._inode(), True
            self._claim_folder()
        if self._remains:
            self._database.write(usage=self._remains.usage, outages=self._remains.outages)
            self._remains = None
        return self._database

    def _inode(self) -> int | None:
        return self.path.stat().st_ino if self.path and self.path.exists() else None

    def _claim_folder(self) -> None:
        if self._lock or not self.state_dir or self._name != FILE_NAME:
            return
        self._lock = (self.state_dir / "history.lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._warn(f"Another Pacelane also writes its history to {self.state_dir}. Give each its own --state-dir.")

    def _set_aside(self, error: sqlite3.Error) -> None:
        assert self.path
        self._close_database()
        aside = self.path.with_name(f"{self.path.stem}.damaged-{int(time.time())}.sqlite3")
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").replace(f"{aside}{suffix}")
        self._remains = salvage(aside)
        self.set_aside, self.lost_usage = True, self.lost_usage or not self._remains.all_usage
        what = "The history" if self._name == FILE_NAME else "The copy of the history's totals"
        self._warn(f"{what} was damaged ({error}). It has been moved to {aside}, and a new one begun.")

    def _close_database(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _warn(self, notice: str) -> None:
        self.notice = notice
        log.warning("%s", notice)
