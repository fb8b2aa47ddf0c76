"""Which llama.cpp slots share their context. The arguments and contexts are as build 9222 reported them."""

import json

import pytest

from gateway.engines.watcher import Address, Watcher
from gateway.simulator import Script

ROUTED = [
    pytest.param("--ctx-size 4096", 4, 4096, 4096, id="automatic"),
    pytest.param("--ctx-size 4096 --no-kv-unified --parallel -1", 4, 4096, 4096, id="automatic-is-always-unified"),
    pytest.param("--ctx-size 4096 --parallel 4", 4, 1024, None, id="split"),
    pytest.param("--ctx-size 4096 --kv-unified --parallel 2", 2, 4096, 4096, id="unified"),
    pytest.param("--ctx-size 16384 --kv-unified --parallel 4", 4, 8192, 16384, id="slots-cut-to-the-training-length"),
    pytest.param("--ctx-size 4096 --parallel 4", 4, 4096, 4096, id="unified-by-a-variable"),
    pytest.param("--kv-unified-per-slot 8192", 4, 8192, 32768, id="sized-by-each-slot"),
    pytest.param("--ctx-size 16384 --kv-unified-per-slot 8192", 4, 8192, 16384, id="each-slot-capped"),
]


def page(value):
    return Script([json.dumps(value).encode()], content_type="application/json")


@pytest.fixture
def routed(engines):
    """`await routed(arguments, status, **props)` is what the gateway makes of a router's one model."""

    async def facts(arguments, status, **props):
        card = {"id": "m", "owned_by": "llamacpp", "status": {"value": status, "args": arguments.split()}}
        scripts = {"/v1/models": page({"data": [card]}), "/props": page({"role": "router", **props})}
        engine = await engines(dialect="llama.cpp", scripts=scripts)
        server = Watcher(Address(engine.url, None, None, None, 3))
        try:
            await server.check()
            return server.models[0]
        finally:
            await server.connection.close()

    return facts


@pytest.mark.parametrize(("arguments", "slots", "context", "pool"), ROUTED)
async def test_a_routers_arguments_tell_the_pool(routed, arguments, slots, context, pool):
    facts = await routed(arguments, "loaded", total_slots=slots, default_generation_settings={"n_ctx": context})
    assert (facts.slots, facts.context, facts.context_pool) == (slots, context, pool)


@pytest.mark.parametrize(
    ("arguments", "limits"),
    [
        ("--ctx-size 4096 --parallel 4", (4, 1024, None)),
        ("--ctx-size 4096 --kv-unified --parallel 2", (2, 4096, 4096)),
        ("--kv-unified --kv-unified-per-slot 512 --parallel 2", (2, 512, 1024)),
    ],
)
async def test_they_tell_it_before_the_model_is_loaded(routed, arguments, limits):
    facts = await routed(arguments, "unloaded")
    assert (facts.slots, facts.context, facts.context_pool) == limits
