"""Checks the files of new jobs, one at a time, and stores their lines in order."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from gateway.core.fleet.inventory import Fleet
from gateway.domain import Refusal
from gateway.jobs.nouns import Held, Job, Problem, Status
from gateway.jobs.order import in_order
from gateway.jobs.outlook import why_revoked
from gateway.jobs.owners import Owners
from gateway.jobs.reading import MOST_PROBLEMS, Entry, Reading
from gateway.jobs.store import files, jobs
from gateway.jobs.store.database import Database, Unavailable
from gateway.relay.call import split_suffix
from gateway.relay.routing import names_a_route, nearest_routes, route_for, silent_lanes
from gateway.relay.serve import internal_error

CHUNKS_AT_ONCE = 16


class Checker:
    """A job that names an unknown model is put off while a server that may have that model is silent."""

    def __init__(self, database: Database, owners: Owners, fleet: Fleet) -> None:
        self._database, self._owners, self._fleet = database, owners, fleet
        self._put_off: dict[str, str] = {}  # that model, by the job's id

    def waiting_for(self, job: Job, held: Held) -> str | None:
        if job.status is not Status.VALIDATING:
            return None
        if job.id in self._put_off:
            return "No server that is up has one of its models, and another has not answered yet."
        return why_revoked(job, held)

    async def check_all(self, holder: str, on_checked: Callable[[], None]) -> None:
        """Returns when none is left. Raises `Unavailable`."""
        self._put_off = {job_id: model for job_id, model in self._put_off.items() if self._may_yet_come(model)}
        may_be_more = True
        while may_be_more:
            may_be_more = False
            for owner in await self._database.run(jobs.owners_to_check):  # in turn, so that no backlog holds up another
                if owner in (await self._owners.held()).values() and await self._check_next(holder, owner):
                    may_be_more = True
                    on_checked()

    async def _check_next(self, holder: str, owner: str) -> bool:
        """Returns whether there was one."""
        if not (claimed := await self._database.run(jobs.claim_to_check, holder, owner, list(self._put_off))):
            return False
        job, chunks = claimed
        try:
            await self._check(job, await self._read(job, chunks))
        except Unavailable:
            raise
        except Exception as error:  # or this job would keep every later one from being checked
            refusal = error if isinstance(error, Refusal) else internal_error(job.id, error)
            await self._database.run(jobs.fail, job.id, [Problem(refusal.code, refusal.message)])
        return True

    def _may_yet_come(self, model: str) -> bool:
        return not names_a_route(self._fleet, model) and bool(silent_lanes(self._fleet))

    async def _read(self, job: Job, chunks: int) -> Reading:
        reading = Reading(job.endpoint, self._fleet.config.limits.max_body_bytes)
        for first in range(0, chunks, CHUNKS_AT_ONCE):
            end = min(first + CHUNKS_AT_ONCE, chunks)
            pieces = await self._database.run(files.read_chunks, job.input_file, first, end)
            await asyncio.to_thread(reading.feed, b"".join(pieces))
            if reading.has_given_up:
                break
        await asyncio.to_thread(reading.close)
        return reading

    async def _check(self, job: Job, reading: Reading) -> None:
        if why_revoked(job, await self._owners.held()):  # while its file was read
            return
        if not reading.problems and (unknown := next(filter(self._may_yet_come, reading.by_model), None)):
            self._put_off[job.id] = unknown
            return
        by_route, problems = _by_route(self._fleet, job, reading)
        if problems := sorted(reading.problems + problems, key=lambda problem: problem.line or 0):
            await self._database.run(jobs.fail, job.id, problems[:MOST_PROBLEMS])
            return
        ordered = {route: await asyncio.to_thread(in_order, entries) for route, entries in by_route.items()}
        await self._database.run(jobs.start, job.id, ordered)


def _by_route(fleet: Fleet, job: Job, reading: Reading) -> tuple[dict[str, list[Entry]], list[Problem]]:
    by_route: dict[str, list[Entry]] = defaultdict(list)
    problems, key = [], fleet.config.keys.get(job.key)
    for model, entries in reading.by_model.items():
        try:
            by_route[route_for(fleet, key, split_suffix(model, fleet.names)[0]).name] += entries
        except Refusal as refusal:
            # An unknown name may be any text, and a job's problems are shown to admins and outlast its file.
            is_known = names_a_route(fleet, model)
            message = refusal.message if is_known else f"There is no such model. {nearest_routes(fleet, key, model)}"
            problems.append(Problem("model_not_found", message, reading.first_line[model], "body.model"))
            if len(problems) == MOST_PROBLEMS:
                break
    return by_route, problems
