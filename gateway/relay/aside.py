"""A question that the gateway puts to a route on a client's behalf, and whose answer it reads itself."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from gateway.engines.openai import Body
from gateway.protocols.adapter import Adapter, encode
from gateway.protocols.chat import Chat
from gateway.protocols.fields import Message, Text
from gateway.relay.call import Call, Outlet

Answer = Callable[[Call, Adapter, str, Outlet, str | None], Awaitable[bytes]]


class Said(NamedTuple):
    text: str
    reply: dict[str, Any]

    @property
    def cut_short(self) -> bool:
        return bool(self.reply["choices"][0].get("finish_reason") == "length")

    def tokens(self, kind: str) -> int:
        return int((self.reply.get("usage") or {}).get(kind) or 0)


class Aside:
    """The outlet of such a question. The client hears nothing of it but heartbeats, once it has been admitted."""

    def __init__(self, on_admitted: Callable[[], None] = lambda: None) -> None:
        self.headers: dict[str, str] = {}
        self._on_admitted = on_admitted

    def admitted(self, seconds: float) -> None:
        self._on_admitted()

    def write(self, events: bytes) -> None:
        raise AssertionError("an aside is never streamed")

    async def ask(self, answer: Answer, call: Call, route: str, body: Body, part: str | None) -> Said:
        whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        reply = msgspec.json.decode(await answer(call, Chat(encode(whole)), route, self, part))
        content = (reply["choices"][0].get("message") or {}).get("content")
        return Said(content if isinstance(content, str) else "", reply)


def text_of(message: Message | None) -> str:
    text = Text()
    text.add(message and message.content)
    return "\n".join(text.pieces)
