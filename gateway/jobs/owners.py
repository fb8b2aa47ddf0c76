"""Keeps the store told of every change to this gateway's keys, and knows each key's owner."""

import asyncio
from collections import deque
from collections.abc import Iterable, Mapping

from gateway.config.models import Key
from gateway.jobs.nouns import Held
from gateway.jobs.store import owners
from gateway.jobs.store.database import Database


class Owners:
    """Changes wait in order while the store is away, as a removal counts even if its name is back by then."""

    def __init__(self, database: Database, so_far: Iterable[Mapping[str, Key]]) -> None:
        self._database = database
        self._untold: deque[owners.Digests] = deque()
        self._latest: owners.Digests | None = None
        self._held: Held | None = None
        self._telling = asyncio.Lock()
        for keys in so_far:
            self.note(keys)

    def note(self, keys: Mapping[str, Key]) -> None:
        digests = {name: key.digests for name, key in keys.items()}
        if digests != self._latest:
            self._latest = digests
            self._untold.append(digests)

    async def held(self) -> Held:
        """Of the config in force, so it is true until the caller's next `await`. Raises `Unavailable`."""
        while self._untold:
            async with self._telling:
                if self._untold:
                    self._held = await self._database.run(owners.agree, self._untold[0], self._held)
                    self._untold.popleft()
        return self._held or {}

    async def keep_agreed(self) -> None:
        """A replica with another config may have told the store otherwise."""
        await self.held()
        async with self._telling:
            if self._database.is_shared and self._latest is not None and not self._untold:
                self._held = await self._database.run(owners.agree, self._latest, self._held)
