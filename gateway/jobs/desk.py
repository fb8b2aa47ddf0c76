"""Starts the service of jobs when there is a use for it. Its libraries take 30 MB, and most gateways have no job."""

import asyncio
import importlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gateway.domain import Refusal
from gateway.jobs.nouns import Ended
from gateway.relay.serve import Requests
from gateway.runtime.driver import Driver
from gateway.runtime.quotas import Quotas

if TYPE_CHECKING:
    from sqlalchemy import URL

    from gateway.jobs.service import Jobs

FILE_NAME = "jobs.sqlite3"
CLOSING_SECONDS = 5  # for the last results to be stored


class Place(NamedTuple):
    """Where jobs are kept. With neither a database nor a folder, that is in memory."""

    database: "URL | None"
    state_dir: Path | None
    needs_database: bool  # a folder will not do: it is one replica's of several, or does not last


class Desk:
    def __init__(self, place: Place, driver: Driver, quotas: Quotas, requests: Requests) -> None:
        self._place = place.database or (place.state_dir and place.state_dir / FILE_NAME)
        self._lacks_database = place.needs_database and not place.database
        self._driver, self._quotas, self._requests = driver, quotas, requests
        self._jobs: Jobs | None = None
        self._running: asyncio.Task[None] | None = None
        self._is_stopping = False
        self._keys_so_far = [driver.fleet.config.keys]  # of each config that the service has yet to hear of

    @property
    def has_store(self) -> bool:
        is_there = self._place.exists() if isinstance(self._place, Path) else self._place is not None
        return not self._lacks_database and (is_there or self._jobs is not None)

    async def resume(self) -> None:
        """Goes on with what an earlier process has left."""
        if self.has_store:
            await self.started()

    async def for_client(self) -> "Jobs":
        if not self._driver.fleet.config.jobs.enabled:
            raise Refusal(501, "jobs_disabled", "Jobs are turned off here, by `jobs.enabled` in routes.yaml.")
        return await self.started()

    async def started(self) -> "Jobs":
        if self._lacks_database:
            message = "This gateway needs a PostgreSQL for jobs. Give its address in --database or PACELANE_DATABASE."
            raise Refusal(501, "jobs_disabled", message)
        if self._jobs is None:
            service = await asyncio.to_thread(importlib.import_module, "gateway.jobs.service")
            if self._jobs is None:
                database = service.Database(self._place)
                self._jobs = service.Jobs(database, self._driver, self._quotas, self._requests, self._keys_so_far)
                if not self._is_stopping:
                    self._running = self._driver.spawn(self._jobs.runner.run())
        return self._jobs

    async def ended_between(self, after: float, until: float, most: int) -> Ended:
        """It does not start the service, which runs already if there are jobs."""
        return await self._jobs.ended_between(after, until, most) if self._jobs else Ended(0, [])

    def note_reload(self) -> None:
        """So that a key that it has revoked sends no further line, and leaves nothing to the next of its name."""
        keys = self._driver.fleet.config.keys
        if self._jobs:
            self._jobs.owners.note(keys)
            self._jobs.runner.jobs_changed()
        else:
            self._keys_so_far = [*self._keys_so_far, keys] if self.has_store else [keys]

    def stop(self) -> None:
        self._is_stopping = True
        if self._jobs:
            self._jobs.runner.stop()

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])
        if self._jobs:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await self._jobs.runner.close()
                    await self._jobs.database.close()
