"""Replies that are whole, or cut, in ways that are easy to misjudge."""

import json

import pytest

from gateway.simulator import Curve, Script
from tests.harness import CHAT, TOOLS, chat_config, chunk, sse

JSON = "application/json"
USAGE = {"usage": {"prompt_tokens": 5, "completion_tokens": 3}}


def call(index, finish=None):
    return chunk(finish, tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": "weather"}}])


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        (Script([sse(call(0), chunk("tool_calls") | USAGE)], cut=True), 1),
        (Script([sse(call(0, "tool_calls"), chunk() | {"choices": []} | USAGE)], cut=True), 1),
        (Script([sse(call(0, "tool_calls"), call(1), "[DONE]")]), 2),
    ],
    ids=["usage at the finish", "usage after it", "no second finish"],
)
async def test_tool_calls_that_end_untidily_are_whole(engines, front, script, calls):
    reply = await (await front(await engines(scripts={CHAT: script}))).chat("chat", tools=TOOLS, stream=True)
    assert (reply.whole, len(reply.tool_calls)) == (True, calls)
    assert [choice["finish_reason"] for choice in reply.choices if choice["finish_reason"]] == ["tool_calls"]


async def test_a_reply_that_is_not_streamed_has_time_to_be_written(engines, front):
    engine = await engines(curve=Curve({1: 50}, prefill=100_000))
    gateway = await front({"url": engine, "speed": {"decode": 50}}, timeouts={"first_token": 0.2})
    reply = await gateway.chat("chat", "[[tokens=30]]", tools=TOOLS, tool_choice="none")
    assert (reply.whole, reply.usage["completion_tokens"]) == (True, 30)


async def test_a_response_cut_at_a_lowered_limit_is_incomplete(engines, front):
    engine = await engines(dialect="vllm", context=512)
    gateway = await front(engine)
    asked = {"model": "chat", "input": "clause " * 100, "max_output_tokens": 4000}
    await gateway.post("/v1/responses", asked)
    lowered = engine.requests[-1].body["max_output_tokens"]
    response = {"status": "completed", "output": [], "usage": {"input_tokens": 1, "output_tokens": lowered + 50}}
    engine.scripts = {"/v1/responses": Script([json.dumps(response).encode()], content_type=JSON)}
    assert lowered + 51 < 512
    assert (await gateway.post("/v1/responses", asked)).json["status"] == "incomplete"


async def test_a_bracket_in_a_routes_name_does_not_break_a_large_reply(engines, configure):
    answer = {"model": "m", "usage": {"prompt_tokens": 1}, "data": [{"embedding": [0.5] * 300_000}]}
    config = chat_config(
        await engines(scripts={"/v1/embeddings": Script([json.dumps(answer).encode()], content_type=JSON)})
    )
    config["routes"] = {"e[1m]": config["routes"]["chat"]}
    reply = await (await configure(config)).post("/v1/embeddings", {"model": "e[1m]", "input": "river"})
    assert reply.json == answer | {"model": "e[1m]"}
