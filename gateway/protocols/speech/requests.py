"""Requests to transcribe, translate and speak. Admission sizes each by its seconds of sound."""

import base64
import re
from typing import Annotated, Any

from msgspec import Meta, Struct
from urllib3 import encode_multipart_formdata

from gateway.domain import Api, invalid
from gateway.protocols.chunks import read_object
from gateway.protocols.errors import BadReply
from gateway.protocols.fields import Body, encode, field, read
from gateway.protocols.media import links_to_media
from gateway.protocols.request import Payload, Request, Source, WholeReply, usage_in
from gateway.protocols.speech.events import (
    AUDIO_DELTA,
    AUDIO_DONE,
    TEXT_DELTA,
    TEXT_DONE,
    AudioReader,
    AudioWriter,
    SpeechReader,
    SpeechWriter,
    event,
)
from gateway.protocols.speech.sound import Sound
from gateway.protocols.stream import Reader

SHORTEST_HEARD = 30  # seconds; Whisper pads a shorter recording to this, and takes about as long over it
SHORTEST_SPOKEN = 10  # seconds; the time for less is mostly overhead
BYTES_SPOKEN_A_SECOND = 15
PLAIN_TEXT = "text/plain; charset=utf-8"
# Not the lane's own types: whisper.cpp calls a transcript HTML.
TEXT_FORMATS = {"text": PLAIN_TEXT, "srt": PLAIN_TEXT, "vtt": "text/vtt; charset=utf-8"}
STREAMED_FORMATS = ("json", "text", "diarized_json")
FLAGS = {"true": True, "1": True, "false": False, "0": False, "": False}
AUDIO_TYPE = re.compile(r"audio/[ -~]{1,100}")


class _Heard(Struct):
    model: str
    response_format: str = "json"
    stream: str = "false"


class _Spoken(Struct):
    model: str
    input: Annotated[str, Meta(min_length=1)]
    stream_format: str | None = None
    ref_audio: str | None = None  # a voice to imitate, which a server may fetch


class Transcription(Request):
    api = Api.TRANSCRIPTIONS

    def __init__(self, data: bytes, sound: Sound | None = None) -> None:
        """`data` has the form's other fields, as JSON."""
        if not (sound and sound.data):
            raise invalid("The `file` is empty.", "file")
        self.sound: Sound = sound
        super().__init__(data)

    def _read(self, data: bytes) -> None:
        asked = read(data, _Heard)
        if (stream := FLAGS.get(asked.stream.lower())) is None:
            raise invalid("`stream` must be true or false.", "stream")
        if stream and asked.response_format not in STREAMED_FORMATS:
            raise invalid("A stream has only text, so `response_format` must be json or text.", "response_format")
        self.model, self.stream, self._format = asked.model, stream, asked.response_format
        self.text.sound_seconds = max(self.sound.seconds, SHORTEST_HEARD)
        self.writer = SpeechWriter()

    def for_lane(self, model: str, stream: bool) -> Body:
        body = super().for_lane(model, stream)
        body.pop("stream", None)
        if stream:
            body |= {"stream": True, "response_format": "json" if self._format == "text" else self._format}
        return body

    def payload(self, body: Body) -> Payload:
        fields = [(name, value) for name in body for value in _form_values(field(body, name))]
        file = self.sound.name, self.sound.data, self.sound.content_type
        return Payload(*encode_multipart_formdata([*fields, ("file", file)]))

    def comes_whole(self, source: Source) -> bool:
        return "event-stream" not in source.content_type

    def reader(self, source: Source) -> Reader:
        return SpeechReader()

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        as_text = None if self.stream else TEXT_FORMATS.get(self._format)
        if as_text and "json" not in source.content_type:
            return WholeReply(data, content_type=as_text)
        fields = read_object(data)
        if not isinstance(text := field(fields, "text"), str) or (as_text and self._format != "text"):
            raise BadReply("sent no transcript in the format that was asked for")
        if self.stream:  # and its lane does not
            return WholeReply(event(TEXT_DELTA, delta=text) + event(TEXT_DONE, text=text), usage_in(fields))
        return WholeReply(text.encode() if as_text else data, usage_in(fields), content_type=as_text or "")


class Translation(Transcription):
    api = Api.TRANSLATIONS


class Speech(Request):
    api = Api.SPEECH
    stream = True

    def _read(self, data: bytes) -> None:
        asked = read(data, _Spoken)
        self.model, self.bare_stream = asked.model, asked.stream_format != "sse"
        self.text.sound_seconds = max(len(asked.input.encode()) / BYTES_SPOKEN_A_SECOND, SHORTEST_SPOKEN)
        self.text.has_links = links_to_media({"audio_url": asked.ref_audio}, is_input=False)
        self.writer = AudioWriter() if self.bare_stream else SpeechWriter()

    def comes_whole(self, source: Source) -> bool:
        if self.bare_stream:
            return source.has_length or not _is_audio(source)
        return "event-stream" not in source.content_type

    def reader(self, source: Source) -> Reader:
        return AudioReader(_audio_type(source)) if self.bare_stream else SpeechReader()

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        if "json" in source.content_type:
            read_object(data)  # which raises the lane's error, if it is one
        if not (data and _is_audio(source)):
            raise BadReply("sent no audio")
        if not self.bare_stream:  # its lane has no events
            return WholeReply(event(AUDIO_DELTA, audio=base64.b64encode(data).decode()) + event(AUDIO_DONE))
        return WholeReply(data, content_type=_audio_type(source))


def _is_audio(source: Source) -> bool:
    return "json" not in source.content_type and not source.content_type.startswith("text/")


def _audio_type(source: Source) -> str:
    return source.content_type if AUDIO_TYPE.fullmatch(source.content_type) else "application/octet-stream"


def _form_values(value: Any) -> list[bytes]:
    """A route's `defaults` may hold any JSON, which a form carries as text."""
    values = value if isinstance(value, list) else [value]
    return [each.encode() if isinstance(each, str) else encode(each) for each in values if each is not None]
