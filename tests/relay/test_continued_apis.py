"""Broken Messages and Responses streams are finished as chat, and their SDKs' stream helpers accept the result."""

import json

import anthropic
import openai
import pytest

from gateway.simulator import Fault, Script, words
from gateway.simulator.text import TOOL_ARGUMENTS
from tests.harness import user
from tests.relay.test_continuation import CONTINUING, preferred, reserve

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
THINK = "[[reasoning=4]] [[tokens=5]]"


async def message_from(gateway, prompt, max_tokens=100, model="chat", **fields):
    async with (
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="any", max_retries=0) as sdk,
        sdk.messages.stream(model=model, messages=[user(prompt)], max_tokens=max_tokens, **fields) as stream,
    ):
        events = [event async for event in stream]
        message = await stream.get_final_message()
    kinds = [event.type for event in events]
    assert [kinds.count(kind) for kind in ("message_start", "message_delta", "message_stop")] == [1, 1, 1]
    for kind in ("content_block_start", "content_block_stop"):
        assert [event.index for event in events if event.type == kind] == list(range(len(message.content)))
    return message


async def response_from(gateway, prompt, **fields):
    """The last event's response, which must hold what the deltas did."""
    async with (
        openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any", max_retries=0) as sdk,
        sdk.responses.stream(model="chat", input=prompt, **fields) as stream,
    ):
        events = [event async for event in stream]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, response.id) == (f"response.{response.status}", events[0].response.id)
    assert "".join(event.delta for event in events if event.type.endswith("output_text.delta")) == response.output_text
    for kind in ("response.output_item.added", "response.output_item.done"):
        assert [event.item.id for event in events if event.type == kind] == [item.id for item in response.output]
    return response


@pytest.fixture
def breaking(engines, front):
    """A gateway whose first lane breaks after so many tokens."""

    async def build(after, second="llama.cpp", **settings):
        a, b = await engines(fault=Fault("cut", after=after)), await engines(dialect=second, **settings)
        return await front(preferred(a), reserve(b)), b

    return build


@pytest.mark.parametrize("second", CONTINUING)
async def test_a_message_is_finished_in_the_same_block(breaking, second):
    gateway, lane = await breaking(5, second)
    broken = await message_from(gateway, "[[tokens=12]]", system="Be brief")
    unbroken = await message_from(lane, "[[tokens=12]]", system="Be brief", model="m")
    assert ([block.text for block in broken.content], broken.stop_reason) == ([words(12)], "end_turn")
    assert broken.usage.output_tokens == 12
    read = [each.usage.input_tokens + (each.usage.cache_read_input_tokens or 0) for each in (broken, unbroken)]
    assert read[0] == read[1] > 0


@pytest.mark.parametrize("second", CONTINUING)
async def test_a_response_is_finished_in_the_same_item(breaking, second):
    gateway, lane = await breaking(5, second)
    response = await response_from(gateway, "[[tokens=12]]", instructions="Be brief", temperature=0.5)
    assert (response.status, len(response.output), response.output_text) == ("completed", 1, words(12))
    assert (response.usage.output_tokens, response.model) == (12, "chat")
    asked = lane.requests[-1].body
    assert ([turn["role"] for turn in asked["messages"]], asked["temperature"]) == (
        ["system", "user", "assistant"],
        0.5,
    )


@pytest.mark.parametrize("after", [2, 4, 6], ids=["in reasoning", "at its end", "in the answer"])
async def test_thinking_on_messages(breaking, after):
    thinking, text = (await message_from((await breaking(after))[0], THINK)).content
    assert (thinking.thinking, thinking.signature, text.text) == (words(4, "r"), "", words(5))


@pytest.mark.parametrize("after", [2, 4, 6], ids=["in reasoning", "at its end", "in the answer"])
async def test_reasoning_on_responses(breaking, after):
    response = await response_from((await breaking(after))[0], THINK)
    reasoning, _ = response.output
    assert ([part.text for part in reasoning.content], response.output_text) == ([words(4, "r")], words(5))


@pytest.mark.parametrize("after", [3, 8], ids=["before the limit", "at it"])
async def test_the_limit_covers_a_whole_message(breaking, after):
    message = await message_from((await breaking(after))[0], "Hi", max_tokens=8)
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (words(8), "max_tokens", 8)


@pytest.mark.parametrize("after", [3, 8], ids=["before the limit", "at it"])
async def test_the_limit_covers_a_whole_response(breaking, after):
    response = await response_from((await breaking(after))[0], "Hi", max_output_tokens=8)
    assert (response.output_text, response.status, response.usage.output_tokens) == (words(8), "incomplete", 8)


async def test_the_lane_that_continues_a_message_may_call_a_tool(breaking):
    message = await message_from((await breaking(2))[0], THINK, tools=[{"name": "weather", "input_schema": SCHEMA}])
    _, call = message.content
    assert (call.name, call.input, message.stop_reason) == ("weather", json.loads(TOOL_ARGUMENTS), "tool_use")


async def test_the_lane_that_continues_a_response_may_call_a_tool(breaking):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    _, call = (await response_from((await breaking(2))[0], THINK, tools=tools)).output
    assert (call.name, call.arguments, call.status) == ("weather", TOOL_ARGUMENTS, "completed")


async def test_a_block_that_was_closed_just_before_the_break_goes_on(engines, front):
    events = [
        {"type": "message_start", "message": {"id": "m", "content": [], "usage": {"input_tokens": 9}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "w0"}},
        {"type": "content_block_stop", "index": 0},
    ]
    script = Script([f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode() for each in events], cut=True)
    gateway = await front(preferred(await engines(scripts={"/v1/messages": script})), reserve(await engines()))
    assert [block.text for block in (await message_from(gateway, "[[tokens=3]]")).content] == [words(3)]


@pytest.mark.parametrize(
    ("fields", "second", "why"),
    [
        ({"stop_sequences": ["END"]}, {}, "no form for `stop_sequences`"),
        ({"tools": [{"name": "weather", "input_schema": SCHEMA}]}, {}, "it is a tool call"),
        ({}, {"continues": False}, "would start the answer again"),
    ],
    ids=["no chat form", "a call begun", "a closed template"],
)
async def test_where_it_is_unsafe_the_sdk_raises(breaking, fields, second, why):
    gateway, lane = await breaking(2, **second)
    with pytest.raises(anthropic.APIError, match=why):
        await message_from(gateway, "Hi", **fields)
    assert not any(request.token_times for request in lane.requests)
