"""A chat request, and the one that continues its answer."""

import secrets
from copy import copy
from typing import Any

import msgspec
from msgspec import Raw

from gateway.domain import Api
from gateway.protocols.chat.surround import Surround
from gateway.protocols.chat.writer import ChatAssembler, ChatWriter
from gateway.protocols.completions.reader import ChoiceReader
from gateway.protocols.completions.request import Completions, Sampling
from gateway.protocols.fields import any_set, encode, field, read
from gateway.protocols.request import PLAIN_CONVERSION, Conversion, Prefix, Request, Source, WholeReply, usage_in
from gateway.protocols.stream import Reader
from gateway.protocols.text import Conversation

# A lane that continued under one of these would start its grammar again, in the middle of the text.
CONSTRAINTS = ("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice",
               "guided_grammar", "echo", "logprobs")  # fmt: skip


class _Asked(Sampling):
    messages: Conversation
    tools: list[Raw] | None = None
    response_format: Any = None


class Chat(Completions):
    api = Api.CHAT

    def __init__(self, data: bytes, surround: Surround | None = None) -> None:
        self.surround = surround
        super().__init__(data)

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        self._take_sampling(asked)
        self.text.add_tools(asked.tools, field(self.body, "tool_choice"))
        self.text.add_messages(asked.messages)
        self.messages = asked.messages
        self.prefilled = asked.messages[-1].role == "assistant"
        self.plain_stream = self.choices == 1
        self._format = asked.response_format
        self._counts = asked.counts
        writer = ChatWriter if self.stream else ChatAssembler
        self.writer = writer(self.model, self._counts, self.choices, self.surround)

    def reader(self, source: Source) -> Reader:
        return ChoiceReader(self.choices, None if source.unique_ids else _new_id())

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        fields = self._whole_fields(data)
        usage, text = usage_in(fields), _content_of(fields["choices"])
        fields["model"] = self.model
        if not source.unique_ids:
            fields["id"] = _new_id()
        if self.surround:
            self.surround.add_to_reply(fields)
        return WholeReply(encode(fields), usage, text)

    def why_not_continued(self) -> str | None:
        response_format = self._format.get("type") if isinstance(self._format, dict) else self._format
        if self.choices > 1:
            return "it has several choices"
        if field(self.body, "tool_choice") not in (None, "auto", "none"):
            return "it is a tool call"
        if response_format not in (None, "text") or any_set(self.body, CONSTRAINTS):
            return "its format is constrained"
        return "the request ends with an assistant message" if self.prefilled else None

    def continuing(self, prefix: Prefix, max_tokens: int | None, conversion: Conversion = PLAIN_CONVERSION) -> Request:
        rest = copy(self)
        rest.body, rest.stream, rest.max_tokens = dict(self.body), True, max_tokens
        if prefix.text or prefix.reasoning:
            message = {"role": "assistant", "content": prefix.text}
            if prefix.reasoning:
                message |= {"reasoning_content": prefix.reasoning, "reasoning": prefix.reasoning}
            earlier = msgspec.json.decode(self.body["messages"], type=list[Raw])
            rest.body["messages"] = Raw(encode([*earlier, message]))
            rest.body |= {"continue_final_message": True, "add_generation_prompt": False}
        if max_tokens is not None:
            rest.body |= {name: max_tokens for name in self.limit_fields if name in self.body or name == "max_tokens"}
        return rest

    def replay(self, reply: dict[str, Any]) -> bytes:
        """A whole reply that the gateway has made, in the form that the client asked for, with nothing added."""
        if not self.stream:
            return encode(reply)
        choice = reply["choices"][0]
        for index, call in enumerate(choice["message"].get("tool_calls") or ()):
            call["index"] = index
        head = {"id": reply.get("id"), "object": "chat.completion.chunk", "created": reply.get("created")}
        events: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
            {"choices": [], "usage": reply["usage"]},
        ]
        reader, writer = ChoiceReader(1), ChatWriter(self.model, self._counts, 1, None)
        message, *ending = (delta for event in events for delta in reader.read(b"", encode(head | event)))
        return writer.write(message) + writer.end(ending, None)


class _Message(msgspec.Struct):
    content: Any = None


class _WholeChoice(msgspec.Struct):
    message: _Message | None = None


def _content_of(choices: Raw) -> str:
    try:
        message = msgspec.json.decode(choices, type=list[_WholeChoice])[0].message
    except ValueError:  # the reply is still the client's to judge
        return ""
    return message.content if message and isinstance(message.content, str) else ""


def _new_id() -> str:
    return f"chatcmpl-{secrets.token_hex(12)}"
