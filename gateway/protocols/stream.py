"""The two ends of a streamed answer: reading a lane's, and writing the client's."""

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import Any

from gateway.domain import Refusal, Usage
from gateway.protocols.delta import Delta
from gateway.protocols.fields import encode
from gateway.protocols.sse import EventReader, frame

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Stage(IntEnum):
    """How far a lane's stream has come."""

    WRITING = auto()
    MAY_GO_ON = auto()  # the answer is whole if the stream now ends in good order
    FINISHED = auto()  # the answer is whole, even if the connection breaks
    CLOSED = auto()  # and the lane has said that nothing more will come


class Reader:
    """Reads one attempt's stream."""

    content_type = ""  # of a bare stream

    def __init__(self) -> None:
        self.stage = Stage.WRITING
        self._events = EventReader()

    def feed(self, chunk: bytes) -> Iterator[Delta]:
        """An empty chunk is the stream's end. Raises an ErrorReply or a BadReply, after all that came before it."""
        for name, data in self._events.feed(chunk) if chunk else self._events.close():
            yield from self.read(name, data)

    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        raise NotImplementedError


class Writer:
    """Writes one client's stream, however many lanes it comes from. It is given only what the client is to get."""

    def write(self, delta: Delta) -> bytes:
        """An event in mid-answer. If it has a finish reason, the lane has gone on since, and that is left out."""
        raise NotImplementedError

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        """The rest of a whole answer. `total` replaces the lane's counts, where those are not of all of it."""
        raise NotImplementedError

    def start_afresh(self) -> None:
        """Forgets what was written but never sent."""

    def error(self, refusal: Refusal) -> bytes:
        return frame(encode(openai_error(refusal)))

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    return {"error": {"message": refusal.message, "type": kind, "code": refusal.code, "param": refusal.param}}
