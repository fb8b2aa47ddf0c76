"""Forms as OpenAI's clients send them, and simulated servers that transcribe."""

import io
import json

import httpx
from multipart import MultipartParser

from gateway.protocols.speech.sound import Sound
from gateway.simulator import Script

TRANSCRIBE, SPEAK = "/v1/audio/transcriptions", "/v1/audio/speech"
CLIP = Sound.of_silence(1).data


async def transcribe(gateway, sound=CLIP, *, model="chat", name="memo.wav", **fields):
    form = httpx.Request("POST", "/", data={"model": model, **fields}, files={"file": (name, sound)})
    return await gateway.post(TRANSCRIBE, form.read(), {"content-type": form.headers["content-type"]})


def in_json(value, after=0.0, **options):
    return Script([after, json.dumps(value).encode()], content_type="application/json", **options)


def forms(engine):
    """The parts of each form that it has had."""
    return [
        MultipartParser(io.BytesIO(each.form), each.headers["content-type"].partition("boundary=")[2]).parts()
        for each in engine.probes
        if each.form
    ]
