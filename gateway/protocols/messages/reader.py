"""Reads a lane's stream of Messages events."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from gateway.domain import NO_USAGE, Usage
from gateway.protocols.chunks import NULL, Fields, read_fields, read_object, read_usage
from gateway.protocols.delta import Delta, Part
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import encode, field
from gateway.protocols.sse import DONE
from gateway.protocols.stream import Reader, Stage

TEXTUAL = ("text", "thinking", "text_delta", "thinking_delta", "signature_delta")  # types of blocks and their deltas


class MessagesEvent(Delta, gc=False, kw_only=True):
    type: Any
    name: bytes
    data: bytes
    fields: Fields  # `data`, taken apart


class MessagesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._usage = NO_USAGE
        self._counts: Fields = {}  # the fields of `usage` that the prompt was last counted from
        self._has_stop_reason = False
        self._only_text = True

    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        if data == DONE:
            return ()
        fields = read_object(data, name)
        event = MessagesEvent(type=field(fields, "type"), name=name, data=data, fields=fields)
        match event.type:
            case "content_block_delta":
                event.token = True
                self._take_content(event, field(fields, "delta"))
            case "content_block_start":
                self._take_content(event, field(fields, "content_block"))
            case "message_start":
                # Its count of the output is a placeholder, which must not stand for an answer that is broken off.
                started = self._count(read_fields(fields.get("message")) or {})
                event.usage = self._usage = started._replace(completion=None)
            case "message_delta":
                event.usage = self._count(fields)
                if isinstance(change := field(fields, "delta"), dict) and change.get("stop_reason"):
                    self._has_stop_reason = True
            case "message_stop":
                if not self._has_stop_reason:
                    raise BadReply("stopped with no stop reason")
                self.stage = Stage.CLOSED
        event.part = self._part_of(event)
        event.reopens = event.part is Part.BODY
        return (event,)

    def _part_of(self, event: MessagesEvent) -> Part:
        # A block of text stays open for now, so that another lane could go on in it.
        if self._has_stop_reason or (event.type == "content_block_stop" and self._only_text):
            return Part.ENDING
        return Part.PROGRESS if not event.token and "prompt_progress" in event.fields else Part.BODY

    def _take_content(self, event: MessagesEvent, content: object) -> None:
        if isinstance(content, dict) and content.get("type") in TEXTUAL:
            event.text, event.reasoning = str(content.get("text") or ""), str(content.get("thinking") or "")
        else:
            event.beyond_text, self._only_text = True, False

    def _count(self, fields: Fields) -> Usage:
        """The prompt is counted at the start. Some engines give any of its three parts again at the end."""
        if not (new := read_usage(fields.get("usage"))):
            return self._usage
        if new.prompt and (new.prompt != self._usage.prompt or new.cached):
            given = {name: raw for name, raw in (read_fields(fields["usage"]) or {}).items() if raw != NULL}
            self._counts = given if new.prompt == self._usage.prompt else self._counts | given
            merged = read_usage(Raw(encode(self._counts))) or new
            self._usage = merged._replace(completion=self._usage.completion)
        self._usage = self._usage._replace(completion=new.completion or self._usage.completion)
        return self._usage
