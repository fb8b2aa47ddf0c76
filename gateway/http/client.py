"""Writes one reply to a client: whole, as a stream, or as an error in the shape that its API expects."""

import asyncio
import math
import string
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from gateway.domain import Refusal
from gateway.engines.connection import MAX_REPLY_BYTES
from gateway.engines.faults import LaneRefusal
from gateway.http.asgi import Headers, Send
from gateway.http.connection import connection_of, send_part_of
from gateway.protocols.reply_id import id_of_reply, id_of_stream
from gateway.protocols.request import Request
from gateway.relay.errors import error_body
from gateway.relay.idle_timer import IdleTimer

JSON: Headers = [(b"content-type", b"application/json")]
EVENTS: Headers = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]
LOOK_EVERY_BYTES = 4096  # written, between looks at how far the client has fallen behind
NOT_WORTH_RETRYING = ("floor_unreachable", "quota_exceeded", "jobs_disabled", "store_full", "file_in_use", "job_ended")
SAFE_IN_HEADERS = string.punctuation + " "


class Client:
    """The relay's `Sink` for an HTTP client. `BufferedTransport` sees to it that `send` never waits."""

    stream_headers: Sequence[tuple[bytes, bytes]] = EVENTS

    def __init__(self, send: Send, scope: Any, ids: dict[str, str], max_buffer: int) -> None:
        self.headers = ids  # an empty value is left out
        self.request: Request | None = None  # once the request has been read
        self.needs_lane = True  # False for a request that the gateway answers itself
        self.reply_id: str | None = None  # once it has been sent; empty if the reply has none
        self._send = send
        self._send_part = send_part_of(scope)
        self._connection = connection_of(scope)
        self._max_buffer = max_buffer
        self._since_look = 0  # bytes
        self._streaming = False  # its first bytes have been written
        self._heartbeat: IdleTimer | None = None
        self._beating: asyncio.Task[None] | None = None
        self._last = b""  # goes out with the end of the reply

    def admitted(self, seconds: float) -> None:
        if self.request and self.request.bare_stream:  # a player reads no faster than it plays
            self.stream_headers, self._max_buffer = EVENTS[1:], max(self._max_buffer, MAX_REPLY_BYTES)
        elif self.request and self.request.stream and not self._heartbeat:
            self._heartbeat = IdleTimer(seconds, self._beat)

    async def write(self, data: bytes) -> None:
        if self.reply_id is None:
            self.reply_id = id_of_stream(data)
        if not self._streaming:
            self._streaming = True
            await self._start(200, [*self.stream_headers, *_encoded(self.headers)], data, more=True)
        else:
            if self._since_look > LOOK_EVERY_BYTES:
                self._refuse_if_behind()
            await self._send_part({"type": "http.response.body", "body": data, "more_body": True})
        self._since_look += len(data)
        if self._heartbeat:
            self._heartbeat.since = time.monotonic()

    async def _start(self, status: int, headers: Headers, body: bytes, more: bool) -> None:
        output = self._connection.output
        output.cork()
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            output.uncork()

    def _refuse_if_behind(self) -> None:
        self._since_look = 0
        if (unsent := self._connection.unsent_bytes) > self._max_buffer:
            message = f"The client has fallen {unsent} bytes behind, over the limit of {self._max_buffer}."
            raise Refusal(408, "client_too_slow", message)

    def end_with(self, data: bytes) -> None:
        self._last = data

    async def finish(self) -> None:
        if self.reply_id is None and self.request and self.request.max_tokens != 0:
            self.reply_id = (id_of_stream if self.request.stream else id_of_reply)(self._last)
        await self._end(self._last)

    async def _end(self, last: bytes, status: int = 200) -> None:
        self.close()
        if self._streaming:
            await self._send({"type": "http.response.body", "body": last})
            return
        streams = status == 200 and self.request and self.request.stream and not self.request.bare_stream
        kind = [] if "content-type" in self.headers else JSON
        headers = [*self.stream_headers] if streams else [*kind, (b"content-length", b"%d" % len(last))]
        await self._start(status, headers + _encoded(self.headers), last, more=False)

    async def refuse(self, refusal: Refusal, shape: type[Request]) -> None:
        refusal.message = f"{refusal.message.strip()} (request {self.headers['x-request-id']})"
        if self._streaming and self.request and self.request.bare_stream:
            return self._connection.output.close()  # without the last chunk, so that no client takes it for whole
        if self._streaming and self.request:
            return await self._end(self.request.writer.error(refusal))
        if not isinstance(refusal, LaneRefusal):
            self.headers = {name: value for name, value in self.headers.items() if name.endswith(("-id", "-route"))}
        self.headers |= retry_headers(refusal)
        if refusal.code in ("upload_timeout", "shutting_down"):
            self.headers["connection"] = "close"
        return await self._end(error_body(refusal, shape), refusal.status)

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
        if self._beating:
            self._beating.cancel()

    def _beat(self) -> None:
        self._beating = asyncio.create_task(self._write_heartbeat())

    async def _write_heartbeat(self) -> None:
        """Writes a heartbeat, unless the client is behind. It is made only now, as some APIs number their events."""
        if self.request and not self._connection.unsent_bytes:
            await self.write(self.request.writer.heartbeat())


def id_headers(request_id: str, path: str) -> dict[str, str]:
    if path.startswith("/v1/messages"):  # Anthropic's clients look under their own name
        return {"x-request-id": request_id, "request-id": request_id}
    return {"x-request-id": request_id}


def retry_headers(refusal: Refusal) -> dict[str, str]:
    if refusal.code in NOT_WORTH_RETRYING:
        return {"x-should-retry": "false"}
    if refusal.retry_after is None:
        return {}
    return {"retry-after": str(min(max(math.ceil(refusal.retry_after), 1), 60))}


def _encoded(headers: Mapping[str, str]) -> Headers:
    return [
        (name.encode(), (value if value.isascii() and value.isprintable() else quote(value, SAFE_IN_HEADERS)).encode())
        for name, value in headers.items()
        if value
    ]
