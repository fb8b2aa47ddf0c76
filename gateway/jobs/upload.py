"""A file on its way into the store. Nobody sees it until all of it is there."""

import time
from contextlib import suppress

from gateway.config import models
from gateway.jobs.nouns import INPUT, MAX_FILE_BYTES, File, file_too_large, new_id
from gateway.jobs.store import files
from gateway.jobs.store.database import Database, Unavailable

WRITE_BYTES = 16 * files.CHUNK_BYTES  # in one transaction


class Upload:
    def __init__(self, database: Database, settings: models.Jobs, owner: str) -> None:
        now = time.time()
        abandoned_at = now + files.ABANDONED_SECONDS
        self._file = File(
            id=new_id("file-"), owner=owner, purpose=INPUT, filename="", created_at=now, expires_at=abandoned_at
        )
        self._database, self._settings = database, settings
        self._unwritten = bytearray()
        self._size = 0

    async def begin(self) -> None:
        await self._database.run(files.check_room, self._file.owner, self._settings.max_stored_bytes)
        await self._database.run(files.create, self._file, files.UPLOADING)

    async def write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_FILE_BYTES:
            raise file_too_large()
        self._unwritten += data
        while len(self._unwritten) >= WRITE_BYTES:
            await self._store_some()

    async def end(self, filename: str, keep_seconds: float | None) -> File:
        """A client may shorten the time for which it is kept, but not lengthen it."""
        if self._unwritten:
            await self._store_some()
        expires_at = self._file.created_at + min(keep_seconds or self._settings.keep, self._settings.keep)
        return await self._database.run(files.end_upload, self._file, filename, expires_at)

    async def discard(self) -> None:
        with suppress(Unavailable):  # it will expire
            await self._database.run(files.discard_upload, self._file.id)

    async def _store_some(self) -> None:
        data = bytes(self._unwritten[:WRITE_BYTES])
        del self._unwritten[:WRITE_BYTES]
        await self._database.run(files.upload_more, self._file, data, self._settings.max_stored_bytes)
