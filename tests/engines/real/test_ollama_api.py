"""Ollama's own API, relayed to a real Ollama."""

import asyncio
import json

import pytest

from scripts.models import NAME
from tests.engines.real.sdks import STORY
from tests.harness import Client, user
from tests.relay.pausing import HIGH, LOW


@pytest.fixture
async def gateway(front, ollama):
    return await front({"url": ollama.url, "model": NAME})


@pytest.fixture
def ask(gateway):
    async def ask(path, headers=None, **fields):
        reply = await gateway.post(f"/api/{path}", {"model": "chat"} | fields, headers)
        return [json.loads(line) for line in reply.body.splitlines()]

    return ask


@pytest.mark.parametrize("raw", [False, True])
async def test_options_that_v1_lacks_give_the_same_answer_as_directly(ask, ollama, raw):
    options = {"top_k": 1, "repeat_penalty": 2, "num_predict": 8}
    asked = {"prompt": "Say: one one one one", "raw": raw, "options": options, "stream": False}
    direct = (await Client(ollama.url).post("/api/generate", asked | {"model": NAME})).json
    [relayed] = await ask("generate", **asked)
    same = ("response", "done_reason", "eval_count", "prompt_eval_count", "context")
    assert (relayed.keys(), *map(relayed.get, same)) == (direct.keys(), *map(direct.get, same))


async def test_num_ctx_is_loaded_and_nothing_is_cut(ask, ollama):
    *_, last = await ask("chat", messages=[user("Count." + " river" * 220)], options={"num_ctx": 256})
    [running] = (await Client(ollama.url).get("/api/ps")).json["models"]
    assert running["context_length"] == 256
    assert 220 < last["prompt_eval_count"] < last["prompt_eval_count"] + last["eval_count"] <= 257
    [refused] = await ask("chat", messages=[user("Count." + " river" * 260)], options={"num_ctx": 256})
    assert (refused["code"], "256 tokens" in refused["error"]) == ("context_length_exceeded", True)


async def test_an_answer_is_paused_and_resumed_with_its_options(ask, gateway):
    options = {"num_predict": 60, "temperature": 0, "num_ctx": 256}
    story = asyncio.create_task(ask("chat", LOW, messages=[user(STORY)], options=options))
    await gateway.until_status(lambda now: any(each["tokens"] for lane in now["lanes"] for each in lane["streams"]))
    await ask("chat", HIGH, messages=[user("Hi")], options=options | {"num_predict": 1})
    *parts, last = await story
    assert (sum(bool(part["message"]["content"]) for part in parts), last["eval_count"]) == (60, 60)
    attempts = (await gateway.status())["requests"][0]["attempts"]
    assert [(each["outcome"], each["continues"]) for each in attempts] == [("paused", False), ("ok", True)]
