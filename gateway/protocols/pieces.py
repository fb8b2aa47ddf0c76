"""Splits deltas for the APIs whose answer is a row of blocks, each of one kind."""

import secrets
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from gateway.protocols.delta import Delta
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import encode


class Block(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Call(NamedTuple):
    id: str
    name: str


class Piece(NamedTuple):
    block: Block
    text: str  # of a call, part of its arguments
    begins: Call | None = None  # on the first piece of a call


class Splitter:
    def __init__(self) -> None:
        self._index: object = None  # these two as the lane gave them, for the call that is being written
        self._id: object = None
        self._in_call = False

    def split(self, delta: Delta) -> list[Piece]:
        if delta.beyond_text and not delta.calls:
            raise BadReply("wrote something that the client's API cannot carry")
        pieces = [Piece(Block.REASONING, delta.reasoning)] if delta.reasoning else []
        if delta.text:
            pieces.append(Piece(Block.TEXT, delta.text))
        if pieces:
            self._in_call = False
        return pieces + [self._call_piece(msgspec.json.decode(call)) for call in delta.calls]

    def _call_piece(self, call: dict[str, Any]) -> Piece:
        function = call.get("function") or {}
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        # Older Ollama gives every call the index 0, or none, so a new id starts a new call.
        if self._in_call and call.get("index") == self._index and call.get("id") in (None, "", self._id):
            return Piece(Block.CALL, text)
        if not function.get("name"):
            raise BadReply("sent the pieces of its tool calls out of order")
        self._index, self._id, self._in_call = call.get("index"), call.get("id"), True
        return Piece(Block.CALL, text, Call(call.get("id") or f"call_{secrets.token_hex(12)}", function["name"]))
