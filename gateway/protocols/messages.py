"""/v1/messages and its count_tokens: Anthropic's API."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.domain import Api, Kind, Refusal, Usage
from gateway.engines.faults import Fault
from gateway.engines.openai import field
from gateway.protocols.adapter import ERROR_TYPES, Adapter, encode
from gateway.protocols.chunks import Fields, read_object, read_usage
from gateway.protocols.fields import Conversation, Limit, read, token_limit
from gateway.protocols.sse import DONE, frame

TYPES = ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}


class _Request(Struct):
    model: str
    messages: Conversation
    system: str | list[Any] | None = None
    tools: list[Raw] | None = None
    stream: bool | None = None
    max_tokens: Limit | None = None


class Messages(Adapter):
    api = Api.MESSAGES
    limit_fields = ("max_tokens",)

    def _read(self, data: bytes) -> None:
        request = read(data, _Request)
        self.model, self.stream = request.model, bool(request.stream) and self.api is Api.MESSAGES
        self.max_tokens = token_limit(request.max_tokens)
        self.text.add_tools(request.tools)
        self.text.add(request.system)
        self.text.add_messages(request.messages)

    def begin(self, streamed: bool) -> None:
        super().begin(streamed)
        self._stop = b""  # the event with the stop reason, held until the stream has really stopped

    def take(self, name: bytes, data: bytes) -> bytes:
        if data == DONE:
            return b""
        event = read_object(data, name)
        kind = field(event, "type")
        if kind == "message_start" and bytes(event.get("message", b"")).startswith(b"{"):
            event["message"] = self._renamed(msgspec.json.decode(event["message"], type=dict[str, Raw]))
            self._count(event["message"])
            data = encode(event)
        elif kind == "message_delta":
            self._count(event)
            if isinstance(delta := field(event, "delta"), dict) and delta.get("stop_reason"):
                self._stop = frame(data, name)
                return b""
        elif kind == "message_stop":
            if not self._stop:
                raise Fault(Kind.ERROR, "stopped with no stop reason")
            self.finished = self.closed = True
            return self._pass(self._stop + frame(data, name), False)
        token = kind == "content_block_delta"
        self.events += token
        if "prompt_progress" in event and not token:
            return frame(data, name)
        return self._pass(frame(data, name), token)

    def _count(self, fields: Fields) -> None:
        if new := read_usage(fields.get("usage")):
            old = self.usage
            self.usage = Usage(new.prompt or old.prompt, new.completion, new.cached if new.prompt else old.cached)

    def _is_whole(self, fields: Fields) -> bool:
        return bool(field(fields, "stop_reason"))

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        kind = TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        # Agents shorten their history and try again only on Anthropic's own words.
        lead = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": lead + refusal.message, "code": refusal.code}}

    def error_event(self, refusal: Refusal) -> bytes:
        return frame(encode(self.error(refusal)), b"error")

    def heartbeat(self) -> bytes:
        return frame(b'{"type":"ping"}', b"ping")


class CountTokens(Messages):
    api = Api.COUNT_TOKENS

    def _is_whole(self, fields: Fields) -> bool:
        return "input_tokens" in fields

    def _renamed(self, fields: Fields) -> Fields:
        return fields
