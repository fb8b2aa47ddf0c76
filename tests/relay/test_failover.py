"""Until the first token a failure is retried unseen. A lane that keeps failing rests, and a trial brings it back."""

import asyncio

import pytest

from gateway.simulator import Fault, Script, words
from tests.harness import CHAT, DIALECTS, capture, chunk, sse, until

JSON = "application/json"


def assert_unseen(reply):
    assert (reply.whole, reply.lane, reply.text) == (True, "b", words(16)), reply
    assert len({each["id"] for each in reply.objects}) == 1


@pytest.mark.parametrize("kind", ["cut", "error", "vanish", "status"])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_failure_before_the_first_token_is_unseen(engines, front, dialect, kind):
    engine = await engines(dialect=dialect, fault=Fault(kind))
    gateway = await front(engine, fallback=[await engines()])
    for stream in (True, False):
        assert_unseen(await gateway.chat("chat", stream=stream))
    assert len(engine.requests) == 2


@pytest.mark.parametrize(
    "script",
    [
        Script([]),
        Script([sse("[DONE]")]),
        Script([b"data: {not json\n\n"]),
        Script([sse([], 7, None, {"choices": 7}, {"choices": [None]}, {"choices": [{"delta": 7}]})]),
        Script([b"<html>Welcome</html>"], content_type="text/html"),
        Script([b'{"error": "out of memory"}'], content_type=JSON),
        Script([b"<html>Bad gateway</html>"], status=502, content_type="text/html"),
        Script([b'{"error": {"message": "slow down"}}'], status=429, content_type=JSON),
        Script([b'{"error": {"mess'], status=500, content_type=JSON, cut=True),
    ],
    ids=["empty", "only done", "not json", "wrong shapes", "html", "200 error", "502", "429", "cut error"],
)
async def test_so_is_nonsense(engines, front, script):
    gateway = await front(await engines(scripts={CHAT: script}), fallback=[await engines()])
    assert_unseen(await gateway.chat("chat", stream=True))
    assert_unseen(await gateway.chat("chat", logprobs=True))


@pytest.mark.parametrize(
    "event",
    [
        chunk(tool_calls=[7]),
        chunk(tool_calls="call"),
        chunk(tool_calls=[{"index": 0, "function": "f"}]),
        chunk(content="Hi") | {"usage": {"completion_tokens": "many"}, "timings": []},
        {"choices": [{"index": [], "delta": {"content": "Hi"}, "finish_reason": {}}]},
    ],
    ids=["call", "calls", "function", "usage", "index"],
)
async def test_a_lanes_mistyped_event_is_never_the_gateways_own_failure(engines, front, event):
    odd = await engines(scripts={CHAT: Script([sse(event, chunk("stop"), "[DONE]")])})
    gateway = await front(odd, fallback=[await engines()])
    for stream in (True, False):
        reply = await gateway.chat("chat", stream=stream)
        assert (reply.status, reply.code in (None, "lane_failed")) == (200, True), reply


@pytest.mark.virtual_clock
async def test_a_dead_process_is_passed_over_until_it_returns(engines, front):
    engine = await engines()
    gateway = await front(engine, fallback=[await engines()])
    await engine.kill()
    assert_unseen(await gateway.chat("chat", stream=True))
    await engine.start()
    await gateway.until_state("a", "up")
    assert (await gateway.chat("chat")).lane == "a"


@pytest.mark.virtual_clock
async def test_comments_and_empty_events_do_not_put_off_the_first_tokens_deadline(engines, front):
    engine = await engines(
        scripts={CHAT: Script([b": ping\n\n", sse(chunk(role="assistant", content="")), 0.05] * 2000)}
    )
    gateway = await front({"url": engine, "timeouts": {"first_token": 0.3}}, fallback=[await engines()])
    async with asyncio.timeout(30):
        assert_unseen(await gateway.chat("chat", stream=True))
    await until(lambda: engine.requests[0].outcome == "cancelled")


async def test_a_reply_that_is_not_streamed_can_fail_over_at_any_point(engines, front):
    gateway = await front(await engines(fault=Fault("cut", after=5)), fallback=[await engines(model="other")])
    reply = await gateway.chat("chat")
    assert_unseen(reply)
    assert reply.usage["completion_tokens"] == 16


async def test_each_lane_gets_the_request_without_the_last_ones_quirks(engines, front):
    first, second = await engines(dialect="ollama", fault=Fault("status")), await engines(dialect="openai", model="b")
    messages = [{"role": "developer", "content": "Hi"}]
    assert (
        await (await front(first, fallback=[second])).chat("chat", messages=messages, max_completion_tokens=3)
    ).whole
    body = second.requests[0].body
    assert (body["model"], body["messages"], "max_tokens" in body) == ("b", messages, False)


async def test_a_retry_waits_for_room_like_any_request(engines, front):
    busy = await engines(slots=1, fault=Fault("hang", after=1, times=1))
    gateway = await front(await engines(fault=Fault("status")), busy)
    async with gateway.running("chat"):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
    assert_unseen(await waiter)
    assert busy.peak == 1


@pytest.mark.virtual_clock
async def test_waiters_are_told_when_their_last_lane_stays_dead(engines, front):
    engine = await engines(slots=1, fault=Fault("hang", after=1))
    gateway = await front(engine)
    async with gateway.running("chat"), asyncio.timeout(30):
        waiters = asyncio.gather(*(gateway.chat("chat") for _ in range(3)))
        await gateway.until_queued(3)
        await engine.kill()
        assert {reply.code for reply in await waiters} <= {"no_lane_available", "lane_failed"}


async def rested(engines, front, *, spare_is_fallback=False):
    """An engine that has been rested and mended, and a gateway with a slower lane beside it."""
    engine = await engines(fault=Fault("status"))
    lane, spare = {"url": engine, "speed": {"decode": 1000}}, {"url": await engines(), "speed": {"decode": 10}}
    gateway = await (front(lane, fallback=[spare]) if spare_is_fallback else front(lane, spare))

    async def resting():
        assert (await gateway.chat("chat", max_tokens=1)).lane == "b"
        return (await gateway.lanes())["a"]["state"] == "resting"

    await until(resting)
    engine.fault = Fault("pause", marker="Trial")
    return engine, gateway


@pytest.mark.parametrize("spare_is_fallback", [False, True], ids=["beside an equal", "beside a fallback"])
@pytest.mark.virtual_clock
async def test_a_failing_lane_rests_until_one_trial_passes(engines, front, spare_is_fallback):
    engine, gateway = await rested(engines, front, spare_is_fallback=spare_is_fallback)
    trials = []

    async def on_trial():
        trials.append(asyncio.create_task(gateway.chat("chat", "Trial", max_tokens=1, stream=True)))
        await until(lambda: trials[-1].done() or engine.active)
        return engine.active

    await until(on_trial, every=0.2)
    other = asyncio.create_task(gateway.chat("chat", max_tokens=1))
    await gateway.until_status(lambda now: now["queue"] or other.done())
    waited = not other.done()
    engine.fault.release()
    assert ((await trials[-1]).lane, (await other).lane, waited) == ("a", "b", False)  # a trial can hang for minutes
    await gateway.until_status(lambda now: (now["lanes"][0]["state"], now["lanes"][0]["detail"] or "") == ("up", ""))


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        pytest.param({}, {"kind": "status", "status": 400}, id="400"),
        pytest.param({}, {"kind": "status"}, id="500"),
        pytest.param({"dialect": "openai", "models": ["m", "n"]}, {"kind": "status"}, id="500 among several models"),
        pytest.param({"dialect": "ollama"}, {"kind": "vanish", "after": 2}, id="a repeated token"),
        pytest.param({}, {"kind": "cut"}, id="a dropped connection"),
    ],
)
async def test_one_clients_bad_requests_do_not_rest_a_lane(engines, front, settings, fault):
    gateway = await front({"url": await engines(fault=Fault(marker="poison", **fault), **settings), "model": "m"})
    assert (await gateway.chat("chat")).whole
    for number in range(8):
        assert not (await gateway.chat("chat", f"poison {number}")).whole
    assert (await gateway.chat("chat")).whole


@pytest.mark.virtual_clock
async def test_a_lane_that_is_always_loading_behind_green_probes_is_given_up_on(engines, front):
    gateway = await front(await engines(scripts={CHAT: capture("llamacpp/chat_loading")}), max_wait=0.5)
    async with asyncio.timeout(20):
        assert (await gateway.chat("chat")).status in (429, 502, 503)


async def test_clients_that_leave_do_not_rest_a_lane(engines, front):
    gateway = await front(await engines(fault=Fault("hang", after=1, times=6)))
    for _ in range(6):
        async with gateway.running("chat"):
            pass
    await gateway.until_idle()
    assert (await gateway.chat("chat")).whole


async def test_an_overflow_teaches_that_slots_share_their_context(engines, front):
    gateway = await front(await engines(slots=2, context=300, pool=300), fallback=[await engines()])
    assert (await gateway.lanes())["a"]["context_pool"] is None
    replies = await asyncio.gather(*(gateway.chat("chat", max_tokens=280) for _ in range(2)))
    assert all(reply.whole for reply in replies)
    await gateway.until_status(lambda now: now["lanes"][0]["context_pool"] == 300)


async def test_a_lane_that_always_breaks_late_in_its_answer_rests(engines, front):
    def answer(body):
        """Breaks only an answer that gets that far, and so not a short canary."""
        engine.fault = Fault("cut", after=20) if body["max_tokens"] > 20 else None
        return words(body["max_tokens"] + 1)

    engine = await engines(answer=answer)
    gateway = await front(engine)
    for _ in range(3):
        assert (await gateway.chat("chat", stream=True, max_tokens=30)).code == "lane_failed"
    await until(lambda: "a rests for" in gateway.log)


async def test_bad_requests_do_not_rest_a_lane_that_serves_only_completions(engines, front):
    no_chat = Script([b'{"error": {"message": "no chat template"}}'], status=400, content_type=JSON)
    engine = await engines(dialect="vllm", fault=Fault("status", marker="poison"), scripts={CHAT: no_chat})
    gateway = await front(engine)
    for _ in range(3):
        assert not (await gateway.post("/v1/completions", {"model": "chat", "prompt": "poison"})).whole
    await until(lambda: len(engine.requests) > 3)  # the canary
    await gateway.until_idle()
    assert (await gateway.post("/v1/completions", {"model": "chat", "prompt": "Hi"})).whole
    assert "rests for" not in gateway.log


@pytest.mark.parametrize(("overflows", "code"), [(1, None), (None, "lane_failed")], ids=["once", "always"])
async def test_an_overflow_of_the_pool_is_retried_once_on_the_same_lane(engines, front, overflows, code):
    engine = await engines(fault=Fault("status", message="Context size has been exceeded.", times=overflows))
    reply = await (await front(engine)).chat("chat")
    assert (reply.code, len(engine.requests)) == (code, 2), reply
