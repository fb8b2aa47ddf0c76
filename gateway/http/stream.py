"""Sends a streamed reply through ASGI, for a writer that cannot wait."""

import asyncio

from gateway.http.asgi import Headers, Send


class ReplyStream:
    """Gathers what is written, for a task that sends it on the loop's next turn.

    `ClientConnection` sees to it that `send` never waits. So nothing piles up here, and `end` never cuts a send short.
    """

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
