"""A client's socket. ASGI says neither when a client leaves nor how far it has fallen behind, so this does."""

import asyncio
import time
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
PATIENCE = 60  # seconds for a request's headers, and for a client that has stopped reading
H2C = b"\r\nUpgrade: h2c\r\n"


class Connection(HttpToolsProtocol):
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
        self.scope["state"]["connection"] = self
        super().on_headers_complete()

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
