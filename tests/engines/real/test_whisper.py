"""OpenAI's SDK, through the gateway, to whisper.cpp with Whisper tiny."""

import subprocess

import openai
import pytest

from scripts import engines, whisper
from scripts.testing import require, required

QUICK = ("--audio-ctx", "256", "--no-language-probabilities")  # five seconds of each window, in place of thirty


@pytest.fixture(scope="module")
def memo(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "memo.wav"
    words = "Please send the letter tomorrow morning."
    subprocess.run([require("espeak-ng"), "-s", "140", "-v", "en-us", "-w", path, words], check=True)
    return path


@pytest.fixture
async def audio(request, own, front):
    require("whisper-server")
    with required():
        server = own(engines.whisper_cpp(whisper.tiny(), *QUICK, *getattr(request, "param", ())))
    gateway = await front({"url": server.url}, defaults={"language": "en"})
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


async def test_every_format(audio, memo):
    def heard(**fields):
        return audio.transcriptions.create(model="chat", file=memo, **fields)

    assert "tomorrow" in (await heard()).text
    assert "tomorrow" in await heard(response_format="text")
    assert (await heard(response_format="srt")).startswith("1\n00:00:00,000 --> ")
    assert (await heard(response_format="vtt")).startswith("WEBVTT\n")
    assert "tomorrow" in (await heard(response_format="verbose_json")).segments[0].text
    delta, done = [event async for event in await heard(stream=True)]
    assert "tomorrow" in done.text == delta.delta


@pytest.mark.parametrize("audio", [("--inference-path", "/v1/audio/transcriptions")], indirect=True)
async def test_a_bad_file_is_refused_and_leaves_nothing_to_the_next_request(audio, memo):
    translation = await audio.translations.create(model="chat", file=memo, response_format="verbose_json")
    assert translation.task == "translate"
    for content in (b"RIFF and no more", bytes(memo)):  # the server would open the second as a path
        with pytest.raises(openai.BadRequestError):
            await audio.translations.create(model="chat", file=("a.wav", content), response_format="srt")
    transcript = await audio.transcriptions.create(model="chat", file=memo, response_format="verbose_json")
    assert transcript.task == "transcribe"
