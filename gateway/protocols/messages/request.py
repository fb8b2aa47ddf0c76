"""A request on Anthropic's API."""

from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, Refusal
from gateway.protocols.chat.form import ContinuedAsChat
from gateway.protocols.chat.request import Chat
from gateway.protocols.chunks import Fields
from gateway.protocols.fields import Body, Limit, encode, field, read, token_limit
from gateway.protocols.messages.as_chat import chat_body
from gateway.protocols.messages.reader import MessagesReader
from gateway.protocols.messages.writer import MessagesWriter, anthropic_error
from gateway.protocols.request import PLAIN_CONVERSION, Conversion, Prefix, Request, Source, WholeReply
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
    setting_groups = ("thinking", "output_config")

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        self.model, self.stream = asked.model, bool(asked.stream) and self.api is Api.MESSAGES
        self.max_tokens = token_limit(asked.max_tokens)
        self.text.add_tools(asked.tools, field(self.body, "tool_choice") if self.api is Api.MESSAGES else "none")
        self.text.add(asked.system)
        self.text.add_messages(asked.messages)
        self._in_messages = _settings_in(asked.messages)
        self.writer = MessagesWriter(self.model)

    def settings(self) -> Body:
        return super().settings() | self._in_messages

    def reader(self, source: Source) -> Reader:
        return MessagesReader()

    def _is_whole(self, fields: Fields) -> bool:
        return bool(field(fields, "stop_reason"))

    def _chat_body(self) -> Body:
        return chat_body(self.body)

    def continuing(self, prefix: Prefix, max_tokens: int | None, conversion: Conversion = PLAIN_CONVERSION) -> Request:
        if conversion is PLAIN_CONVERSION:
            return super().continuing(prefix, max_tokens)
        if prefix.reasoning:  # so if it asked for no thinking, the engine took no notice
            conversion = conversion._replace(passes_thinking_off=False)
        rest = Chat(encode(chat_body(self.body, conversion))).continuing(prefix, max_tokens)
        rest.native = conversion.messages_form
        return rest

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        return anthropic_error(refusal)


def _settings_in(messages: Conversation) -> Body:
    """Marks what engines may read in different ways: a system message, and a tool result that is an error."""
    found = {}
    for message in messages:
        if message.role == "system":
            found["messages.system"] = True
        elif message.role == "user" and isinstance(message.content, list):
            for block in message.content:
                if isinstance(block, dict) and block.get("is_error"):
                    found["is_error"] = True
    return found


class CountTokens(Messages):
    api = Api.COUNT_TOKENS

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        return WholeReply(encode(self._whole_fields(data)))

    def _is_whole(self, fields: Fields) -> bool:
        return "input_tokens" in fields
