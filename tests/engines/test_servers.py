"""Servers that refine the main engines, each scripted from what its source says."""

import asyncio
import json

import pytest

from gateway.domain import Api, Feature, Kind
from gateway.engines.faults import classify
from gateway.engines.watcher import Address, Watcher
from gateway.simulator import Curve, Fault, Script
from tests.harness import CHAT, TOOLS, user

LONG = "river stone " * 1000


def page(value, status=200):
    return Script([json.dumps(value).encode()], status=status, content_type="application/json")


def listing(owner, *cards):
    return {"/v1/models": page({"data": [{"owned_by": owner, **card} for card in cards]})}


def props(slots, context, **others):
    return {"/props": page({"total_slots": slots, "default_generation_settings": {"n_ctx": context}, **others})}


def asked(engine, path):
    return [request for request in (*engine.probes, *engine.requests) if request.path == path]


@pytest.fixture
async def watched(engines):
    """`await watched(scripts)` is a scripted server and the gateway's view of it, probed once."""
    servers = []

    async def start(scripts, dialect="openai", configured=None):
        engine = await engines(dialect=dialect, scripts=scripts)
        servers.append(server := Watcher(Address(engine.url, configured, None, None, 3)))
        await server.check()
        return engine, server

    yield start
    for server in servers:
        await server.connection.close()


# llama-swap


def llama_swap(command="llama-server", listed_alias=True, **states):
    def card(name, model, **own):
        return {
            "id": name,
            "status": {"value": "loaded" if model in states else "unloaded"},
            "meta": {"llamaswap": own},
        }

    cards = [card("a", "a", type="model", aliases=["a:high"]), card("b", "b", type="model")]
    cards += [card("a:high", "a", type="alias", modelID="a")] * listed_alias
    running = [{"model": model, "state": state, "cmd": command} for model, state in states.items()]
    return listing("llama-swap", *cards) | {"/running": page({"running": running})} | props(2, 1024)


@pytest.mark.parametrize("configured", [None, "openai"])
async def test_llama_swap_is_asked_about_a_running_model_once_and_the_answer_is_kept(watched, configured):
    engine, server = await watched(llama_swap(a="ready"), configured=configured)
    await server.check()
    assert [facts.loaded for facts in server.models] == [True, False, True]
    engine.scripts |= llama_swap()
    await server.check()
    assert [(f.slots, f.context, f.loaded) for f in server.models] == [
        (2, 1024, False),
        (4, None, False),
        (2, 1024, False),
    ]
    assert len(asked(engine, "/props")) == 1


@pytest.mark.parametrize("states", [{}, {"a": "starting"}, {"a": "stopping"}, {"b": "ready", "a": "starting"}])
async def test_looking_at_llama_swap_loads_nothing(watched, states):
    engine, server = await watched(llama_swap(**states))
    assert not server.models[0].loaded
    assert {request.path for request in engine.probes} == {"/v1/models", "/running"}


async def test_llama_swap_is_asked_again_when_a_models_command_changes(watched):
    engine, server = await watched(llama_swap(a="ready"))
    engine.scripts |= llama_swap("llama-server -c 8192", a="ready") | props(1, 8192)
    await server.check()
    assert server.models[0].context == 8192


@pytest.mark.parametrize(("status", "times"), [(404, 1), (429, 2)])
async def test_llama_swap_is_asked_again_only_if_it_was_busy(watched, status, times):
    engine, server = await watched(llama_swap(a="ready") | {"/props": page({}, status)})
    await server.check()
    assert (server.state, len(asked(engine, "/props"))) == ("up", times)


@pytest.mark.parametrize("listed", [True, False])
async def test_a_llama_swap_alias_has_its_models_context_and_is_sent_as_it_is(engines, front, listed):
    engine = await engines(dialect="openai", models=["a:high"], scripts=llama_swap(listed_alias=listed, a="ready"))
    gateway = await front({"url": engine, "model": "a:high"})
    assert (await gateway.chat("chat")).whole
    assert {request.body["model"] for request in asked(engine, CHAT)} == {"a:high"}
    assert (await gateway.chat("chat", LONG)).code == "context_length_exceeded"


@pytest.mark.virtual_clock
async def test_llama_swaps_concurrency_limit_is_waited_out(engines, front):
    limit = Fault("status", status=429, message="Too many requests", marker="mine", times=6)
    engine = await engines(dialect="openai", model="a", scripts=llama_swap(a="ready"), fault=limit)
    gateway = await front({"url": engine, "model": "a"})
    assert (await gateway.chat("chat", "mine")).whole


# llama.cpp's router


def router(status="loaded", **settings):
    card = {"id": "m", "aliases": ["nick"], "status": {"value": status}}
    return listing("llamacpp", card) | props(1, 4096, role="router", max_instances=1, **settings)


@pytest.mark.parametrize(("lane", "routes"), [({}, {}), ({"model": "nick"}, {}), ({}, {"nick": {"lanes": ["a/nick"]}})])
async def test_a_routers_alias_reaches_the_models_lane(engines, configure, lane, routes):
    engine = await engines(router=True, scripts=router())
    gateway = await configure({"lanes": {"a": {"url": engine, **lane}}, "routes": routes})
    reply = await gateway.chat("nick")
    assert (reply.whole, reply.lane) == (True, "a")


async def test_a_router_that_does_not_load_on_demand_is_passed_over_and_not_rested(engines, front):
    refusal = page({"error": {"code": 400, "message": "model is not loaded", "type": "invalid_request_error"}}, 400)
    engine = await engines(router=True, scripts=router("unloaded", models_autoload=False) | {CHAT: refusal})
    gateway = await front(engine)
    for _ in range(6):
        assert "model is not loaded" in (await gateway.chat("chat")).error["message"]
    del engine.scripts[CHAT]
    assert (await gateway.chat("chat")).whole


@pytest.mark.virtual_clock
@pytest.mark.parametrize("unloaded_for", [0, 10], ids=["before a check", "after one"])
async def test_a_router_is_asked_for_a_load_once_by_requests_that_come_together(engines, serve, unloaded_for):
    """A real one kills the load for a second request that has found the model unloaded too."""
    engine = await engines(router=True, models=("a", "b"), load_seconds=1)
    engine.unload("b")
    gateway = await serve({"lanes": {"box": {"url": engine, "max_loaded": 1}}})
    evicting = asyncio.create_task(gateway.chat("b", max_tokens=1))
    await asyncio.sleep(0.5)
    engine.unload("a")
    await asyncio.sleep(unloaded_for)

    replies = await asyncio.gather(evicting, *(gateway.chat("a", f"Question {n}", max_tokens=1) for n in range(4)))

    assert all(reply.whole for reply in replies)
    assert engine.loads == ["b", "a"]
    assert sum(each.query == {"model": "a"} for each in asked(engine, "/props")) == 1  # or each would repeat a failure


# SGLang

INFO = {
    "max_total_num_tokens": 20000,
    "max_req_input_len": 4090,
    "max_running_requests": None,
    "internal_states": [{"effective_max_running_requests_per_dp": 24}] * 2,
}


def sglang(path="/server_info", **info):
    return listing("sglang", {"id": "m", "max_model_len": 4096}) | {path: page(INFO | info)}


@pytest.mark.parametrize(
    ("path", "limits"),
    [("/server_info", (48, 40000, 4090)), ("/get_server_info", (48, 40000, 4090)), ("/hidden", (4, None, 4096))],
)
async def test_sglang_tells_its_slots_pool_and_context_once(watched, path, limits):
    engine, server = await watched(sglang(path))
    await server.check()
    assert [(facts.slots, facts.context_pool, facts.context) for facts in server.models] == [limits]
    assert len(asked(engine, "/server_info")) == 1


async def test_sglang_counts_a_prompt_near_its_limit(engines, front):
    engine = await engines(dialect="vllm", scripts=sglang() | {"/tokenize": page({"count": 4095})})
    assert "the prompt has 4095" in (await (await front(engine)).chat("chat", LONG * 2)).error["message"]


async def test_sglang_continues_a_broken_answer(engines, front):
    fault = Fault("cut", after=4, marker="mine", times=1)
    lanes = [await engines(dialect="vllm", scripts=sglang(), fault=fault) for _ in range(2)]
    reply = await (await front(*lanes)).chat("chat", "mine", stream=True)
    assert reply.whole
    assert reply.text.split() == [f"w{number}" for number in range(16)]


@pytest.mark.parametrize(
    "message",
    [
        "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
        "Requested token count exceeds the model's maximum context length of 4096 tokens.",
        "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens). Use a shorter input",
        "Multimodal prompt is too long after expanding multimodal tokens.",
    ],
)
def test_sglangs_overflows_are_understood(message):
    body = {"object": "error", "message": message, "type": "BadRequestError", "code": 400}
    assert classify(400, json.dumps(body).encode()).kind is Kind.CONTEXT


# LM Studio


async def test_lm_studio_tells_the_context_of_each_loaded_instance(watched):
    instances = [
        {"id": "x", "config": {"context_length": 2048, "parallel": 2}},
        {"id": "x:2", "config": {"context_length": 8192}},
    ]
    models = [
        {"key": "x", "loaded_instances": instances, "capabilities": {"vision": False}},
        {"key": "y", "loaded_instances": [], "type": "embedding", "max_context_length": 512, "size_bytes": 99},
    ]
    cards = listing("organization_owner", {"id": "x"}, {"id": "x:2"}, {"id": "y"})
    _, server = await watched(cards | {"/api/v1/models": page({"models": models})})
    first, second, cold = server.models
    assert (first.context, first.slots, first.lacks) == (2048, 2, {Feature.IMAGES})
    assert (second.context, second.loaded) == (8192, True)
    assert (cold.context, cold.loaded, cold.size, Api.CHAT in cold.lacks) == (None, False, 99, True)


async def test_lm_studios_error_may_be_a_string(engines, front):
    error = page({"error": "The model is loaded with context length of only 4096 tokens, which is not enough."}, 400)
    engine = await engines(dialect="openai", scripts=listing("organization_owner", {"id": "m"}) | {CHAT: error})
    assert (await (await front(engine)).chat("chat")).code == "context_length_exceeded"


# ik_llama.cpp


def ik_llama():
    return props(1, 512, system_prompt="", n_ctx=512)


def stops_after(prompt, written):
    """A stream that says `stop`, in pieces that end in mid-line."""
    events = [
        {"choices": [{"index": 0, "delta": {"content": 'a "finish_reason":"stop"'}}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"completion_tokens": written, "prompt_tokens": prompt}},
    ]
    data = "".join(f"data: {json.dumps({'id': 'c'} | event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"
    return Script([data[start : start + 37] for start in range(0, len(data), 37)])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("usage", "limit", "finish"), [((9, 20), 20, "length"), ((9, 19), 20, "stop"), ((9, 600), None, "length")]
)
async def test_ik_llama_does_not_pass_a_cut_answer_as_whole(engines, front, usage, limit, finish, stream):
    gateway = await front(await engines(scripts=ik_llama() | {CHAT: stops_after(*usage)}))
    reply = await gateway.chat("chat", max_tokens=limit, stream=stream)
    assert (reply.finish_reason, reply.text) == (finish, 'a "finish_reason":"stop"')


async def test_nor_one_that_it_does_not_stream(engines, front):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Half"}, "finish_reason": "stop"}
    whole = page({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 20}})
    gateway = await front(await engines(scripts=ik_llama() | {CHAT: whole}))
    assert (await gateway.chat("chat", max_tokens=20, tools=TOOLS)).finish_reason == "length"


@pytest.mark.parametrize("lane", [{}, {"engine": "llama.cpp"}])
async def test_ik_llama_is_sent_no_prompt_that_it_would_cut_even_if_it_cannot_count(engines, front, lane):
    engine = await engines(scripts=ik_llama() | {"/apply-template": page({}, 404)})
    gateway = await front({"url": engine, **lane})
    assert (await gateway.chat("chat", "river stone " * 280)).code == "context_length_exceeded"


@pytest.mark.virtual_clock
async def test_ik_llama_is_stopped_where_it_would_forget_the_prompt(engines, front):
    reply = await (await front(await engines(scripts=ik_llama(), length=2000))).chat("chat", stream=True)
    assert reply.finish_reason == "length"
    assert len(reply.text.split()) < 600


# vLLM

NAMES = ({"id": "m", "root": "/w", "max_model_len": 4096}, {"id": "other", "root": "/w", "max_model_len": 4096})
ADAPTER = {"id": "tuned", "root": "/adapter", "parent": "m", "max_model_len": None}


@pytest.mark.virtual_clock
async def test_the_served_names_of_one_vllm_share_its_slots(engines, configure):
    engine = await engines(dialect="vllm", models=["m", "other"], curve=Curve({1: 10}), scripts=listing("vllm", *NAMES))
    gateway = await configure({"lanes": {"a": {"url": engine, "slots": 1}}})
    replies = await asyncio.gather(gateway.chat("m"), gateway.chat("other"))
    assert [(reply.whole, reply.json["model"]) for reply in replies] == [(True, "m"), (True, "other")]
    assert engine.peak == 1


async def test_a_lora_adapter_has_its_bases_context_and_is_its_neighbour(engines, configure):
    engine = await engines(dialect="vllm", models=["m", "tuned"], scripts=listing("vllm", *NAMES, ADAPTER))
    gateway = await configure({"lanes": {"a": {"url": engine}}})
    assert (await gateway.chat("tuned")).lane == "a/tuned"
    lane = (await gateway.lanes())["a/tuned"]
    assert (lane["context"], lane["neighbours"]) == (4096, ["a/m"])


@pytest.mark.virtual_clock
@pytest.mark.parametrize(
    ("lane", "peak"), [({"slots": 1}, 1), ({"slots": 2}, 2), ({"context_pool": 1500}, 1), ({"context_pool": 4000}, 3)]
)
async def test_a_lora_adapter_shares_its_bases_slots_and_pool(engines, configure, lane, peak):
    scripts = listing("vllm", *NAMES, ADAPTER)
    engine = await engines(dialect="vllm", models=["m", "tuned"], curve=Curve({1: 10}), scripts=scripts)
    gateway = await configure({"lanes": {"a": {"url": engine, **lane}}})
    replies = await asyncio.gather(*(gateway.chat(name) for name in ("m", "tuned", "m", "tuned")))
    assert all(reply.whole for reply in replies)
    assert engine.peak == peak


@pytest.mark.parametrize(("version", "count"), [("0.6.6.post1", None), ("0.8.5", None), ("0.10.2", 7), ("dev", 7)])
async def test_an_older_vllms_count_is_not_trusted_with_tools(watched, version, count):
    _, server = await watched({"/version": page({"version": version}), "/tokenize": page({"count": 7})}, "vllm")
    body = {"model": "m", "messages": [user("Hi")]}
    assert await server.engine.count(body, Api.CHAT) == 7
    assert await server.engine.count(body | {"tools": TOOLS}, Api.CHAT) == count


async def test_an_older_vllms_metrics_are_read_even_with_its_version_hidden(watched):
    text = 'vllm:cache_config_info{block_size="16",num_cpu_blocks="9",num_gpu_blocks="4000",sliding_window="None"} 1.0'
    _, server = await watched({"/version": page({}, 404), "/metrics": Script([text.encode()])}, "vllm")
    assert server.models[0].context_pool == 64000
