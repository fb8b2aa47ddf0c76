"""Transcribing and speaking, on simulated servers."""

import asyncio
import base64
import json
import time

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocols.speech.sound import Sound
from gateway.simulator import Curve, Script
from tests.harness import until
from tests.harness.speech import CLIP, SPEAK, TRANSCRIBE, forms, in_json, transcribe

virtual = pytest.mark.virtual_clock
HEARD = in_json({"text": "take a letter"})
FORM = {"content-type": "multipart/form-data; boundary=edge"}


@pytest.fixture
def hearing(engines):
    async def start(script=HEARD, path=TRANSCRIBE):
        engine = await engines(dialect="openai")
        engine.scripts[path] = script
        return engine

    return start


def events(*values, **options):
    data = (each if isinstance(each, str) else json.dumps(each) for each in values)
    return Script([f"data: {each}\n\n".encode() for each in data], **options)


def as_vllm(text, finish=None):
    return {"object": "transcription.chunk", "choices": [{"delta": {"content": text}, "finish_reason": finish}]}


def delta(text):
    return {"type": "transcript.text.delta", "delta": text}


DONE = {"type": "transcript.text.done", "text": "take a letter"}


@virtual
async def test_a_lane_gets_the_sound_the_fields_and_its_own_model_but_no_file_name(hearing, front):
    ears = await hearing()
    gateway = await front({"url": ears, "model": "large-v3"}, defaults={"language": "de"})
    granularities = {"timestamp_granularities[]": ["word", "segment"]}
    reply = await transcribe(gateway, name="Smith v Jones.WAV", user="ann", **granularities)
    assert reply.json == {"text": "take a letter"}
    *fields, file = forms(ears)[0]
    assert sorted((part.name, part.value) for part in fields) == [
        ("language", "de"),
        ("model", "large-v3"),
        ("timestamp_granularities[]", "segment"),
        ("timestamp_granularities[]", "word"),
        ("user", "ann"),
    ]
    assert (file.filename, file.raw) == ("audio.wav", CLIP)
    record = await gateway.record(reply)
    assert (record["api"], record["lane"], record["user"]) == ("audio/transcriptions", "a", "ann")
    assert not any(secret in gateway.log + json.dumps(record) for secret in ("Smith", "a letter"))


@virtual
@pytest.mark.parametrize("script", [Script([b"take a letter"], content_type="text/html"), HEARD])
async def test_a_transcript_in_text_is_plain_text(hearing, front, script):
    reply = await transcribe(await front(await hearing(script)), response_format="text")
    assert (reply.body, reply.headers.getall("content-type")) == (b"take a letter", ["text/plain; charset=utf-8"])


@virtual
@pytest.mark.parametrize(
    "broken",
    [
        Script([b"take a"], content_type="text/plain", cut=True),
        in_json({"error": "failed to process audio"}),
        in_json({}, status=500),
        in_json({}),
    ],
)
async def test_a_failure_before_the_reply_goes_to_another_lane(hearing, front, broken):
    gateway = await front(await hearing(broken), fallback=[await hearing()])
    reply = await transcribe(gateway, response_format="text")
    assert (reply.body, reply.lane) == (b"take a letter", "b")


@virtual
@pytest.mark.parametrize(
    "script",
    [
        events(delta("take a"), delta(" letter"), DONE),
        events(as_vllm("take a", "stop"), as_vllm(" letter", "stop"), "[DONE]"),
        events({"text": "take a"}, {"text": "letter"}),
        HEARD,
    ],
)
async def test_every_form_of_stream_becomes_openais(hearing, front, script):
    reply = await transcribe(await front(await hearing(script)), stream="true")
    *deltas, last = reply.events
    assert ("".join(each["delta"] for each in deltas), last) == ("take a letter", DONE)


@virtual
@pytest.mark.parametrize(
    "script",
    [
        events(delta("take a")),
        events(delta("take a"), "[DONE]"),
        events(as_vllm("take a", "stop")),
        events(as_vllm("take a"), {"error": {"message": "out of memory"}}, "[DONE]"),
        events({"text": "take a"}, cut=True),
    ],
)
async def test_a_stream_that_is_cut_short_ends_in_an_error(hearing, front, script):
    reply = await transcribe(await front(await hearing(script), fallback=[await hearing()]), stream="true")
    assert reply.events[:-1] == [delta("take a")] and reply.code == "lane_failed"


@virtual
async def test_spoken_audio_is_passed_on_as_it_comes_or_put_into_events(hearing, front):
    silent = await hearing(Script([], content_type="audio/wav"), SPEAK)
    sound = await hearing(Script([20.0, CLIP[:100], 10.0, CLIP[100:]], content_type="audio/wav"), SPEAK)
    gateway = await front(silent, fallback=[sound])
    asked, began = {"model": "chat", "input": "Dear Sir", "voice": "alloy"}, time.monotonic()
    async with aiohttp.request("POST", gateway.url + SPEAK, json=asked) as reply:
        assert (await reply.content.readany(), time.monotonic() - began < 25) == (CLIP[:100], True)
        assert (await reply.read(), reply.headers.getall("content-type")) == (CLIP[100:], ["audio/wav"])
    audio, done = (await gateway.post(SPEAK, asked | {"stream_format": "sse"})).events
    assert (base64.b64decode(audio["audio"]), done["type"]) == (CLIP, "speech.audio.done")


@virtual
async def test_spoken_audio_that_is_cut_never_looks_whole(hearing, front):
    gateway = await front(await hearing(Script([CLIP[:100], 1.0], content_type="audio/wav", cut=True), SPEAK))
    reply = await gateway.post(SPEAK, {"model": "chat", "input": "Dear Sir", "voice": "alloy"})
    assert reply.cut and (await gateway.record(reply))["status"] == 502


@virtual
async def test_bad_uploads_are_refused_and_reach_no_lane(hearing, front):
    ears = await hearing()
    gateway = await front(ears, limits={"max_body_bytes": 100_000})
    part = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\nchat\r\n'
    assert (await transcribe(gateway, bytes(100_001))).code == "request_too_large"
    for reply in (
        await transcribe(gateway, b""),
        await transcribe(gateway, stream="perhaps"),
        await transcribe(gateway, stream="true", response_format="srt"),
        await gateway.post(TRANSCRIBE, {"model": "chat"}),
        await gateway.post(TRANSCRIBE, part % b"model" + b"--edge--", FORM),
        await gateway.post(TRANSCRIBE, part % b"file" + b"--edge--", FORM),
        await gateway.post(TRANSCRIBE, part % b"model" + part % b"file", FORM),
    ):
        assert (reply.status, reply.code) == (400, "invalid_request")
    assert not forms(ears)


@virtual
async def test_uploads_count_towards_the_bytes_that_are_held(hearing, front):
    ears = await hearing(in_json({"text": ""}, after=5.0))
    gateway = await front(ears, limits={"max_body_bytes": 50_000, "max_held_bytes": 50_000})
    replies = await asyncio.gather(transcribe(gateway), transcribe(gateway))
    assert sorted(reply.status for reply in replies) == [200, 429]


@virtual
async def test_a_long_recording_is_no_hung_lane_and_fits_any_context(hearing, front):
    ears = await hearing(in_json({"text": "at last"}, after=200.0))
    gateway = await front({"url": ears, "context": 448, "timeouts": {"first_token": 20}}, fallback=[await hearing()])
    reply = await transcribe(gateway, Sound.of_silence(120).data)
    assert (reply.json, len(forms(ears)), ears.requests) == ({"text": "at last"}, 1, [])


@virtual
async def test_a_lane_that_fails_is_tried_with_sound_and_never_with_chat(hearing, front):
    ears = await hearing(in_json({}, status=500))
    gateway = await front({"url": ears, "speech_only": True})
    for _ in range(3):
        await transcribe(gateway)
    await gateway.until_state("a", "resting")
    assert (await gateway.chat("chat@20")).status == 400
    assert "writes no text" in (await gateway.post("/admin/lanes/a/calibrate")).body.decode()
    assert not ears.requests


@virtual
@pytest.mark.parametrize("card", [{"owned_by": "kokoro"}, {"task": "automatic-speech-recognition"}])
async def test_a_models_card_can_show_that_it_writes_no_text(hearing, front, card):
    gateway = await front(await hearing(in_json({"data": [{"id": "voice", **card}]}), "/v1/models"))
    assert not (await gateway.lanes())["a"]["writes"]


@virtual
@pytest.mark.parametrize(("seconds", "runs_beside_it"), [(0.5, True), (40.0, False)])
async def test_its_learned_cost_decides_whether_it_runs_beside_a_floor(
    engines, hearing, configure, seconds, runs_beside_it
):
    writer, ears = await engines(curve=Curve({1: 40})), await hearing(in_json({"text": ""}, after=seconds))
    lanes = {"writer": {"url": writer, "gpus": [0]}, "ears": {"url": ears, "gpus": [0]}}
    gateway = await configure(
        {"lanes": lanes, "routes": {"chat": {"lanes": ["ears"]}, "draft": {"lanes": ["writer"], "floor": 20}}}
    )
    await transcribe(gateway)
    draft = asyncio.create_task(gateway.chat("draft", max_tokens=800, stream=True, ignore_eos=True))
    await until(lambda: writer.requests and len(writer.requests[-1].token_times) > 100)
    await transcribe(gateway)
    assert (await draft).whole
    sent_at = [each.at for each in ears.probes if each.form][-1]
    assert (sent_at < writer.requests[-1].token_times[-1]) == runs_beside_it


@virtual
@pytest.mark.parametrize(("is_whisper_cpp", "times_sent"), [(True, 2), (False, 1)])
async def test_batch_sound_gives_way_only_where_a_hang_up_stops_it(
    engines, hearing, configure, is_whisper_cpp, times_sent
):
    writer, ears = await engines(), await hearing(in_json({"text": "minutes"}, after=60.0))
    if is_whisper_cpp:
        ears.scripts["/v1/models"] = Script([b"File Not Found (/v1/models)"], status=404)
        ears.scripts["/health"] = in_json({"status": "ok"})
    lanes = {"writer": {"url": writer, "exclusive": "card"}, "ears": {"url": ears, "exclusive": "card"}}
    routes = {"chat": {"lanes": ["ears"], "priority": "low"}, "draft": {"lanes": ["writer"]}}
    gateway = await configure({"lanes": lanes, "routes": routes})
    batch = asyncio.create_task(transcribe(gateway, Sound.of_silence(240).data))
    await until(lambda: forms(ears))
    assert (await gateway.chat("draft")).whole
    assert ((await batch).json, len(forms(ears))) == ({"text": "minutes"}, times_sent)


def test_a_recording_is_as_long_as_its_header_says_if_that_is_plausible():
    assert Sound.of(Sound.of_silence(90).data, "").seconds == 90
    assert Sound.of(CLIP[:40] + bytes(400_004), "").seconds == pytest.approx(100, rel=0.01)


@given(
    st.sampled_from([b"", CLIP[:20], b"ID3", b"fLaC", b"OggS", b"\0\0\0 ftypM4A "]), st.binary(min_size=1), st.text()
)
def test_any_file_has_a_length_and_a_harmless_name(start, rest, name):
    sound = Sound.of(start + rest, name)
    assert 0 < sound.seconds < 10 and sound.name.replace(".", "", 1).isalnum()
