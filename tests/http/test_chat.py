"""Chat passes through whole on every engine, streamed or not."""

import json

import openai
import pytest

from gateway.simulator import TOOL_ARGUMENTS, Fault, words
from tests.harness import CHAT, DIALECTS, IMAGE, TOOLS, user

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.mark.parametrize("version", ["old", "current", "new"])
@every_dialect
async def test_reasoning_text_and_tool_calls_arrive_whole(engines, front, dialect, version):
    gateway = await front(await engines(dialect=dialect, version=version))
    for stream in (True, False):
        reply = await gateway.chat("chat", "[[reasoning=3]] [[tokens=5]]", stream=stream)
        assert reply.whole, reply
        assert (reply.streamed, reply.reasoning, reply.text) == (stream, words(3, "r"), words(5))
        assert {each["model"] for each in reply.objects} == {"chat"}
        assert reply.choices[0]["delta" if stream else "message"]["role"] == "assistant"
        reply = await gateway.chat("chat", tools=TOOLS, stream=stream)
        assert (reply.tool_calls, reply.finish_reason) == ([("weather", TOOL_ARGUMENTS)], "tool_calls")


@every_dialect
async def test_unknown_fields_and_images_pass_through(engines, front, dialect):
    engine = await engines(dialect=dialect, extra={"novelty": {"deep": [1, None]}})
    gateway = await front(engine)
    fields = {
        "messages": [user([{"type": "text", "text": "Ünï 🙂"}, IMAGE]) | {"name": "me", "cache_control": {}}],
        "mirostat": {"tau": 0.1, "off": None},
        "seed": 2**64 - 1,
    }
    for stream in (True, False):
        reply = await gateway.chat("chat", stream=stream, **fields)
        assert reply.whole, reply
        assert all(each["novelty"] == {"deep": [1, None]} for each in reply.objects)
        assert {name: engine.requests[-1].body[name] for name in fields} == fields


@every_dialect
async def test_usage_is_streamed_only_when_asked_for(engines, front, dialect):
    gateway = await front(await engines(dialect=dialect, tokens_per_event=3))
    plain = await gateway.chat("chat", "[[tokens=7]]", stream=True)
    assert plain.usage is None
    assert all(event["choices"] for event in plain.events)  # clients index choices[0] without looking
    assert not any("timings" in event for event in plain.events[:-1])
    counted = await gateway.chat("chat", "[[tokens=7]]", stream=True, stream_options={"include_usage": True})
    assert [event["usage"]["completion_tokens"] for event in counted.events if event.get("usage")] == [7]


@every_dialect
async def test_a_whole_reply_is_streamed_upstream_and_assembled(engines, front, dialect):
    engine = await engines(dialect=dialect)
    reply = await (await front(engine)).chat("chat", max_tokens=4)
    assert engine.requests[0].body["stream"] is True
    assert (reply.json["object"], reply.usage["completion_tokens"]) == ("chat.completion", 4)
    (choice,) = reply.choices
    assert (choice["index"], choice["finish_reason"]) == (0, "length")
    assert choice["message"] == {"role": "assistant", "content": words(4)}


async def test_an_empty_answer_is_an_answer(engines, front):
    gateway = await front(await engines())
    for stream in (True, False):
        reply = await gateway.chat("chat", "[[tokens=0]]", stream=stream)
        assert (reply.whole, reply.text) == (True, "")


@pytest.mark.parametrize(
    "fields", [{"logprobs": True}, {"n": 2}, {"tools": TOOLS}], ids=lambda fields: next(iter(fields))
)
async def test_what_assembling_could_change_is_forwarded_as_it_came(engines, front, fields):
    engine = await engines(dialect="vllm")
    reply = await (await front(engine)).chat("chat", **fields)
    assert not engine.requests[0].body.get("stream")
    assert (reply.whole, reply.json["model"], len(reply.choices)) == (True, "chat", fields.get("n", 1))
    assert ("logprobs" in reply.choices[0]) == ("logprobs" in fields)


async def test_several_choices_stream(engines, front):
    reply = await (await front(await engines())).chat("chat", n=2, stream=True)
    assert reply.whole
    assert [choice["index"] for choice in reply.choices if choice["finish_reason"]] == [0, 1]


async def test_a_clients_own_prefill_gives_what_llama_cpp_would(engines, front):
    gateway = await front(await engines())
    messages = [user("[[tokens=4]]"), {"role": "assistant", "content": "w0 w1"}]
    assert (await gateway.chat("chat", messages=messages)).text == words(4)
    assert (await gateway.chat("chat", messages=messages, stream=True)).text == " w2 w3"


async def test_tokens_are_relayed_as_they_come(engines, front):
    engine = await engines(fault=Fault("pause", after=1))
    async with (await front(engine)).running("chat") as reply:
        assert reply.text == "w0"
        engine.fault.release()
        assert (await reply.read()).whole


async def test_ollama_is_given_the_limit_and_role_that_it_understands(engines, front):
    engine = await engines(dialect="ollama")
    messages = [{"role": "developer", "content": "Be brief"}, user("I am a developer")]
    reply = await (await front(engine)).chat("chat", messages=messages, max_completion_tokens=3, max_tokens=9)
    assert reply.text == words(3)
    assert engine.requests[0].body["messages"] == [{"role": "system", "content": "Be brief"}, messages[1]]


async def test_vllm_is_spared_what_only_it_refuses(engines, front):
    gateway = await front(await engines(dialect="vllm", version="old", context=200))
    assert (await gateway.chat("chat", logprobs=True, stream_options={"include_usage": True})).whole
    assert (await gateway.chat("chat", "[[tokens=3]]", max_tokens=5000)).text == words(3)


async def test_text_that_looks_like_the_protocol_stays_text(engines, front):
    answer = 'data: [DONE]\n\n{"error": {"model":"m"}, "finish_reason":"stop", "usage": {}} \u2028 "model":"m" \\'
    gateway = await front(await engines(answer=answer, tokens_per_event=2))
    for stream in (True, False):
        reply = await gateway.chat("chat", stream=stream)
        assert (reply.whole, reply.text) == (True, answer)


async def test_nulls_mean_absent(engines, front):
    names = ("stream", "stream_options", "max_tokens", "max_completion_tokens", "n", "tools", "throughput_floor")
    messages = [user("Hi"), {"role": "assistant", "content": None, "tool_calls": []}, user("Again")]
    assert (await (await front(await engines())).chat("chat", messages=messages, **dict.fromkeys(names))).whole


async def test_a_body_is_json_whatever_its_content_type(engines, front):
    gateway = await front(await engines())
    body = json.dumps({"model": "chat", "messages": [user("Hi")]}).encode()
    assert (await gateway.post(CHAT, body, {"content-type": "application/x-www-form-urlencoded"})).whole  # curl -d


async def test_the_openai_sdk_needs_only_a_new_base_url(engines, front):
    gateway = await front(await engines())
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any", max_retries=0) as sdk:
        request = {"model": "chat", "messages": [user("[[tokens=4]]")]}
        whole = await sdk.chat.completions.create(**request)
        async with sdk.chat.completions.stream(**request) as stream:
            streamed = await stream.get_final_completion()
        assert whole.choices[0].message.content == streamed.choices[0].message.content == words(4)
        assert [model.id async for model in sdk.models.list()] == ["chat"]
        with pytest.raises(openai.NotFoundError):
            await sdk.chat.completions.create(**request | {"model": "other"})


async def test_ollama_is_stopped_where_it_would_start_to_forget_the_prompt(engines, front):
    engine = await engines(dialect="ollama", context=128)
    reply = await (await front(engine)).chat("chat", "[[tokens=1000]]")
    assert (reply.whole, reply.finish_reason) == (True, "length")
    assert 64 < len(reply.text.split()) < 500
