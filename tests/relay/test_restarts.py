"""An answer that cannot be resumed, and that its client has seen none of, gives way by starting again."""

import asyncio

import pytest

from gateway.simulator import words
from tests.harness import TOOLS, leave, until, user
from tests.relay.pausing import HIGH, LOW, WORK, attempts, interrupt, lane_of, one_slot, until_written
from tests.relay.test_continuation import CONTINUING

pytestmark = pytest.mark.virtual_clock

PROMPT = f"{WORK} [[tokens=60]]"
JSON = {"response_format": {"type": "json_object"}}
WHOLE = {"logprobs": True}  # so that its lane is not asked to stream
KEYS = {"it": {"key": "secret", "admin": True}}
# By API: its path, a request that cannot be resumed, and how to find the text in its reply.
APIS = {
    "chat": (
        "/v1/chat/completions",
        {"messages": [user(PROMPT)], "seed": 1},
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
    "completions": ("/v1/completions", {"prompt": PROMPT, "max_tokens": 99}, lambda reply: reply["choices"][0]["text"]),
    "messages": (
        "/v1/messages",
        {"messages": [user(PROMPT)], "max_tokens": 99},
        lambda reply: "".join(block["text"] for block in reply["content"]),
    ),
    "responses": (
        "/v1/responses",
        {"input": PROMPT},
        lambda reply: "".join(part["text"] for item in reply["output"] for part in item["content"]),
    ),
    "ollama chat": (
        "/api/chat",
        {"messages": [user(PROMPT)], "options": {"seed": 1}},
        lambda reply: reply["message"]["content"],
    ),
    "ollama generate": ("/api/generate", {"prompt": PROMPT, "options": {"seed": 1}}, lambda reply: reply["response"]),
}


def outcomes(engine):
    return [each.outcome for each in attempts(engine)]


@pytest.mark.parametrize("dialect", CONTINUING)
@pytest.mark.parametrize("api", APIS)
async def test_a_restarted_answer_is_whole_and_is_charged_once(engines, front, api, dialect):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine), keys=KEYS)
    path, body, text_of = APIS[api]
    body = body | {"model": "chat", "stream": False}
    work = asyncio.create_task(gateway.post(path, body, LOW))
    await until_written(engine, 20)
    await interrupt(gateway)
    reply = await work
    assert outcomes(engine) == ["cancelled", "finished"]
    assert text_of(reply.json) == words(60)

    record, plain = await gateway.record(reply), await gateway.record(await gateway.post(path, body))
    assert (record["pauses"], record["restarts"], record["completion_tokens"]) == (1, 1, 60)
    for count in ("prompt_tokens", "estimated_prompt_tokens", "estimated_completion_tokens"):
        assert record[count] == plain[count]


@pytest.mark.parametrize("dialect", CONTINUING)
async def test_a_tool_call_is_restarted_and_appears_once(engines, front, dialect):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))
    engine.slowdown = 10
    work = asyncio.create_task(gateway.chat("chat", WORK, headers=LOW, tools=TOOLS))
    await until_written(engine, 2)
    await interrupt(gateway)
    assert [name for name, _ in (await work).tool_calls] == ["weather"]
    assert outcomes(engine) == ["cancelled", "finished"]


async def test_an_answer_is_restarted_three_times_at_most(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", PROMPT, headers=LOW, seed=1))
    for attempt in range(4):
        await until_written(engine, 5, attempt)
        await interrupt(gateway)
    assert (await work).text == words(60)
    assert outcomes(engine) == ["cancelled"] * 3 + ["finished"]


async def test_an_answer_that_was_resumed_can_then_be_restarted(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", PROMPT, headers=LOW, max_tokens=50))
    await until_written(engine, 5)
    await interrupt(gateway)
    await until_written(engine, 5, attempt=1)
    engine.continues = False
    await interrupt(gateway)
    reply = await work
    record = await gateway.record(reply)
    assert (reply.text, reply.usage["completion_tokens"], record["completion_tokens"]) == (words(50), 50, 50)
    assert [each["restarted"] for each in record["attempts"]] == [False, True, False]


NOT_RESTARTED = {
    "a client that streams": {"fields": {"stream": True}},
    "the route": {"route": {"pause": "never"}},
    "the key": {"route": {"keys": {"it": KEYS["it"] | {"pause": "never"}}}},
    "the header": {"headers": {"x-pacelane-pause": "never"}},
    "a server that may not stop": {"engine": {"dialect": "openai"}, "fields": WHOLE},
}


@pytest.mark.parametrize("case", NOT_RESTARTED.values(), ids=NOT_RESTARTED)
async def test_an_answer_that_must_not_be_restarted_is_not(engines, front, case):
    engine = await one_slot(engines, **case.get("engine", {}))
    gateway = await front(lane_of(engine), **case.get("route", {}))
    headers = LOW | case.get("headers", {})
    work = asyncio.create_task(gateway.chat("chat", PROMPT, headers=headers, seed=1, **case.get("fields", {})))
    await until_written(engine, 5)
    await interrupt(gateway)
    reply = await work
    assert (reply.text, outcomes(engine)) == (words(60), ["finished"])
    (attempt,) = (await gateway.record(reply))["attempts"]
    assert attempt["way"] == "run_on" and attempt["why_not_resumed"]


async def test_an_unseen_answer_that_may_not_be_paused_is_safe_before_its_predicted_first_token(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine, speed={"decode": 20, "prefill": 100}))  # a fifth of its true prefill speed
    headers = LOW | {"x-pacelane-pause": "never"}
    work = asyncio.create_task(gateway.chat("chat", PROMPT + " river" * 300, headers=headers, **WHOLE))
    await until_written(engine, 5)
    await interrupt(gateway)
    assert ((await work).text, outcomes(engine)) == (words(60), ["finished"])


async def test_the_record_says_for_whom_it_gave_way_and_why_it_was_not_resumed(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", PROMPT, headers=LOW, **JSON))
    await until_written(engine, 2)
    person = await gateway.chat("chat", headers=HIGH)
    paused, last = (await gateway.record(await work))["attempts"]
    assert (paused["paused_for"], paused["restarted"]) == (person.headers["x-request-id"], True)
    assert (paused["way"], paused["why_not_resumed"]) == ("restart", "its format is constrained")
    assert (last["paused_for"], last["restarted"], last["continues"]) == (None, False, False)
    assert await gateway.metric("pacelane_restarts_total", route="chat", lane="a") == 1


# llama.cpp looks at the socket of a request that it does not stream only after a second with no token for anyone.


async def two_slots(engines, front):
    engine = await one_slot(engines, slots=2)
    return engine, await front(lane_of(engine))


async def test_llama_cpp_is_given_a_quiet_second_to_stop_a_whole_reply(engines, front):
    engine, gateway = await two_slots(engines, front)
    prompt = f"{WORK} [[tokens=200]]"
    work = asyncio.gather(*(gateway.chat("chat", prompt, headers=LOW, **WHOLE) for _ in range(2)))
    await until_written(engine, 5, attempt=1)
    person = asyncio.create_task(interrupt(gateway))
    await until(lambda: "cancelled" in outcomes(engine))
    await asyncio.sleep(0.9)
    assert engine.active == 1 and not person.done()
    await person
    assert [reply.text for reply in await work] == [words(200)] * 2


async def test_a_whole_reply_runs_on_while_llama_cpp_streams_another(engines, front):
    engine, gateway = await two_slots(engines, front)
    async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH):
        work = asyncio.create_task(gateway.chat("chat", PROMPT, headers=LOW, **WHOLE))
        await until_written(engine, 5)
        person = await gateway.chat("chat", headers=HIGH)
    assert ((await work).text, outcomes(engine)) == (words(60), ["finished"])
    assert "cannot be paused, as its engine" in str((await gateway.record(person))["reasons"])


@pytest.mark.parametrize("ending", ["finished", "cancelled"])
async def test_an_abandoned_whole_reply_keeps_its_slot_until_it_ends_or_can_be_stopped(engines, front, ending):
    engine, gateway = await two_slots(engines, front)
    async with gateway.running("chat", "[[tokens=5000]]"):
        work = asyncio.create_task(gateway.chat("chat", PROMPT, **WHOLE))
        await until_written(engine, 5)
        await leave(work)
        await gateway.until_status(lambda now: now["requests"] and now["requests"][0]["status"] == 499)
        assert len((await gateway.lanes())["a"]["streams"]) == 2
        if ending == "finished":
            assert (await gateway.chat("chat")).headers["x-pacelane-wait-ms"] != "0"
    await gateway.until_idle()
    await until(lambda: outcomes(engine) == [ending])
