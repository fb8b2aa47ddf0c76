"""A stream succeeded only if it had a finish reason and no error event."""

import openai
import pytest

from gateway.simulator import Fault, Script, words
from tests.harness import CHAT, DIALECTS, chunk, sse, until, user

HI = chunk(content="Hi")


def assert_broken(reply, code="lane_failed"):
    assert (reply.status, reply.code, reply.done, reply.cut) == (200, code, False, False), reply
    assert reply.headers["x-request-id"] in reply.events[-1]["error"]["message"]


@pytest.mark.parametrize("kind", ["cut", "error", "vanish"])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_broken_stream_ends_with_an_error_event_and_no_done(engines, front, dialect, kind):
    reply = await (await front(await engines(dialect=dialect, fault=Fault(kind, after=3)))).chat("chat", stream=True)
    assert_broken(reply)
    assert (reply.text, reply.finish_reason) == (words(3), None)


@pytest.mark.parametrize(
    "ending",
    [
        sse("[DONE]"),
        sse({"error": "plain text"}, "[DONE]"),
        sse({"object": "error", "message": "old vLLM", "code": 500}, "[DONE]"),
        b'error: {"code": 500, "message": "old llama.cpp"}\n\n' + sse(chunk("stop"), "[DONE]"),
        sse(chunk("stop"), {"error": {"message": "late"}}, "[DONE]"),
        sse(chunk(content="lost"))[:-9] + b"\n\n" + sse(chunk("stop"), "[DONE]"),
        sse(chunk("stop"))[:-9],
    ],
    ids=["done alone", "text", "flat", "error field", "error after finish", "damaged event", "half a finish"],
)
async def test_endings_that_only_look_like_success(engines, front, ending):
    gateway = await front(await engines(scripts={CHAT: Script([sse(HI), ending])}))
    assert_broken(await gateway.chat("chat", stream=True))
    assert (await gateway.chat("chat")).status == 502


@pytest.mark.parametrize(
    "script",
    [
        Script([sse(HI, chunk("stop"))]),
        Script([sse(HI, chunk("stop"))], cut=True),
        Script([sse(HI, chunk("stop"), "[DONE]"), 3600]),
        Script([sse(HI | {"error": None}, chunk("stop") | {"usage": None}, "[DONE]")]),
    ],
    ids=["no done", "cut after finish", "open after done", "null error"],
)
async def test_endings_that_only_look_like_failure(engines, front, script):
    gateway = await front(await engines(scripts={CHAT: script}))
    for stream in (True, False):
        reply = await gateway.chat("chat", stream=stream)
        assert (reply.whole, reply.text) == (True, "Hi"), reply


async def test_every_choice_must_finish(engines, front):
    second = {"choices": [{"index": 1, "delta": {"content": "Ho"}, "finish_reason": None}]}
    gateway = await front(await engines(scripts={CHAT: Script([sse(HI, HI | second, chunk("stop"), "[DONE]")])}))
    assert_broken(await gateway.chat("chat", n=2, stream=True))


async def test_a_silent_lane_times_out_and_is_stopped(engines, front):
    engine = await engines(fault=Fault("hang", after=3))
    assert_broken(await (await front(engine, timeouts={"idle": 0.3})).chat("chat", stream=True), "lane_timeout")
    await until(lambda: engine.active == 0)


async def test_the_openai_sdk_raises_on_a_broken_stream(engines, front):
    gateway = await front(await engines(dialect="ollama", fault=Fault("error", after=3)))
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any") as sdk:
        stream = await sdk.chat.completions.create(model="chat", messages=[user("Hi")], stream=True)
        with pytest.raises(openai.APIError) as caught:
            _ = [event async for event in stream]
    assert caught.value.code == "lane_failed"
