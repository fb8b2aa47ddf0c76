"""/v1/completions, and the stream of choices that chat shares with it."""

from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, Feature, Usage
from gateway.engines.chunks import NULL, Choice, Fields, read_choices, read_object, read_usage
from gateway.engines.faults import Fault, Kind
from gateway.engines.openai import Body, Engine, field
from gateway.engines.sse import DONE, frame
from gateway.relay.apis.adapter import Adapter, encode
from gateway.relay.apis.fields import Choices, Limit, read

FAILED = ("error", "abort")  # finish reasons of vLLM's that are no success


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Struct, kw_only=True):
    """Types are checked here since llama.cpp quietly ignores a wrong one, and the other engines refuse it."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    timings_per_token: bool | None = None
    n: Choices | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None  # llama.cpp's own name
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None


class _Request(Sampling):
    prompt: str | list[Any]
    suffix: str | None = None


class Completions(Adapter):
    api = Api.COMPLETIONS
    limit_fields = ("max_tokens", "max_completion_tokens", "n_predict")

    def _read(self, data: bytes) -> None:
        request = read(data, _Request)
        self.text.add_inputs(request.prompt)
        self._take_sampling(request)
        self._expected = self.choices * max(len(self.text.pieces) + len(self.text.tokens), 1)
        self.text.batch = self._expected > self.choices
        self.choices = self._expected  # each prompt takes a slot
        self.text.add(request.suffix)

    def _take_sampling(self, request: Sampling) -> None:
        options = request.stream_options or StreamOptions()
        limit = request.max_completion_tokens or request.max_tokens or request.n_predict
        self.model, self.stream = request.model, bool(request.stream)
        self.choices = self._expected = request.n or 1
        self.max_tokens = limit if limit and limit > 0 else None
        if self.choices > 1:
            self.text.needs.add(Feature.CHOICES)
        self._wants_usage = bool(options.include_usage) or not self.stream
        # The gateway asks lanes for running counts. The client gets only those that it asked for too.
        unasked = {"usage": not options.continuous_usage_stats, "timings": not request.timings_per_token}
        self._unasked = [name for name, drop in unasked.items() if drop]

    def prepare(self, engine: Engine, model: str) -> Body:
        body = super().prepare(engine, model)
        if self.stream:
            self._ask_for_stream(body)
        return body

    def _ask_for_stream(self, body: Body) -> None:
        body["stream"] = self.streamed = True
        body["stream_options"] = (field(body, "stream_options") or {}) | {"include_usage": True}

    def begin(self, streamed: bool) -> None:
        super().begin(streamed)
        self._ended: set[int | None] = set()
        self._tail: list[tuple[Fields, list[Choice]]] = []  # finish and usage events, held until success is known

    def take(self, name: bytes, data: bytes) -> bytes:
        if data == DONE:
            return b""
        event = read_object(data, name)
        choices = read_choices(event)
        token = ending = False
        for choice in choices:
            token = token or choice.has_token
            if choice.finish_reason:
                ending = self._note_finish(choice)
        self.events += token
        counted = False
        if ("usage" in event or "timings" in event) and (usage := _usage_of(event)):
            self.usage, counted = usage, True
            if token and self._expected == 1:
                self.count = usage.completion
        if ending or self.finished or (counted and not choices):
            self._tail.append((event, choices))
            return b""
        if counted:
            for key in self._unasked:
                event.pop(key, None)
        return self._forward(event, choices, token)

    def _note_finish(self, choice: Choice) -> bool:
        if choice.finish_reason in FAILED:
            raise Fault(Kind.ERROR, f"ended the answer with `{choice.finish_reason}`")
        self._ended.add(choice.index)
        self.finished = len(self._ended) >= self._expected
        return True

    def _forward(self, event: Fields, choices: list[Choice], token: bool) -> bytes:
        event["model"] = self.model
        return self._pass(frame(encode(event)), token)

    def end(self) -> bytes:
        self.finished = False  # or `_pass` would go on holding
        events: list[tuple[Fields, list[Choice]]] = []
        for event, choices in self._tail:
            if not self._wants_usage or (choices and "usage" in self._unasked and not self._tail[-1][1]):
                event.pop("usage", None)
            if choices or self._wants_usage:
                events.append((event, choices))
            elif events and "timings" in event:  # where llama.cpp would have put them
                events[-1][0]["timings"] = event["timings"]
        for event, _ in events[:-1] if "timings" in self._unasked else ():
            event.pop("timings", None)
        return b"".join(self._forward(event, choices, True) for event, choices in events) + frame(DONE)

    def _is_whole(self, fields: Fields) -> bool:
        choices = read_choices(fields)
        return bool(choices) and all(choice.finish_reason and choice.finish_reason not in FAILED for choice in choices)


def _usage_of(event: Fields) -> Usage | None:
    usage: Raw = event.get("usage", NULL)
    return read_usage(usage if usage != NULL else event.get("timings"))
