"""The streams of /v1/audio. A client gets OpenAI's events, whichever of three forms its lane writes."""

from collections.abc import Iterator, Sequence

from gateway.domain import Usage
from gateway.protocols.chunks import Fields, read_choices, read_object, read_usage
from gateway.protocols.completions.reader import FAILED
from gateway.protocols.delta import Delta, Part
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import encode, field
from gateway.protocols.sse import DONE, frame
from gateway.protocols.stream import Reader, Stage, Writer

TEXT_DELTA, TEXT_DONE = "transcript.text.delta", "transcript.text.done"
AUDIO_DELTA, AUDIO_DONE = "speech.audio.delta", "speech.audio.done"


class SpeechEvent(Delta, gc=False, kw_only=True):
    data: bytes  # as the client is to get it


def event(kind: str, **fields: object) -> bytes:
    return frame(encode({"type": kind, **fields}))


class SpeechReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._has_text = False
        self._has_finish_reason = False

    def read(self, name: bytes, data: bytes) -> Sequence[Delta]:
        if data == DONE:
            if self._has_finish_reason or self.stage is not Stage.WRITING:
                self.stage = Stage.CLOSED
            return ()
        fields = read_object(data, name)
        if "type" in fields:
            return (self._openais(fields, data),)
        return self._choices(fields) if "choices" in fields else self._segment(fields)

    def _openais(self, fields: Fields, data: bytes) -> Delta:
        if field(fields, "type") not in (TEXT_DONE, AUDIO_DONE):
            return SpeechEvent(token=True, data=frame(data))
        self.stage = Stage.CLOSED
        return SpeechEvent(Part.ENDING, usage=read_usage(fields.get("usage")), data=frame(data))

    def _choices(self, fields: Fields) -> Sequence[Delta]:
        """vLLM's form. Each part of a long recording has a finish reason, so only `[DONE]` ends the whole."""
        deltas = []
        for choice in read_choices(fields):
            if choice.finish_reason in FAILED:
                raise BadReply(f"ended the transcript with `{choice.finish_reason}`")
            self._has_finish_reason = bool(choice.finish_reason)
            if choice.delta and isinstance(choice.delta.content, str) and choice.delta.content:
                deltas.append(Delta(token=True, text=choice.delta.content))
        return deltas

    def _segment(self, fields: Fields) -> Sequence[Delta]:
        """The form of older speaches, in which only the end of the HTTP body ends the transcript."""
        if not isinstance(text := field(fields, "text"), str):
            raise BadReply("sent an event that is no part of a transcript")
        self.stage = Stage.MAY_GO_ON
        space, self._has_text = " " * self._has_text, True
        return (Delta(token=True, text=space + text.strip()),)


class AudioReader(Reader):
    """Passes on bare audio as it comes, so that a player can begin. Only the end of the HTTP body ends it."""

    def __init__(self, content_type: str) -> None:
        super().__init__()
        self.content_type = content_type

    def feed(self, chunk: bytes) -> Iterator[Delta]:
        if chunk:
            self.stage = Stage.MAY_GO_ON
            yield SpeechEvent(token=True, data=chunk)


class AudioWriter(Writer):
    def write(self, delta: Delta) -> bytes:
        assert isinstance(delta, SpeechEvent)
        return delta.data

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        return b""


class SpeechWriter(Writer):
    def __init__(self) -> None:
        self._text: list[str] = []

    def write(self, delta: Delta) -> bytes:
        if isinstance(delta, SpeechEvent):
            return delta.data
        self._text.append(delta.text)
        return event(TEXT_DELTA, delta=delta.text)

    def end(self, ending: Sequence[Delta], total: Usage | None) -> bytes:
        lanes_own = b"".join(delta.data for delta in ending if isinstance(delta, SpeechEvent))
        return lanes_own or event(TEXT_DONE, text="".join(self._text))
