"""/v1/files"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec
from litestar import Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.response import Stream

from gateway.domain import Refusal, invalid
from gateway.http.admin import json
from gateway.http.batches import After, jobs_and_owner
from gateway.http.connection import STUCK_SECONDS, ClientConnection, connection_of
from gateway.http.form import MAX_FORM_OVERHEAD, read_form
from gateway.http.guards import AnyRequest, gateway_of
from gateway.jobs.nouns import INPUT, MAX_FILE_BYTES, OUTPUT, Page, file_too_large
from gateway.jobs.shapes import ExpiresAfter, file_object

LONGEST_FILENAME = 255  # characters
UNSENT_BYTES = 2**20  # of a download, beyond which no more is read from the store
LOOK_AGAIN = 0.005  # seconds


@post("/", status_code=200, request_max_body_size=None)
async def upload(request: AnyRequest) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    if int(request.headers.get("content-length") or 0) > MAX_FILE_BYTES + MAX_FORM_OVERHEAD:
        raise file_too_large()
    async with jobs.upload(owner) as file:
        form = await read_form(request.receive, request.headers, gateway_of(request).config.timeouts.upload, file.write)
        if form.fields.get("purpose") != INPUT:
            raise invalid(f"`purpose` must be `{INPUT}`. Files are kept only for jobs.", "purpose")
        name = "".join(filter(str.isprintable, form.filename))[:LONGEST_FILENAME]
        return json(file_object(await file.end(name, _seconds_to_keep(form.fields))))


def _seconds_to_keep(fields: dict[str, str]) -> int | None:
    given = {part: fields[name] for part in ("anchor", "seconds") if (name := f"expires_after[{part}]") in fields}
    try:
        return msgspec.convert(given, ExpiresAfter, strict=False).seconds if given else None
    except msgspec.ValidationError as error:
        raise invalid(f"`expires_after` is not valid. {error}.", "expires_after") from None


@get("/")
async def files(
    request: AnyRequest,
    after: After = None,
    limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 10_000,
    order: FromQuery[Literal["asc", "desc"]] = "desc",
    purpose: After = None,
) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(await jobs.files(owner, Page(limit, after, order == "desc"), purpose))


@get("/{file_id:str}")
async def file(request: AnyRequest, file_id: FromPath[str]) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(file_object(await jobs.file(owner, file_id)))


@delete("/{file_id:str}", status_code=200)
async def delete_file(request: AnyRequest, file_id: FromPath[str]) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    await jobs.delete_file(owner, file_id)
    return json({"id": file_id, "object": "file", "deleted": True})


@get("/{file_id:str}/content")
async def content(
    request: AnyRequest, file_id: FromPath[str], offset: Annotated[int, QueryParameter(ge=0)] = 0
) -> Stream:
    """`offset` is how many lines of results to leave out."""
    jobs, owner = await jobs_and_owner(request)
    file = await jobs.file(owner, file_id)
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    if file.purpose == OUTPUT:
        headers |= {"x-incomplete": str(file.expires_at is None).lower(), "x-last-line": str(file.chunks)}
    elif offset:
        raise invalid("`offset` is only for a job's results.", "offset")
    if not offset:
        headers["content-length"] = str(file.bytes)
    pieces = _as_it_is_read(jobs.content(file, offset), connection_of(request.scope))
    return Stream(pieces, media_type="application/octet-stream", headers=headers)


async def _as_it_is_read(pieces: AsyncIterator[bytes], connection: ClientConnection) -> AsyncIterator[bytes]:
    """Sending never waits, so this does. A download that fails is cut, for the client to see."""
    output = connection.output
    try:
        async for piece in pieces:
            yield piece
            stalled_at, unsent = time.monotonic() + STUCK_SECONDS, output.get_write_buffer_size()
            while unsent > UNSENT_BYTES and not output.is_closing():
                if time.monotonic() > stalled_at:
                    raise Refusal(408, "client_too_slow", "The client has stopped reading.")
                await asyncio.sleep(LOOK_AGAIN)
                if output.get_write_buffer_size() < unsent:
                    stalled_at, unsent = time.monotonic() + STUCK_SECONDS, output.get_write_buffer_size()
    except Refusal:
        output.abort()


router = Router("/v1/files", route_handlers=[upload, files, file, delete_file, content])
