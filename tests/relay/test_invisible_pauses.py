"""An engine that would change an answer at a resume is not paused, and is not trusted to continue one either."""

import asyncio

import pytest

from gateway.simulator import Fault, Script, words
from tests.engines.test_servers import ik_llama, listing, page, sglang
from tests.harness import CHAT, chunk, sse, user
from tests.relay.pausing import (
    HIGH,
    LONG,
    LOW,
    WORK,
    attempts,
    interrupt,
    lane_of,
    one_slot,
    paused_work,
    until_written,
)
from tests.relay.test_continuation import preferred, reserve
from tests.relay.test_continued_apis import message_from, response_from

pytestmark = pytest.mark.virtual_clock

VLLM = {"dialect": "vllm"}
THINKS = " [[reasoning=3]]"
TRIMS = page({"modelfile": "PARSER laguna"})
RUN_ON = {
    "a stop string on vLLM": (VLLM, {"stop": "END"}, ""),
    "a penalty on vLLM": (VLLM, {"frequency_penalty": 1.5}, ""),
    "a penalty on SGLang": (VLLM | {"scripts": sglang()}, {"presence_penalty": 1}, ""),
    "an unknown field": ({}, {"some_new_sampler": 1}, ""),
    "a closed template on vLLM": (VLLM | {"continues": False}, {}, ""),
    "a vLLM that refuses the flags": (VLLM | {"scripts": {"/tokenize": page({}, 400)}}, {}, ""),
    "a vLLM that drops reasoning": (VLLM | {"scripts": {"/detokenize": page({"prompt": words(6)})}}, {}, THINKS),
    "gpt-oss under another name": (VLLM | {"scripts": listing("vllm", {"id": "m", "root": "/w/gpt-oss-20b"})}, {}, ""),
    "after reasoning on SGLang": (VLLM | {"scripts": sglang()}, {}, THINKS),
    "a parser of Ollama's that trims": ({"dialect": "ollama", "scripts": {"/api/show": TRIMS}}, {}, ""),
    "reasoning on Ollama": ({"dialect": "ollama"}, {}, " [[reasoning=30]]"),
    "ik_llama.cpp": ({"scripts": ik_llama()}, {}, ""),
}
PAUSED = {
    **{f"a random seed on {name}": ({"dialect": name}, {"seed": -1}, "") for name in ("llama.cpp", "ollama", "vllm")},
    "stop and penalties on llama.cpp": ({}, {"stop": "END", "frequency_penalty": 1.5}, ""),
    "after reasoning on vLLM": (VLLM, {}, THINKS),
    "plain text on SGLang": (VLLM | {"scripts": sglang()}, {}, ""),
}


async def interrupted(gateway, engine, prompt="", **fields):
    engine.requests.clear()
    work = asyncio.create_task(
        gateway.chat("chat", f"{WORK} [[tokens=30]]{prompt}", headers=LOW, stream=True, **fields)
    )
    await until_written(engine, 9)
    await interrupt(gateway)
    return await work


@pytest.mark.parametrize("case", [*RUN_ON, *PAUSED])
async def test_an_answer_is_paused_only_where_it_would_stay_the_same(engines, front, case):
    settings, fields, prompt = (RUN_ON | PAUSED)[case]
    engine = await one_slot(engines, **settings)
    reply = await interrupted(await front(lane_of(engine)), engine, prompt, **fields)
    assert (reply.whole, reply.text) == (True, words(30))
    assert len(attempts(engine)) == (2 if case in PAUSED else 1)


@pytest.mark.parametrize(
    "answer",
    [
        page({"error": {"message": "No."}}, 400),
        Script([sse(chunk(reasoning_content="Hm"))]),
        Script([sse(chunk(content="<think></think>"))]),
    ],
    ids=["it refuses", "it thinks again", "it adds tags"],
)
async def test_a_lane_that_has_failed_a_resume_is_not_paused_again(engines, front, answer):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine) as work:
        engine.scripts[CHAT] = answer
    lost = await work
    assert lost.code == "lane_failed"
    assert words(40).startswith(lost.text)
    engine.scripts.clear()
    assert (await interrupted(gateway, engine)).text == words(30)
    assert len(attempts(engine)) == 1


@pytest.mark.parametrize(("first", "second"), [("vllm", "llama.cpp"), ("llama.cpp", "vllm")])
async def test_after_a_failure_the_fields_must_survive_on_both_engines(engines, front, first, second):
    a, b = await engines(dialect=first, fault=Fault("cut", after=4)), await engines(dialect=second)
    reply = await (await front(preferred(a), reserve(b))).chat("chat", stream=True, stop="END")
    assert (reply.code, b.requests) == ("lane_failed", [])
    assert "`stop` would not survive" in reply.error["message"]


async def resumed(gateway, engine, asking, after=9):
    work = asyncio.create_task(asking)
    await until_written(engine, after)
    await interrupt(gateway)
    return await work


@pytest.mark.parametrize(("after", "sent"), [(4, 1), (25, 2)], ids=["while it thinks", "afterwards"])
async def test_a_thinking_budget_and_an_effort_hold(engines, front, after, sent):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    fields = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "low"}}
    asking = message_from(gateway, f"{WORK} [[reasoning=20]] [[tokens=30]]", extra_headers=LOW, extra_body=fields)
    assert (await resumed(gateway, engine, asking, after)).content[-1].text == words(30)
    assert [each.body.get("reasoning_effort") for each in attempts(engine)] == [None, "low"][:sent]


async def test_a_message_on_ollama_keeps_its_models_own_sampling(engines, front):
    engine = await one_slot(engines, dialect="ollama")
    gateway = await front(lane_of(engine))
    asking = message_from(gateway, f"{WORK} [[tokens=30]]", extra_headers=LOW, extra_body={"top_k": 5})
    assert (await resumed(gateway, engine, asking)).content[0].text == words(30)
    rest = attempts(engine)[1]
    assert (rest.path, rest.body["options"]["top_k"], "temperature" in rest.body["options"]) == ("/api/chat", 5, False)


async def test_a_resumed_response_counts_its_reasoning(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    asking = response_from(gateway, f"{WORK} [[reasoning=20]] [[tokens=10]]", extra_headers=LOW)
    usage = (await resumed(gateway, engine, asking)).usage
    assert (len(attempts(engine)), usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (2, 30, 20)


async def test_another_clients_copy_of_a_paused_prompt_cannot_abort_an_old_llama_cpp(engines, front):
    engine = await one_slot(engines, hybrid=True)
    gateway = await front(lane_of(engine))
    messages = [user(f"{WORK} [[tokens=2]]{LONG}")]
    work = asyncio.create_task(gateway.chat("chat", messages=messages, headers=LOW))
    await asyncio.sleep(3)
    assert (await gateway.chat("chat", messages=messages, headers=HIGH)).whole
    assert (await work).whole
    assert [each.body.get("cache_prompt", True) for each in attempts(engine)] == [True, False, False]


async def test_a_pause_waits_for_the_word_after_a_line_break(engines, front):
    script = Script([sse(chunk(content="w0\n\n")), 0.5, sse(chunk(content="w1")), 60.0])
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    engine.scripts[CHAT] = script
    async with gateway.running("chat", f"{WORK} [[tokens=4]]", headers=LOW) as reply:
        engine.scripts.clear()
        await interrupt(gateway)
        await reply.read()
    assert (reply.whole, reply.text) == (True, "w0\n\nw1 w2 w3")
    assert attempts(engine)[-1].body["messages"][-1]["content"] == "w0\n\nw1"
