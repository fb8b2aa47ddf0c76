"""A request for choices of text."""

from msgspec import Struct

from gateway.domain import Api, Feature
from gateway.protocols.chunks import Fields, read_choices
from gateway.protocols.completions.reader import FAILED, ChoiceReader
from gateway.protocols.completions.writer import ChoiceWriter, Counts
from gateway.protocols.fields import Body, Choices, Inputs, Limit, field, read, token_limit
from gateway.protocols.request import Request, Source
from gateway.protocols.stream import Reader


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

    @property
    def counts(self) -> Counts:
        options = self.stream_options or StreamOptions()
        return Counts(
            usage=bool(options.include_usage) or not self.stream,
            running_usage=bool(options.continuous_usage_stats),
            running_timings=bool(self.timings_per_token),
        )


class _Asked(Sampling):
    prompt: Inputs
    suffix: str | None = None


class Completions(Request):
    api = Api.COMPLETIONS
    limit_fields = ("max_tokens", "max_completion_tokens", "n_predict")

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        self._take_sampling(asked)
        self.text.add_inputs(asked.prompt)
        prompts = max(len(self.text.pieces) + len(self.text.tokens), 1)
        self.text.batch = prompts > 1
        self.choices *= prompts  # each prompt takes a slot
        self.text.add(asked.suffix)
        self.writer = ChoiceWriter(self.model, asked.counts)

    def _take_sampling(self, asked: Sampling) -> None:
        self.model, self.stream, self.choices = asked.model, bool(asked.stream), int(asked.n or 1)
        self.max_tokens = token_limit(asked.max_completion_tokens or asked.max_tokens or asked.n_predict)
        if self.choices > 1:
            self.text.needs.add(Feature.CHOICES)

    def for_lane(self, model: str, stream: bool) -> Body:
        body = super().for_lane(model, stream)
        if stream:
            body["stream"] = True
            body["stream_options"] = (field(body, "stream_options") or {}) | {"include_usage": True}
        return body

    def reader(self, source: Source) -> Reader:
        return ChoiceReader(self.choices)

    def _is_whole(self, fields: Fields) -> bool:
        choices = read_choices(fields)
        return bool(choices) and all(choice.finish_reason and choice.finish_reason not in FAILED for choice in choices)
