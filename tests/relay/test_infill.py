"""/infill, on scripted replies. tests/engines/real has it on llama.cpp itself."""

import json

import pytest

from gateway.simulator import Script
from tests.harness.speech import in_json

pytestmark = pytest.mark.virtual_clock
ASKED = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 8}
WHOLE = {"content": "return", "stop": True, "timings": {"prompt_n": 9, "cache_n": 0, "predicted_n": 1}}


@pytest.fixture
def coder(engines):
    async def start(script=None, dialect="llama.cpp"):
        engine = await engines(dialect=dialect)
        engine.scripts["/infill"] = script or in_json(WHOLE)
        return engine

    return start


async def test_with_no_model_it_takes_the_route_that_can_only_be_meant(coder, configure):
    lanes = {"a": await coder(), "b": await coder(), "c": await coder(dialect="ollama")}
    routes = {name: {"lanes": [name]} for name in lanes}
    keys = {"all": {"key": "a" * 32, "admin": True}, "editor": {"key": "e" * 32, "routes": ["b", "c"]}}
    gateway = await configure({"lanes": lanes, "routes": routes, "keys": keys})
    assert (await gateway.post("/infill", ASKED, {"authorization": f"Bearer {'e' * 32}"})).lane == "b"
    assert "alias `infill`" in (await gateway.post("/infill", ASKED)).error["message"]
    routes["a"]["aliases"] = ["infill"]
    await gateway.reload({"lanes": lanes, "routes": routes, "keys": keys})
    assert (await gateway.post("/infill", ASKED | {"model": ""})).lane == "a"


async def test_an_unfinished_reply_goes_to_another_lane(coder, front):
    gateway = await front(await coder(in_json({"content": "ret"})), fallback=[await coder()])
    reply = await gateway.post("/infill", ASKED)
    assert (reply.json["content"], reply.lane) == ("return", "b")


async def test_a_stream_that_is_cut_short_ends_in_an_error(coder, front):
    token = {"content": "ret", "stop": False}
    gateway = await front(await coder(Script([f"data: {json.dumps(token)}\n\n".encode()])))
    reply = await gateway.post("/infill", ASKED | {"stream": True})
    assert reply.events[:-1] == [token] and reply.code == "lane_failed"
