"""Jobs, from their creation to their end."""

import time
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from gateway.domain import Refusal, invalid
from gateway.jobs.nouns import (
    ID,
    INPUT,
    MAX_UNFINISHED_JOBS,
    OUTPUT,
    Ended,
    File,
    Job,
    Line,
    Page,
    Part,
    Problem,
    Status,
    new_id,
)
from gateway.jobs.store import files, tables
from gateway.jobs.store.tables import jobs, lines, parts, rows_as

INSERTED_AT_ONCE = 2000  # lines, since the driver takes several times their memory
UNFINISHED = jobs.c.status.in_((Status.VALIDATING, Status.IN_PROGRESS))


def create(connection: Connection, job: Job, most_stored: int) -> None:
    if files.get(connection, job.owner, job.input_file, lock=True).purpose != INPUT:
        raise invalid(f"`input_file_id` must name a file that was uploaded for the purpose `{INPUT}`.", "input_file_id")
    files.check_room(connection, job.owner, most_stored)
    unfinished = connection.execute(select(func.count()).where(jobs.c.owner == job.owner, UNFINISHED)).scalar_one()
    if unfinished >= MAX_UNFINISHED_JOBS:
        raise Refusal(
            429, "queue_full", f"This key has {unfinished} unfinished jobs, which is the most.", retry_after=60
        )
    connection.execute(insert(jobs).values(msgspec.to_builtins(job)))


def get(connection: Connection, owner: str | None, job_id: str, lock: bool = False) -> Job:
    """With no `owner`, it may be any key's."""
    query = select(jobs).where(jobs.c.id == job_id)
    found = rows_as(Job, connection.execute(query.with_for_update() if lock else query)) if ID.fullmatch(job_id) else []
    if not found or owner not in (None, found[0].owner):
        raise Refusal(404, "not_found", "This key has no such job.")
    return found[0]


def locked(connection: Connection, job_id: str, status: Status) -> Job | None:
    """The job, if it still has this status. Nobody else can then change it or its lines."""
    query = select(jobs).where(jobs.c.id == job_id, jobs.c.status == status).with_for_update()
    return next(iter(rows_as(Job, connection.execute(query))), None)


def listed(connection: Connection, owner: str, page: Page) -> list[Job]:
    return rows_as(Job, connection.execute(files.paged(select(jobs).where(jobs.c.owner == owner), jobs.c.id, page)))


def of_all_keys(connection: Connection, most_unfinished: int, most_ended: int) -> list[Job]:
    unfinished = select(jobs).where(UNFINISHED).order_by(jobs.c.due_at).limit(most_unfinished)
    ended = select(jobs).where(~UNFINISHED).order_by(jobs.c.ended_at.desc()).limit(most_ended)
    return rows_as(Job, [*connection.execute(unfinished), *connection.execute(ended)])


def ended_between(connection: Connection, after: float, until: float, most: int) -> Ended:
    within = (jobs.c.ended_at > after) & (jobs.c.ended_at <= until)
    went_well = (jobs.c.status == Status.COMPLETED) & (jobs.c.failed == 0)
    some = rows_as(Job, connection.execute(select(jobs).where(within).order_by(went_well, jobs.c.id).limit(most)))
    total = len(some) if len(some) < most else connection.execute(select(func.count()).where(within)).scalar_one()
    return Ended(total, some)


def unfinished_parts(connection: Connection, owner: str | None = None) -> list[Part]:
    """In the order in which they are to run."""
    query = select(parts, jobs.c.owner, jobs.c.key, jobs.c.endpoint, jobs.c.input_file, jobs.c.labels).join(jobs)
    query = query if owner is None else query.where(jobs.c.owner == owner)
    return rows_as(Part, connection.execute(query.order_by(jobs.c.due_at, parts.c.number)))


def owners_to_check(connection: Connection) -> Sequence[str]:
    """Those that have a job whose file has not been checked."""
    unchecked = select(jobs.c.owner).where(jobs.c.status == Status.VALIDATING)
    return connection.scalars(unchecked.group_by(jobs.c.owner).order_by(func.min(jobs.c.id))).all()


def claim_to_check(connection: Connection, holder: str, owner: str, besides: Collection[str]) -> tuple[Job, int] | None:
    """A job of this owner whose file nobody else is checking, and the number of that file's chunks."""
    is_free = (
        (jobs.c.holder.is_(None) | (jobs.c.holder == holder)) & (jobs.c.owner == owner) & jobs.c.id.not_in(besides)
    )
    query = select(jobs).where(jobs.c.status == Status.VALIDATING, is_free).order_by(jobs.c.due_at).limit(1)
    for job in rows_as(Job, connection.execute(query.with_for_update(skip_locked=True))):
        _change(connection, job, holder=holder)
        return job, files.get(connection, job.owner, job.input_file).chunks
    return None


def fail(connection: Connection, job_id: str, problems: Sequence[Problem]) -> None:
    if job := locked(connection, job_id, Status.VALIDATING):
        _change(connection, job, problems=msgspec.to_builtins(problems))
        end(connection, job, Status.FAILED)


def start(connection: Connection, job_id: str, by_model: Mapping[str, Sequence[Line]]) -> None:
    if not (job := locked(connection, job_id, Status.VALIDATING)):
        return
    now = time.time()
    for model, ordered in by_model.items():
        left = {"lines_left": len(ordered), "bytes_left": sum(line.new_bytes for line in ordered)}
        past = {"lines_done": 0, "bytes_done": 0, "seconds": 0, "progressed_at": now}
        part = connection.scalar(
            insert(parts).values(job=job.id, model=model, **left, **past).returning(parts.c.number)
        )
        rows = (asdict(line) | {"part": part} for line in ordered)
        while some := list(islice(rows, INSERTED_AT_ONCE)):
            connection.execute(insert(lines), some)
    total, output = sum(map(len, by_model.values())), _results_file(connection, job, "output")
    started = {"status": Status.IN_PROGRESS, "started_at": now, "holder": None}
    _change(connection, job, total=total, models=list(by_model), output_file=output, **started)


def with_error_file(connection: Connection, job: Job) -> Job:
    """A job gets one only when a line has failed, as clients take one for a sign of failure."""
    if job.error_file is None:
        job = replace(job, error_file=_results_file(connection, job, "error"))
        _change(connection, job, error_file=job.error_file)
    return job


def cancel(connection: Connection, owner: str | None, job_id: str) -> None:
    job = get(connection, owner, job_id, lock=True)
    if job.ended_at is None:
        end(connection, job, Status.CANCELLED)
    elif job.status is not Status.CANCELLED:
        raise Refusal(409, "job_ended", f"This job cannot be cancelled, as it is {job.status}.")


def end(connection: Connection, job: Job, status: Status) -> None:
    """The job must be locked. Lines that it still has are dropped."""
    now = time.time()
    drop_parts(connection, parts.c.job == job.id)
    _change(connection, job, status=status, ended_at=now, holder=None)
    results = tables.files.c.id.in_((job.output_file, job.error_file))
    connection.execute(update(tables.files).where(results).values(expires_at=now + job.keep_seconds))


def drop_parts(connection: Connection, which: ColumnElement[bool]) -> None:
    connection.execute(delete(lines).where(lines.c.part.in_(select(parts.c.number).where(which))))
    connection.execute(delete(parts).where(which))


def end_overdue(connection: Connection) -> None:
    """Expires jobs that never had their files checked, and forgets those that have been kept for long enough."""
    unchecked = select(jobs).where(jobs.c.status == Status.VALIDATING, jobs.c.expires_at < time.time())
    for job in rows_as(Job, connection.execute(unchecked.with_for_update(skip_locked=True))):
        end(connection, job, Status.EXPIRED)
    connection.execute(delete(jobs).where(jobs.c.ended_at + jobs.c.keep_seconds < time.time()))


def _results_file(connection: Connection, job: Job, kind: str) -> str:
    name = f"{job.id}_{kind}.jsonl"
    file = File(id=new_id("file-"), owner=job.owner, purpose=OUTPUT, filename=name, created_at=time.time())
    files.create(connection, file, files.READY)
    return file.id


def _change(connection: Connection, job: Job, **values: object) -> None:
    connection.execute(update(jobs).where(jobs.c.id == job.id).values(values))
