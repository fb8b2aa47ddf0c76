"""Continues the answers of other APIs as chat, the only API on which an engine shows beforehand that it would."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from gateway.domain import Refusal
from gateway.protocols.chat.request import Chat
from gateway.protocols.errors import NoChatForm
from gateway.protocols.fields import Body, encode
from gateway.protocols.request import PLAIN_CONVERSION, Conversion, Prefix, Request

Json = dict[str, Any]


class ContinuedAsChat(Request):
    def _chat_body(self) -> Body:
        """The same conversation and settings. Raises NoChatForm if any of that would be lost."""
        raise NotImplementedError

    @cached_property
    def _chat(self) -> Chat | str:
        """The request as chat, or why it has no such form. Most requests are never asked."""
        try:
            return Chat(encode(self._chat_body()))
        except NoChatForm as part:
            return f"chat has no form for {part}"
        except (AttributeError, LookupError, TypeError, Refusal):  # parts that only pass through are unchecked
            return "chat has no form for a malformed part of the request"

    @property
    def may_be_continued(self) -> bool:
        return True  # finding out would copy the whole body

    def why_not_continued(self) -> str | None:
        return self._chat if isinstance(self._chat, str) else self._chat.why_not_continued()

    def continuing(self, prefix: Prefix, max_tokens: int | None, conversion: Conversion = PLAIN_CONVERSION) -> Request:
        assert isinstance(self._chat, Chat)
        return self._chat.continuing(prefix, max_tokens)


def other_fields(body: Body, known: Collection[str]) -> Body:
    """Sampling has the same names on every API, and so have an engine's own fields."""
    return {name: value for name, value in body.items() if name not in known}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Json]) -> str | list[Json]:
    if not parts:
        return ""
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def reasoning_fields(reasoning: str) -> Json:
    """Each engine reads one of the two."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, parts: list[Json], separator: str = "") -> Json:
    if any(part["type"] != "text" for part in parts):
        raise NoChatForm("a tool result that is not text")
    return {"role": "tool", "tool_call_id": call_id, "content": separator.join(part["text"] for part in parts)}
