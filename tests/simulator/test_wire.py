"""The simulator speaks each API well enough for the official SDKs, and has each engine's quirks."""

import ssl

import anthropic
import httpx
import openai
import pytest
import trustme

from gateway.simulator import TOOL_ARGUMENTS, Fault, words
from tests.harness import DIALECTS, TOOLS, Client, until, user


@pytest.fixture
async def direct(engines):
    """Starts an engine, and gives it with a client of its own."""
    clients = []

    async def start(**settings):
        engine = await engines(**settings)
        clients.append(Client(engine.url))
        return engine, clients[-1]

    yield start
    for client in clients:
        await client.close()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_chat_gives_reasoning_then_numbered_words(direct, dialect, stream):
    engine, client = await direct(dialect=dialect, tokens_per_event=2)
    reply = await client.chat("m", "[[reasoning=3]] [[tokens=5]]", stream=stream)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("r0 r1 r2", "w0 w1 w2 w3 w4", "stop")
    assert len(engine.requests[0].token_times) == 8


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_tools_are_called(direct, dialect, stream):
    _, client = await direct(dialect=dialect)
    reply = await client.chat("m", tools=TOOLS, stream=stream)
    assert (reply.tool_calls, reply.finish_reason) == ([("weather", TOOL_ARGUMENTS)], "tool_calls")


async def test_the_openai_sdk_reads_every_api(engines):
    engine = await engines()
    async with openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="none") as sdk:
        assert (await sdk.completions.create(model="m", prompt="Hi", max_tokens=3)).choices[0].text == words(3)
        assert len((await sdk.embeddings.create(model="m", input=["a", "b"])).data) == 2
        assert (await sdk.responses.create(model="m", input="[[tokens=3]]")).output_text == words(3)
        async with sdk.responses.stream(model="m", input="[[reasoning=2]] [[tokens=3]]") as stream:
            assert (await stream.get_final_response()).output_text == words(3)


async def test_the_anthropic_sdk_reads_messages(engines):
    engine = await engines(dialect="vllm")
    request = {"model": "m", "messages": [user("[[reasoning=2]] [[tokens=3]]")]}
    async with anthropic.AsyncAnthropic(base_url=engine.url, api_key="none") as sdk:
        whole = await sdk.messages.create(max_tokens=9, **request)
        async with sdk.messages.stream(max_tokens=9, **request) as stream:
            streamed = await stream.get_final_message()
        counted = await sdk.messages.count_tokens(**request)
    for message in (whole, streamed):
        assert (message.content[0].thinking, message.content[1].text) == ("r0 r1", words(3))
        assert (message.stop_reason, message.usage.input_tokens) == ("end_turn", counted.input_tokens)


async def test_rerank_puts_the_best_document_first(direct):
    _, client = await direct()
    reply = await client.post("/v1/rerank", {"model": "m", "query": "red fox", "documents": ["a dog", "a red fox"]})
    assert [result["index"] for result in reply.json["results"]] == [1, 0]


FLAGS = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("settings", "flags", "text"),
    [
        ({"dialect": "llama.cpp"}, {}, " w2 w3"),
        ({"dialect": "vllm"}, FLAGS, " w2 w3"),
        ({"dialect": "vllm"}, {}, words(4)),
        ({"dialect": "ollama"}, {}, " w2 w3"),
        ({"dialect": "ollama", "continues": False}, FLAGS, words(4)),
        ({"dialect": "openai"}, FLAGS, words(4)),
    ],
)
async def test_who_continues_an_assistant_turn(direct, settings, flags, text):
    _, client = await direct(**settings)
    messages = [user("[[tokens=4]]"), {"role": "assistant", "content": "w0 w1"}]
    assert (await client.chat("m", messages=messages, stream=True, **flags)).text == text


@pytest.mark.parametrize(("dialect", "status"), [("llama.cpp", 400), ("vllm", 400), ("openai", 400), ("ollama", 200)])
async def test_only_ollama_takes_a_prompt_that_does_not_fit(direct, dialect, status):
    _, client = await direct(dialect=dialect, context=100)
    assert (await client.chat("m", "7" * 200)).status == status


async def test_ollama_loads_on_demand(direct):
    engine, client = await direct(dialect="ollama", models=["a", "b"], preloaded=False)
    assert (await client.get("/api/ps")).json == {"models": []}
    await client.chat("b")
    assert [model["name"] for model in (await client.get("/api/ps")).json["models"]] == engine.loads == ["b:latest"]


async def test_a_router_loads_a_model_to_show_its_props(direct):
    engine, client = await direct(router=True, preloaded=False)
    assert (await client.get("/props?model=m&autoload=false")).status == 400
    assert engine.loads == []
    assert (await client.get("/props?model=m")).json["total_slots"] == engine.slots
    assert engine.loads == ["m"]


@pytest.mark.parametrize(
    ("dialect", "kind", "error", "done", "cut"),
    [
        ("llama.cpp", "error", True, False, False),
        ("vllm", "error", True, True, False),
        ("ollama", "error", False, False, False),
        ("vllm", "vanish", False, False, False),
        ("vllm", "cut", False, False, True),
    ],
)
async def test_broken_streams_end_as_the_real_ones_do(direct, dialect, kind, error, done, cut):
    _, client = await direct(dialect=dialect, fault=Fault(kind, after=3))
    reply = await client.chat("m", stream=True)
    assert (reply.text, reply.finish_reason) == (words(3), None)
    assert (reply.error is not None, reply.done, reply.cut) == (error, done, cut)


async def test_a_fault_can_be_limited_by_marker_and_count(direct):
    _, client = await direct(fault=Fault("status", status=503, marker="poison", times=1))
    assert [(await client.chat("m", prompt)).status for prompt in ("fine", "poison", "poison")] == [200, 503, 200]


async def test_a_hung_request_holds_its_slot_until_the_client_leaves(direct):
    engine, client = await direct(fault=Fault("hang", after=2))
    async with client.stream("m") as reply:
        await reply.read(tokens=2)
        assert engine.active == 1
    await until(lambda: engine.active == 0)
    assert engine.requests[0].outcome == "cancelled"


async def test_a_paused_reply_goes_on_when_released(direct):
    engine, client = await direct(fault=Fault("pause", after=2))
    async with client.stream("m", "[[tokens=5]]") as reply:
        await until(lambda: len(engine.requests[0].token_times) == 5)
        assert (await reply.read(tokens=2)).text == words(2)
        engine.fault.release()
        await reply.read()
    assert (reply.whole, reply.text, engine.requests[0].outcome) == (True, words(5), "finished")


async def test_a_killed_engine_drops_its_streams_and_restarts_on_its_port(direct):
    engine, client = await direct()
    async with client.stream("m", max_tokens=30_000) as reply:
        await reply.read(tokens=1)
        await engine.kill()
        await reply.read()
    assert reply.cut
    await engine.start()
    assert (await client.chat("m")).whole


async def test_tls_and_an_api_key(engines):
    authority = trustme.CA()
    server, trusting = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(trusting)
    engine = await engines(tls=server, api_key="secret")
    async with httpx.AsyncClient(base_url=engine.url, verify=trusting, trust_env=False) as http:
        assert (await http.get("/health")).status_code == 200
        assert (await http.get("/props")).status_code == 401
        assert (await http.get("/props", headers={"authorization": "Bearer secret"})).status_code == 200
