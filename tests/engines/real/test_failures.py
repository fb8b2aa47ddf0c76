"""Real engines are killed, and the SDK gets a whole answer or an error, never half an answer."""

from itertools import islice

import openai
import psutil
import pytest

from scripts.models import CLOSED_TURN_NAME, NAME
from tests.engines.real.sdks import STORY, anthropic_at, finish_reasons, greedy, openai_at, text_of
from tests.harness import user

TOKENS = 24
STREAM = {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
# An engine scores words that it reads a little otherwise than words that it wrote, which can turn a story.
SURE_ANSWER = (
    "Repeat this sentence word for word.\n\nThe old lighthouse keeper climbed the narrow stairs every evening to light "
    "the great lamp that guided the fishing boats safely back into the harbor before the storm arrived."
)


def two_lanes(first, second, *, second_model=NAME, **route):
    """One route, whose first request goes to `first` because that is declared far faster."""
    lanes = {
        "first": {"url": first.url, "model": NAME, "speed": {"decode": 1000, "prefill": 10000}},
        "second": {"url": second.url, "model": second_model, "speed": {"decode": 2, "prefill": 20}},
    }
    return {"lanes": lanes, "routes": {"chat": {"lanes": list(lanes), **route}}}


def begin(gateway, prompt=STORY):
    """A stream from the lane `first`, and its first few chunks."""
    stream, lane = greedy(gateway, "chat", prompt, **STREAM)
    assert lane == "first"
    return stream, list(islice(stream, 5))


def assert_one_whole_answer(chunks, prompt_tokens):
    assert len({(chunk.id, chunk.model) for chunk in chunks}) == 1
    assert finish_reasons(chunks) == ["length"]
    [usage] = [chunk.usage for chunk in chunks if chunk.usage]
    assert usage.completion_tokens == TOKENS
    assert usage.total_tokens == usage.prompt_tokens + TOKENS
    assert usage.prompt_tokens in prompt_tokens
    # Each token of this plain English answer comes as one event.
    assert sum(1 for chunk in chunks if text_of([chunk])) == TOKENS


def prompt_tokens_on(*engines):
    return {greedy(engine, NAME, max_tokens=1)[0].usage.prompt_tokens for engine in engines}


async def test_a_stopped_llama_cpp_is_left_until_it_answers_again(model, own, ollama, serve):
    frozen = own(model.on_llama_cpp())
    gateway = await serve(two_lanes(frozen, ollama))
    assert greedy(gateway, "chat", max_tokens=1)[1] == "first"
    process = psutil.Process(frozen.pid)

    process.suspend()
    try:
        reply = await gateway.chat("chat", max_tokens=1)
        assert (reply.whole, reply.lane, (await gateway.lanes())["first"]["state"]) == (True, "second", "down")
        record = (await gateway.get(f"/admin/requests/{reply.headers['x-request-id']}")).json
        assert record["attempts"][0]["outcome"] == "has hung"
    finally:
        process.resume()
    await gateway.until_state("first", "up")


async def test_after_llama_cpp_is_killed_the_next_requests_are_served_by_ollama(model, own, ollama, serve):
    doomed = own(model.on_llama_cpp())
    gateway = await serve(two_lanes(doomed, ollama))
    assert greedy(gateway, "chat", max_tokens=1)[1] == "first"
    expected = greedy(ollama, NAME)[0].choices[0].message.content

    doomed.stop()
    reply, lane = greedy(gateway, "chat")
    stream, stream_lane = greedy(gateway, "chat", stream=True)

    assert (lane, reply.choices[0].message.content) == ("second", expected)
    assert (stream_lane, text_of(stream)) == ("second", expected)


async def test_after_ollama_is_killed_the_next_request_is_served_by_llama_cpp(model, own, llama_cpp, serve):
    doomed = own(model.on_ollama())
    gateway = await serve(two_lanes(doomed, llama_cpp))

    doomed.stop()
    reply, lane = greedy(gateway, "chat")

    assert (lane, reply.choices[0].message.content) == ("second", greedy(llama_cpp, NAME)[0].choices[0].message.content)


async def test_llama_cpp_killed_in_mid_answer_is_finished_by_another_word_for_word(model, own, llama_cpp, serve):
    unbroken, _ = greedy(llama_cpp, NAME, SURE_ANSWER, max_tokens=TOKENS)
    doomed = own(model.on_llama_cpp())
    stream, chunks = begin(await serve(two_lanes(doomed, llama_cpp)), SURE_ANSWER)

    doomed.stop()
    chunks += stream

    assert_one_whole_answer(chunks, {unbroken.usage.prompt_tokens})
    assert text_of(chunks) == unbroken.choices[0].message.content


async def test_llama_cpp_killed_in_mid_answer_is_finished_by_ollama(model, own, ollama, serve):
    doomed = own(model.on_llama_cpp())
    # The engines' templates differ, so the question has two true sizes.
    prompt_tokens = prompt_tokens_on(doomed, ollama)
    stream, chunks = begin(await serve(two_lanes(doomed, ollama)))

    doomed.stop()
    chunks += stream

    assert_one_whole_answer(chunks, prompt_tokens)
    # Where the answer changed hands is not known, but from there on it is what Ollama writes after those words.
    pieces = [piece for chunk in chunks if (piece := text_of([chunk]))]
    said, rest = "".join(pieces[:-6]), "".join(pieces[-6:])
    turns = [user(STORY), {"role": "assistant", "content": said}]
    direct = openai_at(ollama).chat.completions.create(model=NAME, messages=turns, temperature=0, max_tokens=6)
    assert rest.strip() == direct.choices[0].message.content.strip()


async def test_a_dead_ollama_runners_half_answer_is_finished_by_llama_cpp(model, own, llama_cpp, serve):
    # Ollama outlives its runner, and ends the stream cleanly with no sign of an error.
    doomed = own(model.on_ollama())
    prompt_tokens = prompt_tokens_on(doomed, llama_cpp)
    stream, chunks = begin(await serve(two_lanes(doomed, llama_cpp)))

    for runner in psutil.Process(doomed.pid).children():
        runner.kill()
    chunks += stream

    assert_one_whole_answer(chunks, prompt_tokens)


async def test_an_ollama_whose_template_would_start_over_is_not_used_to_continue(model, own, ollama, serve):
    doomed = own(model.on_llama_cpp())
    stream, _ = begin(await serve(two_lanes(doomed, ollama, second_model=CLOSED_TURN_NAME, continuation="any")))

    doomed.stop()

    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "lane_failed"


async def test_a_message_begun_by_llama_cpp_is_finished_by_ollama(model, own, ollama, serve):
    doomed = own(model.on_llama_cpp())
    sdk = anthropic_at(await serve(two_lanes(doomed, ollama)))
    asked = {"model": "chat", "messages": [user(STORY)], "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
    with sdk.messages.stream(**asked) as stream:
        pieces = list(islice(stream.text_stream, 4))
        doomed.stop()
        pieces += stream.text_stream
        message = stream.get_final_message()

    assert [block.text for block in message.content] == ["".join(pieces)]
    assert (message.stop_reason, message.usage.output_tokens, len(pieces)) == ("max_tokens", TOKENS, TOKENS)


async def test_a_response_begun_by_ollama_is_finished_by_llama_cpp(model, own, llama_cpp, serve):
    doomed = own(model.on_ollama())
    sdk = openai_at(await serve(two_lanes(doomed, llama_cpp)))
    with sdk.responses.stream(model="chat", input=STORY, temperature=0, max_output_tokens=TOKENS) as stream:
        events = list(islice(stream, 8))
        doomed.stop()
        events += stream

    response = events[-1].response
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert (response.id, len(response.output), response.output_text) == (events[0].response.id, 1, "".join(pieces))
    assert (response.status, response.usage.output_tokens, len(pieces)) == ("incomplete", TOKENS, TOKENS)
