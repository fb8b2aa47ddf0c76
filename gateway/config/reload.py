"""Notices a change to routes.yaml, however it was made, and keeps the last good config through a bad one."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from gateway.config.loading import KEY_VARIABLE, parse, read_file
from gateway.config.mistakes import ConfigError, Mistake
from gateway.config.models import Config
from gateway.config.writers import Writers

log = logging.getLogger("pacelane")

POLL = 0.5  # seconds; a change must also stand for this long, so that a half-written file is not taken


class _Contents(NamedTuple):
    raw: bytes
    is_being_written: bool = False


def _read(path: Path, writers: Writers) -> _Contents:
    """A writer may begin or finish during the reading."""
    was_being_written = writers.any_at_work()
    raw = read_file(path)
    return _Contents(raw, writers.any_at_work() or was_being_written)


class Source:
    """Compares contents, since an edit, a rename and a symlink swap each fool some kind of file event."""

    def __init__(self, config: Config | Path, *, need_keys: bool = False) -> None:
        self.path = config if isinstance(config, Path) else None
        self.error: str | None = None
        self.loaded_at = time.time()
        self.reloads = 0
        self._need_keys = need_keys
        self._asked = asyncio.Event()
        self._askers: list[Callable[[], None]] = []
        self._applied: _Contents | None = None
        if isinstance(config, Path):
            self._applied = _Contents(read_file(config))
            config = parse(self._applied.raw, config, os.environ)
        self._seen = self._applied  # at the last look
        self.config = self._permitted(config)

    def ask(self, when_done: Callable[[], None] = lambda: None) -> None:
        """Reload now, changed or not. `when_done` is called once the file has been taken or rejected."""
        if self.path is None:
            when_done()
            return
        self._askers.append(when_done)
        self._asked.set()

    async def watch(self, apply: Callable[[Config], None]) -> None:
        if self.path is None:
            return
        with closing(Writers(self.path)) as writers:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await self._asked.wait()
                askers, self._askers = self._askers, []
                self._asked.clear()
                await self._look(self.path, writers, apply, asked=bool(askers))
                for when_done in askers:
                    when_done()

    async def _look(self, path: Path, writers: Writers, apply: Callable[[Config], None], asked: bool) -> None:
        previous = self._seen
        try:
            self._seen = _read(path, writers)
        except ConfigError as error:
            self._seen = self._applied = None
            if asked or previous is None:  # not just the moment between two renames
                self._reject(error)
            return
        if asked or (self._seen == previous and self._seen != self._applied):
            self._applied = self._seen
            await self._reload(self._seen, path, apply)

    async def _reload(self, contents: _Contents, path: Path, apply: Callable[[Config], None]) -> None:
        try:
            # In a thread, as a large file takes long enough to parse that streams would stutter.
            parsed = await asyncio.to_thread(
                parse, contents.raw, path, os.environ, replaces=self.config, is_being_written=contents.is_being_written
            )
            config = self._permitted(parsed)
        except ConfigError as error:
            return self._reject(error)
        try:
            apply(config)
        except Exception as error:  # if watching ended here, no later fix would be taken up
            apply(self.config)
            return self._reject(ConfigError(str(path), [Mistake((), f"cannot be applied: {error!r}")]))
        self.config, self.error, self.loaded_at = config, None, time.time()
        self.reloads += 1
        log.info("reloaded %s", path)
        return None

    def _permitted(self, config: Config) -> Config:
        if self._need_keys and not config.keys:
            fix = "add `keys`" if self.path else f"set {KEY_VARIABLE}"
            message = f"anyone who can reach this address could use the gateway; {fix}, or pass --allow-anonymous"
            raise ConfigError(str(self.path or "--lane"), [Mistake((), message)])
        return config

    def _reject(self, error: ConfigError) -> None:
        if str(error) != self.error:
            log.error("keeping the last good config:\n%s", error)
        self.error = str(error)
