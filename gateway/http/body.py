"""Reads a request's body in bounded memory and time."""

import asyncio
import codecs
import gc
import io
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from gateway.config.models import Config
from gateway.domain import Refusal, invalid
from gateway.http.asgi import Receive
from gateway.http.shape import check_shape

T = TypeVar("T")

UPLOAD_DEADLINE_FACTOR = 30  # a body that trickles in gets this many times `timeouts.upload` in all
LARGE_BODY_BYTES = 128 * 1024  # a smaller one is parsed on the loop
GZIP_SLICE_BYTES = 4096  # which unpack to 4 MiB at most


@dataclass(slots=True)
class HeldBody:
    data: bytes = b""
    weight: int = 0  # bytes that it counts as towards `limits.max_held_bytes`


class Bodies:
    """Counts the bytes that unfinished requests hold, and keeps long work on them off the loop."""

    def __init__(self) -> None:
        self.held = 0
        # One thread: a parse takes several times its body's memory, and more would only compete with the loop.
        self._worker = ThreadPoolExecutor(1, "bodies")

    async def read(
        self, receive: Receive, headers: Mapping[str, str], config: Config, has_come: bool = False
    ) -> HeldBody:
        """The caller must `forget` what is returned."""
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
                self.held += len(piece)
                if max(received, size) > limit:
                    raise _too_large(limit)
                if self.held > max(config.limits.max_held_bytes, limit):
                    raise _no_room(config)
            if inflater and not inflater.complete:
                raise invalid("The gzip body is cut short.")
            body = buffer.getvalue().removeprefix(codecs.BOM_UTF8)  # Windows tools write one
        except TimeoutError:
            raise Refusal(408, "upload_timeout", f"The body stalled after {received} bytes.") from None
        finally:
            self.held -= size
        self.held += len(body)
        return HeldBody(body, len(body))

    async def parse(self, body: HeldBody, parser: Callable[[bytes], T], config: Config) -> T:
        """`parser` must be safe to run in a thread."""
        parts = await self._work_on(body.data, check_shape)
        body.weight += parts
        self.held += parts
        alone = self.held == body.weight
        if parts and self.held > config.limits.max_held_bytes and not alone:
            raise _no_room(config)
        return await self._work_on(body.data, parser)

    def forget(self, body: HeldBody) -> None:
        self.held -= body.weight

    async def _work_on(self, data: bytes, work: Callable[[bytes], T]) -> T:
        return work(data) if len(data) < LARGE_BODY_BYTES else await self._in_thread(_without_collector, work, data)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work, *arguments)


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(wbits=31)

    @property
    def complete(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes, room: int) -> bytes:
        """Stops one byte past `room`."""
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


def _without_collector(work: Callable[[bytes], T], data: bytes) -> T:
    """A parse makes no cycles, and looking for them among its arrays would double the time that it stalls the loop."""
    gc.disable()
    try:
        return work(data)
    finally:
        gc.enable()


def _no_room(config: Config) -> Refusal:
    message = f"Unfinished requests already hold {config.limits.max_held_bytes} bytes."
    return Refusal(429, "queue_full", message, retry_after=5)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The body is over the limit of {limit} bytes.")
