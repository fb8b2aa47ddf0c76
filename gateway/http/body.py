"""Reads a request's body in bounded memory and time."""

import asyncio
import codecs
import io
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

from gateway.config.models import Config
from gateway.domain import Refusal, invalid
from gateway.http.asgi import Receive
from gateway.http.overload import Capacity, Claim
from gateway.protocols.json_limits import check_shape

T = TypeVar("T")

UPLOAD_DEADLINE_FACTOR = 30  # a body that trickles in gets this many times `timeouts.upload` in all
LARGE_BODY_BYTES = 128 * 1024  # a smaller one is parsed on the loop
GZIP_SLICE_BYTES = 4096  # which unpack to 4 MiB at most


class Bodies:
    """Reads and parses bodies, adds their weight to their requests' claims, and keeps long work off the loop."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        # One thread: a parse takes several times its body's memory, and more would only compete with the loop.
        self._worker = ThreadPoolExecutor(1, "bodies")

    async def read(
        self, claim: Claim, receive: Receive, headers: Mapping[str, str], config: Config, has_come: bool = False
    ) -> bytes:
        """Returns the unpacked body, or raises a Refusal. One that `has_come` already needs no timer."""
        limit, seconds = config.limits.max_body_bytes, config.timeouts.upload
        if int(headers.get("content-length") or 0) > limit:
            raise _too_large(limit)
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "x-gzip"):
            raise Refusal(415, "invalid_request", "The body's content-encoding must be gzip, or absent.")
        inflater = None if encoding == "identity" else Inflater()
        buffer = io.BytesIO()  # one growing block, since many small ones would fragment the heap
        received, size, more = 0, 0, True
        clock = asyncio.get_running_loop().time
        deadline = clock() + UPLOAD_DEADLINE_FACTOR * seconds
        try:
            while more:
                async with nullcontext() if has_come else asyncio.timeout_at(min(clock() + seconds, deadline)):
                    message = await receive()
                piece, more = message.get("body", b""), message.get("more_body", False)
                received += len(piece)
                if inflater:
                    piece = await self._in_thread(inflater.feed, piece, limit - size)
                buffer.write(piece)
                size += len(piece)
                if max(received, size) > limit:
                    raise _too_large(limit)
                self._capacity.grow(claim, len(piece))
            if inflater and not inflater.complete:
                raise invalid("The gzip body is cut short.")
            return buffer.getvalue().removeprefix(codecs.BOM_UTF8)  # Windows tools write one
        except TimeoutError:
            raise Refusal(408, "upload_timeout", f"The body stalled after {received} bytes.") from None

    async def parse(self, claim: Claim, body: bytes, parser: Callable[[bytes], T]) -> T:
        """Checks the body against the limits on JSON, and parses it. `parser` must be safe to run in a thread."""
        if parts := await self.work_on(body, check_shape):
            self._capacity.grow(claim, parts)
        return await self.work_on(body, parser)

    async def work_on(self, data: bytes, work: Callable[[bytes], T]) -> T:
        return work(data) if len(data) < LARGE_BODY_BYTES else await self._in_thread(work, data)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work, *arguments)


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(wbits=31)

    @property
    def complete(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes, room: int) -> bytes:
        """Unpacks more of a gzip body, and stops one byte past `room`."""
        pieces = []
        for start in range(0, len(data), GZIP_SLICE_BYTES):
            packed = data[start : start + GZIP_SLICE_BYTES]
            while packed and room >= 0:
                if self._member.eof:  # a gzip file may be several, end to end
                    self._member = zlib.decompressobj(wbits=31)
                try:
                    pieces.append(self._member.decompress(packed, room + 1))
                except zlib.error:
                    raise invalid("The body is not valid gzip.") from None
                room -= len(pieces[-1])
                packed = self._member.unused_data
        return b"".join(pieces)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The body is over the limit of {limit} bytes.")
