"""Writes a stream of choices to a client."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from gateway.domain import Usage
from gateway.protocols.completions.reader import ChoiceEvent
from gateway.protocols.delta import Delta
from gateway.protocols.fields import encode, field
from gateway.protocols.sse import DONE, frame
from gateway.protocols.stream import Writer


class Counts(NamedTuple):
    """The counts that the client asked for. The gateway asks lanes for all of them."""

    usage: bool
    running_usage: bool
    running_timings: bool


class ChoiceWriter(Writer):
    def __init__(self, model: str, wanted: Counts) -> None:
        self._model = model
        self._wanted = wanted

    def write(self, delta: Delta) -> bytes:
        assert isinstance(delta, ChoiceEvent)
        fields = delta.fields
        if delta.usage:
            if not self._wanted.running_usage:
                fields.pop("usage", None)
            if not self._wanted.running_timings:
                fields.pop("timings", None)
        if delta.finish:
            fields["choices"] = Raw(encode([choice | {"finish_reason": None} for choice in field(fields, "choices")]))
        return self._event(delta, last=False)

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        events = [event for event in ending if isinstance(event, ChoiceEvent)]
        return b"".join(self._event(event, last=True) for event in self._with_wanted_counts(events)) + self._done()

    def _event(self, event: ChoiceEvent, last: bool) -> bytes:
        event.fields["model"] = self._model
        return frame(encode(event.fields))

    def _done(self) -> bytes:
        return frame(DONE)

    def _with_wanted_counts(self, ending: list[ChoiceEvent]) -> list[ChoiceEvent]:
        wanted = self._wanted
        usage_comes_apart = bool(ending) and not ending[-1].choices
        kept: list[ChoiceEvent] = []
        for event in ending:
            is_running_usage = usage_comes_apart and bool(event.choices)
            if not wanted.usage or (is_running_usage and not wanted.running_usage):
                event.fields.pop("usage", None)
            if event.choices or wanted.usage:
                kept.append(event)
            elif kept and "timings" in event.fields:  # where llama.cpp would have put them
                kept[-1].fields["timings"] = event.fields["timings"]
        if not wanted.running_timings:
            for event in kept[:-1]:
                event.fields.pop("timings", None)
        return kept
