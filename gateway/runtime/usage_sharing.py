"""Keeps usage alike in this replica's history, in its quotas' spending, and in Redis."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from itertools import islice

from gateway.cluster import usage
from gateway.cluster.link import TROUBLE
from gateway.cluster.local import Ledger
from gateway.cluster.spending import KEPT_SECONDS, Spent
from gateway.cluster.usage import Entry, News, UsageBoard, entries_of
from gateway.domain import Refusal
from gateway.telemetry.history.keeper import History
from gateway.telemetry.history.usage import HOUR, Identity, UsageRow

log = logging.getLogger("pacelane")

SHARE_EVERY = 1  # seconds
PATIENCE = 1  # seconds for which an answer or an exit waits for a turn


class UsageSharing:
    def __init__(self, history: History, ledger: Ledger) -> None:
        self.recalled = asyncio.Event()  # the history and Redis have been read, or could not be
        self._history = history
        self._ledger = ledger
        self._hour = 0
        # The rows of that hour and the one before, as in `UsageBook`: by hour and key, then by identity.
        self._own: dict[tuple[int, str], dict[Identity, UsageRow]] = {}
        self._changed: dict[tuple[int, str], dict[Identity, UsageRow]] = {}  # since the last turn
        self._owes_recall = True  # until the history has been read, which a full disk can put off
        self._owes_refill = False
        self._turn = asyncio.Lock()

    def note(self, changed: Sequence[UsageRow]) -> None:
        """These rows of this process's, of one hour and key, have changed."""
        if not self._ledger.usage:
            return
        row = changed[0]
        if row.hour > self._hour:
            self._hour = row.hour
            self._own = {name: rows for name, rows in self._own.items() if name[0] == row.hour - HOUR}
        rows = self._own.setdefault((row.hour, row.key), {})
        rows.update((each.identity, each) for each in changed)
        self._changed[row.hour, row.key] = rows

    async def run(self) -> None:
        try:
            await self._recall()
            await self._share()
        finally:
            self.recalled.set()
        while self._ledger.usage or self._owes_recall:
            await self._recall()
            await self._refill_redis()
            await asyncio.sleep(SHARE_EVERY)
            await self._share()

    async def share_now(self) -> None:
        if self._ledger.connected:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._share(), PATIENCE)

    async def _share(self) -> None:
        """Hands in this process's changes, and takes all of the others'."""
        while board := self._ledger.usage:
            # They stay noted until Redis has them, and after that too if they have changed meanwhile.
            handed = {name: list(map(copy, rows.values())) for name, rows in islice(self._changed.items(), usage.BATCH)}
            if not (news := await self._exchange(board, list(handed.values()))):
                return
            for name, rows in handed.items():
                if rows == list(self._changed.get(name, {}).values()):
                    del self._changed[name]
            if not news.more and len(handed) < usage.BATCH:
                return

    async def _recall(self) -> None:
        """Counts what earlier processes used. Status tells of a history that cannot be read."""
        if not self._owes_recall:
            return
        with suppress(Refusal):
            entries, lost_until = await self._history.recall(time.time() - KEPT_SECONDS, entries_of)
            self._count(entries)
            self._owes_recall, self._ledger.spending.short_until = False, lost_until

    async def _refill_redis(self) -> None:
        """The history also has the usage of processes that have ended, which only it can give back."""
        board = self._ledger.usage
        if not (board and self._owes_refill):
            return
        self._owes_refill = False
        try:
            stored, _ = await self._history.recall(time.time() - usage.LIFE, entries_of, named=True)
        except Refusal:
            self._owes_refill = True
            return
        entries = stored[: usage.MOST_ENTRIES]
        for start in range(0, len(entries), usage.BATCH):
            if await self._exchange(board, entries[start : start + usage.BATCH]) is None:
                return

    async def _exchange(self, board: UsageBoard, entries: list[Entry]) -> News | None:
        """None if Redis cannot be reached, which the ledger reports."""
        async with self._turn:
            try:
                news = await board.exchange(entries)
            except Exception as error:  # whatever it is, the next turn must still come
                if not isinstance(error, TROUBLE):
                    log.warning("usage could not be shared through Redis: %r", error)
                board.start_again()
                return None
        self._owes_refill |= news.lost
        theirs = [row for row in news.rows if row.origin != self._history.book.origin]
        self._history.take_usage(theirs)
        self._count(entries_of(theirs))
        return news

    def _count(self, entries: Iterable[Entry]) -> None:
        """This process's own tokens are counted as its requests end."""
        for entry in entries:
            first, tokens = (
                entry[0],
                sum(row.prompt_tokens + row.completion_tokens for row in entry if not row.is_named),
            )
            if first.key and first.origin != self._history.book.origin:
                self._ledger.spending.hear(Spent(first.key, first.origin, first.hour, tokens))
