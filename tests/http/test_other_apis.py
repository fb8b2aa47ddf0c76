"""Completions, Responses, Messages, embeddings and reranking take the same path as chat, each in its own shape."""

import asyncio

import anthropic
import openai
import pytest

from gateway.simulator import Fault, words
from tests.harness import leave, until, user

PROMPT = "[[tokens=5]]"
BODIES = {
    "completions": {"prompt": PROMPT},
    "responses": {"input": PROMPT},
    "messages": {"messages": [user(PROMPT)], "max_tokens": 50},
    "embeddings": {"input": ["one", "two"]},
    "rerank": {"query": "red fox", "documents": ["a dog", "a red fox"]},
}
GENERATING = ["completions", "responses", "messages"]


def ask(gateway, api, model="chat", headers=None, **fields):
    return gateway.post(f"/v1/{api}", {"model": model, **BODIES[api.removesuffix("/count_tokens")], **fields}, headers)


def kinds(reply):
    return [event.get("type") for event in reply.events]


def finished(reply):
    return reply.done or kinds(reply)[-1] in ("message_stop", "response.completed")


@pytest.mark.parametrize("dialect", ["llama.cpp", "ollama", "vllm"])
async def test_the_openai_sdk(engines, front, dialect):
    gateway = await front(await engines(dialect=dialect))
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any", max_retries=0) as sdk:
        completion = await sdk.completions.create(model="chat", prompt=PROMPT)
        pieces = [each async for each in await sdk.completions.create(model="chat", prompt=PROMPT, stream=True)]
        response = await sdk.responses.create(model="chat", input=PROMPT)
        async with sdk.responses.stream(model="chat", input=PROMPT) as stream:
            streamed = await stream.get_final_response()
        vectors = await sdk.embeddings.create(model="chat", input=["one", "two"])
    assert completion.choices[0].text == "".join(piece.choices[0].text for piece in pieces) == words(5)
    assert response.output_text == streamed.output_text == words(5)
    assert len(vectors.data) == 2
    assert {each.model for each in (completion, *pieces, response, streamed, vectors)} == {"chat"}


@pytest.mark.parametrize("dialect", ["llama.cpp", "vllm"])
async def test_the_anthropic_sdk(engines, front, dialect):
    engine = await engines(dialect=dialect, prompt_cache=False)
    gateway = await front(engine, keys={"ops": {"key": "k", "admin": True}})
    request = {"model": "chat", "system": "Be brief", "messages": [user("[[reasoning=2]] [[tokens=5]]")]}
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="k", max_retries=0) as sdk:
        whole = await sdk.messages.create(max_tokens=50, **request)
        async with sdk.messages.stream(max_tokens=50, **request) as stream:
            streamed = await stream.get_final_message()
        counted = await sdk.beta.messages.count_tokens(**request)
    for message in (whole, streamed):
        assert (message.model, message.content[0].thinking, message.content[1].text) == ("chat", "r0 r1", words(5))
        assert message.usage.input_tokens == counted.input_tokens
    assert "anthropic-version" in engine.requests[0].headers


@pytest.mark.parametrize("api", BODIES)
async def test_a_request_is_relayed_untranslated_and_fails_over(engines, front, api):
    engine = await engines()
    gateway = await front(await engines(fault=Fault("status")), fallback=[engine])
    reply = await ask(gateway, api, novelty=[1], throughput_floor=0)
    assert (reply.status, reply.lane, reply.json["model"]) == (200, "b", "chat")
    assert engine.requests[0].path == f"/v1/{api}"
    assert engine.requests[0].body == BODIES[api] | {"model": "m", "novelty": [1]}


@pytest.mark.parametrize("api", GENERATING)
async def test_opening_events_do_not_commit_a_stream(engines, front, api):
    gateway = await front(await engines(fault=Fault("error")), fallback=[await engines()])
    reply = await ask(gateway, api, stream=True)
    assert (reply.lane, finished(reply), reply.error) == ("b", True, None)
    assert kinds(reply).count("message_start") + kinds(reply).count("response.created") <= 1


@pytest.mark.parametrize("kind", ["cut", "error", "vanish"])
@pytest.mark.parametrize("api", GENERATING)
async def test_a_broken_stream_makes_its_sdk_raise(engines, front, api, kind):
    gateway = await front(await engines(fault=Fault(kind, after=2)))
    reply = await ask(gateway, api, stream=True)
    assert (finished(reply), reply.cut) == (False, False)
    assert reply.headers["x-request-id"] in reply.events[-1]["error"]["message"]  # the OpenAI SDK looks for `error`
    assert (b"event: error\n" in reply.body) or api != "messages"  # and Anthropic's for the event's name


async def test_a_response_cut_short_by_its_limit_is_finished(engines, front):
    reply = await ask(await front(await engines()), "responses", stream=True, max_output_tokens=2)
    assert kinds(reply)[-1] == "response.incomplete"


@pytest.mark.parametrize("api", GENERATING)
async def test_heartbeats_come_before_a_slow_first_token(engines, front, api):
    engine = await engines(fault=Fault("pause"))
    gateway = await front(engine, timeouts={"heartbeat": 0.05})
    async with gateway.open("POST", f"/v1/{api}", {"model": "chat", "stream": True, **BODIES[api]}) as reply:
        reading = asyncio.create_task(reply.read())
        beat = {"messages": "ping", "responses": "response.in_progress"}.get(api)
        await until(lambda: (kinds(reply).count(beat) if beat else reply.comments) > 1)
        engine.fault.release()
        assert finished(await reading)


@pytest.mark.parametrize("api", BODIES)
async def test_admission_and_cancellation_apply(engines, front, api):
    engine = await engines(slots=1, fault=Fault("hang"))
    gateway = await front(engine)
    first, second = (asyncio.create_task(ask(gateway, api)) for _ in range(2))
    await gateway.until_queued(1)
    await until(lambda: engine.active == 1)
    await asyncio.gather(leave(first), leave(second))
    await gateway.until_idle()
    await until(lambda: engine.active == 0)


async def test_floors_apply_to_what_generates(engines, front):
    gateway = await front({"url": await engines(slowdown=50), "speed": {"decode": 20}}, floor=50, below_floor="refuse")
    assert [(await ask(gateway, api)).status for api in BODIES] == [503, 503, 503, 200, 200]


async def test_messages_errors_have_anthropics_shape(engines, front):
    gateway = await front(await engines(context=256), keys={"ops": {"key": "k", "admin": True}})
    for reply, status, kind in [
        (await gateway.post("/v1/messages", b"{"), 400, "invalid_request_error"),
        (await ask(gateway, "messages", system="word " * 999), 400, "invalid_request_error"),
        (await ask(gateway, "messages", headers={"authorization": "Bearer no"}), 401, "authentication_error"),
        (await ask(gateway, "messages/count_tokens", "absent"), 404, "not_found_error"),
    ]:
        assert (reply.status, reply.json["type"], reply.error["type"]) == (status, "error", kind)
        assert reply.headers["x-request-id"] in reply.error["message"]


async def test_a_missing_or_mistyped_prompt_never_reaches_a_lane(engines, front):
    engine = await engines()
    gateway = await front(engine)
    for api, name in [
        ("completions", "prompt"),
        ("responses", "input"),
        ("messages", "messages"),
        ("embeddings", "input"),
        ("rerank", "documents"),
    ]:
        for value in (None, 7):
            reply = await ask(gateway, api, **{name: value})
            assert (reply.status, name in reply.error["message"]) == (400, True), (api, reply)
    assert engine.requests == []


async def test_counting_takes_no_slot_and_works_past_the_context(engines, front):
    gateway = await front(await engines(slots=1, context=256, fault=Fault("hang", after=1)), max_wait=5)
    async with gateway.running("chat"):
        reply = await ask(gateway, "messages/count_tokens", system="word " * 999)
    assert reply.json["input_tokens"] > 999


async def test_each_input_of_a_batch_has_the_whole_context(engines, front):
    gateway = await front(await engines(dialect="ollama", context=256))
    assert (await ask(gateway, "embeddings", input=["word " * 50] * 40)).status == 200
    assert (await ask(gateway, "embeddings", input=[[1, 2, 3], [4]])).status == 200
    assert (await ask(gateway, "embeddings", input=["word", "word " * 500])).code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("dialect", "api"),
    [("llama.cpp", "embeddings"), ("vllm", "rerank"), ("ollama", "rerank"), ("ollama", "messages/count_tokens")],
)
async def test_a_lane_without_the_api_is_passed_over_and_not_blamed(engines, front, dialect, api):
    gateway = await front(await engines(dialect=dialect, abilities=frozenset()), fallback=[await engines()])
    assert [(await ask(gateway, api)).lane for _ in range(4)] == ["b"] * 4
    assert (await gateway.chat("chat")).lane == "a"


async def test_a_previous_response_is_refused_and_never_silently_forgotten(engines, front):
    engine = await engines(dialect="ollama")
    gateway = await front(engine)
    first = await ask(gateway, "responses", previous_response_id=None)
    reply = await ask(gateway, "responses", previous_response_id=first.json["id"])
    assert (reply.status, reply.error["param"], len(engine.requests)) == (400, "previous_response_id", 1)
