"""A broken stream is finished on another lane, with no word lost or repeated, or else it ends with an error."""

import asyncio

import pytest

from gateway.simulator import Fault, Script, words
from tests.harness import CHAT, TOOLS, chunk, sse, until, user

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
CONTINUING = ["llama.cpp", "ollama", "vllm"]


def preferred(engine, **lane):
    """A lane that a new request takes before any `reserve`."""
    return {"url": engine, "speed": {"decode": 1000, "prefill": 100_000}, **lane}


def reserve(engine, **lane):
    return {"url": engine, "speed": {"decode": 10, "prefill": 100}, **lane}


def assert_seamless(reply, text, reasoning=""):
    assert (reply.whole, reply.reasoning, reply.text) == (True, reasoning, text), reply
    assert len({(event["id"], event["model"]) for event in reply.events}) == 1
    assert sum(choice["finish_reason"] is not None for choice in reply.choices) == 1
    assert reply.body.count(b"[DONE]") == 1


@pytest.mark.parametrize("second", CONTINUING)
@pytest.mark.parametrize(("first", "kind"), [("llama.cpp", "cut"), ("ollama", "error"), ("vllm", "error")])
async def test_any_engine_finishes_any_others_answer(engines, front, first, kind, second):
    a, b = await engines(dialect=first, fault=Fault(kind, after=5)), await engines(dialect=second)
    gateway = await front(preferred(a), reserve(b))
    reply = await gateway.chat("chat", "[[tokens=12]]", **USAGE)
    assert_seamless(reply, words(12))
    a.fault = None
    unbroken = await gateway.chat("chat", "[[tokens=12]]", **USAGE)
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert reply.usage[count] == unbroken.usage[count]
    assert [attempt["lane"] for attempt in (await gateway.record(reply))["attempts"]] == ["a", "b"]


async def test_as_often_as_lanes_remain(engines, front):
    fault = Fault("cut", after=4, times=3)
    lanes = [await engines(dialect=dialect, fault=fault) for dialect in (*CONTINUING, "vllm")]
    reply = await (await front(*lanes)).chat("chat", max_tokens=20, **USAGE)
    assert_seamless(reply, words(20))
    assert (reply.finish_reason, reply.usage["completion_tokens"]) == ("length", 20)


async def test_when_none_remains_the_error_follows_all_that_was_said(engines, front):
    lanes = [await engines(fault=Fault("cut", after=4)) for _ in range(2)]
    reply = await (await front(*lanes)).chat("chat", stream=True)
    assert (reply.text, reply.code, reply.done) == (words(8), "lane_failed", False)


async def test_a_lane_that_fails_before_it_adds_a_word_is_passed_over(engines, front):
    a, b, c = (
        await engines(fault=Fault("cut", after=4)),
        await engines(fault=Fault("status", status=400)),
        await engines(),
    )
    gateway = await front(preferred(a), {"url": b, "speed": {"decode": 100, "prefill": 1000}}, reserve(c))
    assert_seamless(await gateway.chat("chat", stream=True), words(16))
    assert len(b.requests) == 1


async def test_a_silent_lane_is_stopped_and_replaced(engines, front):
    silent = await engines(fault=Fault("hang", after=4))
    gateway = await front(preferred(silent, timeouts={"idle": 0.3}), reserve(await engines()))
    assert_seamless(await gateway.chat("chat", stream=True), words(16))
    await until(lambda: silent.active == 0)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("dialect", ["llama.cpp", "vllm"])
async def test_the_limit_counts_tokens_and_not_events(engines, front, dialect, limit):
    a = await engines(dialect=dialect, tokens_per_event=3, fault=Fault("cut", after=6))
    reply = await (await front(preferred(a), reserve(await engines(dialect="ollama")))).chat(
        "chat", **{limit: 10}, **USAGE
    )
    assert_seamless(reply, words(10))
    assert reply.usage["completion_tokens"] == 10


async def test_a_stream_that_breaks_on_its_last_token_gets_no_more(engines, front):
    fault = Fault("cut", after=5, times=1)
    reply = await (await front(await engines(fault=fault), await engines(fault=fault))).chat(
        "chat", max_tokens=5, **USAGE
    )
    assert_seamless(reply, words(5))
    assert (reply.finish_reason, reply.usage["completion_tokens"]) == ("length", 5)


@pytest.mark.parametrize("after", [2, 4, 6], ids=["in reasoning", "at its end", "in the answer"])
async def test_with_reasoning(engines, front, after):
    fault = Fault("cut", after=after, times=1)
    gateway = await front(await engines(fault=fault), await engines(fault=fault))
    reply = await gateway.chat("chat", "[[reasoning=4]] [[tokens=5]]", **USAGE)
    assert_seamless(reply, words(5), words(4, "r"))
    assert reply.usage["completion_tokens"] == 9


async def test_trailing_space_is_neither_doubled_nor_sent_as_a_prefix(engines, front):
    a, b = (
        await engines(scripts={CHAT: Script([sse(chunk(content="w0"), chunk(content=" w1 "))], cut=True)}),
        await engines(),
    )
    assert_seamless(await (await front(preferred(a), reserve(b))).chat("chat", "[[tokens=4]]", stream=True), words(4))
    assert b.requests[0].body["messages"][-1]["content"] == "w0 w1"


async def test_it_waits_for_room_with_heartbeats(engines, front):
    b = await engines(slots=1, fault=Fault("hang", after=1, times=1))
    gateway = await front(
        preferred(await engines(fault=Fault("cut", after=4))), reserve(b), timeouts={"heartbeat": 0.05}
    )
    await gateway.post("/admin/lanes/a/drain")
    async with gateway.running("chat") as blocker:
        await gateway.post("/admin/lanes/a/resume")
        async with gateway.running("chat") as reply:
            reading = asyncio.create_task(reply.read())
            await gateway.until_queued(1)
            await until(lambda: reply.comments > 1)
            blocker.leave()
            assert_seamless(await reading, words(16))


@pytest.mark.parametrize(
    ("second", "route"),
    [
        ({"model": "M", "dialect": "ollama"}, {}),
        ({"model": "other"}, {"continuation": "any"}),
    ],
    ids=["same but for case and tag", "any"],
)
async def test_which_models_may_continue(engines, front, second, route):
    a = await engines(fault=Fault("cut", after=4))
    gateway = await front(preferred(a), reserve(await engines(**second)), **route)
    assert_seamless(await gateway.chat("chat", stream=True), words(16))


@pytest.mark.parametrize(
    ("second", "route", "fields"),
    [
        pytest.param({}, {"continuation": "never"}, {}, id="never"),
        pytest.param({"model": "other"}, {}, {}, id="another model"),
        pytest.param({"dialect": "openai"}, {}, {}, id="an unknown engine"),
        pytest.param({"dialect": "ollama", "continues": False}, {}, {}, id="a closed template"),
        pytest.param({"continues": False}, {}, {}, id="no prefill"),
        pytest.param({"version": "old"}, {}, {}, id="old and thinking"),
        pytest.param({"dialect": "vllm"}, {}, {"messages": [user("[[reasoning=9]]")]}, id="reasoning on vllm"),
        pytest.param({}, {}, {"messages": [user("Hi"), {"role": "assistant", "content": "w0"}]}, id="own prefill"),
        pytest.param({}, {}, {"n": 2}, id="two choices"),
        pytest.param({}, {}, {"tools": TOOLS}, id="a tool call begun"),
        pytest.param({}, {}, {"response_format": {"type": "json_object"}}, id="a response format"),
    ],
)
async def test_where_it_is_unsafe_the_stream_ends_with_an_error(engines, front, second, route, fields):
    b = await engines(**second)
    gateway = await front(preferred(await engines(fault=Fault("cut", after=2))), reserve(b), **route)
    reply = await gateway.chat("chat", stream=True, **fields)
    assert (reply.status, reply.code, reply.done) == (200, "lane_failed", False), reply
    assert not any(request.token_times for request in b.requests)


async def test_never_on_a_fallback(engines, front):
    spare = await engines()
    reply = await (await front(await engines(fault=Fault("cut", after=2)), fallback=[spare])).chat("chat", stream=True)
    assert (reply.code, spare.requests) == ("lane_failed", [])


async def test_never_where_ollama_would_drop_the_question_to_fit_the_answer(engines, front):
    a, b = await engines(fault=Fault("cut", after=300)), await engines(dialect="ollama", context=256)
    reply = await (await front(preferred(a), reserve(b))).chat("chat", "[[tokens=310]]", stream=True)
    assert (reply.text, reply.error is not None, reply.done) == (words(300), True, False)


async def test_tools_on_offer_do_not_forbid_it(engines, front):
    fault = Fault("cut", after=2, times=1)
    gateway = await front(await engines(fault=fault), await engines(fault=fault))
    assert_seamless(await gateway.chat("chat", stream=True, tools=TOOLS, tool_choice="none"), words(16))


async def test_with_no_running_count_the_next_lane_counts_what_was_said(engines, front):
    a = await engines(dialect="ollama", tokens_per_event=4, fault=Fault("cut", after=20))
    reply = await (await front(preferred(a), reserve(await engines()))).chat("chat", max_tokens=40, **USAGE)
    said = len(reply.text.split())
    assert_seamless(reply, words(said))
    assert 20 < said <= 44  # counting events would allow 55


async def test_a_broken_stream_keeps_its_keys_only_place(engines, front):
    a, b = await engines(fault=Fault("hang", after=4)), await engines()
    gateway = await front(preferred(a), reserve(b), keys={"k": {"key": "k", "admin": True, "max_streams": 1}})
    async with gateway.running("chat", "First") as reply:
        waiter = asyncio.create_task(gateway.chat("chat", "Second"))
        await gateway.until_queued(1)
        await a.kill()
        assert_seamless(await reply.read(), words(16))
    assert (await waiter).whole
    assert [request.body["messages"][0]["content"] for request in b.requests] == ["First", "Second"]


@pytest.mark.parametrize("tools", [None, []])
async def test_an_empty_offer_of_tools_does_not_excuse_ollamas_silence(engines, front, tools):
    silent = await engines(dialect="ollama", fault=Fault("hang", after=4))
    gateway = await front(preferred(silent, timeouts={"idle": 0.3, "first_token": 600}), reserve(await engines()))
    async with asyncio.timeout(30):
        assert_seamless(await gateway.chat("chat", stream=True, tools=tools), words(16))


@pytest.mark.virtual_clock
async def test_status_counts_on_from_the_tokens_before_the_failure(engines, front):
    a, b = await engines(fault=Fault("cut", after=200)), await engines()
    gateway = await front(preferred(a), reserve(b))
    async with gateway.running("chat", "[[tokens=3000]]") as reply:
        await reply.read(tokens=210)
        [stream] = (await gateway.lanes())["b"]["streams"]
    assert 200 < stream["tokens"] < 230
