"""A client's socket. ASGI says neither when a client leaves nor how far it has fallen behind, so this does."""

import asyncio
import time
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED, MAX_UNREAD = 16, 2**20  # requests, and bytes of replies, behind which one more may be sent
PATIENCE = 60  # seconds for a request's headers, and for a client that has stopped reading
HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n"
H2C = b"\r\nUpgrade: h2c\r\n"


class ClientConnection(HttpToolsProtocol):
    on_lost: Callable[[], object] | None = None
    _head_bytes: int | None = 0  # None while a body is being read
    _unsent = 0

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
        if self._head_bytes is None:
            return super().data_received(data)
        # Java's client offers HTTP/2 with its first request, and the parser would then drop the body.
        if 0 <= data.find(H2C, 0, 4096) < data.find(b"\r\n\r\n"):
            data = data.replace(H2C, b"\r\n", 1)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes and self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        return None

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self.scope["state"]["exchange"] = Exchange(self, self.cycle)
        # Since writing never waits, a client that keeps asking and never reads would fill the memory.
        if len(self.pipeline) > MAX_PIPELINED or self.transport.get_write_buffer_size() > MAX_UNREAD:
            self.pipeline.clear()
            self.transport.abort()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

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
        self._cycle = cycle

    @property
    def body_has_come(self) -> bool:
        return not self._cycle.more_body

    def start_stream(self, headers: Headers, first: bytes) -> None:
        self._cycle.response_started, self._cycle.chunked_encoding = True, True
        lines = b"".join([b"%b: %b\r\n" % header for header in (*headers, *self.headers)])
        self.write(first, HEAD + lines + (b"\r\n" if self._cycle.keep_alive else b"connection: close\r\n\r\n"))

    def write(self, data: bytes, head: bytes = b"") -> None:
        if not self._cycle.disconnected:
            self.transport.write(b"%b%x\r\n%b\r\n" % (head, len(data), data))
