"""Replies recorded from real engines, and bytes as unkind as HTTP allows, played through the gateway."""

import itertools
import json
from dataclasses import replace

import pytest

from gateway.simulator import Script
from tests.harness import CHAT, Client, capture, chunk, sse, user

USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture
def replay(engines, front):
    """Gives an engine that answers with a recording, and the gateway in front of it."""

    async def start(name, path=CHAT):
        dialect = name.partition("/")[0].replace("llamacpp", "llama.cpp")
        engine = await engines(dialect=dialect, model="smol", scripts={path: capture(name)})
        return engine, await front(engine, continuation="never")

    return start


async def recorded(engine):
    async with Client(engine.url) as client:
        return await client.chat("smol")


def in_order(reply):
    """Each choice's events, without the role, which Ollama repeats and the gateway sends once."""
    choices = sorted(reply.choices, key=lambda choice: choice["index"])
    return [choice | {"delta": choice["delta"] | {"role": None}} for choice in choices]


def gist(reply):
    return reply.reasoning, reply.text, reply.tool_calls, reply.finish_reason, reply.usage


@pytest.mark.parametrize(
    "name",
    [
        "llamacpp/chat_stream_usage",
        "llamacpp/reasoning_stream",
        "llamacpp/stream_multibyte",
        "llamacpp/tool_call_stream",
        "ollama/chat_stream_usage",
        "ollama/reasoning_stream",
        "ollama/tool_call_stream",
        "vllm/chat_stream_natural_stop",
        "vllm/chat_stream_usage",
        "vllm/continuous_usage",
        "vllm/reasoning_stream",
        "vllm/stream_multibyte",
    ],
)
async def test_a_finished_stream_is_relayed_and_assembled_unchanged(replay, name):
    engine, gateway = await replay(name)
    original = await recorded(engine)
    options = {"include_usage": True, "continuous_usage_stats": "continuous" in name}
    streamed = await gateway.chat("chat", stream=True, stream_options=options)
    assert streamed.whole
    assert in_order(streamed) == in_order(original)
    assert streamed.usage == original.usage
    assert {key for event in streamed.events for key in event} == {key for event in original.events for key in event}
    whole = await gateway.chat("chat")
    assert whole.whole
    assert gist(whole)[:4] == gist(original)[:4]
    assert whole.usage == original.usage or original.usage is None


@pytest.mark.parametrize(
    "name",
    [
        "llamacpp/error_inside_stream_shared_kv",
        "llamacpp/killed_mid_stream",
        "llamacpp/router_child_killed_mid_stream",
        "ollama/killed_mid_stream",
        "ollama/runner_killed_mid_stream",
        "ollama/token_repeat_abort_stream",
        "vllm/engine_core_killed_mid_stream",
        "vllm/killed_mid_stream",
    ],
)
async def test_half_an_answer_is_never_passed_off_as_whole(replay, name):
    engine, gateway = await replay(name)
    original = await recorded(engine)
    streamed = await gateway.chat("chat", stream=True)
    assert (streamed.reasoning, streamed.text) == (original.reasoning, original.text)
    assert (streamed.code, streamed.finish_reason, streamed.done, streamed.cut) == ("lane_failed", None, False, False)
    assert [event for event in streamed.events if "error" in event] == streamed.events[-1:]
    whole = await gateway.chat("chat")
    assert (whole.status, whole.code) == (502, "lane_failed")


@pytest.mark.parametrize(
    ("name", "status", "phrase"),
    [
        ("llamacpp/error_context_overflow_stream", 400, "maximum context length is 2048"),
        ("llamacpp/error_api_key", 502, "api_key"),
        ("ollama/error_unknown_model", 502, "model"),
        ("vllm/error_bad_type", 400, "valid number"),
        ("vllm/error_context_overflow_stream", 400, "maximum context length is 2048"),
    ],
)
async def test_recorded_errors(replay, name, status, phrase):
    _, gateway = await replay(name)
    reply = await gateway.chat("chat", stream=True)
    assert (reply.status, phrase in reply.error["message"]) == (status, True), reply


@pytest.mark.parametrize("name", ["ollama/error_queue_full", "vllm/error_queue_full_stream"])
async def test_an_engines_full_queue_means_busy(engines, front, name):
    engine = await engines(dialect=name.partition("/")[0], scripts={CHAT: capture(name)})
    reply = await (await front(engine, max_wait=0.2)).chat("chat", stream=True)
    assert (reply.status, reply.code) == (429, "queue_timeout"), reply


async def test_ollamas_whole_reply_with_no_finish_reason_is_a_failure(replay):
    _, gateway = await replay("ollama/token_repeat_abort")
    assert (await gateway.chat("chat", logprobs=True)).code == "lane_failed"


async def test_llama_cpps_stream_of_two_choices(replay):
    engine, gateway = await replay("llamacpp/n2_stream")
    reply = await gateway.chat("chat", n=2, stream=True, **USAGE)
    assert (reply.whole, in_order(reply)) == (True, in_order(await recorded(engine)))


@pytest.mark.parametrize(
    ("name", "path", "fields"),
    [
        ("vllm/n2", CHAT, {"messages": [user("Hi")], "n": 2}),
        ("vllm/completions", "/v1/completions", {"prompt": "Hi"}),
        *((f"{engine}/responses", "/v1/responses", {"input": "Hi"}) for engine in ("llamacpp", "ollama", "vllm")),
        *(
            (f"{engine}/messages", "/v1/messages", {"messages": [user("Hi")], "max_tokens": 3})
            for engine in ("llamacpp", "ollama", "vllm")
        ),
    ],
)
async def test_a_whole_reply_changes_only_in_its_model(replay, name, path, fields):
    _, gateway = await replay(name, path)
    reply = await gateway.post(path, {"model": "chat", **fields})
    original = json.loads(capture(name).chunks[0])
    assert reply.json | {"id": None} == original | {"id": None, "model": "chat"}


async def test_a_stream_split_inside_characters_with_odd_line_ends(replay):
    engine, gateway = await replay("llamacpp/stream_multibyte")
    original, script = await recorded(engine), engine.scripts[CHAT]
    raw = b"\xef\xbb\xbf: hello\n\n" + script.chunks[0].replace(b"data: ", b"id: 1\ndata:").replace(b"\n", b"\r\n")
    cuts = [0, *(at for at in range(1, len(raw)) if raw[at] >= 0x80 or raw[at] == 10), len(raw)]
    pieces = [part for start, end in itertools.pairwise(cuts) for part in (raw[start:end], 0.002)]
    engine.scripts[CHAT] = replace(script, chunks=pieces)
    assert gist(await gateway.chat("chat", stream=True, **USAGE)) == gist(original)


async def test_a_huge_event(engines, front):
    text = "word " * 2**20
    gateway = await front(await engines(scripts={CHAT: Script([sse(chunk(content=text), chunk("stop"), "[DONE]")])}))
    for stream in (True, False):
        reply = await gateway.chat("chat", stream=stream)
        assert (reply.whole, reply.text == text) == (True, True), reply


async def test_parallel_tool_calls_are_assembled_by_index(engines, front):
    def call(index, arguments, name=None):
        head = {"id": f"call_{index}", "type": "function"} if name else {}
        return chunk(
            tool_calls=[
                {"index": index, **head, "function": {"arguments": arguments} | ({"name": name} if name else {})}
            ]
        )

    events = [call(0, "", "f"), call(1, '{"b"', "g"), call(0, "{}"), call(1, ": 1}"), chunk("tool_calls"), "[DONE]"]
    reply = await (await front(await engines(scripts={CHAT: Script([sse(*events)])}))).chat("chat")
    assert reply.tool_calls == [("f", "{}"), ("g", '{"b": 1}')]
    assert [each["id"] for each in reply.choices[0]["message"]["tool_calls"]] == ["call_0", "call_1"]
