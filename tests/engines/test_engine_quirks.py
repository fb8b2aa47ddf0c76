"""Quirks of vLLM, SGLang and llama.cpp's family that would give a wrong answer, a refusal or a wrong capacity."""

import pytest

from gateway.domain import Api, State
from gateway.simulator import Script
from tests.engines.test_servers import asked, ik_llama, listing, page, props, sglang, watched
from tests.harness import user

__all__ = ["watched"]

pytestmark = pytest.mark.virtual_clock


def metrics(*lines):
    return {"/metrics": Script(["".join(f"vllm:{line}\n" for line in lines).encode()], content_type="text/plain")}


ASLEEP = {
    "its metric": metrics('engine_sleep_state{engine="0",sleep_state="awake"} 0.0'),
    "/is_sleeping": {"/is_sleeping": page({"is_sleeping": True})},
    "/is_paused": {"/is_paused": page({"is_paused": True})},
}


@pytest.mark.parametrize("pages", ASLEEP.values(), ids=ASLEEP)
async def test_a_sleeping_vllm_is_down_until_it_wakes(watched, pages):
    engine, server = await watched(dict(pages), "vllm")
    assert (server.state, server.detail) == (State.DOWN, "is asleep")
    engine.scripts = metrics('engine_sleep_state{sleep_state="awake"} 1', 'engine_sleep_state{sleep_state="all"} 0')
    await server.check()
    assert server.state is State.UP


async def test_a_vllm_that_has_no_page_on_sleep_is_asked_once(watched):
    engine, server = await watched({}, "vllm")
    await server.check()
    assert len(asked(engine, "/is_sleeping")) == 1


@pytest.mark.parametrize(
    ("generated", "more", "slots"),
    [
        (4, "spec_decode_num_drafts_total {two}", 256),
        (3, "spec_decode_num_drafts_total {two}", 256),
        (7, "spec_decode_num_drafts_total {three}", 3),
        (3, 'num_requests_waiting_by_reason{{reason="deferred"}} 1', 256),
        (3, 'num_requests_waiting_by_reason{{reason="capacity"}} 1', 3),
    ],
    ids=["two speculate", "two seem three", "all speculate", "the waiter is deferred", "it waits for a slot"],
)
async def test_vllms_slots_with_three_running_and_one_waiting(watched, generated, more, slots):
    engine, server = await watched({}, "vllm")
    for steps in (100, 200):
        load = ("num_requests_running 3", "num_requests_waiting 1", f"iteration_tokens_total_count {steps}")
        written = f"generation_tokens_total {generated * steps}"
        engine.scripts = metrics(*load, written, more.format(two=2 * steps, three=3 * steps))
        await server.check()
    assert server.models[0].slots == slots


async def test_a_pool_under_vllms_context_is_not_believed(watched):
    _, server = await watched(metrics('cache_config_info{block_size="16",num_gpu_blocks="1200"} 1'), "vllm")
    assert (server.models[0].context, server.models[0].context_pool) == (32768, None)


async def test_an_sglang_adapter_is_selected_by_its_bases_name_and_its_own(engines, configure):
    cards = listing("sglang", {"id": "m"}, {"id": "tuned", "parent": "m"})
    engine = await engines(dialect="vllm", models=["m", "m:tuned"], scripts=sglang() | cards)
    gateway = await configure({"lanes": {"a": {"url": engine}}})
    for name, sent in (("tuned", "m:tuned"), ("m", "m")):
        reply = await gateway.chat(name, "Mine")
        assert (
            reply.json["model"],
            [each for each in engine.requests if "Mine" in str(each.body)][-1].body["model"],
        ) == (name, sent)


async def test_sglang_counts_a_resume_without_the_flags_that_it_would_refuse(watched):
    engine, server = await watched(sglang() | {"/tokenize": page({"count": 7})}, "vllm")
    messages = [user("Hi"), {"role": "assistant", "content": "It is"}]
    body = {"model": "m", "messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert await server.engine.count(body, Api.CHAT) == 14
    question, answer = (each.body for each in asked(engine, "/tokenize"))
    assert (question, answer["prompt"]) == ({"model": "m", "messages": messages[:1]}, "It is")


@pytest.mark.parametrize(
    ("settings", "options", "sent"),
    [
        ({"context": 4096}, {"repeat_last_n": -1, "top_k": -1}, {"repeat_last_n": 4096, "top_k": 0}),
        ({}, {"repeat_last_n": 64, "top_k": 0}, {"repeat_last_n": 64, "top_k": 0}),
        ({"dialect": "vllm", "scripts": sglang()}, {"top_k": 0, "seed": -1}, {"top_k": -1, "seed": None}),
        ({"dialect": "vllm"}, {"top_p": 0, "repeat_penalty": 0}, {"top_p": 1, "top_k": 1, "repetition_penalty": None}),
    ],
)
async def test_ollamas_option_values_are_put_as_each_engine_takes_them(engines, front, settings, options, sent):
    engine = await engines(**settings)
    body = {"model": "chat", "stream": False, "messages": [user("Mine")], "options": options}
    assert (await (await front(engine)).post("/api/chat", body)).status == 200
    (request,) = (each for each in engine.requests if "Mine" in str(each.body))
    assert {name: request.body.get(name) for name in sent} == sent


@pytest.mark.parametrize(("template", "abilities"), [("{{ content }}", set()), ("{{ '<think>' }}", {"thinking"})])
async def test_llama_cpp_tells_its_template_and_width(watched, template, abilities):
    pages = props(1, 512, chat_template=template) | listing("llamacpp", {"id": "m", "meta": {"n_embd": 384}})
    (facts,) = (await watched(pages, "llama.cpp"))[1].models
    assert (facts.template, facts.abilities, facts.width) == (template, abilities, 384)


@pytest.mark.parametrize(("written", "reason"), [(19, "end_turn"), (20, "max_tokens")])
@pytest.mark.parametrize(("own", "limit"), [(-1, 20), (20, 100)], ids=["the request's limit", "its own -n"])
async def test_ik_llama_does_not_pass_a_cut_message_as_whole(engines, front, own, limit, written, reason):
    settings = {"n_ctx": 4096, "n_predict": own}
    pages = ik_llama() | {"/props": page({"system_prompt": "", "default_generation_settings": settings})}
    whole = {"content": [], "stop_reason": "end_turn", "usage": {"input_tokens": 9, "output_tokens": written}}
    gateway = await front(await engines(scripts=pages | {"/v1/messages": page(whole)}))
    reply = await gateway.post("/v1/messages", {"model": "chat", "messages": [user("Hi")], "max_tokens": limit})
    assert reply.json["stop_reason"] == reason


async def test_ik_llama_is_given_a_limit_where_the_gateway_cannot_end_its_answer(engines, front):
    engine = await engines(scripts=ik_llama(), length=2000)
    reply = await (await front(engine)).post("/v1/completions", {"model": "chat", "prompt": "Once"})
    assert reply.json["choices"][0]["finish_reason"] == "length"
    assert reply.json["usage"]["completion_tokens"] < 600


async def test_sglang_that_would_cut_a_prompt_is_sent_only_those_that_fit(engines, front):
    info = {"/server_info": page({"allow_auto_truncate": True}), "/tokenize": page({}, 404)}
    gateway = await front(await engines(dialect="vllm", scripts=sglang() | info))
    assert (await gateway.chat("chat")).whole
    assert (await gateway.chat("chat", "river stone " * 2500)).code == "context_length_exceeded"


async def test_a_vllm_that_falls_asleep_between_surveys_is_sent_no_request(engines, front):
    engine = await engines(dialect="vllm", scripts={"/is_sleeping": page({"is_sleeping": False})})
    gateway = await front(engine, fallback=[await engines()])
    assert (await gateway.chat("chat")).whole
    engine.scripts["/is_sleeping"] = page({"is_sleeping": True})
    assert (await gateway.chat("chat", "Mine")).whole
    assert not any("Mine" in str(each.body) for each in engine.requests)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")], "reasoning_effort": "high"}),
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 5, "output_config": {"effort": "high"}}),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "high"}}),
    ],
)
async def test_the_effort_reaches_the_template_of_an_older_llama_cpp(engines, front, path, fields):
    engine = await engines()
    assert (await (await front(engine)).post(path, {"model": "chat"} | fields)).status == 200
    assert engine.requests[-1].body["chat_template_kwargs"] == {"reasoning_effort": "high"}
