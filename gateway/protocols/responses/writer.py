"""Writes a Responses stream: one response and one sequence, whatever lanes and heartbeats they came from."""

import secrets
import time
from collections.abc import Iterable, Sequence

from gateway.domain import NO_USAGE, Refusal, Usage
from gateway.protocols.chunks import Fields
from gateway.protocols.delta import Delta, Part
from gateway.protocols.fields import encode, field
from gateway.protocols.pieces import Piece, Splitter
from gateway.protocols.responses.items import Item
from gateway.protocols.responses.reader import ResponsesEvent
from gateway.protocols.sse import frame
from gateway.protocols.stream import Writer, openai_error

CREATED = "response.created"

CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}  # by chat's finish reason


class ResponsesWriter(Writer):
    def __init__(self, model: str) -> None:
        self._model = model
        self._sent = 0  # events
        self._announced: Fields | None = None  # the response of the first event that the client got
        self._items: list[Item] = []
        self._splitter = Splitter()
        self._token_events = self._reasoning_events = 0

    def write(self, delta: Delta) -> bytes:
        self._token_events += delta.token
        if delta.reasoning:
            self._reasoning_events += 1
        if not isinstance(delta, ResponsesEvent):
            return self._frames(event for piece in self._splitter.split(delta) for event in self._events_for(piece))
        self._follow(delta)
        if delta.part is Part.PROGRESS and self._announced is None and delta.type != CREATED:
            return self.heartbeat() + self._frame(delta.type, delta.fields)  # the lane's own opening is still held
        return self._frame(delta.type, delta.fields)

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        events = b"".join(map(self.write, ending))
        finish = next((delta.finish for delta in reversed(ending) if delta.finish), None)
        return events + self._frames(self._finish(finish, total or NO_USAGE)) if finish else events

    def error(self, refusal: Refusal) -> bytes:
        """The SDKs raise on an `error` object. Codex skips that event, and reads `response.failed`."""
        error = openai_error(refusal)
        failed = self._response("failed") | {"error": {"code": refusal.code, "message": refusal.message}}
        return self._frames(
            [error["error"] | error | {"type": "error"}, {"type": "response.failed", "response": failed} | error]
        )

    def heartbeat(self) -> bytes:
        """A real event, since a comment does not reset Codex's idle timer."""
        kind = "response.in_progress" if self._announced else CREATED
        return self._frame(kind, {"type": kind, "response": self._response("in_progress")})

    def _follow(self, event: ResponsesEvent) -> None:
        """Keeps track of the items, in case another lane has to finish them."""
        items = self._items
        if event.type == "response.output_item.added":
            items.append(Item(len(items), field(event.fields, "item") or {}))
        elif event.token and items:
            items[-1].follow(event)
        elif (index := field(event.fields, "output_index")) in range(len(items)):
            items[index].follow(event)

    def _events_for(self, piece: Piece) -> list[Fields]:
        events, last = [], self._items[-1] if self._items else None
        if last is None or last.done or last.block is not piece.block or piece.begins:
            last = Item.for_piece(len(self._items), piece)
            events = [*self._close_items("completed"), last.announce()]
            self._items.append(last)
        return events + last.extend(piece.text)

    def _close_items(self, status_of_last: str) -> list[Fields]:
        """llama.cpp closes none until the end, so there may be several."""
        events = []
        for item in self._items:
            if not item.done:
                events += item.close(status_of_last if item is self._items[-1] else "completed")
        return events

    def _finish(self, finish: str, usage: Usage) -> list[Fields]:
        status = "incomplete" if finish in CUT_SHORT else "completed"
        events = self._close_items(status)
        prompt, completion = usage.prompt or 0, usage.completion or 0
        # Chat does not count reasoning apart. Its share of the events is exact where each event holds one token.
        reasoning = completion * self._reasoning_events // max(self._token_events, 1)
        response = self._response(status) | {
            "output": [item.fields for item in self._items],
            "incomplete_details": {"reason": CUT_SHORT[finish]} if finish in CUT_SHORT else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": usage.cached or 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + completion,
            },
        }
        return [*events, {"type": f"response.{status}", "response": response}]

    def _response(self, status: str) -> Fields:
        made = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        return made | (self._announced or {}) | {"status": status, "output": []}

    def _frames(self, events: Iterable[Fields]) -> bytes:
        return b"".join(self._frame(event["type"], event) for event in events)

    def _frame(self, kind: str, event: Fields) -> bytes:
        if isinstance(response := event.get("response"), dict):
            if self._announced is None:
                self._announced = response
            elif kind == CREATED:
                return b""
            response |= {"id": self._announced.get("id"), "model": self._model}
        event["sequence_number"] = self._sent
        self._sent += 1
        return frame(encode(event), kind.encode())
