"""What a lane cannot do goes to another, a client's words blame nobody, and the gateway's troubles are its own."""

import asyncio
import json
import resource
import time

import pytest

from gateway.domain import Kind, State
from gateway.engines.faults import Fault, ReadingReply, classify
from gateway.engines.watcher import Address, Watcher
from gateway.protocols.chunks import read_object
from gateway.protocols.sse import EventReader
from gateway.simulator import Script
from tests.harness import CHAT

TELLING = [
    "Context size has been exceeded.",
    "Loading model",
    "model 'm' not found",
    "server busy",
    "maximum context length is 9 tokens",
    "m is not a multimodal model",
    "model is not loaded",
    "max_tokens must be at least 1, got -500.",
]
ECHOES = [
    "1 validation error:\n  {{'type': 'float_parsing', 'loc': 'body.temperature', 'input': '{}'}}",
    "[{{'type': 'float_parsing', 'input': '{}'}}]",
    "Invalid tool_choice: {}",
    'role "{}" is not allowed',
    "Bad value. (parameter=stop, value={})",
    "Invalid request: Invalid tool_choice: {}",
    """Error code: 400 - {{'error': {{'message': "Invalid tool_choice: {}"}}}}""",
    "Invalid tool_choice: {{'error': {{'message': '{}'}}}}",
]


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}}).encode()


@pytest.fixture
async def server_of():
    servers = []

    async def probed(engine, connect_timeout=3):
        servers.append(server := Watcher(Address(engine.url, None, None, None, connect_timeout)))
        await server.check()
        return server

    yield probed
    for server in servers:
        await server.connection.close()


@pytest.mark.parametrize(("status", "kind"), [(400, Kind.REFUSED), (500, Kind.ERROR), (503, Kind.ERROR)])
@pytest.mark.parametrize("echo", ECHOES)
def test_echoed_words_change_nothing(echo, status, kind):
    assert {classify(status, error(echo.format(words))).kind for words in TELLING} == {kind}


@pytest.mark.parametrize(("dialect", "kind"), [("llama.cpp", Kind.POOL), ("vllm", Kind.ERROR), ("ollama", Kind.ERROR)])
async def test_an_engine_is_read_by_its_own_wording(engines, server_of, dialect, kind):
    script = Script([error("Context size has been exceeded.")], status=500)
    server = await server_of(await engines(dialect=dialect, scripts={CHAT: script}))
    with pytest.raises(Fault) as raised:
        await server.connection.json(CHAT, {})
    assert raised.value.kind is kind


@pytest.mark.parametrize(
    "body",
    [
        error("The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
        error("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens)."),
        error("Requested token count exceeds the model's maximum context length of 4096 tokens."),
        b'{"error": "The number of tokens to keep from the initial prompt is greater than the context length."}',
        b'{"error": "Trying to keep the first 5000 tokens when context the overflows."}',
        b'{"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000"}',
        b'{"detail": "Prompt length 5000 is greater than max_seq_len 4096"}',
        error("Shorten it.", code="context_length_exceeded"),
        error("Invalid request: This model's maximum context length is 4096 tokens."),
        error("[ERROR] prompt is too long"),
        error("Error code: 400 - {'error': {'message': 'the request exceeds the available context size'}}"),
        error("""OpenAIException - Error code: 400 - {'message': "This model's maximum context length is 9"}"""),
        error('HTTP 400: {"error":"Trying to keep the first 9120 tokens when context the overflows."}'),
        error("Input length 5000 exceeds the maximum allowed input length of 4096 tokens."),
        error("Prompt contains 5000 tokens, too large for model"),
    ],
)
def test_other_servers_overflows(body):
    assert classify(400, body).kind is classify(None, body).kind is Kind.CONTEXT


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "Context size has been exceeded.", Kind.CONTEXT),
        (400, "max_tokens must be at least 1, got -500.", Kind.CONTEXT),
        (400, "max_tokens must be at least 1, got -1.", Kind.REFUSED),  # the client's way to ask for no limit
        (400, "Invalid request: model 'm' not found", Kind.REFUSED),
        (500, "Invalid request: Context size has been exceeded.", Kind.ERROR),
        (503, "Error code: 503 - {'error': {'message': 'server busy'}}", Kind.ERROR),
    ],
)
def test_a_refusal_or_a_wrapped_message_never_sets_the_lanes_state(status, message, kind):
    assert classify(status, error(message)).kind is kind


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        (400, 'tool_choice=function "get_weather" requires --tool-call-parser to be set'),
        (500, "tools param requires --jinja flag"),
        (400, "registry.ollama.ai/library/smol:latest does not support tools"),
        (400, "At most 0 image(s) may be provided in one prompt."),
        (400, "model is not loaded"),
        (500, "input (600 tokens) is too large to process. increase the physical batch size (current batch size: 512)"),
    ],
)
def test_what_a_lane_cannot_do_keeps_its_remedy(status, message):
    fault = classify(status, error(message))
    assert (fault.kind, fault.text) == (Kind.UNSUPPORTED, message)


@pytest.mark.parametrize(
    ("tail", "kind", "text"),
    [
        (b'{"error": "out of memory"}', Kind.ERROR, "out of memory"),
        (b'{"error": {"message": "slow down", "code": "429"}}\n', Kind.BUSY, "slow down"),
        (b'{\n  "error": {\n    "message": "no",\n    "type": "invalid_request_error"\n  }\n}\n', Kind.REFUSED, "no"),
        (b'{"detail": "out of memory"}', Kind.ERROR, "out of memory"),
        (b"proxy error: Failed to read connection", Kind.BROKEN, "proxy error: Failed to read connection"),
    ],
)
@pytest.mark.parametrize("gap", [b"\n", b"\n\n"])
def test_an_error_with_no_framing_follows_the_events_before_it(gap, tail, kind, text):
    reader = EventReader()
    first, (name, data) = reader.feed(b"data: {}" + gap + tail) + reader.close()
    with pytest.raises(Fault) as raised, ReadingReply():
        read_object(data, name)
    assert (first, raised.value.kind, raised.value.text) == ((b"", b"{}"), kind, text)


async def test_a_lack_of_descriptors_leaves_a_server_up(engines, server_of):
    server = await server_of(await engines())
    await server.connection.close()  # so that a new socket is needed
    fresh = Watcher(Address(server.connection.url, None, None, None, 3))
    fresh.inherit(server)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(Fault) as raised:
            await fresh.connection.json("/props")
        fresh.note_failure(raised.value.kind, raised.value.summary)
        await fresh.check()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await fresh.connection.close()
    assert (raised.value.kind, fresh.state) == (Kind.LOCAL, State.UP)


@pytest.mark.parametrize(("connect", "whole"), [(0.1, 5), (5, 0.1)], ids=["connecting", "waiting"])
async def test_a_timeout_that_the_gateway_slept_through_is_its_own(engines, connect, whole):
    server = Watcher(Address((await engines()).url, None, None, None, connect))
    asyncio.get_running_loop().call_soon(time.sleep, 0.2)
    with pytest.raises(Fault) as raised:
        await server.connection.json("/props", timeout=whole)
    await server.connection.close()
    assert raised.value.kind is Kind.LOCAL


async def test_a_server_that_is_too_busy_for_probes_stays_up(engines, server_of, monkeypatch):
    monkeypatch.setattr("gateway.engines.watcher.FAILING_TO_BE_DOWN", 0)
    engine = await engines(dialect="openai")
    server = await server_of(engine)
    engine.scripts["/v1/models"] = Script([error("Too many requests")], status=429)
    await server.check()
    assert server.state is State.UP
