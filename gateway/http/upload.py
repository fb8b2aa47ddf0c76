"""Gets a reply to a client that is still sending its request.

Closing a socket with unread bytes resets it, and the client then sees a broken pipe in place of the refusal. So the
reply is sent whole, and the exchange is kept open while the rest of the body is read and thrown away.
"""

import asyncio
from contextlib import suppress
from typing import Any

from gateway.http.asgi import Receive, Send

MAX_SILENCE_SECONDS = 5
MAX_DISCARD_SECONDS = 60


class Upload:
    """Stands between a handler and the server, for a request whose body is still on its way."""

    def __init__(self, receive: Receive, send: Send, expects_continue: bool) -> None:
        """`expects_continue`: the client sends its body only once it is asked for (`Expect: 100-continue`)."""
        self._receive = receive
        self._send = send
        self._expects_continue = expects_continue
        self._more_to_come = True
        self._answered_early = False

    async def receive(self) -> Any:
        self._expects_continue = False
        message = await self._receive()
        self._more_to_come = message.get("more_body", False)
        return message

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            if self._expects_continue:  # the body may never come, and the next request would be taken for it
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
        elif self._more_to_come and not message.get("more_body"):
            self._answered_early = message["more_body"] = True
        await self._send(message)

    async def finish(self) -> None:
        """To be called once the handler has returned."""
        if not self._answered_early:
            return
        with suppress(TimeoutError, asyncio.CancelledError):  # the latter when the server stops
            async with asyncio.timeout(MAX_DISCARD_SECONDS):
                while self._more_to_come:
                    async with asyncio.timeout(MAX_SILENCE_SECONDS):
                        await self.receive()
        await self._send({"type": "http.response.body"})
