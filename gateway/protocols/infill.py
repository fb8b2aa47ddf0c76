"""llama.cpp's /infill, with which editors complete code between a prefix and a suffix."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gateway.domain import NO_USAGE, Api, Usage
from gateway.protocols.chunks import Fields, read_fields, read_object, read_usage
from gateway.protocols.delta import Delta, Part
from gateway.protocols.fields import Body, Limit, encode, field, read, token_limit
from gateway.protocols.request import Request, Source, WholeReply
from gateway.protocols.sse import DONE, frame
from gateway.protocols.stream import Reader, Stage, Writer


class _Extra(Struct):
    text: str
    filename: str = ""


class _Asked(Struct):
    input_prefix: str
    input_suffix: str
    input_extra: list[_Extra] = []
    prompt: str = ""
    model: str | None = None
    stream: bool | None = None
    n_predict: Limit | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n: Literal[1] | None = None
    n_cmpl: Literal[1] | None = None
    response_fields: list[str] | None = None


class _Event(Delta, gc=False, kw_only=True):
    fields: Fields


class InfillReader(Reader):
    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        if data == DONE:
            return ()
        fields = read_object(data, name)
        if _is_last(fields):
            self.stage = Stage.CLOSED
            return (_Event(Part.ENDING, usage=_usage(fields), fields=fields),)
        if "prompt_progress" in fields:
            return (_Event(Part.PROGRESS, fields=fields),)
        count = field(fields, "tokens_predicted")
        return (_Event(token=True, count=count if isinstance(count, int) else None, fields=fields),)


class InfillWriter(Writer):
    def __init__(self, model: str, wanted: list[str] | None) -> None:
        self._model, self._wanted = model, wanted

    def write(self, delta: Delta) -> bytes:
        assert isinstance(delta, _Event)
        return frame(encode(delta.fields))

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        return b"".join(frame(self.last(delta.fields)) for delta in ending if isinstance(delta, _Event))

    def last(self, fields: Fields) -> bytes:
        """The last event, or a whole reply, with the client's `response_fields`."""
        fields = fields | {"model": self._model}
        if not self._wanted:
            return encode(fields)
        return encode({path: value for path in self._wanted if (value := _at(fields, path)) is not None})


class Infill(Request):
    api = Api.INFILL
    limit_fields = ("n_predict", "max_tokens", "max_completion_tokens")
    writer: InfillWriter

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        # llama.vim always asks for slot 0. All its users would queue there, unseen by admission.
        self.body.pop("id_slot", None)

    def _read(self, data: bytes) -> None:
        asked = read(data, _Asked)
        self.model, self.stream = (asked.model or "").strip(), bool(asked.stream)
        limits = (asked.n_predict, asked.max_completion_tokens, asked.max_tokens)
        limit = next((each for each in limits if each is not None), None)
        self.max_tokens = 1 if limit == 0 else token_limit(limit)  # 0 warms the cache, and still writes a token
        extra = (piece for each in asked.input_extra for piece in (each.filename, each.text))
        self.text.add([*extra, asked.input_prefix, asked.prompt, asked.input_suffix])
        self.text.cut_to_fit = True
        self.writer = InfillWriter(self.model, asked.response_fields)

    def for_lane(self, model: str, stream: bool) -> Body:
        body = super().for_lane(model, stream)
        body.pop("response_fields", None)  # or the reply would lack its counts, and what shows that it is whole
        return body

    def reader(self, source: Source) -> Reader:
        return InfillReader()

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        fields = self._whole_fields(data)
        return WholeReply(self.writer.last(fields), _usage(fields))

    def _is_whole(self, fields: Fields) -> bool:
        return _is_last(fields)


def _is_last(fields: Fields) -> bool:
    return field(fields, "stop") is True


def _usage(fields: Fields) -> Usage:
    return read_usage(fields.get("timings")) or NO_USAGE


def _at(fields: Fields, path: str) -> object:
    """The value at a path such as `timings/prompt_n`, or None."""
    name, *rest = path.split("/")
    value = fields.get(name)
    for name in rest:
        inner = None if isinstance(value, str) else read_fields(value)
        if inner is None:
            return None
        value = inner.get(name)
    return value
