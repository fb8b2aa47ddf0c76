"""Reads a lane's stream of Responses events, and mends what engines get wrong in it."""

from collections.abc import Sequence

from gateway.domain import NO_USAGE, Usage
from gateway.protocols.chunks import Fields, read_object, read_usage
from gateway.protocols.delta import Delta, Part
from gateway.protocols.errors import ErrorReply
from gateway.protocols.fields import field
from gateway.protocols.request import Source
from gateway.protocols.sse import DONE
from gateway.protocols.stream import Reader, Stage

FINISHED = ("completed", "incomplete")  # the second means a token limit, and says so
TEXT = "response.output_text"
REASONING = "response.reasoning_text"
SUMMARY = "response.reasoning_summary_text"  # Ollama's name for all of the reasoning
TEXT_DELTA, REASONING_DELTAS = f"{TEXT}.delta", (f"{REASONING}.delta", f"{SUMMARY}.delta")


class ResponsesEvent(Delta, gc=False, kw_only=True):
    type: str
    fields: Fields


class ResponsesReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._usage = NO_USAGE
        self._tokens = 0  # events that held any
        self._places: dict[str, int] = {}  # an item's id -> its place in the output
        self._only_text = True

    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        if data == DONE:
            return ()
        fields = read_object(data, name)
        event = ResponsesEvent(type=str(field(fields, "type")), fields=fields)
        if event.type in ("error", "response.failed"):
            raise ErrorReply(data)
        if event.type.endswith(".delta"):
            self._take_token(event)
        elif event.type == "response.output_item.added":
            event.beyond_text = (field(fields, "item") or {}).get("type") not in ("message", "reasoning")
        if "response" in fields and bytes(fields["response"]).startswith(b"{"):
            self._take_response(event)
        if "output_index" not in fields:
            self._add_indices(event)
        self._only_text = self._only_text and not event.beyond_text
        event.part = self._part_of(event)
        event.reopens = event.part is Part.BODY
        return (event,)

    def _part_of(self, event: ResponsesEvent) -> Part:
        # An item of text stays open for now, so that another lane could go on in it.
        if self.stage is Stage.CLOSED or (self._only_text and event.type.endswith(".done")):
            return Part.ENDING
        return Part.PROGRESS if not event.token and "prompt_progress" in event.fields else Part.BODY

    def _take_token(self, event: ResponsesEvent) -> None:
        written = field(event.fields, "delta")
        event.token = written != ""
        self._tokens += event.token
        if event.type == TEXT_DELTA and isinstance(written, str):
            event.text = written
        elif event.type in REASONING_DELTAS and isinstance(written, str):
            event.reasoning = written
        else:
            event.beyond_text = True

    def _take_response(self, event: ResponsesEvent) -> None:
        response = event.fields["response"] = read_object(bytes(event.fields["response"]))
        response.setdefault("output", [])
        event.usage = self._usage = read_usage(response.get("usage")) or self._usage
        if event.type.removeprefix("response.") in FINISHED:
            self.stage = Stage.CLOSED
            if was_cut(self._usage._replace(completion=self._usage.completion or self._tokens), self._source):
                event.type = event.fields["type"] = "response.incomplete"
                mark_incomplete(response)

    def _add_indices(self, event: ResponsesEvent) -> None:
        """llama.cpp leaves them out, and the SDKs' stream helpers fail without them."""
        fields = event.fields
        if "item" not in fields and "item_id" not in fields:
            return
        item = field(fields, "item")
        name = str((item.get("id") or item.get("call_id")) if isinstance(item, dict) else field(fields, "item_id"))
        if event.type == "response.output_item.added":
            self._places[name] = len(self._places)
        fields["output_index"] = self._places.get(name, max(len(self._places) - 1, 0))
        if "content_part" in event.type or "_text." in event.type:
            fields.setdefault("content_index", 0)


def was_cut(usage: Usage, source: Source) -> bool:
    """llama.cpp and Ollama say `completed` whatever ended the answer, so only the counts tell."""
    written = usage.completion or 0
    if source.max_tokens and written >= source.max_tokens:
        return True
    return bool(source.context and (usage.prompt or 0) + written >= source.context)


def mark_incomplete(response: Fields) -> None:
    if field(response, "status") == "completed":
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if output := field(response, "output"):
            response["output"] = [*output[:-1], output[-1] | {"status": "incomplete"}]
