"""`overflow: trim`."""

import json

import pytest

from gateway.core.model.tokens import Tokenizer
from gateway.protocols import PROTOCOLS
from gateway.relay.trimming import Window, trim
from tests.harness import user

pytestmark = pytest.mark.virtual_clock

CONTEXT = 1024
SYSTEM = {"role": "system", "content": "Be brief."}
HEADER = "x-pacelane-trimmed"
FILLER = " The keeper looked out over the sea." * 3


def conversation(turns, filler=FILLER):
    messages = [SYSTEM]
    for number in range(turns):
        messages += [user(f"Question {number}.{filler}"), {"role": "assistant", "content": f"Answer {number}."}]
    return messages[:-1]


@pytest.mark.parametrize("dialect", ["llama.cpp", "ollama", "vllm"])
async def test_the_oldest_turns_go_and_the_client_is_told(engines, front, dialect):
    engine = await engines(dialect=dialect, context=CONTEXT)
    gateway = await front(engine, overflow="trim")
    messages = conversation(80)
    reply = await gateway.chat("chat", messages=messages, stream=True)

    dropped, record = int(reply.headers[HEADER]), await gateway.record(reply)
    assert engine.requests[-1].body["messages"] == [SYSTEM, *messages[1 + dropped :]]
    assert (reply.whole, messages[1 + dropped]["role"], record["trimmed"]) == (True, "user", dropped)
    assert 0.35 * CONTEXT < record["prompt_tokens"] < 0.85 * CONTEXT


async def test_a_growing_conversation_keeps_its_start_for_several_turns(engines, front):
    engine = await engines(context=CONTEXT)
    gateway = await front(engine, overflow="trim")
    replies = [await gateway.chat("chat", messages=conversation(turns)) for turns in range(10, 50)]

    dropped = [int(reply.headers.get(HEADER, 0)) for reply in replies]
    assert all(reply.whole for reply in replies)
    assert (dropped[0], dropped) == (0, sorted(dropped))
    assert 2 < len(set(dropped)) < len(dropped) / 4


@pytest.mark.parametrize(
    ("settings", "messages"),
    [({}, conversation(80)), ({"overflow": "trim"}, [*conversation(3)[:-1], user(FILLER * 60)])],
    ids=["by default", "if the last turn is too long"],
)
async def test_it_is_refused(engines, front, settings, messages):
    gateway = await front(await engines(context=CONTEXT), **settings)
    reply = await gateway.chat("chat", messages=messages)
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")


async def test_nothing_is_dropped_that_a_larger_lane_holds(engines, front):
    gateway = await front(await engines(context=CONTEXT), await engines(context=8 * CONTEXT), overflow="trim")
    reply = await gateway.chat("chat", messages=conversation(80))
    assert (reply.headers["x-pacelane-lane"], reply.headers.get(HEADER)) == ("b", None)


@pytest.mark.parametrize("dialect", ["openai", "ollama"])
async def test_a_lane_whose_context_is_not_known_yet_is_trimmed_for_once_it_refuses(engines, front, dialect):
    gateway = await front(await engines(dialect=dialect, context=CONTEXT, preloaded=False), overflow="trim")
    reply = await gateway.chat("chat", messages=conversation(80))
    assert reply.whole and int(reply.headers[HEADER]) > 100


@pytest.mark.parametrize(("api", "name"), [("messages", "messages"), ("responses", "input")])
async def test_the_other_apis_are_trimmed_too(engines, front, api, name):
    engine = await engines(context=CONTEXT)
    gateway = await front(engine, overflow="trim")
    messages = conversation(80)[1:]
    reply = await gateway.post(f"/v1/{api}", {"model": "chat", name: messages, "max_tokens": 5})
    assert (reply.status, engine.requests[-1].body[name]) == (200, messages[int(reply.headers[HEADER]) :])


CALL_AND_RESULT = {
    "chat/completions": (
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": FILLER},
    ),
    "messages": (
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        user([{"type": "tool_result", "tool_use_id": "c", "content": FILLER}]),
    ),
    "responses": (
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": FILLER},
    ),
}


@pytest.mark.parametrize("api", CALL_AND_RESULT)
@pytest.mark.parametrize("window", [None, Window(64, Tokenizer()), Window(400, Tokenizer())])
def test_a_tool_call_stays_with_its_result(api, window):
    call, result = CALL_AND_RESULT[api]
    turn = [user(FILLER), call, user("Meanwhile."), result]
    body = {"model": "m", "input" if api == "responses" else "messages": turn * 8}
    request = PROTOCOLS[api](json.dumps(body).encode())

    assert {trim(request, window, least).dropped % len(turn) for least in range(1, 7 * len(turn) + 1)} == {0}
    assert trim(request, window, 7 * len(turn) + 1) is None
