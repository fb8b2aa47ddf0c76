"""Ollama answers 200 to a prompt that it has cut. Pacelane must refuse such a prompt, and still serve one that fits."""

import openai
import pytest

from scripts.models import NAME
from tests.engines.real.sdks import greedy, openai_at
from tests.harness import Client

CONTEXT = 256

# These cost about 4.5, 1 and 0.5 characters a token, so no single ratio judges them all.
UNITS = {
    "prose": "The old keeper climbed the stairs of the lighthouse and looked out over the sea. ",
    "digits": "3141592653 5897932384 ",
    "chinese": "灯塔的看守人爬上楼梯，望着远处的大海。",
}


@pytest.fixture(scope="module")
def llama_cpp(model):
    with model.on_llama_cpp(context=CONTEXT) as engine:
        yield engine


@pytest.fixture(scope="module")
def ollama(model):
    with model.on_ollama(context=CONTEXT) as engine:
        yield engine


@pytest.fixture
def text(llama_cpp):
    """`await text(kind, n)` is a text of n tokens or just under. Both engines have this tokenizer."""

    async def cut_to(kind, count):
        async with Client(llama_cpp.url) as client:
            tokens = (await client.post("/tokenize", {"content": UNITS[kind] * 100})).json["tokens"]
            cut = (await client.post("/detokenize", {"tokens": tokens[:count]})).json["content"]
        return cut.rstrip("\N{REPLACEMENT CHARACTER}")

    return cut_to


async def test_ollama_itself_cuts_a_long_prompt_without_saying_so(ollama, text):
    reply, _ = greedy(ollama, NAME, await text("digits", CONTEXT + 20), max_tokens=1)

    assert reply.usage.prompt_tokens <= CONTEXT


@pytest.mark.parametrize("kind", UNITS)
async def test_a_prompt_just_over_the_context_is_refused(gateway, route, text, kind):
    with pytest.raises(openai.BadRequestError) as refusal:
        greedy(gateway, route, await text(kind, CONTEXT + 5), max_tokens=1)

    assert refusal.value.code == "context_length_exceeded"
    assert "maximum context length" in refusal.value.message
    assert str(CONTEXT) in refusal.value.message


@pytest.mark.parametrize("kind", UNITS)
async def test_ollama_serves_the_whole_of_a_prompt_that_fills_half_its_context(gateway, text, kind):
    reply, _ = greedy(gateway, "ollama", await text(kind, CONTEXT // 2), max_tokens=1)

    assert CONTEXT // 2 < reply.usage.prompt_tokens < CONTEXT


async def test_llama_cpp_serves_a_prompt_that_nearly_fills_its_context(gateway, text):
    # Its template adds 30 tokens.
    reply, _ = greedy(gateway, "llama-cpp", await text("prose", CONTEXT - 40), max_tokens=1)

    assert CONTEXT - 20 < reply.usage.prompt_tokens < CONTEXT


async def test_a_long_conversation_is_refused_where_ollama_would_forget_its_start(gateway, text):
    turn = await text("prose", CONTEXT // 4)
    messages = [{"role": role, "content": turn} for role in ["user", "assistant", "user", "assistant", "user"]]

    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        openai_at(gateway).chat.completions.create(model="ollama", messages=messages, max_tokens=1)


async def test_the_first_request_to_an_ollama_with_nothing_loaded_is_judged_by_the_context_in_force(
    model, own, serve, text
):
    # Until it loads the model, Ollama reports only the 8,192 tokens that the model was trained for.
    gateway = await serve(None, "--lane", own(model.on_ollama(context=CONTEXT)).url)

    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        greedy(gateway, NAME, await text("prose", 2 * CONTEXT), max_tokens=1)
