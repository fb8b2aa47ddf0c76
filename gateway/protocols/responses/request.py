"""A request for a response."""

from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, invalid
from gateway.protocols.chat.form import ContinuedAsChat
from gateway.protocols.chunks import Fields
from gateway.protocols.fields import Body, Limit, encode, field, read, token_limit
from gateway.protocols.request import Source, WholeReply, usage_in
from gateway.protocols.responses.as_chat import chat_body
from gateway.protocols.responses.reader import FINISHED, ResponsesReader, mark_incomplete, was_cut
from gateway.protocols.responses.writer import ResponsesWriter
from gateway.protocols.stream import Reader

STATEFUL = ("previous_response_id", "conversation", "background")


class _Asked(Struct):
    model: str
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Raw] | None = None
    stream: bool | None = None
    max_output_tokens: Limit | None = None


class Responses(ContinuedAsChat):
    api = Api.RESPONSES
    limit_fields = ("max_output_tokens",)
    setting_groups = ("reasoning", "text")

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        for name in STATEFUL:
            if field(self.body, name):  # Ollama would ignore it, and answer without the conversation
                raise invalid(f"`{name}` is not supported: lanes share no state. Send the whole conversation.", name)
        self.model, self.stream = asked.model, bool(asked.stream)
        self.max_tokens = token_limit(asked.max_output_tokens)
        self.text.add_tools(asked.tools, field(self.body, "tool_choice"))
        self.text.add(asked.instructions)
        self.text.add_items(asked.input if isinstance(asked.input, list) else [asked.input])
        self.text.messages = 1 + (len(asked.input) if isinstance(asked.input, list) else 1)
        self.writer = ResponsesWriter(self.model)

    def reader(self, source: Source) -> Reader:
        return ResponsesReader(source)

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        response = self._whole_fields(data)
        usage = usage_in(response)
        if was_cut(usage, source):
            mark_incomplete(response)
        return WholeReply(encode(response | {"model": self.model}), usage)

    def _is_whole(self, fields: Fields) -> bool:
        return field(fields, "status") in FINISHED

    def _chat_body(self) -> Body:
        return chat_body(self.body)
