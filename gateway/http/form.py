"""Reads a multipart form that has one file, and hands that on as it arrives."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from gateway.domain import Refusal, invalid
from gateway.http.asgi import Receive

FILE_FIELD = "file"
MAX_FIELDS = 64
MAX_FORM_OVERHEAD = 2**20  # bytes, of all that is not the file


@dataclass
class Form:
    filename: str
    values: dict[str, list[str]]  # a name may be repeated

    @property
    def fields(self) -> dict[str, str]:
        return {name: values[-1] for name, values in self.values.items()}


class FormParser:
    """Each method may raise a Refusal."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != "multipart/form-data":
            raise invalid("Send the file as multipart/form-data.")
        with _refusing_bad_forms():
            self._parser = PushMultipartParser(options.get("boundary", ""), max_segment_count=MAX_FIELDS)
        self._filename: str | None = None
        self._values: dict[str, list[bytearray]] = {}
        self._name = ""  # of the field that is being read
        self._overhead = 0  # bytes

    def feed(self, piece: bytes) -> list[bytes]:
        """Returns what it holds of the file."""
        of_file = []
        with _refusing_bad_forms():
            for event in self._parser.parse(piece) if piece and not self._parser.closed else ():
                if isinstance(event, MultipartSegment):
                    self._begin(event)
                elif event and self._name == FILE_FIELD:
                    of_file.append(bytes(event))
                elif event:
                    self._values[self._name][-1] += event
        self._overhead += len(piece) - sum(map(len, of_file))
        if self._overhead > MAX_FORM_OVERHEAD:
            raise Refusal(413, "request_too_large", f"The form has over {MAX_FORM_OVERHEAD} bytes besides its file.")
        return of_file

    def close(self) -> Form:
        with _refusing_bad_forms():
            self._parser.close()
        if self._filename is None:
            raise invalid(f"The form has no `{FILE_FIELD}`.", FILE_FIELD)
        values = {name: [each.decode(errors="replace") for each in sent] for name, sent in self._values.items()}
        return Form(self._filename, values)

    def _begin(self, segment: MultipartSegment) -> None:
        self._name = segment.name or ""
        if self._name != FILE_FIELD:
            self._values.setdefault(self._name, []).append(bytearray())
        elif self._filename is None:
            self._filename = segment.filename or ""
        else:
            raise invalid("Send one file at a time.", FILE_FIELD)


@contextmanager
def _refusing_bad_forms() -> Iterator[None]:
    try:
        yield
    except MultipartError as error:
        raise invalid(f"The form cannot be read: {error}.") from None


async def read_form(
    receive: Receive, headers: Mapping[str, str], stall_seconds: float, write: Callable[[bytes], Awaitable[None]]
) -> Form:
    """Raises a Refusal. `write` gets the file, and is what bounds its size."""
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise invalid("Send the file as multipart/form-data, with no content-encoding.")
    parser, more = FormParser(headers.get("content-type", "")), True
    while more:
        piece, more = await _next_piece(receive, stall_seconds)
        for of_file in parser.feed(piece):
            await write(of_file)
    return parser.close()


async def _next_piece(receive: Receive, seconds: float) -> tuple[bytes, bool]:
    """And whether more will come."""
    try:
        async with asyncio.timeout(seconds):
            message = await receive()
    except TimeoutError:
        raise Refusal(408, "upload_timeout", "The upload stalled.") from None
    return message.get("body", b""), message.get("more_body", False)
