"""Keeps what has been told: in Redis for other replicas, and in the state folder for the next start."""

import asyncio
import logging
import time
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import msgspec

from gateway.alerts.news import FORMAT_VERSION, Told
from gateway.cluster.alerts import AlertBoard
from gateway.cluster.link import TROUBLE
from gateway.runtime.profiles import replace_file

log = logging.getLogger("pacelane")

FILE_NAME = "alerts.json"
TICK = 0.001  # seconds; a change is later than the one before it, whatever the replicas' clocks say


class Memory:
    """While Redis is away it goes on from the last that it knew, so each replica then tells its own news."""

    def __init__(self, board: AlertBoard | None, state_dir: Path | None) -> None:
        self.told = Told.nothing()
        self._board = board
        self._path = state_dir and state_dir / FILE_NAME
        self._on_board: str | None = None  # as last read; None if it could not be

    async def load(self) -> None:
        if self._path:
            with suppress(OSError):
                self._take_if_later(await asyncio.to_thread(self._path.read_bytes))

    async def save(self) -> None:
        try:
            if self._path:
                await asyncio.to_thread(replace_file, self._path, msgspec.json.encode(self.told))
        except OSError as error:
            log.warning("%s cannot be written (%s), so a restart may repeat an alert", self._path, error.strerror)

    async def draft(self) -> Told:
        """A copy of the latest, to change and `commit`."""
        self._on_board = None
        if self._board:
            with suppress(*TROUBLE):
                self._on_board = await self._board.read()
                self._take_if_later(self._on_board)
        return deepcopy(self.told)

    async def commit(self, draft: Told) -> bool:
        """False if another replica was first, and the draft's news must not be told."""
        if draft != self.told:
            draft.changed_at = max(time.time(), draft.changed_at + TICK)
        if self._board and self._on_board is not None:
            text = msgspec.json.encode(draft).decode()
            with suppress(*TROUBLE):
                if text != self._on_board and not await self._board.replace(self._on_board, text):
                    return False
        self.told = draft
        return True

    def _take_if_later(self, text: str | bytes) -> None:
        with suppress(ValueError):  # at worst, an alert is repeated
            other = msgspec.json.decode(text, type=Told)
            if other.version == FORMAT_VERSION and other.changed_at >= self.told.changed_at:
                self.told = other
