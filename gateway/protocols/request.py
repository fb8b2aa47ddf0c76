"""What the relay needs to know of a client's request, whatever its API."""

from contextlib import suppress
from copy import copy
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from gateway.domain import NO_USAGE, Api, Refusal, Usage
from gateway.protocols.chunks import Fields, read_object, read_usage
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import Body, encode, field, read_body
from gateway.protocols.stream import Reader, Writer, openai_error
from gateway.protocols.surrogates import without_lone_surrogates
from gateway.protocols.text import Text


class Source(NamedTuple):
    """What must be known of a lane to read its reply."""

    max_tokens: int | None = None  # the limit that it was sent, which may be under the client's
    context: int | None = None
    unique_ids: bool = True  # no two of its replies share an id
    content_type: str = ""  # of this reply
    has_length: bool = False  # so the lane had all of it before it sent any


class WholeReply(NamedTuple):
    """A reply that the lane did not stream."""

    data: bytes  # as the client is to get it
    usage: Usage = NO_USAGE
    text: str = ""  # of a chat answer
    content_type: str = ""  # if it is not JSON


class Payload(NamedTuple):
    """A request's body, as it is sent to a lane."""

    data: bytes
    content_type: str = "application/json"


class Prefix(NamedTuple):
    """The start of an answer, for a lane to carry on from."""

    text: str
    reasoning: str


class NativeForm(Protocol):
    """Of a request that was translated from one engine's own API, and goes to that engine's lanes on it."""

    @property
    def engine(self) -> str: ...

    @property
    def context(self) -> int | None:
        """Tokens of context that it has the model loaded with."""

    @property
    def essential(self) -> str:
        """The name of a field that the translation lacks, and without which the answer would have another form."""

    def request(self, translated: "Request") -> "Request": ...


class Conversion(NamedTuple):
    """How an engine reads Messages as chat. A resume converts them alike, so that its prompt is the same."""

    billing_header: Literal["kept", "blanked", "dropped"] = "kept"  # Claude Code's, at the start of the system prompt
    results_last: bool = False  # a turn's tool results come after its text
    result_separator: str = ""  # between the texts of one tool result
    passes_effort: bool = False  # as `reasoning_effort`
    passes_thinking_off: bool = True
    messages_form: NativeForm | None = None  # the engine's own API, if only that has the same defaults as Messages


PLAIN_CONVERSION = Conversion()


class Request:
    api: ClassVar[Api]
    limit_fields: ClassVar[tuple[str, ...]] = ()  # where a request gives its token limit
    setting_groups: ClassVar[tuple[str, ...]] = ()  # fields that are objects of settings

    model: str
    stream = False
    max_tokens: int | None = 0  # 0 for an API that writes nothing
    choices = 1
    prefilled = False  # the client has begun the answer itself
    # Its stream is one run of tokens. They can be counted as they come, ended at any point, and put together into the
    # reply of a client that does not stream.
    plain_stream = False
    bare_stream = False  # its stream is not in events, so it has no heartbeat, and can only fail by being broken off
    writer = Writer()
    native: NativeForm | None = None
    is_native = False  # it has been put into that form
    rest_of: "tuple[Request, Prefix] | None" = None  # the client's request, and the answer that this one goes on with

    def __init__(self, data: bytes) -> None:
        """Raises a Refusal for a request that no lane should see."""
        data = without_lone_surrogates(data)
        self.body: Body = read_body(data)
        self.text = Text()
        self._read(data)
        for name in self.body.keys() & (*self.limit_fields, "n", "seed"):
            if isinstance(number := field(self.body, name), float) and number.is_integer():
                self.body[name] = int(number)  # Ollama refuses 64.0

    def _read(self, data: bytes) -> None:
        """Sets the attributes above, and adds the prompt to `text`."""
        raise NotImplementedError

    def with_fields(self, fields: Body) -> Self:
        """The same client's request, with other settings. It keeps the `writer`, which may have begun the reply."""
        changed = copy(self)
        data = encode(self.body | fields)
        changed.body, changed.text = read_body(data), Text()
        changed._read(data)
        changed.writer = self.writer
        return changed

    def for_engine(self, engine: str) -> "Request":
        return self.native.request(self) if self.native and self.native.engine == engine else self

    @property
    def path(self) -> str:
        """On its lane."""
        return self.api.path

    def for_lane(self, model: str, stream: bool) -> Body:
        """A new body. `stream` may differ from the client's wish only for a `plain_stream`."""
        return self.body | {"model": model}

    def payload(self, body: Body) -> Payload:
        return Payload(encode(body))

    def comes_whole(self, source: Source) -> bool:
        """Whether a lane that was asked to stream has not."""
        return not self.stream and "json" in source.content_type and "ndjson" not in source.content_type

    def reader(self, source: Source) -> Reader:
        raise NotImplementedError

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        fields = self._whole_fields(data)
        return WholeReply(encode(fields | {"model": self.model}), usage_in(fields))

    def _whole_fields(self, data: bytes) -> Fields:
        fields = read_object(data)
        if not self._is_whole(fields):
            raise BadReply("sent an unfinished reply")
        return fields

    def _is_whole(self, fields: Fields) -> bool:
        raise NotImplementedError

    def settings(self) -> Body:
        """Its fields, not to be changed. Those in a group have names such as `thinking.type`."""
        if not self.setting_groups:
            return self.body
        settings = dict(self.body)
        for group in self.setting_groups:
            with suppress(Refusal):  # a malformed group stays one field
                if isinstance(members := field(settings, group), dict):
                    del settings[group]
                    settings |= {f"{group}.{name}": value for name, value in members.items()}
        return settings

    @property
    def may_be_continued(self) -> bool:
        """As far as can be told at little cost."""
        return not self.why_not_continued()

    def why_not_continued(self) -> str | None:
        """What in the request rules out `continuing`, if anything."""
        return f"{self.api.path} is not continued"

    def continuing(
        self, prefix: Prefix, max_tokens: int | None, conversion: Conversion = PLAIN_CONVERSION
    ) -> "Request":
        """The streamed request for the rest of the answer. It may be of another API, whose deltas `writer` takes."""
        raise NotImplementedError

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        """The body of an error reply."""
        return openai_error(refusal)


def usage_in(fields: Fields) -> Usage:
    return read_usage(fields.get("usage")) or NO_USAGE
