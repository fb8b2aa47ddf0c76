"""Small media, and thinking that a template leaves out, do not get a prompt refused or trimmed."""

import json

import pytest

from gateway.core.model.tokens import Tokenizer
from gateway.protocols import PROTOCOLS
from gateway.relay.demand import prompt_of
from tests.harness import CHAT, user

pytestmark = pytest.mark.virtual_clock

PIXELS = "iVBORw0KGgo" * 200
URL = f"data:image/png;base64,{PIXELS}"
THOUGHT = "The lower field may flood, so weigh the drains. " * 600
FRAME = {"type": "image_url", "image_url": {"url": URL}}
SMALL_MEDIA = [
    (CHAT, "messages", FRAME),
    (CHAT, "messages", {"image_url": URL}),
    ("/v1/messages", "messages", {"type": "image", "source": {"type": "base64", "data": PIXELS}}),
    ("/v1/responses", "input", {"type": "input_image", "image_url": URL}),
    (CHAT, "messages", {"type": "input_audio", "input_audio": {"data": PIXELS, "format": "wav"}}),
]
THINKING_BLOCK = {"type": "thinking", "thinking": THOUGHT, "signature": "s"}
THOUGHTS = [
    (CHAT, "messages", {"role": "assistant", "content": "Yes.", "reasoning": THOUGHT}),
    ("/v1/messages", "messages", {"role": "assistant", "content": [THINKING_BLOCK]}),
    ("/v1/responses", "input", {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]}),
]


def measured(path, name, messages):
    return prompt_of(PROTOCOLS[path.removeprefix("/v1/")](json.dumps({"model": "m", name: messages}).encode()).text)


async def test_many_small_images_or_clips_are_left_to_an_engine_that_refuses(engines, front):
    gateway = await front(await engines(dialect="vllm", context=4096))
    for path, name, part in SMALL_MEDIA:
        reply = await gateway.post(path, {"model": "chat", "max_tokens": 5, name: [user([part] * 14)]})
        assert reply.status == 200, (path, reply)


async def test_they_drop_no_turn(engines, front):
    gateway = await front(await engines(context=4096), overflow="trim")
    messages = [user("Who is this?"), {"role": "assistant", "content": "Nobody."}, user([FRAME] * 8)]
    reply = await gateway.chat("chat", messages=messages)
    assert reply.whole and not reply.headers.get("x-pacelane-trimmed")


async def test_they_must_fit_their_allowance_where_the_engine_would_drop_some(engines, front):
    engine = await engines(dialect="ollama", version="old", context=4096)
    reply = await (await front(engine)).chat("chat", [FRAME] * 40)
    assert (reply.status, reply.code) == (400, "context_length_exceeded")


@pytest.mark.parametrize(("path", "name", "thought"), THOUGHTS)
def test_old_thinking_counts_only_towards_the_most_that_a_prompt_may_be(path, name, thought):
    prompt, tokenizer = measured(path, name, [user("Is it sound?"), thought, user("And the barn?")]), Tokenizer()
    assert tokenizer.estimate(prompt) < 100 and tokenizer.at_most(prompt) > len(THOUGHT.split())


def test_thinking_between_tool_calls_is_expected_but_refuses_nothing():
    result = user([{"type": "tool_result", "tool_use_id": "t", "content": "Dry."}])
    prompt = measured("/v1/messages", "messages", [user("Is it sound?"), THOUGHTS[1][2], result])
    estimate = Tokenizer().estimate(prompt)
    assert estimate > len(THOUGHT.split()) and estimate - prompt.unsure < 100


def test_a_template_that_keeps_old_thinking_does_not_teach_a_dear_vocabulary():
    prompt, tokenizer = measured(CHAT, "messages", [user(THOUGHT[:2000]), THOUGHTS[0][2], user("And?")]), Tokenizer()
    tokenizer.learn(prompt, 8000)
    assert tokenizer.rates == Tokenizer().rates


async def test_old_thinking_is_left_to_an_engine_that_refuses(engines, front):
    gateway = await front({"url": (await engines(dialect="openai")).url, "context": 2048})
    messages = [user("Is it sound?"), THOUGHTS[0][2], user("And the barn?")]
    assert (await gateway.chat("chat", messages=messages)).whole


@pytest.mark.parametrize(("dialect", "name"), [("ollama", "reasoning"), ("llama.cpp", "reasoning_content")])
async def test_old_thinking_that_a_template_keeps_is_found_by_counting(engines, front, dialect, name):
    engine = await engines(dialect=dialect, context=2048)
    messages = [user("Is it sound?"), {"role": "assistant", "content": "Yes.", name: THOUGHT}, user("And the barn?")]
    reply = await (await front(engine)).chat("chat", messages=messages)
    assert (reply.status, reply.code) == (400, "context_length_exceeded")
    assert not any(THOUGHT in str(request.body) for request in engine.requests if request.path == CHAT)


async def test_small_images_do_not_shorten_the_answer(engines, front):
    gateway = await front(engine := await engines(dialect="vllm", context=8192))
    assert (await gateway.chat("chat", [{"type": "text", "text": "[[tokens=5]]"}, *[FRAME] * 10], max_tokens=900)).whole
    assert engine.requests[-1].body["max_tokens"] == 900
