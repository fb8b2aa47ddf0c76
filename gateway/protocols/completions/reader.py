"""Reads a lane's stream of choices, for chat and for completions."""

from collections.abc import Sequence

from msgspec import Raw

from gateway.protocols.chunks import NULL, Choice, Fields, Written, read_choices, read_object, read_usage
from gateway.protocols.delta import Delta, Part
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import encode
from gateway.protocols.sse import DONE
from gateway.protocols.stream import Reader, Stage

FAILED = ("error", "abort")  # finish reasons of vLLM's that are no success
BANNER_RULE = "━━━━━"  # llama-swap writes its news of a load between two of these


class ChoiceEvent(Delta, gc=False, kw_only=True):
    fields: Fields
    choices: list[Choice]


class ChoiceReader(Reader):
    def __init__(self, choices: int, own_id: str | None = None) -> None:
        """`own_id` replaces the id that the lane gives."""
        super().__init__()
        self._expected = choices
        self._own_id = own_id
        self._ended: dict[int | None, str] = {}  # choice -> finish reason
        self._withdrawn: dict[int | None, ChoiceEvent] = {}  # choice -> the finish that it went on after
        self._banner_rules = 0
        self._has_written = False
        self._in_one_answer = False  # the only choice has begun, and has not ended

    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        if data == DONE:
            return self._close()
        fields = read_object(data, name)
        event = ChoiceEvent(fields=fields, choices=read_choices(fields))
        if not self._has_written and self._is_banner(event):
            return (Delta(Part.LOADING),)
        if self._own_id:
            fields["id"] = self._own_id
        if self._in_one_answer and (text := _text_alone(event.choices)):  # nearly every event
            event.token, event.text = True, text
        else:
            for choice in event.choices:
                self._read_choice(event, choice)
            self._in_one_answer = self._expected == 1 and self._has_written and not self._ended
        if "usage" in fields or "timings" in fields:
            usage = fields.get("usage", NULL)
            event.usage = read_usage(usage if usage != NULL else fields.get("timings"))
            if event.usage and event.token and self._expected == 1:
                event.count = event.usage.completion
        if self._ended or event.reopens:
            self.stage = self._stage_after(event)
        if not event.token or self._ended:
            event.part = self._part_of(event)
        return (event,)

    def _read_choice(self, event: ChoiceEvent, choice: Choice) -> None:
        event.choice = choice.index
        if choice.has_token:
            event.token = self._has_written = True
            if choice.delta and self._expected == 1:
                _take_written(event, choice.delta)
            if choice.index in self._ended:  # some proxies send a finish reason after each tool call
                self._withdrawn[choice.index] = _bare_finish(event, choice, self._ended.pop(choice.index))
                event.reopens = True
        if choice.finish_reason:
            if choice.finish_reason in FAILED:
                raise BadReply(f"ended the answer with `{choice.finish_reason}`")
            event.finish = self._ended[choice.index] = choice.finish_reason

    def _stage_after(self, event: ChoiceEvent) -> Stage:
        if len(self._ended) < self._expected:
            return Stage.WRITING
        has_final_usage = event.fields.get("usage", NULL) != NULL
        more_calls_may_come = "tool_calls" in self._ended.values() and not has_final_usage
        stage = Stage.MAY_GO_ON if more_calls_may_come else Stage.FINISHED
        return stage if event.reopens else max(stage, self.stage)

    def _part_of(self, event: ChoiceEvent) -> Part:
        if event.finish or self.stage > Stage.WRITING or (event.usage and not event.choices):
            return Part.ENDING
        return Part.PROGRESS if "prompt_progress" in event.fields and not event.token else Part.BODY

    def _close(self) -> Sequence[Delta]:
        """A choice that went on after its finish reason, and was given no other, gets that one back."""
        restored = [finish for index, finish in self._withdrawn.items() if index not in self._ended]
        self._in_one_answer = False
        self._ended |= {finish.choice: str(finish.finish) for finish in restored}
        if len(self._ended) >= self._expected:
            self.stage = Stage.CLOSED
        return restored

    def _is_banner(self, event: ChoiceEvent) -> bool:
        """The banner is made-up reasoning, in events that have no id."""
        written = event.choices[0].delta if event.choices and "id" not in event.fields else None
        if written is None or (text := written.reasoning_content) is None:
            return False
        if text.startswith(BANNER_RULE):
            self._banner_rules += 1
            return True
        return self._banner_rules == 1 or (self._banner_rules == 2 and text.isspace())


def _text_alone(choices: list[Choice]) -> str:
    """Empty unless the event has text, and nothing else that needs reading."""
    text = choices and choices[0].delta and choices[0].delta.content
    return text if isinstance(text, str) and choices == [Choice(delta=Written(text))] else ""


def _take_written(event: ChoiceEvent, written: Written) -> None:
    event.reasoning = written.reasoning_content or written.reasoning or ""
    if isinstance(written.content, str):
        event.text = written.content
    elif written.content:
        event.beyond_text = True
    if written.beyond_text:
        event.beyond_text, event.calls = True, written.tool_calls or ()


def _bare_finish(like: ChoiceEvent, choice: Choice, reason: str) -> ChoiceEvent:
    nothing: Fields = {"delta": {}} if choice.delta else {"text": ""}
    fields: Fields = {name: like.fields[name] for name in ("id", "object", "created") if name in like.fields}
    fields["choices"] = Raw(encode([{"index": choice.index, **nothing, "finish_reason": reason}]))
    return ChoiceEvent(Part.ENDING, finish=reason, choice=choice.index, fields=fields, choices=read_choices(fields))
