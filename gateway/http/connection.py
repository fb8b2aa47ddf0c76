"""A client's socket. ASGI says neither when a client leaves nor how far it has fallen behind, so this does."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.http.asgi import Headers, Send

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED, MAX_UNREAD = 16, 2**20  # requests, and bytes of replies, behind which one more may be sent
PATIENCE = 60  # seconds for a request's headers, and for a client that has stopped reading
OK = b"HTTP/1.1 200 OK\r\n"
BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\n"
    b"connection: close\r\n\r\n%b"
)


class ClientConnection(HttpToolsProtocol):
    on_lost: Callable[[], object] | None = None
    _head_bytes: int | None = 0  # None while a body is being read
    _unsent = 0
    _rejected = False  # what the client still sends is thrown away

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._since = time.monotonic()
        # Writing never waits, so a slow client holds no GPU. The outlet bounds the buffer.
        transport.set_write_buffer_limits(high=2**62)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        if self._rejected:
            return
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            while data and not self.transport.is_closing():
                data = self._parse(data)
        except httptools.HttpParserError:
            self._reject("Invalid HTTP request received.")
        else:
            if self._head_bytes and self._head_bytes > MAX_HEAD_BYTES:
                self._reject(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what is yet to be parsed.

        The parser takes any offer of `Upgrade` as accepted, and skips the body. Java's client offers HTTP/2 with its
        first request. So such a request is given to a new parser, without the offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            if self._offers_upgrade():
                head = self._head_without_offer()
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own
                return head + data[stop.args[0] :]
        return b""

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _head_without_offer(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        lines = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([start, *lines, b"", b""])

    def _reject(self, message: str) -> None:
        """Answers what is not HTTP. Closing at once would reset a client that is still sending, and lose the reply."""
        self._rejected = True
        if self.transport.is_closing():
            return
        self.transport.write(BAD_REQUEST % (len(message), message.encode()))
        if self.cycle and not self.cycle.response_complete:
            self.transport.close()  # which stops the handler
        else:
            with suppress(OSError):  # the client has gone
                self.transport.write_eof()

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():
            return
        self._head_bytes = None
        super().on_headers_complete()
        self.scope["state"]["exchange"] = Exchange(self, self.cycle)
        # Since writing never waits, a client that keeps asking and never reads would fill the memory.
        if len(self.pipeline) > MAX_PIPELINED or self.transport.get_write_buffer_size() > MAX_UNREAD:
            self.pipeline.clear()
            self.transport.abort()

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        self._head_bytes = 0
        super().on_message_complete()

    def give_way(self) -> None:
        """Other clients wait for a descriptor, so this closes once it has had an answer."""
        if self.cycle:
            self.shutdown()

    def close_if_stuck(self, now: float) -> None:
        """To be called every few seconds."""
        unsent, answering = self.transport.get_write_buffer_size(), self.cycle and not self.cycle.response_complete
        if unsent != self._unsent or (not unsent and (answering or self.timeout_keep_alive_task)):
            self._unsent, self._since = unsent, now
        elif now - self._since > PATIENCE and not answering:
            self.transport.abort()


class Exchange:
    """One request on a connection.

    A stream's start and middle go straight to the socket: ASGI would cost two calls for each token, and a packet
    for the headers alone. Its end goes through ASGI, so that the server knows of it.
    """

    def __init__(self, connection: ClientConnection, cycle: RequestResponseCycle) -> None:
        self.connection = connection
        self.transport = connection.transport
        self.headers: Headers = []  # for any reply, such as those of CORS
        self.chunked = cycle.scope["http_version"] != "1.0"  # else a stream ends with its connection
        self._cycle = cycle

    @property
    def body_has_come(self) -> bool:
        return not self._cycle.more_body

    def start_stream(self, headers: Headers, first: bytes) -> None:
        self._cycle.response_started, self._cycle.chunked_encoding = True, self.chunked
        headers = [*headers, *self.headers]
        if self.chunked:
            headers.append((b"transfer-encoding", b"chunked"))
        if not self._cycle.keep_alive:
            headers.append((b"connection", b"close"))
        self.write(first, OK + b"".join([b"%b: %b\r\n" % header for header in headers]) + b"\r\n")

    def write(self, data: bytes, head: bytes = b"") -> None:
        if not self._cycle.disconnected:
            self.transport.write(b"%b%x\r\n%b\r\n" % (head, len(data), data) if self.chunked else head + data)

    def without_chunks(self, send: Send) -> Send:
        """uvicorn chunks any reply of unknown length, even for HTTP/1.0, so it is told the length of each part."""

        async def send_plainly(message: Any) -> None:
            self._cycle.chunked_encoding = False
            self._cycle.expected_content_length = len(message.get("body", b""))
            await send(message)

        return send_plainly
