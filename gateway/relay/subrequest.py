"""A question that the gateway puts to a route on a client's behalf, and whose answer it reads itself."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from gateway.protocols.chat.request import Chat
from gateway.protocols.fields import Body, encode
from gateway.protocols.request import Request
from gateway.protocols.text import Message, Text
from gateway.relay.call import Call, Sink

Serve = Callable[[Call, Request, str, Sink, str | None], Awaitable[str]]  # as Relay.serve


class SubReply(NamedTuple):
    text: str
    reply: dict[str, Any]

    @property
    def cut_short(self) -> bool:
        return bool(self.reply["choices"][0].get("finish_reason") == "length")

    def tokens(self, kind: str) -> int:
        return int((self.reply.get("usage") or {}).get(kind) or 0)


class SubRequest:
    """It is its own sink. The client hears nothing of it but heartbeats, once it has been admitted."""

    def __init__(self, on_admitted: Callable[[], None] = lambda: None) -> None:
        self.headers: dict[str, str] = {}
        self._on_admitted = on_admitted
        self._reply = b""

    def admitted(self, seconds: float) -> None:
        self._on_admitted()

    async def write(self, data: bytes) -> None:
        self._reply += data

    def end_with(self, data: bytes) -> None:
        self._reply += data

    async def ask(self, serve: Serve, call: Call, route: str, body: Body, part: str | None) -> SubReply:
        whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        await serve(call, Chat(encode(whole)), route, self, part)
        reply = msgspec.json.decode(self._reply)
        content = (reply["choices"][0].get("message") or {}).get("content")
        return SubReply(content if isinstance(content, str) else "", reply)


def text_of(message: Message | None) -> str:
    text = Text()
    text.add(message and message.content)
    return "\n".join(text.pieces)
