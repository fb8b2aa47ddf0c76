"""What an engine cut short says so, what it wrote arrives, and what it did not write does not."""

import json

import openai
import pytest

from gateway.simulator import Curve, Fault, Script
from tests.harness import CHAT, TOOLS, chunk, sse, user

RESPONSES = "/v1/responses"
JSON = "application/json"


def completed(read, written):
    text = {"type": "output_text", "text": "Once", "annotations": []}
    item = {"id": "i", "type": "message", "role": "assistant", "status": "completed", "content": [text]}
    usage = {"input_tokens": read, "output_tokens": written}
    return {"id": "r", "object": "response", "status": "completed", "output": [item], "usage": usage}


def named(*events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("read", "written", "status"),
    [(5, 16, "incomplete"), (90, 10, "incomplete"), (5, 15, "completed")],
    ids=["limit", "context", "neither"],
)
async def test_a_response_that_was_cut_is_incomplete(engines, front, stream, read, written, status):
    response = completed(read, written)
    delta = {"type": "response.output_text.delta", "item_id": "i", "delta": "Once"}
    streamed = Script([named(delta, {"type": "response.completed", "response": response})])
    script = streamed if stream else Script([json.dumps(response).encode()], content_type=JSON)
    gateway = await front(await engines(context=100, scripts={RESPONSES: script}))
    reply = await gateway.post(RESPONSES, {"model": "chat", "input": "Hi", "max_output_tokens": 16, "stream": stream})
    got = reply.events[-1]["response"] if stream else reply.json
    assert (got["status"], got["output"][-1]["status"]) == (status, status)
    assert got.get("incomplete_details") == ({"reason": "max_output_tokens"} if status == "incomplete" else None)
    assert not stream or (f"event: response.{status}\n".encode() in reply.body)
    assert not stream or reply.events[-1]["type"] == f"response.{status}"


def call(index):
    return chunk("tool_calls", tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": "weather"}}])


async def test_a_finish_reason_after_each_tool_call_loses_no_call(engines, front):
    script = Script([sse(call(0)), 2.2, sse(call(1), "[DONE]")])
    reply = await (await front(await engines(scripts={CHAT: script}))).chat("chat", tools=TOOLS, stream=True)
    assert (reply.whole, len(reply.tool_calls)) == (True, 2)
    assert [choice["finish_reason"] for choice in reply.choices] == [None, "tool_calls"]


@pytest.mark.parametrize(
    "events", [[call(0)], [chunk("stop", content="One"), chunk(content=" two")]], ids=["calls", "text"]
)
async def test_a_stream_that_breaks_after_an_early_finish_reason_is_not_whole(engines, front, events):
    gateway = await front(await engines(scripts={CHAT: Script([sse(*events)], cut=True)}))
    reply = await gateway.chat("chat", tools=TOOLS, stream=True)
    assert (reply.code, reply.finish_reason) == ("lane_failed", None)


BANNER = sse(
    *(
        {"choices": [{"delta": {"reasoning_content": text}}]}
        for text in ("━━━━━\n", "llama-swap loading model: m\n", ".", "\nDone! (3.00s)\n", "━━━━━\n", " \n")
    )
)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_loading_banner_is_not_the_models_text(engines, front, stream):
    script = Script([BANNER, sse(chunk(reasoning_content="Hm"), chunk("stop", content="Hi"), "[DONE]")])
    gateway = await front(await engines(dialect="openai", scripts={CHAT: script}))
    reply = await gateway.chat("chat", stream=stream)
    assert (reply.whole, reply.reasoning, reply.text) == (True, "Hm", "Hi")
    assert (await gateway.record(reply))["completion_tokens"] == 2


async def test_a_load_that_fails_behind_its_banner_is_retried_unseen(engines, front):
    first = await engines(dialect="openai", scripts={CHAT: Script([BANNER], cut=True)})
    reply = await (await front(first, fallback=[await engines()])).chat("chat", stream=True)
    assert (reply.whole, reply.lane, reply.reasoning) == (True, "b", "")


async def test_a_broken_responses_stream_ends_with_response_failed(engines, front):
    gateway = await front(await engines(fault=Fault("cut", after=3)))
    reply = await gateway.post(RESPONSES, {"model": "chat", "input": "Hi", "stream": True})
    first, last = reply.events[0]["response"], reply.events[-1]
    assert (last["type"], last["response"]["status"], last["response"]["id"]) == (
        "response.failed",
        "failed",
        first["id"],
    )
    assert last["response"]["error"]["code"] == "lane_failed"


async def test_heartbeats_on_responses_are_events_that_the_sdk_accepts(engines, front):
    slow = await engines(curve=Curve({1: 1000}, prefill=40), fault=Fault("cut"))
    gateway = await front(slow, fallback=[await engines()], timeouts={"heartbeat": 0.02})
    async with (
        openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any") as sdk,
        sdk.responses.stream(model="chat", input="word " * 10) as stream,
    ):
        events = [event async for event in stream]
        final = await stream.get_final_response()
    kinds = [event.type for event in events]
    assert (kinds.count("response.created"), kinds.count("response.in_progress") > 1) == (1, True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (final.id, final.output_text.split()[0]) == (events[0].response.id, "w0")


async def test_an_overflow_on_messages_has_the_words_that_agents_look_for(engines, front):
    gateway = await front(await engines(context=100))
    reply = await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": [user("word " * 999)]})
    assert (reply.status, reply.error["message"].startswith("prompt is too long")) == (400, True)
