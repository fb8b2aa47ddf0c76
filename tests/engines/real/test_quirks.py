"""What the engines get wrong or leave unsaid, and a client of the gateway must not suffer from."""

import openai
import pytest

from scripts import engines
from scripts.models import NAME
from tests.engines.real.sdks import STORY, greedy, openai_at
from tests.harness import TOOLS, Client, user

CONTEXT = 256
# Far more than fits. The model goes on with a list that it has been shown the start of.
ENDLESS = "Count from 1 to 500, and write every number: " + ", ".join(map(str, range(1, 41))) + ","


@pytest.fixture(scope="module")
def llama_cpp(model):
    with model.on_llama_cpp(context=CONTEXT, slots=3) as engine:
        yield engine


@pytest.fixture(scope="module")
def ollama(model):
    with model.on_ollama(context=CONTEXT) as engine:
        yield engine


def respond(gateway, route, stream, **fields):
    reply = openai_at(gateway).responses.create(model=route, temperature=0, stream=stream, **fields)
    if not stream:
        return reply
    *_, last = reply
    assert last.type == f"response.{last.response.status}"
    return last.response


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_response_that_its_limit_cut_is_incomplete(gateway, route, stream):
    response = respond(gateway, route, stream, input=STORY, max_output_tokens=6)

    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_response_that_the_context_cut_is_incomplete(gateway, route, stream):
    response = respond(gateway, route, stream, input=ENDLESS, max_output_tokens=80)

    assert response.usage.total_tokens >= CONTEXT - 1
    assert response.status == "incomplete"


def test_tools_that_the_template_would_drop_are_refused(gateway, route):
    with pytest.raises(openai.BadRequestError, match="tool"):
        openai_at(gateway).chat.completions.create(model=route, messages=[user("Hello")], tools=TOOLS, max_tokens=1)


async def test_several_choices_do_not_spoil_the_lanes_speed(llama_cpp, serve):
    gateway = await serve({"lanes": {"a": {"url": llama_cpp.url}}, "routes": {"chat": {"lanes": ["a"]}}})
    fields = {"max_tokens": 20, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}

    # Its usage is for one choice. Taken for all three, it would teach a third of the speed.
    replies = [await gateway.chat("chat", STORY, n=n, **fields) for n in (3, 1)]

    timings = [each["timings"] for reply in replies for each in reply.objects if "timings" in each]
    slowest = min(each["predicted_per_second"] for each in timings)
    assert (await gateway.record(replies[0]))["attempts"][0]["speed"] > 0.6 * slowest
    assert (await gateway.lanes())["a"]["speed"]["decode"] > 0.6 * slowest


async def test_the_remedy_for_a_small_physical_batch_reaches_the_caller(model, own, serve):
    engine = own(model.on_llama_cpp("--embeddings", "--pooling", "cls", "--ubatch-size", "32"))
    gateway = await serve(None, "--lane", engine.url)

    reply = await gateway.post("/v1/embeddings", {"model": NAME, "input": "river stone " * 40})

    assert (reply.status, reply.code != "context_length_exceeded") == (400, True), reply
    assert "increase the physical batch size" in reply.error["message"]


async def test_a_router_that_will_not_load_the_model_is_passed_over(model, llama_cpp, own, serve):
    router = own(engines.llama_cpp("--models-dir", model.gguf.parent, "--no-models-autoload"))
    lanes = {"router": {"url": router.url, "model": NAME}, "other": {"url": llama_cpp.url}}
    gateway = await serve({"lanes": lanes, "routes": {"chat": {"lanes": ["router"], "fallback": ["other"]}}})

    assert greedy(gateway, "chat", max_tokens=1)[1] == "other"
    assert (await gateway.lanes())["router"]["state"] == "up"


async def test_another_clients_num_ctx_is_not_ours(ollama, serve):
    async with Client(ollama.url) as other:
        await other.post("/api/generate", {"model": NAME, "stream": False, "options": {"num_ctx": 8 * CONTEXT}})
        assert (await other.get("/api/ps")).json["models"][0]["context_length"] == 8 * CONTEXT
    gateway = await serve(None, "--lane", ollama.url)

    reply = await gateway.chat(NAME, "river stone " * CONTEXT, max_tokens=1)

    assert (reply.code, f"is {CONTEXT} tokens" in reply.error["message"]) == ("context_length_exceeded", True), reply


async def test_reasoning_that_ollama_does_not_read_does_not_fill_its_context(gateway):
    earlier = {"role": "assistant", "content": "Hello.", "reasoning_content": "Let me think. " * CONTEXT}
    body = {"model": "ollama", "messages": [user("Hi"), earlier, user("Go on.")], "max_tokens": 1}

    async with Client(gateway.url) as client:
        reply = await client.post("/v1/chat/completions", body)

    assert reply.whole, reply
    assert reply.usage["prompt_tokens"] < CONTEXT // 2


async def test_half_an_emoji_is_served_as_ollama_serves_it(gateway, ollama):
    async with Client(ollama.url) as direct, Client(gateway.url) as client:
        expected = await direct.chat(NAME, "Hello \ud83d", max_tokens=2, temperature=0)
        reply = await client.chat("ollama", "Hello \ud83d", max_tokens=2, temperature=0)

    assert (reply.whole, reply.text) == (True, expected.text), reply
