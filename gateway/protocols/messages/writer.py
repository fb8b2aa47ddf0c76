"""Writes a Messages stream: a lane's own events, and after a join, events made from another API's deltas."""

from collections.abc import Sequence
from typing import Any

from gateway.domain import NO_USAGE, Refusal, Usage
from gateway.protocols.chunks import read_fields
from gateway.protocols.delta import Delta
from gateway.protocols.fields import encode, field
from gateway.protocols.messages.reader import MessagesEvent
from gateway.protocols.pieces import Block, Piece, Splitter
from gateway.protocols.sse import frame
from gateway.protocols.stream import ERROR_TYPES, Writer

TYPES = ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}
BLOCKS = {"thinking": Block.REASONING, "text": Block.TEXT}
CUT_SHORT = {"length": "max_tokens", "content_filter": "refusal"}  # by chat's finish reason
DELTAS = {  # the type of a block's deltas, and the field that holds their text
    Block.REASONING: ("thinking_delta", "thinking"),
    Block.TEXT: ("text_delta", "text"),
    Block.CALL: ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer):
    def __init__(self, model: str) -> None:
        self._model = model
        self._blocks = 0  # how many the client has been told of
        self._open: dict[int, Block] = {}  # by index; llama.cpp closes none until the end
        self._signed: set[int] = set()  # the blocks of reasoning that have a lane's signature
        self._splitter = Splitter()
        self._called = False
        self._told_of_cache_writes = False

    def write(self, delta: Delta) -> bytes:
        if isinstance(delta, MessagesEvent):
            is_text = delta.token and (delta.text or delta.reasoning)
            return frame(delta.data, delta.name) if is_text else self._pass_on(delta)
        return b"".join(map(self._write_piece, self._splitter.split(delta)))

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        events = b"".join(map(self.write, ending))
        finish = next((delta.finish for delta in reversed(ending) if delta.finish), None)
        return events + self._stop(finish, total or NO_USAGE) if finish else events

    def error(self, refusal: Refusal) -> bytes:
        return frame(encode(anthropic_error(refusal)), b"error")

    def heartbeat(self) -> bytes:
        return _event("ping")

    def _pass_on(self, event: MessagesEvent) -> bytes:
        fields = event.fields
        if event.type == "message_start" and (message := read_fields(fields.get("message"))) is not None:
            self._told_of_cache_writes = "cache_creation_input_tokens" in (read_fields(message.get("usage")) or {})
            return frame(encode(fields | {"message": message | {"model": self._model}}), event.name)
        if event.type == "content_block_start":
            self._open[self._blocks] = BLOCKS.get((field(fields, "content_block") or {}).get("type", ""), Block.CALL)
            self._blocks += 1
        elif event.token and b"signature_delta" in event.data:
            self._signed.add(field(fields, "index"))
        elif event.type == "content_block_stop":
            self._open.pop(field(fields, "index"), None)
        return frame(event.data, event.name)

    def _write_piece(self, piece: Piece) -> bytes:
        events = b""
        if piece.begins or self._open.get(self._blocks - 1) is not piece.block:
            events = self._close_blocks() + self._open_block(piece)
        kind, name = DELTAS[piece.block]
        return events + _event("content_block_delta", index=self._blocks - 1, delta={"type": kind, name: piece.text})

    def _open_block(self, piece: Piece) -> bytes:
        block: dict[str, Any] = {"type": "text", "text": ""}
        if piece.begins:
            block = {"type": "tool_use", "id": piece.begins.id, "name": piece.begins.name, "input": {}}
            self._called = True
        elif piece.block is Block.REASONING:
            block = {"type": "thinking", "thinking": "", "signature": ""}
        self._open[self._blocks] = piece.block
        self._blocks += 1
        return _event("content_block_start", index=self._blocks - 1, content_block=block)

    def _close_blocks(self) -> bytes:
        events = b""
        for index, block in self._open.items():
            # Clients send the block back, where it must have a signature.
            if block is Block.REASONING and index not in self._signed:
                events += _event("content_block_delta", index=index, delta={"type": "signature_delta", "signature": ""})
            events += _event("content_block_stop", index=index)
        self._open.clear()
        return events

    def _stop(self, finish: str, usage: Usage) -> bytes:
        reason = CUT_SHORT.get(finish) or ("tool_use" if self._called else "end_turn")
        counts = {"output_tokens": usage.completion or 0}
        if usage.prompt:
            cached = usage.cached or 0
            counts |= {"input_tokens": usage.prompt - cached, "cache_read_input_tokens": cached}
            if self._told_of_cache_writes:  # they are in `input_tokens` now, and a client sums the latest of each field
                counts["cache_creation_input_tokens"] = 0
        stop = _event("message_delta", delta={"stop_reason": reason, "stop_sequence": None}, usage=counts)
        return self._close_blocks() + stop + _event("message_stop")


def anthropic_error(refusal: Refusal) -> dict[str, Any]:
    kind = TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
    # Agents shorten their history and try again only on Anthropic's own words.
    lead = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": lead + refusal.message, "code": refusal.code}}


def _event(kind: str, **fields: object) -> bytes:
    return frame(encode({"type": kind, **fields}), kind.encode())
