"""Ollama's own API, in front of any engine."""

import asyncio
import json
import os

import pytest

from gateway.simulator import Script, words
from scripts.testing import require
from tests.harness import CHAT, DIALECTS, TOOLS, chunk, sse, user


def lines(reply):
    return [json.loads(line) for line in reply.body.splitlines()]


async def chat(gateway, limit=9, **fields):
    body = {"model": "chat", "messages": [user("Hi")], "options": {"num_predict": limit}}
    return await gateway.post("/api/chat", body | fields)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [None, False])
async def test_a_chat_is_answered_with_its_counts(engines, front, dialect, stream):
    reply = await chat(await front(await engines(dialect=dialect)), model="chat:latest", stream=stream)
    *_, last = parts = lines(reply)
    assert "".join(part["message"]["content"] for part in parts) == words(9)
    assert [part["done"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (last["model"], last["done_reason"], last["eval_count"]) == ("chat:latest", "length", 9)
    assert last["prompt_eval_count"] > 0
    assert ("ndjson" in reply.headers["content-type"]) is (stream is None)


async def test_generate(engines, front):
    gateway = await front(await engines())
    body = {"model": "chat", "prompt": "Hi", "raw": False, "format": "", "options": {"num_predict": 5}}
    assert "".join(part["response"] for part in lines(await gateway.post("/api/generate", body))) == words(5)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_raw_prompt_is_a_completion(engines, front, stream):
    engine = await engines()
    body = {"model": "chat", "prompt": "Once", "raw": True, "stream": stream, "options": {"num_predict": 5}}
    parts = lines(await (await front(engine)).post("/api/generate", body))
    assert "".join(part["response"] for part in parts) == words(5)
    assert (engine.requests[-1].path, engine.requests[-1].body["prompt"]) == ("/v1/completions", "Once")


async def test_options_formats_images_and_tool_turns_reach_the_lane(engines, front):
    engine = await engines(scripts={CHAT: Script([sse(chunk("stop", content="{}"), "[DONE]")])})
    calls = [{"function": {"name": name, "arguments": {"city": "Oslo"}}} for name in ("time", "weather")]
    messages = [
        user("Hi") | {"images": ["aGk="]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "weather", "content": "rain"},
    ]
    options = {"top_k": 5, "stop": None, "num_predict": -1, "num_ctx": 999}
    await chat(await front(engine), messages=messages, options=options, format={"type": "object"}, think=False)
    sent = engine.requests[-1].body
    asked, called, result = sent["messages"]
    assert (sent["top_k"], sent.keys() & {"stop", "max_tokens", "num_ctx"}) == (5, set())
    assert sent["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    assert asked["content"][0]["image_url"]["url"].endswith(";base64,aGk=")
    assert result["tool_call_id"] == called["tool_calls"][1]["id"]
    assert json.loads(called["tool_calls"][1]["function"]["arguments"]) == {"city": "Oslo"}


def calling(*arguments, finish="tool_calls"):
    first = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "weather"}}])
    rest = [chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in arguments]
    return {CHAT: Script([sse(chunk(reasoning_content="Hm"), first, *rest, chunk(finish), "[DONE]")])}


async def test_thinking_and_a_tool_call_come_in_ollamas_form(engines, front):
    thought, call, last = lines(await chat(await front(await engines(scripts=calling('{"a"', ":1}"))), tools=TOOLS))
    assert thought["message"]["thinking"] == "Hm"
    assert call["message"]["tool_calls"][0]["function"] == {"index": 0, "name": "weather", "arguments": {"a": 1}}
    assert last["done_reason"] == "stop"


@pytest.mark.parametrize(
    "scripts", [calling('{"a"'), {CHAT: Script([sse(chunk(content="Half"))])}], ids=["half a call", "half an answer"]
)
async def test_what_is_not_whole_ends_in_an_error_line(engines, front, scripts):
    *earlier, last = lines(await chat(await front(await engines(scripts=scripts)), tools=TOOLS))
    assert (type(last["error"]), last["code"]) == (str, "lane_failed")
    assert not any(part["done"] for part in earlier)


async def test_a_call_that_the_limit_has_cut_is_left_out(engines, front):
    parts = lines(await chat(await front(await engines(scripts=calling(finish="length"))), tools=TOOLS))
    assert (parts[-1]["done_reason"], any(part["message"].get("tool_calls") for part in parts)) == ("length", False)


async def test_embeddings(engines, front):
    gateway = await front(await engines())
    [new] = lines(await gateway.post("/api/embed", {"model": "chat", "input": ["a", "b"]}))
    [old] = lines(await gateway.post("/api/embeddings", {"model": "chat", "prompt": "b"}))
    assert new["embeddings"][0] != new["embeddings"][1] == old["embedding"]


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("chat", {"model": "other", "messages": [user("Hi")]}, 404, "no model"),
        ("chat", {"model": "chat", "messages": "Hi"}, 400, "messages"),
        ("chat", {"model": "chat", "keep_alive": 0}, 400, "unload"),
        ("generate", {"model": "chat", "prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("generate", {"model": "chat", "prompt": "a", "context": [1]}, 400, "context"),
        ("generate", {"model": "chat", "prompt": "a", "raw": True, "format": "json"}, 400, "format"),
        ("chat", {"model": "chat", "messages": [user("Hi")], "logprobs": True}, 400, "logprobs"),
        ("chat", {"model": "chat", "messages": [user("Hi")], "options": {"num_ctx": "8k"}}, 400, "num_ctx"),
        ("show", {"model": "other"}, 404, "no model"),
        ("pull", {"model": "other"}, 403, "does not manage"),
    ],
)
async def test_errors_are_one_sentence_as_ollama_gives_them(engines, front, path, body, status, says):
    engine = await engines()
    reply = await (await front(engine)).post(f"/api/{path}", body)
    assert (reply.status, says in lines(reply)[0]["error"], engine.requests) == (status, True, [])


async def test_a_request_to_load_a_loaded_model_takes_no_lane(engines, front):
    engine = await engines()
    [reply] = lines(await (await front(engine)).post("/api/generate", {"model": "chat"}))
    assert (reply["done"], reply["done_reason"], engine.requests) == (True, "load", [])


async def test_keys_hold(engines, serve):
    lanes = {"a": {"url": (await engines()).url}}
    keys = {"k": {"key": "a-long-enough-secret", "routes": ["chat"]}}
    gateway = await serve({"lanes": lanes, "routes": {name: {"lanes": ["a"]} for name in ("chat", "x")}, "keys": keys})
    key = {"authorization": "Bearer a-long-enough-secret"}
    assert [(await gateway.get("/api/tags")).status, (await chat(gateway)).status] == [401, 401]
    assert [model["name"] for model in (await gateway.get("/api/tags", key)).json["models"]] == ["chat"]
    assert (await gateway.post("/api/show", {"model": "x"}, key)).status == 404
    assert (await gateway.post("/api/chat", {"model": "x"}, key)).status == 403


@pytest.mark.parametrize(
    ("arguments", "shown"), [("list", "chat"), ("ps", "chat"), ("show chat", "completion"), ("run chat Hi", words(3))]
)
async def test_the_ollama_command(engines, front, tmp_path, arguments, shown):
    gateway = await front(await engines())
    environment = {"OLLAMA_HOST": gateway.url, "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(require("ollama"), *arguments.split(), env=environment, **pipes)
    output, _ = await process.communicate()
    assert (process.returncode, shown.strip() in output.decode()) == (0, True), output


@pytest.mark.parametrize(
    ("path", "fields"),
    [("embed", {"input": ""}), ("embed", {"input": []}), ("embed", {}), ("embeddings", {"prompt": ""})],
)
async def test_nothing_to_embed_gives_no_vectors_as_on_ollama(engines, front, path, fields):
    engine = await engines(dialect="ollama", abilities={"embeddings"})
    reply = await (await front(engine)).post(f"/api/{path}", {"model": "chat"} | fields)
    assert reply.json == ({"model": "chat", "embeddings": []} if path == "embed" else {"embedding": []})
    assert not engine.requests


@pytest.mark.parametrize("limit", [0, -5])
async def test_any_num_predict_under_one_is_no_limit(engines, front, limit):
    engine = await engines(scripts={CHAT: Script([sse(chunk("stop", content="Hi"), "[DONE]")])})
    await chat(await front(engine), limit)
    assert "max_tokens" not in engine.requests[-1].body


@pytest.mark.parametrize(("fields", "name"), [({"limit": "9"}, "num_predict"), ({"tools": ["weather"]}, "tools")])
async def test_a_field_of_the_wrong_type_is_named(engines, front, fields, name):
    reply = await chat(await front(await engines()), **fields)
    assert (reply.status, name in reply.json["error"]) == (400, True)


async def test_a_role_may_have_capitals_as_on_ollama(engines, front):
    await chat(await front(engine := await engines()), messages=[{"role": "User", "content": "Hi"}])
    assert engine.requests[-1].body["messages"] == [user("Hi")]
