"""Reads a request's body in bounded memory and time."""

import asyncio
import codecs
import zlib
from array import array
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import accumulate

from gateway.api.asgi import Receive
from gateway.config.models import Config
from gateway.domain import Refusal, invalid

MAX_DEPTH = 128  # engines parse by recursion, and some crash before they refuse
MAX_CONTAINERS = 1_000_000  # each costs memory far beyond its two bytes
SLOWEST_UPLOAD = 30  # times `timeouts.upload`, for a body that trickles in
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHER = bytes(set(range(256)) - set(b'[{]}"'))


class Bodies:
    """Counts the bytes that unfinished requests hold."""

    def __init__(self) -> None:
        self.held = 0

    async def read(self, receive: Receive, headers: Mapping[str, str], config: Config, has_come: bool = False) -> bytes:
        """The caller must `forget` what is returned."""
        limit, seconds = config.limits.max_body_bytes, config.timeouts.upload
        if int(headers.get("content-length") or 0) > limit:
            raise _too_large(limit)
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "x-gzip"):
            raise Refusal(415, "invalid_request", "The body's content-encoding must be gzip, or absent.")
        inflater = None if encoding == "identity" else Inflater()
        pieces, received, size, more = [], 0, 0, True
        clock = asyncio.get_running_loop().time
        deadline = clock() + SLOWEST_UPLOAD * seconds
        try:
            while more:
                async with nullcontext() if has_come else asyncio.timeout_at(min(clock() + seconds, deadline)):
                    message = await receive()
                piece, more = message.get("body", b""), message.get("more_body", False)
                received += len(piece)
                pieces.append(piece := inflater.feed(piece, limit - size) if inflater else piece)
                size += len(piece)
                self.held += len(piece)
                if max(received, size) > limit:
                    raise _too_large(limit)
                if self.held > max(config.limits.max_held_bytes, limit):
                    message = f"Unfinished requests already hold {config.limits.max_held_bytes} bytes."
                    raise Refusal(429, "queue_full", message, retry_after=5)
            if inflater and not inflater.complete:
                raise invalid("The gzip body is cut short.")
            body = b"".join(pieces).removeprefix(codecs.BOM_UTF8)  # Windows tools write one
            check_nesting(body)
        except TimeoutError:
            raise Refusal(408, "upload_timeout", f"The body stalled after {received} bytes.") from None
        finally:
            self.held -= size
        self.held += len(body)
        return body

    def forget(self, body: bytes) -> None:
        self.held -= len(body)


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(wbits=31)

    @property
    def complete(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes, room: int) -> bytes:
        """Stops one byte past `room`."""
        out = bytearray()
        while data and len(out) <= room:
            if self._member.eof:  # a gzip file may be several, end to end
                self._member = zlib.decompressobj(wbits=31)
            try:
                out += self._member.decompress(data, room + 1 - len(out))
            except zlib.error:
                raise invalid("The body is not valid gzip.") from None
            data = self._member.unused_data
        return bytes(out)


def check_nesting(body: bytes) -> None:
    marks = body.translate(None, _OTHER)
    if len(marks) - marks.count(b'"') <= MAX_DEPTH:
        return
    if b'\\"' in body:
        marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _OTHER)
    marks = marks.replace(b'""', b"")  # what is left of a string is now a bracket or more between two quotes
    if marks.count(b'"') > 2 * MAX_CONTAINERS or len(steps := b"".join(marks.split(b'"')[::2])) > 2 * MAX_CONTAINERS:
        raise invalid(f"The body has over {MAX_CONTAINERS} objects and arrays.")
    if max(accumulate(array("b", steps.translate(_STEPS))), default=0) > MAX_DEPTH:
        raise invalid(f"The body nests deeper than {MAX_DEPTH} levels.")


def _too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The body is over the limit of {limit} bytes.")
