"""The gateway finds out what each server is, without loading or waking a model."""

import asyncio

import pytest

from gateway.simulator import Fault, Script
from tests.harness import DIALECTS, capture, chat_config, until


async def described(gateway, *names):
    lane = (await gateway.lanes())["a"]
    return [lane[name] for name in names]


@pytest.mark.parametrize("version", ["old", "current", "new"])
@pytest.mark.parametrize(
    ("dialect", "facts"),
    [
        ("llama.cpp", ["m", 3, 4096]),
        ("ollama", ["m:latest", 1, 4096]),
        ("vllm", ["m", 256, 4096]),
        ("openai", ["m", 4, None]),
    ],
)
async def test_engine_model_slots_and_context_are_detected(engines, front, dialect, facts, version):
    engine = await engines(dialect=dialect, version=version, slots=3, context=4096)
    assert await described(await front(engine), "engine", "model", "slots", "context") == [dialect, *facts]
    assert engine.requests == []


@pytest.mark.parametrize(
    ("dialect", "pages", "facts"),
    [
        (
            "llama.cpp",
            {"/props": "llamacpp/props", "/v1/models": "llamacpp/models"},
            {"model": "smol", "slots": 2, "context": 2048},
        ),
        (
            "ollama",
            {"/api/tags": "ollama/tags", "/api/ps": "ollama/ps"},
            {"model": "smol:latest", "context": 4096, "quantization": "F16", "loaded": True},
        ),
        (
            "vllm",
            {
                "/v1/models": "vllm/models",
                "/version": "vllm/version",
                "/health": "vllm/health",
                "/metrics": "vllm/metrics_busy",
            },
            {"model": "smol", "context": 2048, "context_pool": 23296},
        ),
    ],
    ids=DIALECTS[:3],
)
async def test_recorded_pages_are_understood(engines, front, dialect, pages, facts):
    engine = await engines(dialect=dialect, model="smol", scripts={path: capture(name) for path, name in pages.items()})
    gateway = await front(engine)
    assert (await gateway.chat("chat")).whole
    assert await described(gateway, "engine", *facts) == [dialect, *facts.values()]


async def test_the_file_wins_over_detection(engines, front):
    declared = {"slots": 2, "context": 1000, "context_pool": 1500, "quantization": "q4"}
    assert await described(await front({"url": await engines(), **declared}), *declared) == list(declared.values())


@pytest.mark.parametrize("settings", [{"dialect": "ollama"}, {"router": True}], ids=["ollama", "router"])
async def test_a_server_with_nothing_loaded_is_up_and_loads_only_what_is_asked_for(engines, configure, settings):
    engine = await engines(models=["x", "y"], preloaded=False, load_seconds=0.1, **settings)
    gateway = await configure({"lanes": {"box": engine}})
    assert [(lane["state"], lane["loaded"]) for lane in (await gateway.lanes()).values()] == [("up", False)] * 2
    assert engine.loads == []
    assert (await gateway.chat("y")).whole
    assert engine.loads == [engine.listed_name("y")]


async def test_a_cold_ollama_is_loaded_to_learn_its_context_before_it_can_cut_a_prompt(engines, front):
    engine = await engines(dialect="ollama", preloaded=False, context=4096)
    reply = await (await front(engine)).chat("chat", "word " * 6000)
    assert (reply.code, {request.outcome for request in engine.requests}) == ("context_length_exceeded", {"refused"})


@pytest.mark.parametrize("routes", [{"m": {"lanes": ["a"]}}, {}], ids=["a route", "no routes"])
@pytest.mark.virtual_clock
async def test_a_loading_lane_is_waited_for(engines, configure, routes):
    engine = await engines(fault=Fault("loading"))
    lane = {"url": engine} if routes else {"url": engine, "model": "m"}
    gateway = await configure({"lanes": {"a": lane}, "routes": routes}, up=False)
    await until(lambda: engine.probes)
    waiter = asyncio.create_task(gateway.chat("m"))
    await gateway.until_queued(1)
    assert await described(gateway, "state") == ["loading"]
    engine.fault = None
    assert (await waiter).whole


@pytest.mark.virtual_clock
async def test_a_lane_found_loading_by_a_request_is_waited_for_too(engines, front):
    engine = await engines()
    gateway = await front(engine)
    engine.fault = Fault("loading")
    waiter = asyncio.create_task(gateway.chat("chat"))
    await gateway.until_status(lambda now: now["queue"] or waiter.done())
    engine.fault = None
    assert (await waiter).whole


@pytest.mark.virtual_clock
async def test_a_server_that_starts_late_or_restarts_changed_is_found(engines, configure):
    first = await engines(dialect="ollama")
    await first.kill()
    gateway = await configure(chat_config(first), up=False)
    await gateway.until_state("a", "down")
    await first.start()
    await gateway.until_state("a", "up")
    assert await described(gateway, "engine", "model") == ["ollama", "m:latest"]
    await first.kill()
    assert not (await gateway.chat("chat")).whole
    await engines(port=first.port, model="other", slots=2)
    await gateway.until_state("a", "up")
    assert await described(gateway, "engine", "model", "slots") == ["llama.cpp", "other", 2]
    assert (await gateway.chat("chat")).whole


@pytest.mark.parametrize(
    ("settings", "lane", "cause"),
    [
        ({"api_key": "right"}, {"api_key": "wrong"}, "api_key"),
        ({"dialect": "ollama"}, {"model": "absent"}, "absent"),
        ({"dialect": "vllm", "scripts": {"/health": capture("vllm/health_engine_dead")}}, {}, "503"),
        ({"dialect": "openai", "scripts": {"/v1/models": Script([b"<html>"], content_type="text/html")}}, {}, "JSON"),
        ({"dialect": "openai", "scripts": {"/v1/models": Script([b'{"data": [7]}'])}}, {}, "url"),
    ],
    ids=["wrong key", "wrong model", "dead engine", "a web page", "nonsense"],
)
async def test_a_lane_that_cannot_serve_is_down_and_says_why(engines, configure, settings, lane, cause):
    gateway = await configure(chat_config({"url": await engines(**settings), **lane}), up=False)
    await gateway.until_state("a", "down")
    reply = await gateway.chat("chat")
    assert (reply.code, cause in reply.error["message"]) == ("no_lane_available", True), reply


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [(1024, 32768, None), (32768, 1024, "context_length_exceeded")],
    ids=["raised", "lowered"],
)
@pytest.mark.virtual_clock
async def test_ollamas_context_is_learned_again_after_a_restart(engines, front, before, after, code):
    engine = await engines(dialect="ollama", context=before)
    gateway = await front(engine)
    assert (await gateway.chat("chat")).whole
    assert await described(gateway, "context") == [before]
    await engine.kill()
    assert not (await gateway.chat("chat")).whole
    await gateway.until_state("a", "down")
    engine.context, engine.preloaded = after, False
    await engine.start()
    await gateway.until_state("a", "up")
    assert (await gateway.chat("chat", "river stone " * 1000)).code == code
    assert await described(gateway, "context") == [after]


@pytest.mark.virtual_clock
async def test_a_drain_survives_the_server_listing_another_model(engines, configure):
    engine = await engines(dialect="ollama", models=["x"])
    gateway = await configure({"lanes": {"box": engine}})
    await gateway.post("/admin/lanes/box/drain")
    engine.models = ["x", "y"]
    await gateway.until_status(lambda now: len(now["lanes"]) == 2)
    assert [lane["state"] for lane in (await gateway.lanes()).values()] == ["drained"] * 2
    await gateway.post("/admin/lanes/box/resume")
    assert [(await gateway.chat(model)).whole for model in engine.models] == [True] * 2
