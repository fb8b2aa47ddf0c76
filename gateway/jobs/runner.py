"""Runs the store's jobs on this replica.

Lines pass between the store and the feeders in one task only, so what each side holds can be compared and mended.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.domain import Refusal
from gateway.jobs import outlook
from gateway.jobs.caller import LineCaller, Outcome
from gateway.jobs.checker import Checker
from gateway.jobs.feeder import Feeder
from gateway.jobs.nouns import Held, Line, Part
from gateway.jobs.outlook import Outlook
from gateway.jobs.owners import Owners
from gateway.jobs.store import files, jobs, lines
from gateway.jobs.store.database import Database, Unavailable
from gateway.jobs.store.owners import REPEAT_SECONDS
from gateway.relay.serve import Requests, internal_error
from gateway.runtime.driver import Driver
from gateway.runtime.quotas import Quotas

SURVEY_SECONDS = 1  # between looks at what other replicas, reloads and time have changed
RENEWAL_SECONDS = lines.LEASE_SECONDS / 4
TIDY_SECONDS = 10


class Runner:
    def __init__(self, database: Database, owners: Owners, driver: Driver, quotas: Quotas, requests: Requests) -> None:
        self._database, self._driver, self._quotas, self._requests = database, driver, quotas, requests
        self._owners = owners
        self.checker = Checker(database, owners, driver.fleet)
        self._holder = secrets.token_hex(8)
        self._feeders: dict[tuple[str, str], Feeder] = {}  # by owner and model
        self._survey_at = self._renew_at = 0.0
        self._is_stopping = self._has_files_to_check = False
        self._lines_changed, self._job_created, self._tidy_wanted = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(_repeat(self._owners.keep_agreed, asyncio.Event(), REPEAT_SECONDS))
            await self._driver.ready.wait()
            group.create_task(_repeat(self._move_lines, self._lines_changed, SURVEY_SECONDS))
            group.create_task(_repeat(self._check, self._job_created, SURVEY_SECONDS))
            group.create_task(_repeat(self._tidy, self._tidy_wanted, TIDY_SECONDS))

    def job_created(self) -> None:
        self._job_created.set()

    def jobs_changed(self) -> None:
        self._survey_at = 0
        self._lines_changed.set()

    def file_deleted(self) -> None:
        self._tidy_wanted.set()

    def turned_away(self, part: Part) -> str | None:
        feeder = self._feeders.get((part.owner, part.model))
        return feeder.turned_away if feeder else None

    def stop(self) -> None:
        """Its lines are withdrawn at once. They can be run again, and people are shut out until the gateway is back."""
        self._is_stopping = True
        for feeder in self._feeders.values():
            feeder.stop()

    async def close(self) -> None:
        """Call it once `run` has been cancelled."""
        self.stop()
        for feeder in self._feeders.values():
            await feeder.until_idle()
        with suppress(Unavailable):
            if self._renew_at:
                await self._store_outcomes()
                await self._database.run(lines.end_lease, self._holder)
            await self._owners.held()  # or a key that has just been removed would not count as such

    # Lines

    async def _move_lines(self) -> None:
        try:
            await self._store_outcomes()
            if time.monotonic() >= self._survey_at:
                await self._survey()
            self._feed()
            for feeder in list(self._feeders.values()):
                if runs := feeder.runs_wanted:
                    await self._renew_lease()
                    feeder.take(await self._database.run(lines.claim, self._holder, [*feeder.parts.values()], runs))
                    self._lines_changed.set()
        except Unavailable:
            self._survey_at = 0  # a claim may have taken effect
            raise
        self._database.trouble = None

    def _feed(self) -> None:
        last_tries = [feeder for feeder in self._feeders.values() if feeder.has_last_try]
        for feeder in self._feeders.values():
            if self._may_feed(feeder, last_tries):
                feeder.feed()

    def _may_feed(self, feeder: Feeder, last_tries: list[Feeder]) -> bool:
        """A line's last try has its lanes to itself, or it could fail for a crash that another key's line causes."""
        first = next((each for each in last_tries if each is feeder or each.lanes & feeder.lanes), None)
        if first is not feeder:
            return first is None
        return all(each.is_quiet for each in self._feeders.values() if each is not feeder and each.lanes & feeder.lanes)

    async def _store_outcomes(self) -> None:
        """What cannot be stored stays with its feeder, and no further line is sent until it has been."""
        for feeder in list(self._feeders.values()):
            if results := feeder.results[:]:
                await self._database.run(lines.settle, results)
                feeder.forget_stored(len(results), 0)
            if suspects := feeder.suspects[:]:
                await self._database.run(lines.give_back, self._holder, [line.name for line in suspects], tries=1)
                feeder.forget_stored(0, len(suspects))

    async def _survey(self) -> None:
        self._survey_at = time.monotonic() + SURVEY_SECONDS
        parts = await self._database.run(jobs.unfinished_parts)
        if parts or self._feeders or self._has_files_to_check:
            await self._renew_lease()
            await self._agree_on_lines()
        held = await self._owners.held()
        self._assign([] if self._is_stopping else parts, held)

    async def _renew_lease(self) -> None:
        if time.monotonic() >= self._renew_at:
            await self._database.run(lines.renew_lease, self._holder)
            self._renew_at = time.monotonic() + RENEWAL_SECONDS

    async def _agree_on_lines(self) -> None:
        held = await self._database.run(lines.held_by, self._holder)
        for feeder in self._feeders.values():
            feeder.keep_only(held)
        if unknown := held - {line.name for feeder in self._feeders.values() for line in feeder.lines()}:
            await self._database.run(lines.give_back, self._holder, unknown)

    def _assign(self, parts: list[Part], held: Held) -> None:
        fleet = self._driver.fleet
        keys = {owner: fleet.config.keys.get(name) for name, owner in held.items()}
        by_feeder: dict[tuple[str, str], list[tuple[Part, Outlook]]] = {name: [] for name in self._feeders}
        for part, ahead in outlook.of_all(fleet, self._quotas, held, parts):
            by_feeder.setdefault((part.owner, part.model), []).append((part, ahead))
        for name, own in by_feeder.items():
            feeder = self._feeders[name] = self._feeders.get(name) or Feeder(self._send, self._lines_changed.set)
            feeder.assign([part for part, _ in own], keys.get(name[0]), own[0][1] if own else Outlook())
            if not (own or any(feeder.lines())):
                del self._feeders[name]

    async def _send(self, part: Part, line: Line, caller: LineCaller) -> Outcome:
        text = await self._database.run(files.read_range, part.input_file, line.start, line.size)
        return await caller.send(self._requests, self._driver.fleet, text)

    # Files

    async def _check(self) -> None:
        if self._is_stopping or not self._driver.fleet.config.jobs.enabled:
            return
        self._has_files_to_check = bool(await self._database.run(jobs.owners_to_check))
        if self._has_files_to_check:
            await self._renew_lease()
            await self.checker.check_all(self._holder, self.jobs_changed)

    async def _tidy(self) -> None:
        """It runs even where jobs are turned off, so that no text outlasts its time. What makes room comes first."""
        await self._sweep()
        await self._database.run(jobs.end_overdue)
        while await self._database.run(files.remove_expired):
            pass
        await self._sweep()
        if await self._database.run(lines.expire_some):
            self.jobs_changed()
            self._tidy_wanted.set()  # the rest may take minutes, for which no deleted file should wait

    async def _sweep(self) -> None:
        if await self._database.run(files.any_deleted):
            await self._database.erase_deleted_keys()
            while await self._database.run(files.sweep_chunks):
                pass
            await self._database.erase_deleted_keys()


async def _repeat(work: Callable[[], Awaitable[None]], wanted: asyncio.Event, seconds: float) -> None:
    """Does the work whenever it is wanted, and at least so often. After a failure, it waits all of that time."""
    loop = asyncio.get_running_loop()
    while True:
        wanted.clear()
        try:
            await work()
        except Exception as error:
            if not isinstance(error, Refusal):
                internal_error("the runner of jobs", error)
            await asyncio.sleep(seconds)
            continue
        timer = loop.call_later(seconds, wanted.set)
        await wanted.wait()
        timer.cancel()
