"""Events that are held back, or that the gateway writes itself, still come whole and in order."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gateway.http.client import Client
from gateway.protocols.messages.request import Messages
from gateway.protocols.request import Source
from gateway.protocols.responses.request import Responses
from gateway.relay.answer import Answer
from gateway.simulator import Script
from tests.harness import CHAT, chunk, sse

SOURCE = Source(None, None, True)
MESSAGES = b'{"model":"m","max_tokens":99,"stream":true,"messages":[{"role":"user","content":"x"}]}'
RESPONSES = b'{"model":"m","input":"x","stream":true}'


def events(*each):
    return b"".join(f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n".encode() for fields in each)


def block(kind, *deltas):
    return events(
        {"type": "message_start", "message": {"id": "m", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": kind, kind: ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
    )


PLACE = {"output_index": 0, "content_index": 0, "item_id": "m"}
RESPONSE_BEGUN = events(
    {"type": "response.created", "response": {"id": "r", "status": "in_progress"}},
    {"type": "response.output_item.added", "output_index": 0, "item": {"id": "m", "type": "message", "content": []}},
    {"type": "response.content_part.added", **PLACE, "part": {"type": "output_text", "text": ""}},
    {"type": "response.output_text.delta", **PLACE, "delta": "Hi"},
)


def parsed(data):
    return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]


def relay(answer, data):
    answer.begin(streamed=True)
    return b"".join(map(answer.add, answer.next_request().reader(SOURCE).feed(data)))


def continued(request, begun, finish):
    answer = Answer(request)
    first = relay(answer, begun)
    answer.break_off()
    return parsed(first + relay(answer, sse(chunk(content=" there"), chunk(finish), "[DONE]")) + answer.end())


def test_a_continued_answer_that_is_filtered_does_not_pass_as_whole():
    message = continued(Messages(MESSAGES), block("text", {"type": "text_delta", "text": "Hi"}), "content_filter")
    assert message[-2]["delta"]["stop_reason"] == "refusal"
    response = continued(Responses(RESPONSES), RESPONSE_BEGUN, "content_filter")[-1]["response"]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "content_filter"})


def test_thinking_that_was_signed_before_a_break_keeps_its_signature():
    begun = block(
        "thinking", {"type": "thinking_delta", "thinking": "Hm"}, {"type": "signature_delta", "signature": "S"}
    )
    deltas = [event.get("delta", {}) for event in continued(Messages(MESSAGES), begun, "stop")]
    assert [delta["signature"] for delta in deltas if "signature" in delta] == ["S"]


async def test_an_ending_that_cannot_be_read_is_the_lanes_fault(engines, front):
    malformed = chunk("tool_calls", tool_calls=[{"index": 0, "id": "c", "function": "weather"}])
    gateway = await front(await engines(scripts={CHAT: Script([sse(malformed, "[DONE]")])}))
    reply = await gateway.chat("chat")
    assert (reply.status, reply.json["error"]["code"]) == (502, "lane_failed")


@pytest.mark.virtual_clock
async def test_a_token_that_comes_just_after_a_heartbeat_is_due_does_not_overtake_it():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    connection = SimpleNamespace(unsent_bytes=0, output=Mock())
    client = Client(send, {"state": {"connection": connection, "send_part": send}}, {}, 10**6)
    client.request = Responses(RESPONSES)
    client._beat()
    await client.write(relay(Answer(client.request), RESPONSE_BEGUN))
    await asyncio.sleep(1)
    numbers = [event["sequence_number"] for event in parsed(b"".join(sent))]
    assert numbers == list(range(len(numbers)))
