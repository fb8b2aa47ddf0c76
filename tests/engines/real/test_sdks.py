"""Through Pacelane, the official SDKs get what they would get from the engine itself, on every API."""

import anthropic
import openai
import pytest

from scripts.models import NAME
from tests.engines.real.sdks import STORY, anthropic_at, finish_reasons, greedy, openai_at, text_of
from tests.harness import user

TOKENS = 6
CHAT = {"messages": [user(STORY)], "temperature": 0}
COMPLETION = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": TOKENS}
RESPONSE = {"input": STORY, "temperature": 0, "max_output_tokens": TOKENS}
MESSAGE = {"messages": [user(STORY)], "max_tokens": TOKENS, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def direct_replies():
    return {}


@pytest.fixture
def direct(engine, direct_replies):
    """The engine's own answer to STORY. Every chat-like API renders the same prompt, so it stands for them all."""
    if engine not in direct_replies:
        direct_replies[engine], _ = greedy(engine, NAME, max_tokens=TOKENS)
    return direct_replies[engine]


@pytest.fixture
def story(direct):
    assert direct.choices[0].message.content
    return direct.choices[0].message.content


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_models_are_listed_by_route(gateway):
    sdk = openai_at(gateway)

    assert {model.id for model in sdk.models.list()} == {"llama-cpp", "ollama"}
    assert sdk.models.retrieve("ollama").id == "ollama"


def test_chat(gateway, route, direct, story):
    reply, lane = greedy(gateway, route, max_tokens=TOKENS)

    assert (lane, reply.model, reply.object) == (route, route, "chat.completion")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (story, "length")
    assert counts(reply.usage) == counts(direct.usage)


def test_chat_streamed(gateway, route, direct, story):
    stream, _ = greedy(gateway, route, max_tokens=TOKENS, stream=True, stream_options={"include_usage": True})
    chunks = list(stream)

    assert (text_of(chunks), finish_reasons(chunks)) == (story, ["length"])
    assert {(chunk.id, chunk.model) for chunk in chunks} == {(chunks[0].id, route)}
    assert counts(chunks[-1].usage) == counts(direct.usage)


def test_chat_stream_helper(gateway, route, story):
    # The helper raises on a reply that the token limit ended, so a stop word ends this one.
    *start, stop = story.split()
    with openai_at(gateway).chat.completions.stream(model=route, stop=[f" {stop}"], max_tokens=20, **CHAT) as stream:
        reply = stream.get_final_completion()

    assert reply.choices[0].message.role == "assistant"
    assert reply.choices[0].message.content.split() == start
    assert reply.usage is None


def test_max_completion_tokens_is_honoured_though_ollama_ignores_it(gateway, route, story):
    reply = openai_at(gateway).chat.completions.create(model=route, max_completion_tokens=TOKENS, **CHAT)

    assert reply.choices[0].message.content == story


def test_completions_streamed_and_not(gateway, route, engine):
    direct = openai_at(engine).completions.create(model=NAME, **COMPLETION)

    reply = openai_at(gateway).completions.create(model=route, **COMPLETION)
    chunks = list(openai_at(gateway).completions.create(model=route, stream=True, **COMPLETION))

    assert (reply.model, reply.choices[0].text) == (route, direct.choices[0].text)
    assert counts(reply.usage) == counts(direct.usage)
    assert "".join(chunk.choices[0].text for chunk in chunks) == direct.choices[0].text
    assert (chunks[-1].model, chunks[-1].choices[0].finish_reason) == (route, "length")


def test_responses(gateway, route, story):
    reply = openai_at(gateway).responses.create(model=route, **RESPONSE)

    assert (reply.model, reply.output_text, reply.usage.output_tokens) == (route, story, TOKENS)


def test_responses_streamed(gateway, route, story):
    events = list(openai_at(gateway).responses.create(model=route, stream=True, **RESPONSE))

    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == story
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")  # at its limit
    assert (events[-1].response.model, events[-1].response.output_text) == (route, story)


def test_responses_stream_helper(gateway, route, story):
    with openai_at(gateway).responses.stream(model=route, **RESPONSE) as stream:
        reply = list(stream)[-1].response  # as with OpenAI, `get_final_response` refuses one that a limit has cut

    assert (reply.model, reply.output_text) == (route, story)


def test_messages(gateway, route, story):
    reply = anthropic_at(gateway).messages.create(model=route, **MESSAGE)

    assert (reply.model, reply.content[0].text, reply.stop_reason) == (route, story, "max_tokens")


def test_messages_streamed(gateway, route, story):
    events = list(anthropic_at(gateway).messages.create(model=route, stream=True, **MESSAGE))

    assert "".join(event.delta.text for event in events if event.type == "content_block_delta") == story
    assert (events[0].message.model, events[-1].type) == (route, "message_stop")


def test_messages_stream_helper(gateway, route, story):
    with anthropic_at(gateway).messages.stream(model=route, **MESSAGE) as stream:
        text = "".join(stream.text_stream)
        reply = stream.get_final_message()

    assert (text, reply.content[0].text, reply.usage.output_tokens) == (story, story, TOKENS)


def test_count_tokens_is_exact_on_llama_cpp(gateway, llama_cpp):
    direct = anthropic_at(llama_cpp).messages.count_tokens(model=NAME, messages=[user(STORY)])

    count = anthropic_at(gateway).messages.count_tokens(model="llama-cpp", messages=[user(STORY)])

    assert count.input_tokens == direct.input_tokens > 0


def test_count_tokens_on_ollama_which_cannot_count_is_a_clear_refusal(gateway):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        anthropic_at(gateway).messages.count_tokens(model="ollama", messages=[user(STORY)])

    assert refusal.value.body["type"] == "error"
    assert "ollama" in refusal.value.body["error"]["message"]


def test_embeddings_on_a_llama_cpp_started_without_them_are_refused_and_chat_goes_on(gateway):
    for _ in range(5):
        with pytest.raises(openai.APIStatusError, match="embeddings"):
            openai_at(gateway).embeddings.create(model="llama-cpp", input="dragon")

    reply, _ = greedy(gateway, "llama-cpp", max_tokens=2)

    assert reply.usage.completion_tokens == 2
