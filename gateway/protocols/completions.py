"""/v1/completions, and the stream of choices that chat shares with it."""

from msgspec import Raw, Struct

from gateway.domain import Api, Feature, Kind, Usage
from gateway.engines.faults import Fault
from gateway.engines.openai import Body, Engine, field
from gateway.protocols.adapter import Adapter, encode
from gateway.protocols.chunks import NULL, Choice, Fields, read_choices, read_object, read_usage
from gateway.protocols.fields import Choices, Inputs, Limit, read, token_limit
from gateway.protocols.sse import DONE, frame

FAILED = ("error", "abort")  # finish reasons of vLLM's that are no success
BANNER_RULE = "━━━━━"  # llama-swap writes its news of a load between two of these


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Struct, kw_only=True):
    """What admission needs of a request. The rest is the engine's to judge."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    timings_per_token: bool | None = None
    n: Choices | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None  # llama.cpp's own name


class _Request(Sampling):
    prompt: Inputs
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
        self.choices = self._expected = int(request.n or 1)
        self.max_tokens = token_limit(limit)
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
        self._ended: dict[int | None, str] = {}  # choice -> finish reason
        self._banner_rules = 0
        self._written = False
        self._tail: list[tuple[Fields, list[Choice]]] = []  # finish and usage events, held until success is known

    def take(self, name: bytes, data: bytes) -> bytes:
        if data == DONE:
            self.closed = True
            return b""
        event = read_object(data, name)
        choices = read_choices(event)
        if not self._written and self._is_banner(event, choices):
            return b""
        token = ending = False
        earlier = b""
        for choice in choices:
            if choice.has_token:
                token = self._written = True
                if choice.index in self._ended:
                    earlier += self._reopen(choice.index)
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
            return earlier
        if counted:
            for key in self._unasked:
                event.pop(key, None)
        return earlier + self._forward(event, choices, token)

    def _is_banner(self, event: Fields, choices: list[Choice]) -> bool:
        """The banner is made-up reasoning, in events that have no id."""
        text = choices[0].delta.reasoning_content if choices and choices[0].delta and "id" not in event else None
        if text is None:
            self.loading = False
        elif text.startswith(BANNER_RULE):
            self.loading, self._banner_rules = True, self._banner_rules + 1
        else:
            self.loading = self._banner_rules == 1 or (self._banner_rules == 2 and text.isspace())
        return self.loading

    def _reopen(self, index: int | None) -> bytes:
        """Some proxies send a finish reason after each tool call. Its event goes on without it."""
        del self._ended[index]
        self.finished, tail, self._tail, out = False, self._tail, [], b""
        for event, choices in tail:
            if choices and choices[0].index == index:
                event["choices"] = Raw(encode([each | {"finish_reason": None} for each in field(event, "choices")]))
                out += self._forward(event, read_choices(event), any(choice.has_token for choice in choices))
            else:
                self._tail.append((event, choices))
        return out

    @property
    def may_go_on(self) -> bool:
        return not self.closed and "tool_calls" in self._ended.values()

    def _note_finish(self, choice: Choice) -> bool:
        if choice.finish_reason in FAILED:
            raise Fault(Kind.ERROR, f"ended the answer with `{choice.finish_reason}`")
        self._ended[choice.index] = str(choice.finish_reason)
        self.finished = len(self._ended) >= self._expected
        return True

    def _forward(self, event: Fields, choices: list[Choice], token: bool) -> bytes:
        event["model"] = self.model
        if "prompt_progress" in event:
            return frame(encode(event))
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
