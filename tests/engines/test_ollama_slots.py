"""Ollama runs some models one request at a time, whatever it is set to."""

import asyncio
import json

import pytest

from gateway.simulator import Script

pytestmark = pytest.mark.virtual_clock


@pytest.mark.parametrize(
    ("family", "capability", "at_once"),
    [
        ("qwen3", "completion", 3),
        ("qwen35", "completion", 1),
        ("qwen3vlmoe", "completion", 1),
        ("nemotron_h_moe", "completion", 1),
        ("nemotron_h_omni", "completion", 1),
        ("bert", "embedding", 1),
    ],
)
async def test_such_a_model_has_one_slot_whatever_its_lane_says(engines, front, family, capability, at_once):
    shown = {"model_info": {"general.architecture": family}, "capabilities": [capability]}
    scripts = {"/api/show": Script([json.dumps(shown).encode()], content_type="application/json")}
    engine = await engines(dialect="ollama", slots=3, abilities={"embeddings"}, scripts=scripts)
    gateway = await front({"url": engine.url, "slots": 3})

    def ask():
        if capability == "embedding":
            return gateway.post("/v1/embeddings", {"model": "chat", "input": "Hello " * 200})
        return gateway.chat("chat", max_tokens=50)

    replies = await asyncio.gather(ask(), ask(), ask())
    assert ([reply.status for reply in replies], engine.peak) == ([200] * 3, at_once)
