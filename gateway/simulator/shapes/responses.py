"""OpenAI's Responses API."""

from gateway.simulator.dialects.plain import CREATED, event
from gateway.simulator.settings import Json
from gateway.simulator.shapes.shape import Shape
from gateway.simulator.text import Token

_STEMS = {"reasoning": "reasoning_text", "content": "output_text", "tool": "function_call_arguments"}


class Responses(Shape):
    _sequence = -1
    _index = -1
    _kind: str | None = None

    def whole(self) -> Json:
        answer = self.answer
        prompt, output = answer.job.prompt_tokens, len(answer.tokens)
        return self._response({None: "in_progress", "length": "incomplete"}.get(answer.finish, "completed")) | {
            "output": [self._item(kind, text) for kind in _STEMS if (text := answer.text(kind))],
            "incomplete_details": {"reason": "max_output_tokens"} if answer.finish == "length" else None,
            "usage": {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output},
        }

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def piece(self, piece: Token, count: int) -> bytes:
        events = b"" if piece.kind == self._kind else self._close_item() + self._open_item(piece.kind)
        return events + self._event(f"{_STEMS[piece.kind]}.delta", **self._place(), delta=piece.text)

    def closing(self) -> bytes:
        response = self.whole()
        return self._close_item() + self._event(response["status"], response=response)

    def crash(self, message: str) -> bytes:
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return self._event("failed", response=response)

    def _open_item(self, kind: str) -> bytes:
        self._index, self._kind = self._index + 1, kind
        events = self._event("output_item.added", output_index=self._index, item=self._item(kind, ""))
        if kind == "content":
            events += self._event("content_part.added", **self._place(), part=self._part(kind, ""))
        return events

    def _close_item(self) -> bytes:
        if (kind := self._kind) is None:
            return b""
        text = self.answer.text(kind)
        final = {"arguments" if kind == "tool" else "text": text}
        events = self._event(f"{_STEMS[kind]}.done", **self._place(), **final)
        if kind == "content":
            events += self._event("content_part.done", **self._place(), part=self._part(kind, text))
        return events + self._event("output_item.done", output_index=self._index, item=self._item(kind, text))

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return event({"type": f"response.{name}", "sequence_number": self._sequence, **fields}, f"response.{name}")

    def _place(self) -> Json:
        return {"item_id": f"item_{self._kind}", "output_index": self._index, "content_index": 0}

    def _part(self, kind: str, text: str) -> Json:
        return {"type": _STEMS[kind], "text": text, "annotations": []}

    def _item(self, kind: str, text: str) -> Json:
        item: Json = {"id": f"item_{kind}", "status": "completed" if text else "in_progress"}
        if kind == "tool":
            call = {"type": "function_call", "call_id": "call_0", "name": self.answer.ask.tool, "arguments": text}
            return item | call
        item["content"] = [self._part(kind, text)] if text else []
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str) -> Json:
        head = {"id": self.answer.id.replace("chatcmpl-", "resp_"), "object": "response", "created_at": CREATED}
        return head | {"model": self.answer.model, "status": status, "output": []}
