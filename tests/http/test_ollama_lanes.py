"""Ollama's own API, relayed to Ollama lanes."""

import asyncio
import json

import pytest

from gateway.simulator import Fault, Script, words
from tests.harness import TOOLS, until, user
from tests.http.test_ollama_api import chat, lines


def ndjson(*parts):
    return Script([b"".join(json.dumps(part).encode() + b"\n" for part in parts)], content_type="application/x-ndjson")


def text_of(reply):
    return "".join(part["message"]["content"] for part in lines(reply))


@pytest.fixture
def ollama(engines):
    return lambda **settings: engines(dialect="ollama", **settings)


async def test_all_that_the_client_sent_reaches_the_lane(ollama, front):
    engine = await ollama(abilities={"tools", "vision", "thinking"})
    call = {"id": "c1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        user("Hi") | {"images": ["aGk="]},
        {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_name": "weather", "tool_call_id": "c1"},
    ]
    options = {"top_k": 5, "repeat_penalty": 1.3, "num_gpu": 7, "num_predict": 4, "stop": ["x"]}
    asked = {"messages": messages, "options": options, "tools": TOOLS, "format": {"type": "object"}, "think": "low"}
    asked |= {"keep_alive": "1h", "stream": False, "a_new_field": 1}
    assert text_of(await chat(await front(engine), **asked)) == words(4)
    sent = engine.requests[-1]
    assert sent.path == "/api/chat"
    assert sent.body == asked | {"model": engine.names[0], "truncate": False, "shift": False}


@pytest.mark.parametrize("stream", [True, False])
async def test_all_that_the_lane_said_reaches_the_client(ollama, front, stream):
    token = {"response": "Hi", "logprobs": [{"token": "Hi", "logprob": -1}]}
    end = {"done": True, "done_reason": "stop", "context": [1, 2], "eval_count": 1, "load_duration": 77}
    said = [token | {"done": False}, {"response": ""} | end] if stream else [token | end]
    gateway = await front(engine := await ollama())
    engine.scripts["/api/generate"] = ndjson(*said)
    asked = {"model": "chat", "prompt": "a", "suffix": "b", "logprobs": True, "stream": stream}
    got = lines(await gateway.post("/api/generate", asked))
    assert [{name: part[name] for name in wanted} for part, wanted in zip(got, said, strict=True)] == said
    assert {part["model"] for part in got} == {"chat"}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_tool_call_comes_whole(ollama, front, stream):
    gateway = await front(await ollama(abilities={"tools"}))
    parts = lines(await chat(gateway, limit=50, tools=TOOLS, stream=stream))
    [call] = [call for part in parts for call in part["message"].get("tool_calls", ())]
    assert (call["function"]["name"], type(call["function"]["arguments"])) == (TOOLS[0]["function"]["name"], dict)


async def test_embeddings_are_relayed_and_never_cut(ollama, front):
    engine = await ollama(abilities={"embeddings"})
    [reply] = lines(await (await front(engine)).post("/api/embed", {"model": "chat", "input": ["a", "b"]}))
    assert len(reply["embeddings"]) == 2
    assert (engine.requests[-1].path, engine.requests[-1].body["truncate"]) == ("/api/embed", False)


async def test_a_routes_settings_hold(ollama, front):
    engine = await ollama()
    gateway = await front(engine, defaults={"top_k": 3, "stop": "x"}, overrides={"temperature": 0}, max_tokens=2)
    await chat(gateway, options={"temperature": 1, "num_predict": -1})
    assert engine.requests[-1].body["options"] == {"top_k": 3, "stop": ["x"], "temperature": 0, "num_predict": 2}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("last", [{"error": "the runner has died"}, {"message": {"content": "lf"}, "done": False}])
async def test_an_answer_without_its_last_line_is_an_error(ollama, front, stream, last):
    engine = await ollama(scripts={"/api/chat": ndjson({"message": {"content": "Ha"}, "done": False}, last)})
    *earlier, error = lines(await chat(await front(engine), stream=stream, format="json"))
    assert (error["code"], any(part["done"] for part in earlier)) == ("lane_failed", False)


@pytest.mark.parametrize("path", ["chat", "generate"])
@pytest.mark.parametrize("second", ["ollama", "llama.cpp"])
async def test_a_broken_chat_is_continued_on_any_engine_and_a_broken_generate_fails(engines, front, path, second):
    broken = await engines(dialect="ollama", fault=Fault("pause", after=2))
    gateway = await front(broken, await engines(dialect=second))
    await gateway.post("/admin/lanes/b/drain", {})
    asked = {"model": "chat", "options": {"num_predict": 9}}
    asked |= {"prompt": "Hi"} if path == "generate" else {"messages": [user("Hi")]}
    reply = asyncio.create_task(gateway.post(f"/api/{path}", asked))
    await gateway.until_status(lambda now: any(stream["tokens"] >= 2 for stream in now["lanes"][0]["streams"]))
    await gateway.post("/admin/lanes/b/resume", {})
    await broken.kill()
    last = lines(await reply)[-1]
    if path == "generate":  # no other lane could end it with its `context`
        assert last["code"] == "lane_failed"
    else:
        assert (text_of(await reply), last["eval_count"]) == (words(9), 9)


async def test_what_only_ollama_honours_goes_only_to_ollama(engines, front):
    other, ollama = await engines(), await engines(dialect="ollama")
    gateway = await front(other, fallback=[ollama])
    reply = await gateway.post("/api/generate", {"model": "chat", "prompt": "a", "suffix": "b"})
    assert (reply.status, ollama.requests[-1].body["suffix"], other.requests) == (200, "b", [])


@pytest.mark.parametrize("version", ["old", "current"])
async def test_num_ctx_sets_what_fits(ollama, front, version):
    gateway = await front(await ollama(context=512, version=version))
    long = {"messages": [user("cat " * 700)]}
    [refused] = lines(await chat(gateway, **long))
    [narrowed] = lines(await chat(gateway, messages=[user("cat " * 300)], options={"num_ctx": 256}))
    assert (refused["code"], narrowed["code"]) == ("context_length_exceeded",) * 2
    assert text_of(await chat(gateway, **long, options={"num_ctx": 4096, "num_predict": 3})) == words(3)


async def test_another_context_waits_for_the_running_answer_and_is_loaded_once(ollama, front):
    engine = await ollama(slots=4, fault=(held := Fault("pause", after=2, times=1)))
    gateway = await front({"url": engine.url, "slots": 4})
    wide, plain = {"num_ctx": 9000, "num_predict": 5}, {"num_predict": 5}
    asked = [asyncio.create_task(chat(gateway, options=wide))]
    await until(lambda: engine.active)
    for waiting in (1, 2):
        asked.append(asyncio.create_task(chat(gateway, options=plain)))
        await gateway.until_status(lambda now, waiting=waiting: now["queued"] == waiting)
        assert text_of(await chat(gateway, options=wide)) == words(5)
    held.release()
    assert [text_of(reply) for reply in await asyncio.gather(*asked)] == [words(5)] * 3
    assert [request.body["options"].get("num_ctx") for request in engine.requests] == [9000] * 3 + [None] * 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "said",
    [
        'option "temperature" must be of type float32',
        'option "stop" must be of an array of strings',
        "invalid JSON schema in format",
        "template: :1: unclosed action",
        "Failed to create new sequence: no input provided",
    ],
)
async def test_a_clients_mistake_is_its_own_though_ollama_says_500(ollama, front, said, stream):
    script = Script([json.dumps({"error": said}).encode()], status=500, content_type="application/json")
    lanes = [await ollama(scripts={"/api/chat": script}) for _ in range(2)]
    gateway = await front(*lanes)
    reply = await chat(gateway, stream=stream)
    assert (reply.status, reply.json["error"].startswith(said)) == (400, True)
    assert len((await gateway.record(reply))["attempts"]) == 1


@pytest.mark.parametrize(
    ("settings", "think"),
    [
        ({"overrides": {"chat_template_kwargs": {"enable_thinking": False}}}, "high"),
        ({"defaults": {"reasoning_effort": "high"}}, False),
    ],
)
async def test_a_level_of_thinking_does_not_switch_it_on_again(ollama, front, settings, think):
    engine = await ollama(abilities={"thinking"})
    await chat(await front(engine, **settings), think=think)
    assert engine.requests[-1].body["think"] is False


async def test_a_null_does_not_let_an_embedding_be_cut(ollama, front):
    engine = await ollama(abilities={"embeddings"})
    await (await front(engine)).post("/api/embed", {"model": "chat", "input": "a", "truncate": None})
    assert engine.requests[-1].body["truncate"] is False


async def test_an_embedding_that_may_be_cut_is_left_to_ollama(ollama, front):
    engine = await ollama(abilities={"embeddings"}, context=512, scripts={"/api/embed": ndjson({"embeddings": [[1]]})})
    asked = {"model": "chat", "input": "cat " * 600, "truncate": True, "options": {"num_ctx": 512}}
    assert (await (await front(engine)).post("/api/embed", asked)).json["embeddings"] == [[1]]
