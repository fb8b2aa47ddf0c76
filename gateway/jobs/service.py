"""What a key can do with its files and jobs. Every method may raise a Refusal."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager

from gateway.config.models import Key
from gateway.jobs import outlook, shapes
from gateway.jobs.nouns import Ended, File, Held, Job, Page, Part, Status, new_id
from gateway.jobs.outlook import Outlook
from gateway.jobs.owners import Owners
from gateway.jobs.runner import Runner
from gateway.jobs.shapes import Json, NewJob
from gateway.jobs.store import files, jobs, owners
from gateway.jobs.store.database import Database
from gateway.jobs.upload import Upload
from gateway.relay.serve import Requests
from gateway.runtime.driver import Driver
from gateway.runtime.quotas import Quotas

READ_BYTES = 2**20  # of a download at a time, by its chunks' mean size
SHOWN_UNFINISHED, SHOWN_ENDED = 200, 20  # jobs, to an admin


class Jobs:
    def __init__(
        self,
        database: Database,
        driver: Driver,
        quotas: Quotas,
        requests: Requests,
        keys_so_far: Iterable[Mapping[str, Key]],
    ) -> None:
        self.database = database
        self.owners = Owners(database, keys_so_far)
        self.runner = Runner(database, self.owners, driver, quotas, requests)
        self._fleet, self._quotas = driver.fleet, quotas

    # Files

    @asynccontextmanager
    async def upload(self, owner: str) -> AsyncIterator[Upload]:
        upload = Upload(self.database, self._fleet.config.jobs, owner)
        await upload.begin()
        try:
            yield upload
        except BaseException:
            await upload.discard()
            self.runner.file_deleted()
            raise

    async def file(self, owner: str, file_id: str) -> File:
        return await self.database.run(files.get, owner, file_id)

    async def files(self, owner: str, page: Page, purpose: str | None) -> Json:
        found = await self.database.run(files.listed, owner, page, purpose)
        return shapes.list_object([shapes.file_object(file) for file in found], page)

    async def content(self, file: File, first_chunk: int = 0) -> AsyncIterator[bytes]:
        """As far as it had come when `file` was read."""
        step = max(READ_BYTES * file.chunks // max(file.bytes, 1), 1)
        for first in range(first_chunk, file.chunks, step):
            yield b"".join(await self.database.run(files.read_chunks, file.id, first, min(first + step, file.chunks)))

    async def delete_file(self, owner: str, file_id: str) -> None:
        await self.database.run(files.remove, owner, file_id)
        self.runner.file_deleted()

    # Jobs. With no `owner`, a job may be any key's, and is shown as to an admin.

    async def create(self, owner: str, new: NewJob) -> Json:
        new.check_endpoint()
        settings, now, window = self._fleet.config.jobs, time.time(), new.window_seconds
        asked = new.output_expires_after
        job = Job(
            id=new_id("batch_"),
            owner=owner,
            key=await self.database.run(owners.name_of, owner),
            endpoint=new.endpoint,
            input_file=new.input_file_id,
            completion_window=new.completion_window,
            labels=new.metadata,
            created_at=now,
            due_at=now + window,
            expires_at=now + max(window, settings.expire_after),
            keep_seconds=min(asked.seconds, settings.keep) if asked else settings.keep,
        )
        await self.database.run(jobs.create, job, settings.max_stored_bytes)
        self.runner.job_created()
        return shapes.batch_object(job, None, None)

    async def job(self, owner: str | None, job_id: str) -> Json:
        return (await self._shown([await self.database.run(jobs.get, owner, job_id)], owner))[0]

    async def jobs(self, owner: str, page: Page) -> Json:
        return shapes.list_object(await self._shown(await self.database.run(jobs.listed, owner, page), owner), page)

    async def of_all_keys(self) -> list[Json]:
        return await self._shown(await self.database.run(jobs.of_all_keys, SHOWN_UNFINISHED, SHOWN_ENDED), None)

    async def ended_between(self, after: float, until: float, most: int) -> Ended:
        return await self.database.run(jobs.ended_between, after, until, most)

    async def cancel(self, owner: str | None, job_id: str) -> Json:
        await self.database.run(jobs.cancel, owner, job_id)
        self.runner.jobs_changed()
        return await self.job(owner, job_id)

    async def _shown(self, some: Sequence[Job], owner: str | None) -> list[Json]:
        is_running = any(job.status is Status.IN_PROGRESS for job in some)
        parts = await self.database.run(jobs.unfinished_parts, owner) if is_running else []
        held = await self.owners.held()
        ahead = self._outlooks(parts, held)
        shown = []
        for job in some:
            own = ahead.get(job.id, []) if job.status is Status.IN_PROGRESS else []
            ends = [each.ends_at for _, each in own]
            ends_at = max(filter(None, ends)) if ends and all(ends) else None
            batch = shapes.batch_object(
                job, ends_at, self._waiting_for(own) or self.runner.checker.waiting_for(job, held)
            )
            shown.append(batch if owner is not None else _for_admin(batch, job))
        return shown

    def _outlooks(self, parts: Sequence[Part], held: Held) -> dict[str, list[tuple[Part, Outlook]]]:
        """By job."""
        by_job = defaultdict(list)
        for part, each in outlook.of_all(self._fleet, self._quotas, held, parts):
            by_job[part.job].append((part, each))
        return by_job

    def _waiting_for(self, own: Sequence[tuple[Part, Outlook]]) -> str | None:
        if not own:
            return None
        if reason := self.database.trouble or next((each.obstacle for _, each in own if each.obstacle), None):
            return reason
        if all(each.is_queued for _, each in own):
            return "An earlier job of its key goes first."
        code = next(filter(None, (self.runner.turned_away(part) for part, _ in own)), None)
        return code and f"A line was turned away with {code}, and will be sent again."


def _for_admin(batch: Json, job: Job) -> Json:
    """Without what its client wrote."""
    return batch | {"key": job.key or None, "models": job.models, "metadata": None}
