"""/v1/responses, without the state that a server may keep between requests."""

from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, Refusal, invalid
from gateway.engines.chunks import Fields, read_object, read_usage
from gateway.engines.faults import classify
from gateway.engines.openai import field
from gateway.engines.sse import DONE, frame
from gateway.relay.apis.adapter import Adapter, encode
from gateway.relay.apis.fields import Limit, read

FINISHED = ("completed", "incomplete")  # the second means a token limit, and says so
STATEFUL = ("previous_response_id", "conversation", "background")


class _Request(Struct):
    model: str
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Raw] | None = None
    stream: bool | None = None
    max_output_tokens: Limit | None = None


class Responses(Adapter):
    api = Api.RESPONSES
    limit_fields = ("max_output_tokens",)

    def _read(self, data: bytes) -> None:
        request = read(data, _Request)
        for name in STATEFUL:
            if field(self.body, name):  # Ollama would ignore it, and answer without the conversation
                raise invalid(f"`{name}` is not supported: lanes share no state. Send the whole conversation.", name)
        self.model, self.stream = request.model, bool(request.stream)
        self.max_tokens = max(request.max_output_tokens or 0, 0) or None
        self.text.add_tools(request.tools)
        self.text.add([request.instructions, request.input])
        self.text.messages = 1 + (len(request.input) if isinstance(request.input, list) else 1)

    def begin(self, streamed: bool) -> None:
        super().begin(streamed)
        self._sequence = -1
        self._items: dict[object, int] = {}  # id -> place in the output

    def take(self, name: bytes, data: bytes) -> bytes:
        if data == DONE:
            return b""
        event = read_object(data, name)
        kind = str(field(event, "type"))
        if kind in ("error", "response.failed"):
            raise classify(None, data)
        if bytes(event.get("response", b"")).startswith(b"{"):
            response = event["response"] = self._renamed(read_object(bytes(event["response"])))
            response.setdefault("output", [])
            self.usage = read_usage(response.get("usage")) or self.usage
            self.finished = self.finished or kind.removeprefix("response.") in FINISHED
        self._number(event, kind)
        token = kind.endswith(".delta") and field(event, "delta") != ""
        self.events += token
        return self._pass(frame(encode(event), name), token)

    def _number(self, event: Fields, kind: str) -> None:
        """llama.cpp leaves out the indices, without which the SDKs' stream helpers fail."""
        sequence = field(event, "sequence_number")
        event["sequence_number"] = self._sequence = sequence if isinstance(sequence, int) else self._sequence + 1
        if "output_index" in event or not ("item" in event or "item_id" in event):
            return
        item = field(event, "item")
        name = str((item.get("id") or item.get("call_id")) if isinstance(item, dict) else field(event, "item_id"))
        if kind == "response.output_item.added":
            self._items[name] = len(self._items)
        event["output_index"] = self._items.get(name, max(len(self._items) - 1, 0))
        if "content_part" in kind or "_text." in kind:
            event.setdefault("content_index", 0)

    def _is_whole(self, fields: Fields) -> bool:
        return field(fields, "status") in FINISHED

    def error_event(self, refusal: Refusal) -> bytes:
        # The API's own form, and the `error` object on which the SDKs raise.
        error = self.error(refusal)
        event = error["error"] | error | {"type": "error", "sequence_number": self._sequence + 1}
        return frame(encode(event), b"error")
