"""Lines: claiming them under a lease, and exchanging each for its result.

A line is deleted in the transaction that appends its result. So it has exactly one, whoever has run it and however
often. Leases only keep replicas from doing the same work.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select, update

from gateway.jobs import results
from gateway.jobs.nouns import Job, Line, Name, Part, Result, Status, Tokens
from gateway.jobs.order import MAX_RUN
from gateway.jobs.store import files, jobs, tables
from gateway.jobs.store.tables import IS_HELD, IS_TRIED, holders, lines, parts, rows_as

LEASE_SECONDS = 15
PACE_MEMORY = 3600  # seconds of a part's work, after which its pace then counts for a third
EXPIRED_AT_ONCE = 200  # lines

_IS_FREE = lines.c.holder.is_(None)


def renew_lease(connection: Connection, holder: str) -> None:
    """Also frees what is held by replicas whose own leases have run out."""
    until = time.time() + LEASE_SECONDS
    if not connection.execute(update(holders).where(holders.c.id == holder).values(until=until)).rowcount:
        connection.execute(insert(holders).values(id=holder, until=until))
    lapsed = select(holders.c.id).where(holders.c.until < time.time()).with_for_update(skip_locked=True)
    connection.execute(delete(holders).where(holders.c.id.in_(lapsed)))
    alive, job_rows = select(holders.c.id), tables.jobs
    orphans = select(lines.c.part, lines.c.position).where(IS_HELD, lines.c.holder.not_in(alive))
    release(
        connection, [(part, position) for part, position in connection.execute(orphans)], lines.c.holder.not_in(alive)
    )
    unchecked = select(job_rows.c.id).where(job_rows.c.status == Status.VALIDATING, job_rows.c.holder.not_in(alive))
    free = update(job_rows).where(job_rows.c.id.in_(unchecked.with_for_update(skip_locked=True)))
    connection.execute(free.values(holder=None))


def end_lease(connection: Connection, holder: str) -> None:
    connection.execute(delete(holders).where(holders.c.id == holder))


def held_by(connection: Connection, holder: str) -> set[Name]:
    query = select(lines.c.part, lines.c.position).where(lines.c.holder == holder)
    return {(part, position) for part, position in connection.execute(query)}


def claim(connection: Connection, holder: str, wanted: Sequence[Part], runs: int) -> list[list[Line]]:
    """Takes up to so many whole runs, from the first of these parts that have any. They are all for one model.

    A line that a lane has failed under comes first and by itself, unless another such is being tried.
    """
    numbers = [part.number for part in wanted]
    tried = lines.c.part.in_(numbers) & IS_TRIED
    if not connection.scalar(select(exists().where(tried, IS_HELD))):
        for line in rows_as(Line, connection.execute(select(lines).where(tried).order_by(lines.c.tries).limit(1))):
            taken = _take(connection, holder, line.part, lines.c.position == line.position)
            return [taken] if taken else []
    claimed: list[list[Line]] = []
    for number in numbers:
        if len(claimed) < runs:
            claimed += _claim_runs(connection, holder, number, runs - len(claimed))
    return claimed


def _claim_runs(connection: Connection, holder: str, part: int, most: int) -> list[list[Line]]:
    """The runs to which the first so many free lines belong."""
    is_fresh = (lines.c.part == part) & _IS_FREE & ~IS_TRIED
    runs = connection.scalars(select(lines.c.run).where(is_fresh).order_by(lines.c.position).limit(most)).all()
    if not runs:
        return []
    within = lines.c.position.between(runs[0], runs[-1] + MAX_RUN) & (lines.c.run <= runs[-1])
    taken = _take(connection, holder, part, within & is_fresh)
    return [list(run) for _, run in groupby(taken, attrgetter("run"))]


def _take(connection: Connection, holder: str, part: int, which: ColumnElement[bool]) -> list[Line]:
    """Those of them that are still free, in order."""
    _lock_job_of(connection, part)
    taking = update(lines).where(lines.c.part == part, which, _IS_FREE).values(holder=holder)
    return sorted(rows_as(Line, connection.execute(taking.returning(lines))), key=attrgetter("position"))


def release(connection: Connection, names: Iterable[Name], held: ColumnElement[bool], tries: int = 0) -> None:
    for part, positions in _by_part(names):
        _lock_job_of(connection, part)
        own = update(lines).where(lines.c.part == part, lines.c.position.in_(positions), held)
        connection.execute(own.values(holder=None, tries=lines.c.tries + tries))


def give_back(connection: Connection, holder: str, names: Collection[Name], tries: int = 0) -> None:
    release(connection, names, lines.c.holder == holder, tries)


def settle(connection: Connection, outcomes: Sequence[Result]) -> None:
    """Stores results. One whose line is gone is dropped: the line has a result already, or its job has ended."""
    by_name = {result.line.name: result for result in outcomes}
    for part, positions in _by_part(by_name):
        if job := _lock_job_of(connection, part):
            gone = delete(lines).where(lines.c.part == part, lines.c.position.in_(positions))
            if new := [by_name[part, position] for position in connection.scalars(gone.returning(lines.c.position))]:
                _note_progress(connection, part, new)
                _append(connection, job, new)


def expire_some(connection: Connection) -> bool:
    """Fails some lines of a job whose time is up. Returns whether there was one."""
    late = select(parts.c.number).join(tables.jobs).where(tables.jobs.c.expires_at < time.time()).limit(1)
    part = connection.scalar(late)
    if part is None or not (job := _lock_job_of(connection, part)):
        return False
    some = rows_as(Line, connection.execute(select(lines).where(lines.c.part == part).limit(EXPIRED_AT_ONCE)))
    texts = (files.read_range(connection, job.input_file, line.start, line.size) for line in some)
    settle(connection, [results.expired(line, text) for line, text in zip(some, texts, strict=True)])
    return True


def _note_progress(connection: Connection, number: int, new: Sequence[Result]) -> None:
    part, now = connection.execute(select(parts).where(parts.c.number == number)).one(), time.time()
    if part.lines_left == len(new):
        connection.execute(delete(parts).where(parts.c.number == number))
        return
    # Of the time since its last result, what came before these lines began was a standstill, and says nothing of pace.
    seconds = max(min(now - part.progressed_at, max(result.seconds for result in new)), 0)
    kept, size = math.exp(-seconds / PACE_MEMORY), sum(result.line.new_bytes for result in new)
    progress = {
        "lines_left": part.lines_left - len(new),
        "bytes_left": part.bytes_left - size,
        "lines_done": part.lines_done * kept + len(new),
        "bytes_done": part.bytes_done * kept + size,
        "seconds": part.seconds * kept + seconds,
        "progressed_at": now,
    }
    connection.execute(update(parts).where(parts.c.number == number).values(progress))


def _append(connection: Connection, job: Job, new: Sequence[Result]) -> None:
    answers, failures = ([result.text for result in new if result.is_answer is kind] for kind in (True, False))
    job = jobs.with_error_file(connection, job) if failures else job
    for file, texts in ((job.output_file, answers), (job.error_file, failures)):
        if file and texts:
            files.append(connection, file, texts)
    tokens = Tokens(*map(sum, zip(*(result.tokens for result in new), strict=True)))
    added = {"completed": len(answers), "failed": len(failures), "expired": sum(result.expired for result in new)}
    added |= {f"{kind}_tokens": count for kind, count in tokens._asdict().items()}
    counts = {name: getattr(job, name) + more for name, more in added.items()}
    connection.execute(update(tables.jobs).where(tables.jobs.c.id == job.id).values(counts))
    if counts["completed"] + counts["failed"] == job.total:
        jobs.end(connection, job, Status.EXPIRED if counts["expired"] else Status.COMPLETED)


def _lock_job_of(connection: Connection, part: int) -> Job | None:
    job_id = connection.scalar(select(parts.c.job).where(parts.c.number == part))
    return jobs.locked(connection, job_id, Status.IN_PROGRESS) if job_id else None


def _by_part(names: Iterable[Name]) -> list[tuple[int, list[int]]]:
    """A job's parts have numbers in a row, so in this order jobs are locked in one order too."""
    positions = defaultdict(list)
    for part, position in names:
        positions[part].append(position)
    return sorted(positions.items())
