"""What the relay needs to know of a client API. An adapter lives for one request, across its attempts."""

from typing import Any, ClassVar

import msgspec

from gateway.domain import NO_USAGE, Api, Kind, Refusal
from gateway.engines.faults import Fault
from gateway.engines.openai import Body, Engine, field
from gateway.protocols.chunks import Fields, read_object, read_usage
from gateway.protocols.fields import Text, read_body, without_lone_surrogates
from gateway.protocols.sse import frame

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
encode = msgspec.json.Encoder().encode


class Adapter:
    api: ClassVar[Api]
    limit_fields: ClassVar[tuple[str, ...]] = ()  # where a request gives its token limit

    # What the client asked:
    model: str
    stream = False
    max_tokens: int | None = 0  # 0 for an API that writes nothing
    choices = 1

    context: int | None = None  # of the lane that has the request

    def __init__(self, data: bytes) -> None:
        """Raises a Refusal for a request that no lane should see."""
        data = without_lone_surrogates(data)
        self.body: Body = read_body(data)
        self.text = Text()
        self.committed = False  # the client has been sent a token
        self._read(data)
        for name in (*self.limit_fields, "n", "seed"):
            if isinstance(number := field(self.body, name), float) and number.is_integer():
                self.body[name] = int(number)  # Ollama refuses 64.0
        self.begin(streamed=False)

    def _read(self, data: bytes) -> None:
        raise NotImplementedError

    def prepare(self, engine: Engine, model: str) -> Body:
        """Starts an attempt, and returns the request for the lane."""
        self.begin(self.stream)
        return self.body | {"model": model}

    def begin(self, streamed: bool) -> None:
        self.streamed = streamed  # by the lane
        self.events = 0  # token events since the relay last took them
        self.count: int | None = None  # the lane's running count of tokens, if it gives one
        self.usage = NO_USAGE
        self.finished = False  # the lane has given this API's sign of a whole answer
        self.closed = False  # and has said that nothing more will come
        self.loading = False  # the last event was a proxy's news of a load
        self._held = b""

    def take(self, name: bytes, data: bytes) -> bytes:
        """Reads an event of the lane's, and returns what the client gets now. Raises a Fault for an error."""
        raise NotImplementedError

    @property
    def may_go_on(self) -> bool:
        """Whether more of the answer could follow its sign of an end."""
        return False

    def end(self) -> bytes:
        """The rest of a stream that has finished."""
        return self._held

    def whole(self, data: bytes) -> bytes:
        """Turns a reply that was not streamed into the client's."""
        fields = read_object(data)
        if not self._is_whole(fields):
            raise Fault(Kind.ERROR, "sent an unfinished reply")
        self.usage = read_usage(fields.get("usage")) or NO_USAGE
        return encode(self._renamed(fields))

    def _is_whole(self, fields: Fields) -> bool:
        raise NotImplementedError

    def _renamed(self, fields: Fields) -> Fields:
        fields["model"] = self.model
        return fields

    def _pass(self, event: bytes, token: bool) -> bytes:
        """Holds events back until the first token, so that a failure can be retried unseen, and from the finish on,
        so that a failure is not taken for success."""
        if self.finished or not (token or self.committed):
            self._held += event
            return b""
        if self._held:
            event, self._held = self._held + event, b""
        self.committed = True
        return event

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        kind = ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
        return {"error": {"message": refusal.message, "type": kind, "code": refusal.code, "param": refusal.param}}

    def error_event(self, refusal: Refusal) -> bytes:
        return frame(encode(self.error(refusal)))

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"
