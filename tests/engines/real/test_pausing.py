"""Answers are paused and resumed on real engines, also on a hybrid model, which llama.cpp b9222 can abort on."""

import asyncio
import random

import pytest

from scripts import engines
from scripts.models import NAME
from tests.engines.real.hybrid import write_hybrid
from tests.engines.real.sdks import STORY
from tests.harness import Client, chat_config, until, user
from tests.relay.pausing import HIGH, LOW

WITH_USAGE = {"stream_options": {"include_usage": True}}
PAUSES = 200
# The hybrid is made to write this one token, so that its text can be counted and is the same when it is read back.
WORD = " river"


async def pauses_of(gateway, reply):
    return sum(each["outcome"] == "paused" for each in (await gateway.record(reply))["attempts"])


async def test_an_answer_is_paused_for_a_person_and_then_finished(engine, serve):
    gateway = await serve(chat_config({"url": engine.url, "model": NAME, "slots": 1}))
    fields = {"messages": [user(STORY)], "max_tokens": 32, "temperature": 0} | WITH_USAGE
    async with gateway.running("chat", headers=LOW, **fields) as reply:
        assert (await gateway.chat("chat", "Hi", headers=HIGH, max_tokens=1)).whole
        await reply.read()
    assert (reply.whole, reply.finish_reason, await pauses_of(gateway, reply)) == (True, "length", 1)
    unpaused = await gateway.chat("chat", STORY, max_tokens=1, temperature=0)
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (unpaused.usage["prompt_tokens"], 32)
    assert sum(bool(choice["delta"].get("content")) for choice in reply.choices) == 32


async def test_a_long_prompt_is_sliced_which_its_usage_does_not_show(llama_cpp, serve):
    gateway = await serve(chat_config({"url": llama_cpp.url, "speed": {"decode": 15, "prefill": 40}}))
    reply = await gateway.chat("chat", "Count the rivers." + WORD * 150, headers=LOW, max_tokens=1)
    assert reply.whole
    assert reply.usage["prompt_tokens_details"]["cached_tokens"] < 32 <= reply.json["timings"]["cache_n"]


@pytest.fixture(scope="module")
def hybrid_file(model, tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid") / "hybrid.gguf", model.gguf)


@pytest.fixture
def hybrid(hybrid_file, own):
    return own(engines.llama_cpp("--model", hybrid_file, slots=1))


@pytest.mark.parametrize("shorter", [0, 4], ids=["a cached prompt", "a checkpoint"])
async def test_the_hybrid_aborts_on_a_prompt_that_ends_where_its_cache_does(hybrid, shorter):
    """If a newer llama.cpp fails this, the test below no longer shows that the gateway guards against it."""
    prompt = list(range(1000, 1200))
    async with Client(hybrid.url) as direct:
        await direct.post("/completion", {"prompt": prompt, "n_predict": 0})
        again = asyncio.create_task(direct.post("/completion", {"prompt": prompt[: 200 - shorter], "n_predict": 0}))
        await until(lambda: "failed to remove sequence" in hybrid.log())
        hybrid.stop()
        await asyncio.gather(again, return_exceptions=True)


async def test_pauses_at_random_moments_do_not_abort_the_hybrid_or_change_its_text(hybrid, serve):
    async with Client(hybrid.url) as direct:
        [token] = (await direct.post("/tokenize", {"content": WORD})).json["tokens"]
    gateway = await serve(chat_config({"url": hybrid.url}))
    fields = {"max_tokens": 40, "logit_bias": {str(token): 100}, "temperature": 0} | WITH_USAGE
    dice, pauses = random.Random(0), 0
    for number in range(10 * PAUSES):
        messages = [user(f"Request {number}." + " stone" * dice.choice([1, 100, 400]))]
        asking = gateway.chat("chat", headers=LOW, messages=messages, stream=True, **fields)
        work = asyncio.create_task(asking)
        for _ in range(4):
            await asyncio.wait([work], timeout=dice.uniform(0, 0.03))
            if not work.done():
                assert (
                    await gateway.chat("chat", f"Hi {dice.random()}", headers=HIGH, **fields | {"max_tokens": 1})
                ).whole
        reply = await work
        assert (reply.whole, reply.text, reply.usage["completion_tokens"]) == (True, WORD * 40, 40), hybrid.log()[-900:]
        if (pauses := pauses + await pauses_of(gateway, reply)) >= PAUSES:
            break
    assert pauses >= PAUSES
