"""Writes a chat answer as that of one lane: with one id, one role, and one name for its reasoning."""

from collections.abc import Sequence

from msgspec import Raw

from gateway.domain import Usage
from gateway.protocols.chat.assembly import Assembly
from gateway.protocols.chat.surround import Surround, usage_fields
from gateway.protocols.chunks import Fields, Written, read_choices
from gateway.protocols.completions.reader import ChoiceEvent
from gateway.protocols.completions.writer import ChoiceWriter, Counts
from gateway.protocols.delta import Delta, Part
from gateway.protocols.fields import encode, field
from gateway.protocols.sse import frame

ROLE = b'"role":"assistant",'


class ChatWriter(ChoiceWriter):
    def __init__(self, model: str, wanted: Counts, choices: int, surround: Surround | None) -> None:
        super().__init__(model, wanted)
        self._one_choice = choices == 1
        self._surround = surround
        self._lead = surround.before if surround else ""  # text still to be sent, ahead of the first token
        self._stamp: Fields = {}  # the id and time that every event gets
        self._role_sent = False
        self._reasoning_field = ""

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        events = [event for delta in ending for event in _as_events(delta)]
        if total:
            for event in events:
                _replace_usage(event.fields, total)
        return super().end(events, total)

    def _event(self, event: ChoiceEvent, last: bool) -> bytes:
        fields = event.fields
        if len(self._stamp) < 2:
            self._stamp = {name: fields[name] for name in ("id", "created") if name in fields} | self._stamp
        fields |= self._stamp
        fields["model"] = self._model
        written = event.choices[0].delta if self._one_choice and event.choices else None
        if written and (written.role or event.reasoning or event.trimmed) and event.part is not Part.PROGRESS:
            self._match_earlier_events(event, written)
        return self._send(event, last)

    def _match_earlier_events(self, event: ChoiceEvent, written: Written) -> None:
        renamed = False
        if event.reasoning:
            name = "reasoning_content" if written.reasoning_content else "reasoning"
            self._reasoning_field = self._reasoning_field or name
            renamed = not getattr(written, self._reasoning_field)
        if event.trimmed or renamed:
            self._rewrite_text(event)
        if written.role:
            if self._role_sent:  # Ollama repeats it, and stream helpers would join the copies
                _drop_role(event.fields)
            self._role_sent = True

    def _rewrite_text(self, event: ChoiceEvent) -> None:
        choices = field(event.fields, "choices")
        written = choices[0]["delta"]
        if isinstance(written.get("content"), str):
            written["content"] = event.text
        if any([written.pop("reasoning_content", None), written.pop("reasoning", None)]):
            written[self._reasoning_field or "reasoning_content"] = event.reasoning
        event.fields["choices"] = Raw(encode(choices))

    def _send(self, event: ChoiceEvent, last: bool) -> bytes:
        fields, lead = event.fields, b""
        if self._lead and (event.token or last):
            choice = {"index": 0, "delta": {"content": self._lead}, "finish_reason": None}
            head = {name: value for name, value in fields.items() if name != "usage"}
            lead, self._lead = frame(encode(head | {"choices": [choice]})), ""
        if last and self._surround:
            self._surround.add_to_usage(fields)
            if event.finish:
                self._surround.add_to_finish(fields)
        return lead + frame(encode(fields))


class ChatAssembler(ChatWriter):
    """For a client that does not stream. It gets nothing until the end."""

    def __init__(self, model: str, wanted: Counts, choices: int, surround: Surround | None) -> None:
        super().__init__(model, wanted, choices, surround)
        self._assembly = Assembly()

    def start_afresh(self) -> None:
        self._assembly, self._stamp, self._reasoning_field = Assembly(), {}, ""

    def _send(self, event: ChoiceEvent, last: bool) -> bytes:
        self._assembly.add(event.fields)
        return b""

    def _done(self) -> bytes:
        reply = self._assembly.reply()
        if self._surround:
            self._surround.add_to_reply(reply)
        return encode(reply)


def _as_events(delta: Delta) -> list[ChoiceEvent]:
    """A finish of the gateway's own is put as a lane would put it."""
    if isinstance(delta, ChoiceEvent):
        return [delta]
    choice = {"index": 0, "delta": {}, "finish_reason": delta.finish}
    finish: Fields = {"object": "chat.completion.chunk", "choices": Raw(encode([choice]))}
    usage = finish | {"choices": Raw(b"[]"), "usage": Raw(encode(usage_fields(delta.usage or Usage())))}
    return [
        ChoiceEvent(Part.ENDING, finish=delta.finish, fields=finish, choices=read_choices(finish)),
        ChoiceEvent(Part.ENDING, fields=usage, choices=[]),
    ]


def _replace_usage(fields: Fields, total: Usage) -> None:
    if isinstance(usage := field(fields, "usage"), dict):
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = total.cached
        fields["usage"] = Raw(encode(usage | usage_fields(total)))


def _drop_role(fields: Fields) -> None:
    raw = bytes(fields["choices"])
    if ROLE in raw:  # as Ollama writes it on every token, where decoding would cost too much
        fields["choices"] = Raw(raw.replace(ROLE, b"", 1))
    else:
        choices = field(fields, "choices")
        del choices[0]["delta"]["role"]
        fields["choices"] = Raw(encode(choices))
