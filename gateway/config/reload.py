"""Notices a change to routes.yaml, however it was made, and keeps the last good config through a bad one."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gateway.config.loading import parse, read_file
from gateway.config.mistakes import ConfigError, Mistake
from gateway.config.models import Config

log = logging.getLogger("pacelane")

POLL = 0.5  # seconds; a change must also stand for this long, so that a half-written file is not taken


class Source:
    """Compares contents, since an edit, a rename and a symlink swap each fool some kind of file event."""

    def __init__(self, config: Config | Path, *, need_keys: bool = False) -> None:
        self.path = config if isinstance(config, Path) else None
        self.error: str | None = None
        self.loaded_at = time.time()
        self.reloads = 0
        self._need_keys = need_keys
        self._asked = asyncio.Event()
        self._applied: bytes | None = None
        if isinstance(config, Path):
            self._applied = read_file(config)
            config = parse(self._applied, config, os.environ)
        self.config = self._permitted(config)

    def ask(self) -> None:
        """Reload now, changed or not."""
        self._asked.set()

    async def watch(self, apply: Callable[[Config], None]) -> None:
        seen = self._applied
        while self.path:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL):
                    await self._asked.wait()
            previous, asked = seen, self._asked.is_set()
            self._asked.clear()
            try:
                seen = read_file(self.path)
            except ConfigError as error:
                seen = self._applied = None
                if previous is None:  # not just the moment between two renames
                    self._reject(error)
                continue
            if asked or (seen == previous and seen != self._applied):
                self._applied = seen
                await self._reload(seen, self.path, apply)

    async def _reload(self, raw: bytes, path: Path, apply: Callable[[Config], None]) -> None:
        try:
            # In a thread, as a large file takes long enough to parse that streams would stutter.
            parsed = await asyncio.to_thread(parse, raw, path, os.environ, had_keys=bool(self.config.keys))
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
            message = "anyone who can reach this address could use the gateway; add `keys`, or pass --allow-anonymous"
            raise ConfigError(str(self.path or "--lane"), [Mistake((), message)])
        return config

    def _reject(self, error: ConfigError) -> None:
        if str(error) != self.error:
            log.error("keeping the last good config:\n%s", error)
        self.error = str(error)
