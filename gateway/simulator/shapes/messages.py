"""Anthropic's Messages API."""

import json

from gateway.simulator.dialects.plain import event
from gateway.simulator.settings import Json
from gateway.simulator.shapes.shape import Shape
from gateway.simulator.text import TOOL_ARGUMENTS, Token

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "tool": ("input_json_delta", "partial_json"),
}


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)


class Messages(Shape):
    _index = -1
    _kind: str | None = None

    def whole(self) -> Json:
        answer = self.answer
        blocks = [self._block(kind, text) for kind in _DELTAS if (text := answer.text(kind))]
        return self._message(blocks, len(answer.tokens)) | self._stop()

    def opening(self) -> bytes:
        return _event("message_start", message=self._message([], 0))

    def piece(self, piece: Token, count: int) -> bytes:
        events = b""
        if piece.kind != self._kind:
            events = self._close_block()
            self._index, self._kind = self._index + 1, piece.kind
            events += _event("content_block_start", index=self._index, content_block=self._block(piece.kind, ""))
        kind, key = _DELTAS[piece.kind]
        return events + _event("content_block_delta", index=self._index, delta={"type": kind, key: piece.text})

    def closing(self) -> bytes:
        stop = _event("message_delta", delta=self._stop(), usage={"output_tokens": len(self.answer.tokens)})
        return self._close_block() + stop + _event("message_stop")

    def crash(self, message: str) -> bytes:
        return _event("error", error={"type": "api_error", "message": message})

    def _close_block(self) -> bytes:
        return _event("content_block_stop", index=self._index) if self._kind else b""

    def _stop(self) -> Json:
        return {"stop_reason": _STOP_REASONS.get(self.answer.finish or ""), "stop_sequence": None}

    def _block(self, kind: str, text: str) -> Json:
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": ""}
        if kind == "content":
            return {"type": "text", "text": text}
        arguments = json.loads(text) if text == TOOL_ARGUMENTS else {}
        return {"type": "tool_use", "id": "toolu_0", "name": self.answer.ask.tool, "input": arguments}

    def _message(self, blocks: list[Json], tokens: int) -> Json:
        answer = self.answer
        usage = {"input_tokens": answer.job.prompt_tokens, "output_tokens": tokens}
        if self.dialect.state.dialect == "llama.cpp":
            cached = answer.job.cached
            usage |= {"input_tokens": answer.job.prompt_tokens - cached, "cache_read_input_tokens": cached}
        head = {"id": answer.id, "type": "message", "role": "assistant", "model": answer.model}
        return head | {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": usage}
