"""Reads a multipart form that has one file, and hands that on as it arrives."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from gateway.domain import Refusal, invalid
from gateway.http.asgi import Receive

FILE_FIELD = "file"
MAX_FIELDS = 64
MAX_FORM_OVERHEAD = 2**20  # bytes, of all that is not the file


@dataclass
class Form:
    filename: str = ""
    fields: dict[str, str] = field(default_factory=dict)


async def read_form(
    receive: Receive, headers: Mapping[str, str], stall_seconds: float, write: Callable[[bytes], Awaitable[None]]
) -> Form:
    """Raises a Refusal. `write` gets the file, and is what bounds its size."""
    kind, options = parse_options_header(headers.get("content-type", ""))
    if kind != "multipart/form-data" or headers.get("content-encoding", "identity").lower() != "identity":
        raise invalid("Send the file as multipart/form-data, with no content-encoding.")
    filename, values, name, overhead, more = None, dict[str, bytes](), "", 0, True
    try:
        with PushMultipartParser(options.get("boundary", ""), max_segment_count=MAX_FIELDS) as parser:
            while more:
                piece, more = await _next_piece(receive, stall_seconds)
                overhead += len(piece)
                for event in parser.parse(piece) if piece and not parser.closed else ():
                    if isinstance(event, MultipartSegment):
                        name = event.name or ""
                        if name != FILE_FIELD:
                            values[name] = b""
                        elif filename is None:
                            filename = event.filename or ""
                        else:
                            raise invalid("Send one file at a time.", FILE_FIELD)
                    elif event and name == FILE_FIELD:
                        overhead -= len(event)
                        await write(bytes(event))
                    elif event:
                        values[name] += event
                if overhead > MAX_FORM_OVERHEAD:
                    raise Refusal(
                        413, "request_too_large", f"The form has over {MAX_FORM_OVERHEAD} bytes besides its file."
                    )
    except MultipartError as error:
        raise invalid(f"The form cannot be read: {error}.") from None
    if filename is None:
        raise invalid(f"The form has no `{FILE_FIELD}`.", FILE_FIELD)
    return Form(filename, {name: value.decode(errors="replace") for name, value in values.items()})


async def _next_piece(receive: Receive, seconds: float) -> tuple[bytes, bool]:
    """And whether more will come."""
    try:
        async with asyncio.timeout(seconds):
            message = await receive()
    except TimeoutError:
        raise Refusal(408, "upload_timeout", "The upload stalled.") from None
    return message.get("body", b""), message.get("more_body", False)
