"""Every shape of usage is counted whole, and once."""

import json

import pytest
from msgspec import Raw

from gateway.domain import Usage
from gateway.protocols.chunks import read_usage
from gateway.protocols.delta import Delta, Part
from gateway.protocols.messages.reader import MessagesReader
from gateway.protocols.messages.writer import MessagesWriter

READ, WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"
COLD = {"input_tokens": 10, WRITTEN: 900, READ: 90}


def started(reader, usage):
    return reader.read(b"message_start", json.dumps({"type": "message_start", "message": {"usage": usage}}).encode())[0]


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        (COLD | {"output_tokens": 5}, (1000, 5, 90)),
        ({"input_tokens": 0, WRITTEN: 1000, READ: None}, (1000, None, None)),
        ({"prompt_tokens": 1000, "completion_tokens": 5, READ: 90, WRITTEN: 900}, (1000, 5, 90)),
        ({"prompt_n": 910, "cache_n": 90, "predicted_n": 5}, (1000, 5, 90)),
        ({"total_tokens": 1000}, (1000, None, None)),
        ({"prompt_tokens": 0, "total_tokens": 1000}, (1000, None, None)),
        ({"completion_tokens": 5, "total_tokens": 1005}, (1000, 5, None)),
        ({"prompt_tokens": 1000, "completion_tokens": 5, "total_tokens": 1055}, (1000, 55, None)),
        ({"prompt_tokens": 1000.0, "completion_tokens": "5"}, (1000, 5, None)),
    ],
)
def test_a_replys_usage(usage, counted):
    assert read_usage(Raw(json.dumps(usage).encode())) == counted


@pytest.mark.parametrize(
    ("at_start", "at_end"),
    [
        (COLD, {}),
        (COLD, COLD),
        ({"input_tokens": 0}, COLD),
        ({"input_tokens": 1000}, COLD),
        ({"input_tokens": 1200}, COLD),
        (COLD, {"input_tokens": 10}),
        (COLD, {"input_tokens": 1000}),
        (COLD, {"input_tokens": 10, WRITTEN: None, READ: None}),
        (COLD, {"input_tokens": 0, WRITTEN: 0, READ: 0}),
        ({"input_tokens": 10}, {WRITTEN: 900, READ: 90}),
    ],
)
def test_a_messages_stream_may_count_its_prompt_at_either_end(at_start, at_end):
    started(reader := MessagesReader(), at_start)
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": at_end | {"output_tokens": 5}}
    assert reader.read(b"message_delta", json.dumps(end).encode())[0].usage == (1000, 5, 90)


def test_the_output_that_a_stream_starts_with_is_no_count_of_its_answer():
    assert started(MessagesReader(), COLD | {"output_tokens": 1}).usage == (1000, None, 90)


def test_a_client_sums_the_prompt_once_after_a_continuation():
    writer = MessagesWriter("chat")
    writer.write(started(MessagesReader(), COLD))
    events = writer.end([Delta(Part.ENDING, finish="stop")], Usage(1000, 5, 90))
    (end,) = (json.loads(line[5:]) for line in events.splitlines() if line.startswith(b"data") and b"usage" in line)
    assert sum((COLD | end["usage"])[name] for name in COLD) == 1000
