"""Files, as encrypted chunks.

Neither database can be made to write over all that it has stored of a file. So each file has a key of its own, and
deleting that is what destroys the text.
"""

import errno
import os
import shutil
import time
from collections.abc import Sequence

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import asdict
from sqlalchemy import Column, ColumnElement, Connection, Select, delete, exists, func, insert, or_, select, update

from gateway.domain import Refusal
from gateway.jobs.nouns import ID, File, Page
from gateway.jobs.store.tables import chunks, file_keys, files, jobs, rows_as

CHUNK_BYTES = 64 * 1024  # of every chunk of an upload but its last
FILE_OVERHEAD = 4096  # bytes that each file counts for besides its own, so that empty ones are limited too
NONCE_BYTES = 12
SWEPT_CHUNKS = 64  # in one transaction, so that a large file holds nothing up
SPARED_BYTES = 32 * 2**20  # of SQLite's disk. Deleting writes to its journal, so a full one could never be emptied.
ABANDONED_SECONDS = 3600  # after its last chunk, an upload's gateway is taken to have died
UPLOADING, READY, DELETED = "uploading", "ready", "deleted"

_IS_IN_USE = exists().where(
    jobs.c.status.in_(("validating", "in_progress")),
    or_(jobs.c.input_file == files.c.id, jobs.c.output_file == files.c.id, jobs.c.error_file == files.c.id),
)


def create(connection: Connection, file: File, state: str) -> None:
    connection.execute(insert(files).values(state=state, **asdict(file)))
    connection.execute(insert(file_keys).values(file=file.id, key=AESGCM.generate_key(256)))


def append(connection: Connection, file_id: str, pieces: Sequence[bytes]) -> None:
    """Each piece becomes a chunk."""
    _spare_the_disk(connection)
    grown = {"bytes": files.c.bytes + sum(map(len, pieces)), "chunks": files.c.chunks + len(pieces)}
    cipher = _cipher(connection, file_id)
    end = connection.execute(update(files).where(files.c.id == file_id).values(grown).returning(files.c.chunks))
    rows = []
    for number, piece in enumerate(pieces, end.scalar_one() - len(pieces)):
        nonce = os.urandom(NONCE_BYTES)
        rows.append({"file": file_id, "number": number, "data": nonce + cipher.encrypt(nonce, piece, None)})
    connection.execute(insert(chunks), rows)


def upload_more(connection: Connection, file: File, data: bytes, most_stored: int) -> None:
    """`data` is a whole number of chunks, unless it is the last."""
    check_room(connection, file.owner, most_stored, len(data))
    append(connection, file.id, [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)])
    connection.execute(update(files).where(files.c.id == file.id).values(expires_at=time.time() + ABANDONED_SECONDS))


def end_upload(connection: Connection, file: File, filename: str, expires_at: float) -> File:
    ready = update(files).where(files.c.id == file.id, files.c.state == UPLOADING)
    connection.execute(ready.values(state=READY, filename=filename, expires_at=expires_at))
    return get(connection, file.owner, file.id)


def check_room(connection: Connection, owner: str, most_stored: int, more: int = 0) -> None:
    taken = func.sum(files.c.bytes + FILE_OVERHEAD)
    stored = connection.scalar(select(taken).where(files.c.owner == owner, files.c.state != DELETED))
    if (stored or 0) + more > most_stored:
        message = f"This key's files may take {most_stored:,} bytes, by `jobs.max_stored_bytes`. Delete some."
        raise Refusal(413, "storage_limit", message)


def get(connection: Connection, owner: str, file_id: str, lock: bool = False) -> File:
    query = _of(owner).where(files.c.id == file_id)
    found = (
        rows_as(File, connection.execute(query.with_for_update() if lock else query)) if ID.fullmatch(file_id) else []
    )
    if not found:
        raise _no_such_file()
    return found[0]


def listed(connection: Connection, owner: str, page: Page, purpose: str | None) -> list[File]:
    query = _of(owner).where(files.c.purpose == purpose) if purpose else _of(owner)
    return rows_as(File, connection.execute(paged(query, files.c.id, page)))


def paged(query: Select[*tuple[object, ...]], ids: Column[str], page: Page) -> Select[*tuple[object, ...]]:
    """It takes a row more than the page has, which shows that there is another."""
    if page.after:
        query = query.where(ids < page.after if page.newest_first else ids > page.after)
    return query.order_by(ids.desc() if page.newest_first else ids).limit(page.limit + 1)


def read_chunks(connection: Connection, file_id: str, first: int, end: int) -> list[bytes]:
    cipher = _cipher(connection, file_id)
    query = select(chunks.c.data).where(chunks.c.file == file_id, chunks.c.number.between(first, end - 1))
    sealed = connection.scalars(query.order_by(chunks.c.number)).all()
    if len(sealed) < end - first:  # another replica has just deleted it
        raise _no_such_file()
    return [cipher.decrypt(each[:NONCE_BYTES], each[NONCE_BYTES:], None) for each in sealed]


def read_range(connection: Connection, file_id: str, start: int, size: int) -> bytes:
    """Of an upload."""
    first, skipped = divmod(start, CHUNK_BYTES)
    data = b"".join(read_chunks(connection, file_id, first, (start + size - 1) // CHUNK_BYTES + 1))
    return data[skipped : skipped + size]


def remove(connection: Connection, owner: str, file_id: str) -> None:
    get(connection, owner, file_id, lock=True)
    if not _shred(connection, files.c.id == file_id):
        raise Refusal(409, "file_in_use", "A job that has not ended uses this file. Cancel that job first.")


def discard_upload(connection: Connection, file_id: str) -> None:
    _shred(connection, files.c.id == file_id)


def remove_expired(connection: Connection) -> bool:
    """Returns whether there were any. A job's input is kept until the job has ended."""
    return _shred(connection, files.c.expires_at < time.time())


def any_deleted(connection: Connection) -> bool:
    return bool(connection.scalar(select(exists().where(files.c.state == DELETED))))


def sweep_chunks(connection: Connection) -> bool:
    """Frees some of the room that deleted files take. Returns whether there may be more."""
    if (file_id := connection.scalar(select(files.c.id).where(files.c.state == DELETED).limit(1))) is None:
        return False
    own = chunks.c.file == file_id
    if (first := connection.scalar(select(func.min(chunks.c.number)).where(own))) is None:
        connection.execute(delete(files).where(files.c.id == file_id))
    else:
        connection.execute(delete(chunks).where(own, chunks.c.number < first + SWEPT_CHUNKS))
    return True


def _spare_the_disk(connection: Connection) -> None:
    path = connection.engine.url.database if connection.dialect.name == "sqlite" else None
    if path and shutil.disk_usage(path).free < SPARED_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _shred(connection: Connection, which: ColumnElement[bool]) -> bool:
    unused = select(files.c.id).where(which, files.c.state != DELETED, ~_IS_IN_USE).order_by(files.c.id).limit(1000)
    if doomed := connection.scalars(unused.with_for_update()).all():
        connection.execute(update(files).where(files.c.id.in_(doomed)).values(state=DELETED, filename=""))
        connection.execute(delete(file_keys).where(file_keys.c.file.in_(doomed)))
    return bool(doomed)


def _of(owner: str) -> Select[*tuple[object, ...]]:
    return select(files).where(files.c.owner == owner, files.c.state == READY)


def _cipher(connection: Connection, file_id: str) -> AESGCM:
    if (key := connection.scalar(select(file_keys.c.key).where(file_keys.c.file == file_id))) is None:
        raise _no_such_file()
    return AESGCM(key)


def _no_such_file() -> Refusal:
    return Refusal(404, "not_found", "This key has no such file. It may have expired, or been deleted.")
