"""What works directly works through the gateway."""

import json

import pytest

from gateway.simulator import Script
from tests.harness import CHAT, DIALECTS, TOOLS, chunk, sse, user

JSON = "application/json"


def whole(value):
    return Script([json.dumps(value).encode()], content_type=JSON)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_any_engine_may_be_silent_while_it_writes_a_tool_call(engines, front, dialect):
    call = chunk("tool_calls", tool_calls=[{"index": 0, "id": "c", "function": {"name": "weather", "arguments": "{}"}}])
    engine = await engines(
        dialect=dialect, scripts={CHAT: Script([sse(chunk(content="Hi")), 0.3, sse(call, "[DONE]")])}
    )
    assert (await (await front(engine, timeouts={"idle": 0.1})).chat("chat", tools=TOOLS, stream=True)).whole


async def test_replayed_reasoning_does_not_fill_a_context_that_never_sees_it(engines, front):
    thought = {"role": "assistant", "content": "Done.", "reasoning_content": "let me think again " * 300}
    gateway = await front(await engines(dialect="ollama", context=1024))
    assert (await gateway.chat("chat", messages=[user("Go"), thought, thought, {"role": "tool", "content": "1"}])).whole


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a \ud83d", "a \ufffd"), ("\ude00 😀", "\ufffd 😀"), ("\\ud83d \ud83d\ud83d\ude00", "\\ud83d \ufffd😀")],
    ids=["high", "low", "escaped"],
)
async def test_half_a_surrogate_pair_becomes_a_replacement_character(engines, front, sent, read):
    engine = await engines()
    assert (await (await front(engine)).chat("chat", sent)).whole
    assert engine.requests[-1].body["messages"][0]["content"] == read


async def test_a_whole_number_may_be_written_with_a_point(engines, front):
    engine = await engines()
    reply = await (await front(engine)).chat("chat", max_tokens=4.0, n=1.0, seed=7.0)
    assert (reply.whole, reply.usage["completion_tokens"]) == (True, 4)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": "0.2"}, {"stop": [1, 2]}, {"max_tokens": -2}, {"response_format": "json"}, {"seed": 2**70}],
    ids=str,
)
async def test_what_admission_does_not_need_is_the_engines_to_judge(engines, front, fields):
    engine = await engines()
    assert (await (await front(engine)).chat("chat", **fields)).whole
    assert fields.items() <= engine.requests[-1].body.items()


@pytest.mark.parametrize(
    ("api", "fields", "answer"),
    [
        ("embeddings", {"messages": [user("river")]}, {"data": [{"embedding": [0.5]}]}),
        ("embeddings", {"content": "river"}, {"data": [{"embedding": [0.5]}]}),
        ("embeddings", {"input": {"prompt_string": "river"}}, {"data": [{"embedding": [0.5]}]}),
        ("rerank", {"query": {"content": [{"type": "text", "text": "a"}]}, "documents": ["b"]}, {"results": []}),
        ("rerank", {"query": "a", "documents": {"content": []}}, {"results": []}),
        ("rerank", {"query": "a", "texts": ["b"]}, [{"index": 0, "score": 0.5}]),
    ],
    ids=["messages", "content", "object", "query object", "documents object", "texts"],
)
async def test_each_engines_shapes_for_embeddings_and_rerank_pass(engines, front, api, fields, answer):
    engine = await engines(scripts={f"/v1/{api}": whole(answer)})
    reply = await (await front(engine)).post(f"/v1/{api}", {"model": "chat"} | fields)
    assert reply.json == (answer if isinstance(answer, list) else answer | {"model": "chat"})
    assert fields.items() <= engine.requests[-1].body.items()


@pytest.mark.parametrize("more", [{}, {"notes": ["a", "]"]}], ids=["one array", "two arrays"])
async def test_a_large_reply_of_embeddings_arrives_as_it_was(engines, front, more):
    answer = {"object": "list", "data": [{"embedding": [0.125] * 1000}] * 400, "usage": {"prompt_tokens": 7}} | more
    gateway = await front(await engines(scripts={"/v1/embeddings": whole(answer | {"model": "m"})}))
    reply = await gateway.post("/v1/embeddings", {"model": "chat", "input": "river"})
    assert reply.json == answer | {"model": "chat"}
    assert (await gateway.record(reply))["prompt_tokens"] == 7


async def test_prefill_progress_arrives_before_the_first_token(engines, front):
    progress = chunk(role="assistant") | {"prompt_progress": {"total": 9, "processed": 3}}
    gateway = await front(await engines(scripts={CHAT: Script([sse(progress), 3600])}))
    async with gateway.stream("chat", return_progress=True) as reply:
        assert b'"processed": 3' in await reply._content.readany()


async def test_prefill_progress_does_not_rule_out_another_lane(engines, front):
    progress = chunk(role="assistant") | {"prompt_progress": {"total": 9, "processed": 3}}
    gateway = await front(await engines(scripts={CHAT: Script([sse(progress)], cut=True)}), fallback=[await engines()])
    reply = await gateway.chat("chat", return_progress=True, stream=True)
    assert (reply.whole, len({event["id"] for event in reply.events})) == (True, 1)
