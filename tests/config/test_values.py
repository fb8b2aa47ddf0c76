"""Values as people type them mean what they say, and the JSON Schema agrees."""

from functools import reduce
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from gateway.config.loading import from_urls, parse
from gateway.config.schema import schema

EDITOR = Draft202012Validator(schema())
START = "routes:\n  r:\n    lanes: [a]\n    {r}\nlimits:\n  max_queue: 1\n  {limits}\n"
START += "lanes:\n  a:\n    url: http://localhost:1\n    {a}\n"
PLACES = {"r": ("routes", "r"), "a": ("lanes", "a"), "limits": ("limits",)}


@pytest.mark.parametrize(
    ("place", "key", "typed", "value"),
    [
        ("r", "max_wait", "2m", 120),
        ("r", "max_wait", "90s", 90),
        ("r", "max_wait", "500ms", 0.5),
        ("r", "max_wait", "1.5 Hours", 5400),
        ("r", "max_wait", "1h 30m", 5400),
        ("r", "max_wait", "0s", 0),
        ("r", "max_wait", "1.250", 1.25),
        ("r", "floor", "20 tok/s", 20),
        ("r", "priority", "High", "high"),
        ("a", "context", "32k", 32768),
        ("a", "context", "128 K", 131072),
        ("a", "context_pool", "1M", 1048576),
        ("a", "context", "4096.0", 4096),
        ("a", "gpus", "0", [0]),
        ("a", "gpus", "0,1", [0, 1]),
        ("a", "gpus", "4, 0 - 2", [0, 1, 2, 4]),
        ("a", "gpus", "0 1", [0, 1]),
        ("a", "gpus", "['0,1', 3]", [0, 1, 3]),
        ("a", "engine", "vLLM", "vllm"),
        ("a", "engine", "Ollama", "ollama"),
        ("a", "engine", "llama_cpp", "llama.cpp"),
        ("a", "engine", "llama-server", "llama.cpp"),
        ("a", "engine", "OpenAI-compatible", "openai"),
        ("a", "model", '"\u201cm\u201d"', "\u201cm\u201d"),
        ("limits", "max_body_bytes", "32 MiB", 33554432),
        ("limits", "max_body_bytes", "32MB", 32000000),
        ("limits", "max_held_bytes", "1.5Gi", 1610612736),
        ("limits", "max_buffer_bytes", "512k", 524288),
    ],
)
def test_a_value_means_what_it_says(place, key, typed, value):
    text = START.format_map(dict.fromkeys(PLACES, "") | {place: f"{key}: {typed}"})
    config = parse(text.encode(), Path("routes.yaml"), {}).model_dump()

    assert reduce(dict.get, PLACES[place], config)[key] == value
    EDITOR.validate(YAML(typ="safe").load(text))


@pytest.mark.parametrize("fields", [{"context": "32 pages"}, {"context": 0}, {"timeouts": {"idle": "2 MiB"}}])
def test_the_schema_marks_a_wrong_quantity(fields):
    assert not EDITOR.is_valid({"lanes": {"a": {"url": "http://localhost:1"} | fields}})


@pytest.mark.parametrize("prefix", ["", "/llm"])
@pytest.mark.parametrize(
    "endpoint",
    ["/v1/chat/completions", "/chat/completions/", "/v1/models", "/v1/messages", "/api/chat", "/completion", "/health"],
)
def test_a_url_may_end_in_an_endpoint(prefix, endpoint):
    lanes = from_urls([f"http://localhost:1{prefix}{endpoint}"]).lanes
    assert {name: lane.url for name, lane in lanes.items()} == {f"localhost:1{prefix}": f"http://localhost:1{prefix}"}


@pytest.mark.parametrize(
    ("typed", "kept"), [(":1/embeddings", ":1/embeddings"), (":1/health/v1", ":1/health"), (":11434/api", ":11434")]
)
def test_a_proxys_prefix_is_no_endpoint(typed, kept):
    (lane,) = from_urls([f"http://localhost{typed}"]).lanes.values()
    assert lane.url == f"http://localhost{kept}"
