"""A paused request gets the answer that it would have had, and one that could not be resumed is not paused."""

import asyncio

import pytest

from gateway.simulator import words
from tests.harness import TOOLS, until, user
from tests.relay.pausing import HIGH, LONG, LOW, WORK, attempts, interrupt, lane_of, one_slot, until_written
from tests.relay.test_continuation import CONTINUING
from tests.relay.test_continued_apis import message_from, response_from
from tests.simulation.clients import PATHS, Exchange

pytestmark = pytest.mark.virtual_clock

STREAMED = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@STREAMED
@pytest.mark.parametrize("dialect", CONTINUING)
@pytest.mark.parametrize(("limit", "tokens", "finish"), [(None, 90, "stop"), (70, 70, "length")])
async def test_a_chat_answer_is_whole_after_many_pauses(engines, front, dialect, stream, limit, tokens, finish):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))
    prompt, fields = f"{WORK} [[tokens=90]]", {"max_tokens": limit} | (WITH_USAGE if stream else {})
    work = asyncio.create_task(gateway.chat("chat", prompt, headers=LOW, **fields))
    pauses = 2 if dialect == "ollama" else 6  # where pauses lose the cache, a request is soon left alone
    for attempt in range(pauses):
        await until_written(engine, 4, attempt)
        await interrupt(gateway)
    reply = await work
    assert [each.outcome for each in attempts(engine)] == ["cancelled"] * pauses + ["finished"]
    assert (reply.whole, reply.text, reply.finish_reason) == (True, words(tokens), finish)
    assert len({each["id"] for each in reply.objects}) == 1
    unpaused = (await gateway.chat("chat", prompt, **fields)).usage
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert reply.usage[count] == unpaused[count]


@pytest.mark.parametrize("dialect", CONTINUING)
async def test_a_message_and_a_response_are_resumed_in_the_same_block(engines, front, dialect):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))

    async def paused_twice(asking):
        engine.requests.clear()
        work = asyncio.create_task(asking)
        for attempt in range(2):
            await until_written(engine, 4, attempt)
            await interrupt(gateway)
        result = await work
        assert len(attempts(engine)) == 3
        return result

    message = await paused_twice(message_from(gateway, WORK, max_tokens=40, extra_headers=LOW))
    assert [block.text for block in message.content] == [words(40)]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 40)
    response = await paused_twice(response_from(gateway, f"{WORK} [[tokens=40]]", extra_headers=LOW))
    assert (response.status, response.output_text, response.usage.output_tokens) == ("completed", words(40), 40)


def body_for(api, prompt):
    return {
        "chat": {"messages": [user(prompt)]},
        "messages": {"messages": [user(prompt)], "max_tokens": 100},
        "responses": {"input": prompt},
        "completions": {"prompt": prompt, "max_tokens": 100},
    }[api]


@STREAMED
@pytest.mark.parametrize("dialect", CONTINUING)
@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
async def test_a_read_is_paused_on_every_api(engines, front, api, dialect, stream):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))
    body = {"model": "chat", "stream": stream, "seed": 1} | body_for(api, f"{WORK} [[tokens=9]]{LONG}")
    work = asyncio.create_task(gateway.post(PATHS.get(api, f"/v1/{api}"), body, LOW))
    await asyncio.sleep(2)
    await interrupt(gateway)
    assert not any(each.token_times for each in attempts(engine))
    exchange = Exchange(type("Request", (), {"api": api}), began=0, reply=await work)
    assert (exchange.outcome, exchange.text) == ("whole", words(9))
    assert [each["outcome"] for each in (await gateway.record(exchange.reply))["attempts"]] == ["paused", "ok"]


@pytest.mark.parametrize("dialect", CONTINUING)
async def test_embeddings_are_paused(engines, front, dialect):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))
    body = {"model": "chat", "input": WORK + LONG}
    work = asyncio.create_task(gateway.post("/v1/embeddings", body, LOW))
    await asyncio.sleep(2)
    await interrupt(gateway)
    reply = await work
    assert [each.outcome for each in attempts(engine)] == ["cancelled", "finished"]
    assert reply.json == (await gateway.post("/v1/embeddings", body)).json


KEYS = {"it": {"key": "secret", "admin": True, "pause": "never"}}
NOT_PAUSED = {
    "a seed": {"fields": {"seed": 0}},
    "a least length": {"fields": {"min_tokens": 30}},
    "a stop string that is not held back": {"fields": {"stop": "END", "include_stop_str_in_output": True}},
    "the route": {"route": {"pause": "never"}},
    "no continuation": {"route": {"continuation": "never"}},
    "the key": {"route": {"keys": KEYS}},
    "the header": {"headers": {"x-pacelane-pause": "never"}},
    "a format": {"fields": {"response_format": {"type": "json_object"}}},
    "a closed template": {"engine": {"continues": False}},
    "a closed template on Ollama": {"engine": {"continues": False, "dialect": "ollama"}},
    "a plain server": {"engine": {"dialect": "openai"}},
    "reasoning on vLLM": {"engine": {"dialect": "vllm"}, "prompt": "[[reasoning=60]]"},
    "the context's end": {"engine": {"context": 1000}, "prompt": " river" * 930},
}


@pytest.mark.parametrize("case", NOT_PAUSED.values(), ids=NOT_PAUSED)
async def test_an_answer_that_must_not_be_paused_is_not(engines, front, case):
    engine = await one_slot(engines, **case.get("engine", {}))
    gateway = await front(lane_of(engine), **case.get("route", {}))
    prompt, headers = f"{WORK} [[tokens=40]]{case.get('prompt', '')}", LOW | case.get("headers", {})
    async with gateway.running("chat", prompt, headers=headers, **case.get("fields", {})) as reply:
        await interrupt(gateway)
        await reply.read()
    assert (reply.whole, reply.text) == (True, words(40))
    assert [each.outcome for each in attempts(engine)] == ["finished"]


async def test_a_tool_call_that_its_client_has_begun_to_get_is_not_paused(engines, front):
    engine = await one_slot(engines, slowdown=10)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", WORK, headers=LOW, tools=TOOLS, stream=True))
    await until_written(engine, 2)
    await interrupt(gateway)
    assert [name for name, _ in (await work).tool_calls] == ["weather"]
    assert [each.outcome for each in attempts(engine)] == ["finished"]


async def test_reasoning_is_resumed_on_llama_cpp(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    async with gateway.running("chat", f"{WORK} [[reasoning=30]] [[tokens=5]]", headers=LOW) as reply:
        await interrupt(gateway)
        await reply.read()
    assert (reply.reasoning, reply.text, len(attempts(engine))) == (words(30, "r"), words(5), 2)


async def test_a_mistake_in_the_check_before_a_pause_leaves_the_answer_running(engines, front, monkeypatch):
    monkeypatch.setattr("gateway.relay.answer.Answer.rest_from_here", lambda _: 1 / 0)
    gateway = await front(lane_of(await one_slot(engines)))
    async with gateway.running("chat", "[[tokens=40]]", headers=LOW) as reply:
        await interrupt(gateway)
        assert ((await reply.read()).whole, reply.text) == (True, words(40))


async def test_on_ollama_a_pause_does_not_cost_the_answer_its_room(engines, front):
    """An estimate from the text would take each of these words for several tokens."""
    engine = await one_slot(engines, dialect="ollama", context=1000)
    gateway = await front(lane_of(engine))
    async with gateway.running("chat", f"{WORK} [[tokens=900]]", headers=LOW) as reply:
        await reply.read(tokens=150)
        await interrupt(gateway)
        await reply.read()
    assert (len(attempts(engine)), reply.finish_reason, reply.text) == (2, "stop", words(900))


@pytest.mark.parametrize("kind", ["dispatch", "steps"])
async def test_the_requests_of_a_route_of_routes_are_paused_too(engines, configure, kind):
    engine = await one_slot(engines)
    outer = {
        "dispatch": {"ask": "chat", "choices": {"chat": "anything", "other": "nothing"}, "default": "chat"},
        "steps": [{"name": "draft", "route": "chat"}],
    }
    routes = {"chat": {"lanes": ["a"]}, "other": {"lanes": ["a"]}, "outer": {kind: outer[kind]}}
    gateway = await configure({"lanes": {"a": lane_of(engine)}, "routes": routes})
    async with gateway.running("outer", f"{WORK} [[tokens=40]]", headers=LOW) as reply:
        await interrupt(gateway)
        await reply.read()
    assert (reply.whole, reply.text) == (True, words(40))
    assert [each.outcome for each in attempts(engine)][-2:] == ["cancelled", "finished"]


async def test_a_stream_with_a_floor_is_paused_only_within_its_reserve(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    async with gateway.running("chat", f"{WORK} [[tokens=400]]", headers=LOW | {"x-pacelane-floor": "10"}) as reply:
        person = asyncio.create_task(gateway.chat("chat", headers=HIGH, max_tokens=60))
        assert (await reply.read()).text == words(400)
        assert (await person).whole
    assert len(attempts(engine)) > 1
    times = [at for each in attempts(engine) for at in each.token_times]
    assert all(at - times[0] <= count / 10 for count, at in enumerate(times))


async def test_a_floor_that_is_lost_for_good_does_not_keep_its_answer_from_resuming(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    headers = LOW | {"x-pacelane-floor": "15"}
    async with gateway.running("chat", WORK, headers=headers, max_tokens=100) as reply:
        engine.slowdown = 4
        await reply.read(tokens=60)
        await interrupt(gateway)
        await reply.read()
    assert (reply.whole, reply.text, len(attempts(engine))) == (True, words(100), 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("x-pacelane-start-within", each) for each in ("0", "-1", "soon", "inf", "1e999")] + [("x-pacelane-pause", "no")],
)
async def test_a_bad_header_is_named(engines, front, name, value):
    reply = await (await front(await engines())).chat("chat", headers={name: value})
    assert (reply.status, reply.error["param"]) == (400, name)


async def test_a_key_caps_the_floor_that_its_requests_ask_for(engines, front):
    keys = {"it": {"key": "secret", "admin": True, "max_floor": 5}}
    gateway = await front(lane_of(await one_slot(engines)), keys=keys)
    assert (await gateway.record(await gateway.chat("chat@500")))["floor"] == 5


@pytest.mark.parametrize(("late", "status"), [("serve", 200), ("refuse", 429)])
async def test_a_request_that_will_be_late_is_refused_only_if_its_route_says_so(engines, front, late, status):
    gateway = await front(lane_of(await one_slot(engines)), late=late)
    reply = await gateway.chat("chat", LONG, headers={"x-pacelane-start-within": "1"})
    assert (reply.status, reply.code) == (status, "start_unreachable" if late == "refuse" else None)
    assert (await gateway.chat("chat", headers={"x-pacelane-start-within": "1"})).whole


async def test_a_long_read_gives_way_to_an_equal_with_a_start_target(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine), start_within=60)
    work = asyncio.create_task(gateway.chat("chat", WORK + LONG * 2))
    await until(lambda: engine.active)
    async with asyncio.timeout(4):
        assert (await gateway.chat("chat", headers={"x-pacelane-start-within": "3"}, max_tokens=1)).whole
    assert (await work).whole
