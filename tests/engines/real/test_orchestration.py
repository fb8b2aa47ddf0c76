"""Routes of dispatch and of steps, with a real model in every part."""

import pytest
import pytest_asyncio

from scripts.models import NAME
from tests.harness import Client

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHOICES = {"poems": "Verse", "sums": "Arithmetic"}
QUESTION = "What is the capital of France?"
SHORT = {"max_tokens": 4, "temperature": 0}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(module_rig, llama_cpp, ollama):
    lanes = {"llama-cpp": {"url": llama_cpp.url}, "ollama": {"url": ollama.url, "model": NAME}}
    routes = {name: {"lanes": [name]} for name in lanes} | {name: {"lanes": ["llama-cpp"]} for name in CHOICES}
    for name in lanes:
        routes[f"ask-{name}"] = {"dispatch": {"ask": name, "choices": CHOICES, "default": "poems", "timeout": 120}}
    # A gate takes none of the client's sampling, so these patterns do not depend on what the model says.
    for name, pattern in {"open": "(?s).*", "shut": "^A password that no model would guess"}.items():
        gate = {"route": "llama-cpp", "prompt": "Is this polite? {input}", "require": pattern, "max_tokens": 2}
        routes[name] = {"steps": [gate, {"name": "answer", "route": "llama-cpp"}], "reply": "<{answer}>"}
    return await module_rig.serve({"lanes": lanes, "routes": routes})


async def test_a_model_that_cannot_think_makes_the_choice(gateway, route):
    reply = await gateway.chat(f"ask-{route}", QUESTION, **SHORT)
    record = await gateway.record(reply)

    assert (reply.whole, record["defaulted"]) == (True, None), (record["attempts"], record["reasons"])
    assert reply.headers["x-pacelane-route"] == record["chosen"] in CHOICES
    assert [(each["route"], each["outcome"]) for each in record["attempts"]] == [
        (route, "ok"),
        (record["chosen"], "ok"),
    ]


async def test_a_gate_lets_the_models_own_answer_through_or_stops_it(gateway, llama_cpp):
    async with Client(llama_cpp.url) as client:
        direct = await client.chat(NAME, QUESTION, **SHORT)

    passed = await gateway.chat("open", QUESTION, stream=True, **SHORT)
    stopped = await gateway.chat("shut", QUESTION, **SHORT)

    assert (passed.whole, passed.text) == (True, f"<{direct.text}>")
    assert (stopped.status, stopped.code) == (422, "step_rejected")
    assert [len((await gateway.record(reply))["attempts"]) for reply in (passed, stopped)] == [2, 1]
