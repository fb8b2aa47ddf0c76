"""A client's connection: uvicorn's HTTP protocol, with the limits for which uvicorn has no setting.

uvicorn parses each request and writes its reply. This only decides which bytes it is given, and when, so that:

- a head, a pipeline and a silence are all bounded;
- a handler hears at once that its client has left, even behind a pipelined request;
- an offer of `Upgrade` is ignored. httptools would skip the request's body, and Java's client makes one by default.

It overrides only the methods of `asyncio.Protocol` and httptools' callbacks, and reads none of uvicorn's fields.
"""

import asyncio
import re
import time
import weakref
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.http.asgi import App, Receive, Send
from gateway.http.transport import SLICE_BYTES, BufferedTransport

MAX_HEAD_BYTES = 64 * 1024  # and of a chunked body's trailers
MAX_PIPELINED_REQUESTS = 16
MAX_PIPELINED_BYTES = 64 * 1024  # after which further requests wait in the kernel
MAX_UNREAD_BYTES = 2**20  # of replies, behind which no further request may be sent
IDLE_SECONDS = 75  # longer than the 60 for which proxies reuse a connection
STUCK_SECONDS = 60  # for a request's head, a refused request's rest, and a client that has stopped reading
BLANK_LINE = b"\r\n\r\n"  # ends a head, and a chunked body
UPGRADE, NO_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE), b"\r\nx-offer:"
HEAD_TOO_LARGE = b"The request's headers are over %d bytes." % MAX_HEAD_BYTES


def protocol_factory(app: App, open_connections: set["ClientConnection"]) -> Callable[[], "ClientConnection"]:
    """Returns a maker of connections that serve `app`. Each is in `open_connections` for as long as it is open."""
    config = uvicorn.Config(
        _on_connection(app), ws="none", lifespan="off", interface="asgi3", proxy_headers=False,
        log_config=None, access_log=False, log_level="error", timeout_keep_alive=IDLE_SECONDS,
    )  # fmt: skip
    server = uvicorn.Server(config)  # never run, since `listener.Acceptor` does its accepting
    return lambda: ClientConnection(server, open_connections)


class ClientConnection(HttpToolsProtocol):
    output: BufferedTransport

    def __init__(self, server: uvicorn.Server, open_connections: set["ClientConnection"]) -> None:
        # The last becomes the `state` of each scope. It is weak, or each connection would wait for the collector.
        super().__init__(server.config, server.server_state, {"connection": weakref.proxy(self)})
        self.on_lost: Callable[[], object] | None = None
        self.closes_after_reply = False
        self._open_connections = open_connections
        self._received = bytearray()  # and not yet given to uvicorn
        self._in_body = False
        self._content_length = 0  # of the head that is being read
        self._body_left = 0  # bytes; 0 in a head, and in a body that is chunked
        self._head_bytes = 0  # given to uvicorn since it last found the end of a head or a part of a body
        self._answering = False
        self._has_asked = False
        self._answers_in_a_row = 0  # since the client last sent anything
        self._last_progress = time.monotonic()
        self._unsent_at_last_look = 0

    @property
    def body_has_come(self) -> bool:
        """Whether all of the request that is being answered has been received."""
        return not self._in_body

    @property
    def unsent_bytes(self) -> int:
        return self.output.get_write_buffer_size()

    # What asyncio calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.set_write_buffer_limits(SLICE_BYTES)
        self.output = BufferedTransport(transport)
        self._open_connections.add(self)
        super().connection_made(self.output)

    def data_received(self, data: bytes) -> None:
        if self.output.is_closing():
            return
        if (self._answering and self._in_body) or self._is_idle():
            self._last_progress = time.monotonic()
        self._received += data
        self._answers_in_a_row = 0
        self._feed()

    def eof_received(self) -> None:
        self.output.hand_over_all()  # the socket closes next, and a client that has only stopped sending still reads

    def pause_writing(self) -> None:
        self.output.socket_is_full = True

    def resume_writing(self) -> None:
        self.output.socket_is_full = False
        self.output.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        super().connection_lost(None)  # given an error, uvicorn would leave its timer running
        self._tell_lost()

    # What httptools calls.

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # a trailer, which must not pass for a header
            return
        if name.lower() == b"content-length":
            self._content_length = int(value)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_body = self._answering = self._has_asked = True
        self._body_left, self._content_length = self._content_length, 0
        self._head_bytes, self._last_progress = 0, time.monotonic()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_left = 0, max(self._body_left - len(body), 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = self.output.request_is_arriving = False
        self._head_bytes = 0
        super().on_message_complete()

    # What the app and the server call.

    def request_ended(self) -> None:
        """Goes on to the next request, if one has been pipelined."""
        self._answering = False
        self._last_progress = time.monotonic()
        self._answers_in_a_row += 1
        if self.closes_after_reply or (self._received and self._answers_in_a_row > MAX_PIPELINED_REQUESTS):
            self.output.close()
        self.output.resume_reading()
        self._feed()

    def close_after_reply(self) -> None:
        """Closes now if it is between requests. A new connection is still given one answer."""
        if self._has_asked:
            self.closes_after_reply = True
            if not self._answering:
                self.output.close()

    def close_if_stuck(self, now: float) -> None:
        """Drops a client that has long neither sent nor read anything of use. To be called every few seconds."""
        unsent = self.unsent_bytes
        if unsent != self._unsent_at_last_look:
            self._last_progress, self._unsent_at_last_look = now, unsent
        elif not self._answering and now - self._last_progress > (IDLE_SECONDS if self._is_idle() else STUCK_SECONDS):
            self.output.abort()

    def close_if_silent(self, since: float) -> None:
        """Drops a client that is owed nothing, and has sent neither a whole head nor any of a body since that time."""
        if self._last_progress < since and (self._in_body or not self._answering) and not self.unsent_bytes:
            self.output.abort()

    def _tell_lost(self) -> None:
        on_lost, self.on_lost = self.on_lost, None
        if on_lost:
            on_lost()

    def _is_idle(self) -> bool:
        """Whether it has had an answer, has read it, and has not begun another request."""
        busy = self._answering or self.output.request_is_arriving or self._received
        return self._has_asked and not busy and not self.unsent_bytes

    def _feed(self) -> None:
        """Gives uvicorn what has been received, up to the end of the request that is being answered."""
        output = self.output
        while self._received and (self._in_body or not self._answering) and not output.is_closing():
            if not (piece := self._take_piece()):
                break
            output.request_is_arriving = True
            if not self._body_left:
                self._head_bytes += len(piece)
            if not self._in_body and self.unsent_bytes > MAX_UNREAD_BYTES:
                output.abort()  # since writing never waits, asking and never reading would fill the memory
            elif self._head_bytes > MAX_HEAD_BYTES:
                self._refuse_large_head()
            else:
                super().data_received(piece if self._in_body else UPGRADE.sub(NO_UPGRADE, piece))
        # A socket that is not read does not show that its client has left, so reading stops only for want of room.
        if output.is_closing():
            self._received.clear()
            output.resume_reading()
            self._tell_lost()
        elif len(self._received) > MAX_PIPELINED_BYTES:
            output.pause_reading()
        elif not self._in_body:  # in a body, uvicorn decides
            output.resume_reading()

    def _take_piece(self) -> bytes:
        """Takes bytes that reach no further than the end of a head or of a body."""
        received = self._received
        if self._body_left:
            size = self._body_left
        elif (end := received.find(BLANK_LINE, 0, MAX_HEAD_BYTES // 2)) >= 0:
            size = end + len(BLANK_LINE)
        else:  # what may be the start of a blank line, or of `Upgrade`, waits for its rest
            size = min(len(received), MAX_HEAD_BYTES // 2)
            if (start := received.find(b"\r", max(size - len(NO_UPGRADE), 0), size)) >= 0:
                size = start
        piece = bytes(received[:size])
        del received[:size]
        return piece

    def _refuse_large_head(self) -> None:
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n"
        self.output.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(HEAD_TOO_LARGE), HEAD_TOO_LARGE))
        self.output.close()


def _on_connection(app: App) -> App:
    """Wraps an app so that its replies suit the connection, and the connection learns when each has ended."""

    async def wrapped(scope: Any, receive: Receive, send: Send) -> None:
        connection, method = connection_of(scope), scope["method"]
        if scope["http_version"] == "1.0" and method != "HEAD":
            send = _unchunked(scope, send)

        async def send_with_close(message: Any) -> None:
            if message["type"] == "http.response.start":
                # A body that was not asked for may never come, and the next request would be taken for it.
                unasked = not connection.body_has_come and b"expect" in dict(scope["headers"])
                if unasked or connection.closes_after_reply:
                    message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        scope["state"]["send_part"] = send
        try:
            # A copy, since uvicorn goes by the original: it is what leaves the body out of a reply to HEAD.
            await app(scope | {"method": "GET" if method == "HEAD" else method}, receive, send_with_close)
        finally:
            del scope["state"]["send_part"]  # it refers back to the scope, which would then wait for the collector
            connection.request_ended()

    return wrapped


def _unchunked(scope: Any, send: Send) -> Send:
    """Returns a `send` for HTTP/1.0, for which uvicorn would chunk a stream. It has uvicorn write only the head."""
    output = connection_of(scope).output

    async def send_raw_body(message: Any) -> None:
        if message["type"] == "http.response.start":
            scope["method"] = "HEAD"
        else:
            output.write(message.get("body", b""))
        await send(message)

    return send_raw_body


def send_part_of(scope: Any) -> Send:
    """The server's own `send`, for the middle of a body. All that wraps it acts only on a reply's start and end."""
    return cast(Send, scope["state"]["send_part"])


def connection_of(scope: Any) -> ClientConnection:
    return cast(ClientConnection, scope["state"]["connection"])
