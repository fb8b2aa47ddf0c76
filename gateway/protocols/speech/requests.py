"""Requests to transcribe, translate and speak. Admission sizes each by its seconds of sound."""

import base64
import re
from typing import Annotated, Any

import httpx
from msgspec import Meta, Struct

from gateway.domain import NO_USAGE, Api, invalid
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
        fields = {name: _as_form_value(field(body, name)) for name in body}
        file = self.sound.name, self.sound.data, self.sound.content_type
        form = httpx.Request("POST", "/", data=fields, files={"file": file})  # only its encoder is used
        return Payload(form.read(), form.headers["content-type"])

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
    """Audio that is not in events is held until it is whole, since nothing in it could tell a client of a failure."""

    api = Api.SPEECH

    def _read(self, data: bytes) -> None:
        asked = read(data, _Spoken)
        self.model, self.stream = asked.model, asked.stream_format == "sse"
        self.text.sound_seconds = max(len(asked.input.encode()) / BYTES_SPOKEN_A_SECOND, SHORTEST_SPOKEN)
        self.text.has_links = links_to_media({"audio_url": asked.ref_audio}, is_input=False)
        self.writer = SpeechWriter()

    def reader(self, source: Source) -> Reader:
        return SpeechReader()

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        kind = source.content_type
        if "json" in kind:
            read_object(data)  # which raises the lane's error, if it is one
        if not data or "json" in kind or kind.startswith("text/"):
            raise BadReply("sent no audio")
        if self.stream:  # and its lane does not
            return WholeReply(event(AUDIO_DELTA, audio=base64.b64encode(data).decode()) + event(AUDIO_DONE))
        return WholeReply(
            data, NO_USAGE, content_type=kind if AUDIO_TYPE.fullmatch(kind) else "application/octet-stream"
        )


def _as_form_value(value: Any) -> Any:
    """A route's `defaults` may hold an object, which a form carries as JSON."""
    if isinstance(value, list):
        return [_as_form_value(each) for each in value]
    return encode(value).decode() if isinstance(value, dict) else value
