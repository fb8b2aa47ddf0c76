"""When Ollama is asked about its context. tests/engines/real/test_context.py has its own counts."""

import asyncio

import pytest

from gateway.engines.watcher import INTERVAL
from gateway.simulator import Script
from tests.harness import CHAT, IMAGE, TOOLS, chunk, sse, user
from tests.http.test_ollama_api import lines
from tests.http.test_ollama_parity import page

pytestmark = pytest.mark.virtual_clock

CONTEXT = 1024
WHOLE = {"stream": False, "tools": TOOLS}  # which the lane does not stream either


def paths(engine):
    return [each.path for each in (*engine.probes, *engine.requests) if each.body.get("model")]


async def test_an_ollama_too_old_to_refuse_gets_no_prompt_that_may_not_fit(engines, front):
    engine = await engines(dialect="ollama", version="old", context=CONTEXT)
    reply = await (await front(engine)).chat("chat", "7" * CONTEXT)

    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
    assert "OLLAMA_CONTEXT_LENGTH" in reply.json["error"]["message"]
    assert not {"/api/chat", "/v1/chat/completions"} & set(paths(engine))


async def test_a_prompt_that_plainly_cannot_fit_a_known_context_loads_nothing(engines, front):
    engine = await engines(dialect="ollama", context=CONTEXT, preloaded=False)
    reply = await (await front({"url": engine.url, "context": CONTEXT})).chat("chat", "7" * 4 * CONTEXT)

    assert (reply.status, engine.loads) == (400, [])
    assert "`num_ctx` in a Modelfile or request, and the lane's `context`" in reply.json["error"]["message"]


async def test_a_short_exchange_needs_no_look_at_the_context(engines, front):
    engine = await engines(dialect="ollama", context=CONTEXT, preloaded=False)
    reply = await (await front(engine)).chat("chat", max_tokens=20)

    assert reply.whole and len(engine.loads) == 1
    assert not {"/api/generate", "/api/chat"} & set(paths(engine))


@pytest.mark.parametrize(("setting", "looks"), [({"context": 300}, False), ({}, True)])
async def test_an_answer_ends_at_the_context_of_a_model_that_was_not_loaded(engines, front, setting, looks):
    engine = await engines(dialect="ollama", context=300, preloaded=False)
    reply = await (await front({"url": engine.url} | setting)).chat("chat", "[[tokens=900]]", max_tokens=900)

    assert reply.json["choices"][0]["finish_reason"] == "length"
    assert 290 < reply.json["usage"]["total_tokens"] < 310
    assert ("/api/generate" in paths(engine)) == looks


async def test_a_context_that_has_changed_since_it_was_seen_is_looked_at_again(engines, front):
    engine = await engines(dialect="ollama", context=8 * CONTEXT)
    gateway = await front(engine)
    assert (await gateway.chat("chat", "7" * 2 * CONTEXT)).whole

    engine.context = CONTEXT  # as after a restart between two health checks
    await asyncio.sleep(2 * INTERVAL)
    assert (await gateway.chat("chat", "7" * 2 * CONTEXT)).code == "context_length_exceeded"


async def test_an_answer_whose_limit_just_fits_is_left_for_ollama_to_end(engines, front):
    gateway = await front(engine := await engines(dialect="ollama", context=300))
    prompt = "cat " * 250
    read = (await gateway.chat("chat", prompt, max_tokens=1)).usage["prompt_tokens"]
    tokens = [chunk(content=" cat")] * (300 - read)
    ending = chunk("length") | {"usage": {"prompt_tokens": read, "completion_tokens": len(tokens)}}
    engine.scripts[CHAT] = Script([sse(*tokens), 0.05, sse(ending, "[DONE]")])
    reply = await gateway.chat("chat", prompt, max_tokens=len(tokens), stream=True)
    assert (await gateway.record(reply))["prompt_tokens"] == read  # the lane's own count, from its last event


async def ask_natively(gateway, prompt, path="chat", **fields):
    asked = {"messages": [user(prompt)]} if path == "chat" else {"prompt": prompt}
    return lines(await gateway.post(f"/api/{path}", {"model": "chat"} | asked | fields))[-1]


async def test_a_new_ollama_is_never_sent_the_shift_that_would_load_its_model_again(engines, front):
    gateway = await front(engine := await engines(dialect="ollama", version="new", context=CONTEXT))
    assert (await gateway.chat("chat", "cat " * 900, max_tokens=200)).whole
    assert (await ask_natively(gateway, "cat " * 900, shift=False))["done"]
    assert [each.path for each in engine.requests if "shift" in each.body] == []


@pytest.mark.parametrize("fields", [{}, {"stream": False}, {"path": "generate", "raw": True, "stream": False}])
@pytest.mark.parametrize(("num_ctx", "context"), [(None, 300), (600, 600), (9000, 1200)])
@pytest.mark.parametrize("share", [0.1, 0.8])
async def test_a_new_ollamas_own_answer_ends_within_the_context(engines, front, fields, num_ctx, context, share):
    gateway = await front(await engines(dialect="ollama", version="new", context=300))  # trained for 1,200
    prompt = "[[tokens=1500]]" + " cat" * int(share * context)
    last = await ask_natively(gateway, prompt, options={"num_ctx": num_ctx}, **fields)
    assert last["done_reason"] == "length"
    assert 0.85 * context < last["prompt_eval_count"] + last["eval_count"] <= context


async def test_a_new_ollama_still_refuses_a_prompt_that_does_not_fit(engines, front):
    gateway = await front(await engines(dialect="ollama", version="new", context=CONTEXT))
    assert (await ask_natively(gateway, "cat " * 1100))["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_completion_ends_at_the_context_too(engines, front, stream):
    gateway = await front(await engines(dialect="ollama", context=300))
    asked = {"model": "chat", "prompt": "[[tokens=900]]", "stream": stream}
    reply = await gateway.post("/v1/completions", asked)
    assert (reply.finish_reason, 250 < (await gateway.record(reply))["completion_tokens"] < 300) == ("length", True)


@pytest.mark.parametrize(("version", "count"), [("current", 30), ("new", 30), ("new", None)])
async def test_thinking_that_the_template_leaves_out_does_not_fill_the_context(engines, front, version, count):
    last = {"message": {"content": "Yes"}, "done": True, "prompt_eval_count": count, "eval_count": 1}
    engine = await engines(dialect="ollama", version=version, scripts={"/api/chat": page(last)})
    messages = [user("Why?"), {"role": "assistant", "content": "So.", "thinking": "hm " * 9000}, user("Really?")]
    reply = await ask_natively(await front(engine), "", messages=messages, options={"num_ctx": CONTEXT}, **WHOLE)
    assert reply["message"]["content"] == "Yes"
    *_, sent = (each.body for each in engine.probes if each.path == "/api/chat")
    assert sent["options"].get("num_predict", CONTEXT) > 0.9 * CONTEXT


@pytest.mark.parametrize(("projector", "code"), [({}, None), ({"clip.has_vision": True}, "context_length_exceeded")])
async def test_small_images_fit_unless_ollama_would_drop_messages_for_them(engines, front, projector, code):
    shown = {"capabilities": ["completion", "vision"], "projector_info": projector}
    scripts = {"/api/show": page(shown), "/api/chat": page({"prompt_eval_count": 200})}
    scripts[CHAT] = Script([sse(chunk("stop", content="Cats"), "[DONE]")])
    gateway = await front(await engines(dialect="ollama", context=CONTEXT, scripts=scripts))
    reply = await gateway.chat("chat", [{"type": "text", "text": "What?"}, *[IMAGE] * 3])
    assert (reply.code, reply.status) == (code, 400 if code else 200)
