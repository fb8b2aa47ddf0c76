"""One item of a response's output, as far as the client has had it, and the events that take it further."""

import secrets
from typing import Any

from gateway.protocols.chunks import Fields
from gateway.protocols.fields import field
from gateway.protocols.pieces import Block, Piece
from gateway.protocols.responses.reader import REASONING, SUMMARY, TEXT, ResponsesEvent

ARGUMENTS = "response.function_call_arguments"
BLOCKS = {"message": Block.TEXT, "reasoning": Block.REASONING}
STEMS = {Block.TEXT: TEXT, Block.REASONING: REASONING, Block.CALL: ARGUMENTS}
PART_TYPES = {TEXT: "output_text", REASONING: "reasoning_text", SUMMARY: "summary_text"}


class Item:
    def __init__(self, index: int, fields: dict[str, Any]) -> None:
        self.fields = fields  # as it was announced and, once it is done, as it ended
        self.block = BLOCKS.get(fields.get("type", ""), Block.CALL)
        self.done = False
        self._index = index
        self._stem = STEMS[self.block]  # of the types of its text's events
        self._part_stem: str | None = None  # the same for the open part, if one was announced
        self._earlier_parts: list[dict[str, Any]] = []
        self._pieces: list[str] = []  # of the open part

    @classmethod
    def for_piece(cls, index: int, piece: Piece) -> "Item":
        name = secrets.token_hex(12)
        fields: dict[str, Any] = {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": []}
        if call := piece.begins:
            fields = {"id": f"fc_{name}", "type": "function_call", "call_id": call.id, "name": call.name}
            fields["arguments"] = ""
        elif piece.block is Block.REASONING:
            fields = {"id": f"rs_{name}", "type": "reasoning", "summary": [], "content": []}
        return cls(index, fields | {"status": "in_progress"})

    def follow(self, event: ResponsesEvent) -> None:
        """Notes a lane's own event about this item."""
        if event.token:
            self._pieces.append(event.text or event.reasoning)
            if event.reasoning:
                self._stem = event.type.removesuffix(".delta")
        elif event.type.endswith("_part.added"):
            self._part_stem = event.type.removesuffix(".added")
        elif event.type.endswith("_part.done"):
            self._earlier_parts.append(field(event.fields, "part"))
            self._part_stem, self._pieces = None, []
        elif event.type == "response.output_item.done":
            self.fields, self.done = field(event.fields, "item") or self.fields, True

    def announce(self) -> Fields:
        return {"type": "response.output_item.added", "output_index": self._index, "item": self.fields}

    def extend(self, text: str) -> list[Fields]:
        events = []
        if self.block is Block.TEXT and not self._part_stem:
            self._part_stem = "response.content_part"
            events.append(self._event(f"{self._part_stem}.added", part=self._part("")))
        self._pieces.append(text)
        return [*events, self._text_event("delta", delta=text)]

    def close(self, status: str) -> list[Fields]:
        text, events = "".join(self._pieces), []
        if self.block is Block.CALL:
            events.append(self._event(f"{ARGUMENTS}.done", name=self.fields.get("name"), arguments=text))
            content: dict[str, Any] = {"arguments": text}
        else:
            parts = list(self._earlier_parts)
            if text or self._part_stem:
                parts.append(self._part(text))
                events.append(self._text_event("done", text=text))
            if self._part_stem:
                events.append(self._event(f"{self._part_stem}.done", part=self._part(text)))
            content = {"summary" if self._stem == SUMMARY else "content": parts}
        self.fields, self.done = self.fields | content | {"status": status}, True
        return [*events, {"type": "response.output_item.done", "output_index": self._index, "item": self.fields}]

    def _part(self, text: str) -> dict[str, Any]:
        part = {"type": PART_TYPES[self._stem], "text": text}
        return {**part, "annotations": [], "logprobs": []} if self.block is Block.TEXT else part

    def _text_event(self, step: str, **fields: object) -> Fields:
        event = self._event(f"{self._stem}.{step}", **fields)
        return event | {"logprobs": []} if self.block is Block.TEXT else event

    def _event(self, kind: str, **fields: object) -> Fields:
        event = {"type": kind, "item_id": self.fields.get("id"), "output_index": self._index, **fields}
        if self.block is not Block.CALL:
            event["summary_index" if self._stem == SUMMARY else "content_index"] = len(self._earlier_parts)
        return event
