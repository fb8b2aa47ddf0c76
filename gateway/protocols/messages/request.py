"""A request on Anthropic's API."""

from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, Refusal
from gateway.protocols.chat.form import ContinuedAsChat
from gateway.protocols.chunks import Fields
from gateway.protocols.fields import Body, Limit, encode, field, read, token_limit
from gateway.protocols.messages.as_chat import chat_body
from gateway.protocols.messages.reader import MessagesReader
from gateway.protocols.messages.writer import MessagesWriter, anthropic_error
from gateway.protocols.request import Source, WholeReply
from gateway.protocols.stream import Reader
from gateway.protocols.text import Conversation


class _Asked(Struct):
    model: str
    messages: Conversation
    system: str | list[Any] | None = None
    tools: list[Raw] | None = None
    stream: bool | None = None
    max_tokens: Limit | None = None


class Messages(ContinuedAsChat):
    api = Api.MESSAGES
    limit_fields = ("max_tokens",)

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        self.model, self.stream = asked.model, bool(asked.stream) and self.api is Api.MESSAGES
        self.max_tokens = token_limit(asked.max_tokens)
        self.text.add_tools(asked.tools)
        self.text.add(asked.system)
        self.text.add_messages(asked.messages)
        self.writer = MessagesWriter(self.model)

    def reader(self, source: Source) -> Reader:
        return MessagesReader()

    def _is_whole(self, fields: Fields) -> bool:
        return bool(field(fields, "stop_reason"))

    def _chat_body(self) -> Body:
        return chat_body(self.body)

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        return anthropic_error(refusal)


class CountTokens(Messages):
    api = Api.COUNT_TOKENS

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        return WholeReply(encode(self._whole_fields(data)))

    def _is_whole(self, fields: Fields) -> bool:
        return "input_tokens" in fields
