"""What a server says of itself is taken for no more than it shows."""

import json

import pytest

from gateway.engines.watcher import Address, Watcher
from gateway.simulator import Curve, Script

LONG = "river stone " * 1000  # fits 32,768 tokens, and not 1,024


def page(value):
    return Script([json.dumps(value).encode()], content_type="application/json")


def cards(owner, *names, **fields):
    return page({"data": [{"id": name, "owned_by": owner, **fields} for name in names]})


@pytest.fixture
async def watched(engines):
    """`await watched(...)` is a simulated engine and the gateway's view of it, probed once."""
    servers = []

    async def start(**settings):
        engine = await engines(**settings)
        servers.append(server := Watcher(Address(engine.url, None, None, None, 3)))
        await server.check()
        return engine, server

    yield start
    for server in servers:
        await server.connection.close()


@pytest.mark.parametrize("lane", [{}, {"context": 65536}], ids=["detected", "declared"])
@pytest.mark.parametrize(
    ("ours", "theirs", "code"), [(1024, 32768, "context_length_exceeded"), (32768, 1024, None)], ids=["more", "less"]
)
async def test_a_context_that_another_client_loaded_first_is_not_ours(engines, front, ours, theirs, code, lane):
    engine = await engines(dialect="ollama", context=ours, foreign_context=theirs)
    assert (await (await front({"url": engine, **lane})).chat("chat", LONG)).code == code


@pytest.mark.parametrize("theirs", [512, 32768])
async def test_nor_is_one_that_another_client_loads_later(watched, theirs):
    engine, server = await watched(dialect="ollama", context=1024)
    await server.engine.load("m:latest", 5)
    engine.foreign_context = theirs
    await server.check()
    assert [(facts.context, facts.loaded) for facts in server.models] == [(1024, False)]


async def test_koboldcpp_is_not_ollama(watched):
    _, server = await watched(dialect="ollama", scripts={"/v1/models": cards("koboldcpp", "koboldcpp/small")})
    assert (server.engine.name, [facts.model for facts in server.models]) == ("openai", ["koboldcpp/small"])


async def test_tabbyapi_gives_its_context_as_meta(watched):
    _, server = await watched(dialect="openai", scripts={"/v1/models": cards("tabbyAPI", "m", meta={"n_ctx": 8192})})
    assert (server.engine.name, server.models[0].context) == ("openai", 8192)


@pytest.mark.virtual_clock
async def test_a_floor_holds_on_a_plain_server_with_two_models(engines, front):
    engine = await engines(dialect="openai", models=["m", "other"], curve=Curve({1: 100}))
    gateway = await front({"url": engine, "model": "m"})
    statuses = [(await gateway.chat("chat@400", max_tokens=24)).status for _ in range(5)]
    assert statuses[-2:] == [400, 400]


@pytest.mark.parametrize(
    "pages",
    [
        {
            "/v1/models": page(
                {
                    "data": [
                        {"id": "x", "owned_by": "llama-swap", "status": {"value": "loaded"}},
                        {"id": "y", "owned_by": "llama-swap", "status": {"value": "unloaded"}},
                    ]
                }
            )
        },
        {
            "/v1/models": page({"data": [{"id": id, "owned_by": "llama-swap", "name": id.upper()} for id in "xy"]}),
            "/running": page({"running": [{"model": "x", "state": "ready"}]}),
        },
        {
            "/v1/models": cards("organization_owner", "x", "y"),
            "/api/v1/models": page(
                {"models": [{"key": "x", "loaded_instances": [{"id": "x"}]}, {"key": "y", "loaded_instances": []}]}
            ),
        },
    ],
    ids=["llama-swap", "older llama-swap", "LM Studio"],
)
async def test_a_server_that_loads_on_demand_says_what_is_loaded(watched, pages):
    _, server = await watched(dialect="openai", scripts=pages)
    assert [facts.loaded for facts in server.models] == [True, False]


@pytest.mark.parametrize(
    ("history", "loaded"),
    [
        ([{"real": "ready"}], [True, True]),
        ([{}], [False, False]),
        ([{"real": "starting"}], [False, False]),
        ([{"m": "ready"}, {"real": "ready"}], [True, False]),
    ],
    ids=["perhaps an alias", "nothing runs", "nothing is ready", "it has run under its own name"],
)
async def test_what_may_be_a_llama_swap_alias_of_a_running_model_is_not_unloaded(watched, history, loaded):
    engine, server = await watched(dialect="openai", scripts={"/v1/models": cards("llama-swap", "real", "m")})
    for states in history:
        engine.scripts["/running"] = page({"running": [{"model": id, "state": state} for id, state in states.items()]})
        await server.check()
    assert [facts.loaded for facts in server.models] == loaded


async def test_unreadable_lines_in_vllms_metrics_are_passed_over(watched):
    lines = [
        'vllm:num_requests_running{engine="0"} NaN',
        'vllm:num_requests_waiting{engine="0} one',
        'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="4000"} 1.0',
    ]
    metrics = Script(["\n".join(lines).encode()], content_type="text/plain")
    _, server = await watched(dialect="vllm", scripts={"/metrics": metrics})
    assert server.models[0].context_pool == 64000


@pytest.mark.parametrize(
    ("readings", "slots"),
    [
        ([(1, 2, 0, 0), (1, 2, 0, 0), (1, 2, 0, 0)], 256),
        ([(3, 2, 0, 0), (3, 2, 10, 20), (3, 2, 20, 40)], 256),
        ([(8, 0, 0, 0), (2, 1, 50, 100), (2, 1, 100, 200)], 256),
        ([(2, 1, 0, 0), (2, 1, 50, 100)], 2),
        ([(2, 1, 0, 0), (2, 1, 50, 100), (5, 0, 100, 300)], 256),
    ],
    ids=["a long prefill", "a prefill beside two streams", "it has run more", "full", "it runs more later"],
)
async def test_vllms_slots_are_lowered_only_when_all_of_them_write_and_others_wait(watched, readings, slots):
    engine, server = await watched(dialect="vllm")
    names = ("num_requests_running", "num_requests_waiting", "iteration_tokens_total_count", "generation_tokens_total")
    for reading in readings:
        text = "".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in zip(names, reading, strict=True))
        engine.scripts["/metrics"] = Script([text.encode()], content_type="text/plain")
        await server.check()
    assert server.models[0].slots == slots


async def test_a_loaded_ollama_works_behind_a_proxy_that_hides_its_own_api(engines, front):
    hidden = {"/api/generate": Script([b"404 page not found"], status=404)}
    gateway = await front(await engines(dialect="ollama", context=1024, scripts=hidden))
    assert (await gateway.chat("chat")).whole
    assert (await gateway.chat("chat", LONG)).code == "context_length_exceeded"
