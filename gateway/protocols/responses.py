"""/v1/responses, without the state that a server may keep between requests."""

import secrets
import time
from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, Refusal, invalid
from gateway.engines.faults import classify
from gateway.engines.openai import field
from gateway.protocols.adapter import Adapter, encode
from gateway.protocols.chunks import Fields, read_object, read_usage
from gateway.protocols.fields import Limit, read, token_limit
from gateway.protocols.sse import DONE, frame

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
        self.max_tokens = token_limit(request.max_output_tokens)
        self.text.add_tools(request.tools)
        self.text.add([request.instructions, request.input])
        self._sent = 0  # events
        self._announced: Fields | None = None  # the response of the first event that the client got
        self.text.messages = 1 + (len(request.input) if isinstance(request.input, list) else 1)

    def begin(self, streamed: bool) -> None:
        super().begin(streamed)
        self._items: dict[object, int] = {}  # id -> place in the output
        self._waiting: list[tuple[str, Fields]] = []  # held until the first token, or until success is known
        self._deltas = 0

    def take(self, name: bytes, data: bytes) -> bytes:
        if data == DONE:
            return b""
        event = read_object(data, name)
        kind = str(field(event, "type"))
        if kind in ("error", "response.failed"):
            raise classify(None, data)
        if bytes(event.get("response", b"")).startswith(b"{"):
            response = event["response"] = read_object(bytes(event["response"]))
            response.setdefault("output", [])
            self.usage = read_usage(response.get("usage")) or self.usage
            if kind.removeprefix("response.") in FINISHED:
                self.finished = self.closed = True
                kind = event["type"] = "response.incomplete" if self._was_cut() else kind
            self._renamed(response)
        self._place(event, kind)
        token = kind.endswith(".delta") and field(event, "delta") != ""
        self.events += token
        self._deltas += token
        self._waiting.append((kind, event))
        if self.finished or not (token or self.committed or "prompt_progress" in event):
            return b""
        self.committed = self.committed or token
        return self.end()

    def end(self) -> bytes:
        events, self._waiting = self._waiting, []
        return b"".join(self._write(kind, event) for kind, event in events)

    def _write(self, kind: str, event: Fields) -> bytes:
        """The client sees one response and one sequence, whatever lanes and heartbeats they came from."""
        if isinstance(response := event.get("response"), dict):
            if self._announced is None:
                self._announced = response
            elif kind == "response.created":
                return b""
            response["id"] = self._announced.get("id")
        event["sequence_number"] = self._sent
        self._sent += 1
        return frame(encode(event), kind.encode())

    def _was_cut(self) -> bool:
        """llama.cpp and Ollama say `completed` whatever ended the answer, so only the counts tell."""
        written = self.usage.completion or self._deltas
        if self.max_tokens and written >= self.max_tokens:
            return True
        return bool(self.context and (self.usage.prompt or 0) + written >= self.context)

    def _renamed(self, fields: Fields) -> Fields:
        if field(fields, "status") == "completed" and self._was_cut():
            fields |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if output := field(fields, "output"):
                fields["output"] = [*output[:-1], output[-1] | {"status": "incomplete"}]
        return super()._renamed(fields)

    def _place(self, event: Fields, kind: str) -> None:
        """llama.cpp leaves out the indices, without which the SDKs' stream helpers fail."""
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
        """The SDKs raise on an `error` object. Codex skips that event, and reads `response.failed`."""
        error = self.error(refusal)
        failure = {"status": "failed", "error": {"code": refusal.code, "message": refusal.message}}
        events = self._write("error", error["error"] | error | {"type": "error"})
        failed = {"type": "response.failed", "response": self._response() | failure}
        return events + self._write("response.failed", failed | error)

    def heartbeat(self) -> bytes:
        """A real event, since a comment does not reset Codex's idle timer."""
        kind = "response.in_progress" if self._announced else "response.created"
        return self._write(kind, {"type": kind, "response": self._response()})

    def _response(self) -> Fields:
        made = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        return (self._announced or made) | {"model": self.model, "status": "in_progress", "output": []}
