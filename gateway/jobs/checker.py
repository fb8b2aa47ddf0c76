"""Checks the files of new jobs, one at a time, and stores their lines in order."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from gateway.core.fleet.inventory import Fleet
from gateway.domain import Refusal
from gateway.jobs.nouns import Job, Problem
from gateway.jobs.order import in_order
from gateway.jobs.reading import MOST_PROBLEMS, Entry, Reading
from gateway.jobs.store import files, jobs
from gateway.jobs.store.database import Database, Unavailable
from gateway.relay.call import split_suffix
from gateway.relay.routing import nearest_routes, route_for
from gateway.relay.serve import internal_error

CHUNKS_AT_ONCE = 16


async def check_new_jobs(database: Database, fleet: Fleet, holder: str, on_started: Callable[[], None]) -> None:
    """Returns when none is left. Raises `Unavailable`."""
    while claimed := await database.run(jobs.claim_to_check, holder):
        job, chunks = claimed
        try:
            await _check(database, fleet, job, chunks)
        except Unavailable:
            raise
        except Exception as error:  # or this job would keep every later one from being checked
            refusal = error if isinstance(error, Refusal) else internal_error(job.id, error)
            await database.run(jobs.fail, job.id, [Problem(refusal.code, refusal.message)])
        on_started()


async def _check(database: Database, fleet: Fleet, job: Job, chunks: int) -> None:
    reading = Reading(job.endpoint, fleet.config.limits.max_body_bytes)
    for first in range(0, chunks, CHUNKS_AT_ONCE):
        pieces = await database.run(files.read_chunks, job.input_file, first, min(first + CHUNKS_AT_ONCE, chunks))
        await asyncio.to_thread(reading.feed, b"".join(pieces))
        if reading.has_given_up:
            break
    await asyncio.to_thread(reading.close)
    by_route, problems = _by_route(fleet, job, reading)
    if problems := sorted(reading.problems + problems, key=lambda problem: problem.line or 0):
        await database.run(jobs.fail, job.id, problems[:MOST_PROBLEMS])
        return
    ordered = {route: await asyncio.to_thread(in_order, entries) for route, entries in by_route.items()}
    await database.run(jobs.start, job.id, ordered)


def _by_route(fleet: Fleet, job: Job, reading: Reading) -> tuple[dict[str, list[Entry]], list[Problem]]:
    by_route: dict[str, list[Entry]] = defaultdict(list)
    problems, key = [], fleet.config.keys.get(job.owner)
    for model, entries in reading.by_model.items():
        try:
            route = route_for(fleet, key, split_suffix(model, fleet.names)[0]).name
        except Refusal as refusal:
            route = model
            if refusal.status != 503:  # or else a server that is away may have it, and its lines wait
                # An unknown name may be any text, and a job's problems are shown to admins and outlast its file.
                unknown = f"There is no such model. {nearest_routes(fleet, key, model)}"
                message = unknown if refusal.status == 404 else refusal.message
                problems.append(Problem("model_not_found", message, reading.first_line[model], "body.model"))
        by_route[route] += entries
        if len(problems) == MOST_PROBLEMS:
            break
    return by_route, problems
