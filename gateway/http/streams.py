"""Two ways to send a streamed reply for a writer that cannot wait: plain ASGI, and a shortcut past it.

Both count on an ASGI `send` that never waits, which `ClientConnection` sees to.
"""

import asyncio

from gateway.http.asgi import Headers, Send
from gateway.http.framing import as_chunk


class PlainStream:
    """Gathers what is written, for a task that sends it through ASGI. It serves HTTP/1.0, which has no chunks."""

    def __init__(self, send: Send, headers: Headers) -> None:
        self._send = send
        self._headers = headers
        self._started = False
        self._pending = b""
        self._written = asyncio.Event()
        self._sender = asyncio.create_task(self._send_in_background())

    def write(self, data: bytes) -> None:
        self._pending += data
        self._written.set()

    async def end(self, last: bytes) -> None:
        self._sender.cancel()
        self._pending += last
        await self._send_pending(more=False)

    async def _send_in_background(self) -> None:
        while True:
            await self._written.wait()
            self._written.clear()
            await self._send_pending(more=True)

    async def _send_pending(self, more: bool) -> None:
        if not self._started:
            self._started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        data, self._pending = self._pending, b""
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


class DirectStream(PlainStream):
    """Starts and ends through ASGI, and writes the chunks between them straight to the socket.

    That saves waking a task for each token. HTTP/1.1 leaves a server no other framing for a body of unknown length
    on a connection that stays open, and chunks are independent of each other, so the server need not know.
    """

    def __init__(self, send: Send, headers: Headers, transport: asyncio.WriteTransport) -> None:
        super().__init__(send, [*headers, (b"transfer-encoding", b"chunked")])
        self._transport = transport

    def write(self, data: bytes) -> None:
        if not self._started:
            self._pending += data
        elif data and not self._transport.is_closing():
            self._transport.write(as_chunk(data))

    async def _send_in_background(self) -> None:
        await self._send_pending(more=True)
