"""Pauses and start targets, as the record, the metrics, status and explain tell them."""

import asyncio

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.simulator import Curve, Fault
from gateway.telemetry.record import Attempt, Record
from tests.harness import CHAT, user

LOW = {"x-pacelane-priority": "low"}
USAGE = {"stream_options": {"include_usage": True}}
DOCUMENT = "word " * 600


def within(seconds):
    return {"x-pacelane-start-within": str(seconds)}


async def one_slot(engines, front, route=None, **engine):
    lane = await engines(slots=1, curve=Curve({1: 100}, 2000), **engine)
    return await front({"url": lane, "speed": {"decode": 100, "prefill": 2000}}, **(route or {}))


async def explain(gateway, headers):
    return (await gateway.post("/admin/explain", {"model": "chat", "messages": [user("Hi")]}, headers=headers)).json


@pytest.mark.virtual_clock
async def test_a_paused_answer_is_one_answer_and_no_failure(engines, front):
    gateway = await one_slot(engines, front)
    async with gateway.running("chat", DOCUMENT, max_tokens=300, headers=LOW, **USAGE) as batch:
        async with gateway.running("chat", max_tokens=100, headers=within(1), **USAGE) as person:
            status = await gateway.status()
            assert await gateway.metric("pacelane_queue_paused", route="chat") == 1
            assert (await person.read()).whole
        assert (await batch.read()).whole

    assert (status["paused"], status["lanes"][0]["paused"], status["queue"][0]["paused"]["lane"]) == (1, 1, "a")
    paused, served = await gateway.record(batch), await gateway.record(person)
    assert (served["start_within"], served["start_kept"], served["good"], served["pauses"]) == (1, True, True, 0)
    assert (paused["start_kept"], paused["good"], paused["pauses"]) == (None, None, 1)
    assert [(each["outcome"], each["pause_cause"], each["resumes"]) for each in paused["attempts"]] == [
        ("paused", "priority", False),
        ("ok", None, True),
    ]
    assert paused["paused"] == pytest.approx(1, abs=0.2)
    assert paused["first_token"] < 0.5
    assert paused["speed"] == pytest.approx(300 / (paused["seconds"] - paused["first_token"]), rel=0.02)
    assert (paused["prompt_tokens"], paused["completion_tokens"]) == (batch.usage["prompt_tokens"], 300)
    for name, labels, value in [
        ("pacelane_pauses_total", {"lane": "a", "cause": "priority"}, 1),
        ("pacelane_paused_seconds_total", {}, paused["paused"]),
        ("pacelane_tokens_read_again_total", {"lane": "a"}, paused["read_again"]),
        ("pacelane_starts_total", {"outcome": "kept"}, 1),
        ("pacelane_judged_requests_total", {}, 1),
        ("pacelane_judged_requests_total", {"outcome": "good"}, 1),
        ("pacelane_failovers_total", {}, 0),
        ("pacelane_continuations_total", {}, 0),
        ("pacelane_tokens_total", {"kind": "completion"}, 400),
        ("pacelane_tokens_total", {"kind": "prompt"}, batch.usage["prompt_tokens"] + person.usage["prompt_tokens"]),
    ]:
        assert await gateway.metric(name, route="chat", **labels) == value, (name, labels)


@pytest.mark.virtual_clock
async def test_the_price_is_the_whole_prompt_where_nothing_stays_cached(engines, front):
    gateway = await one_slot(engines, front, prompt_cache=False)
    async with gateway.running("chat", DOCUMENT, max_tokens=300, headers=LOW, **USAGE) as batch:
        await gateway.chat("chat")
        await batch.read()
    assert (await gateway.record(batch))["read_again"] == pytest.approx(batch.usage["prompt_tokens"], rel=0.1)


@pytest.mark.virtual_clock
async def test_a_pause_in_prefill_is_no_failover(engines, front):
    gateway = await one_slot(engines, front)
    batch = asyncio.create_task(gateway.chat("chat", DOCUMENT * 30, headers=LOW))
    await gateway.until_status(lambda now: now["lanes"][0]["streams"])
    await gateway.chat("chat", headers=within(3))
    record = await gateway.record(await batch)
    assert (record["attempts"][0]["outcome"], record["attempts"][0]["tokens"]) == ("paused", 0)
    assert record["prompt_tokens"] == (await batch).usage["prompt_tokens"]
    assert await gateway.metric("pacelane_failovers_total") == 0


@pytest.mark.virtual_clock
async def test_a_client_that_leaves_while_paused_was_paused_until_then(engines, front):
    gateway = await one_slot(engines, front)
    async with gateway.running("chat", max_tokens=300, headers=LOW) as batch:
        person = asyncio.create_task(gateway.chat("chat", max_tokens=200))
        await gateway.until_status(lambda now: now["paused"] and now["queue"][0]["paused"]["seconds"] > 0.5)
    await person
    record = await gateway.record(batch)
    assert (record["error"], record["pauses"]) == ("client_left", 1)
    assert 0.5 < record["paused"] < 1


@pytest.mark.virtual_clock
async def test_a_late_start_and_a_refusal_are_not_good(engines, front):
    gateway = await one_slot(engines, front, {"max_wait": 3, "start_within": 0.5})
    records = []
    for tokens in (100, 1000):
        async with gateway.running("chat", max_tokens=tokens):
            records.append(await gateway.record(await gateway.chat("chat")))
    assert [(each["error"], each["start_kept"], each["good"]) for each in records] == [
        (None, False, False),
        ("queue_timeout", False, False),
    ]
    for outcome in ("late", "failed"):
        assert await gateway.metric("pacelane_judged_requests_total", outcome=outcome) == 1


@pytest.mark.parametrize(
    ("facts", "seconds", "verdict"),
    [
        ({}, 9, (None, None)),  # nothing was promised
        ({"status": 502, "error": "lane_failed"}, 9, (None, None)),
        ({"floor": 5}, 9, (None, True)),  # too short for its floor to apply
        ({"floor": 5, "status": 502, "error": "lane_failed"}, 1, (None, False)),
        ({"start_within": 5}, 1, (True, True)),  # a reply in one piece
        ({"start_within": 5}, 9, (None, True)),
        ({"start_within": 5, "wait": 6}, 9, (False, False)),
        ({"start_within": 5, "status": 499, "error": "client_left"}, 1, (None, None)),
        ({"start_within": 5, "status": 499, "error": "client_left"}, 9, (False, False)),
        ({"start_within": 5, "status": 400, "error": "context_length_exceeded"}, 1, (None, None)),
        ({"start_within": 5, "status": 429, "error": "start_unreachable"}, 1, (False, False)),
    ],
)
def test_a_request_with_no_timed_token_is_judged_on_what_is_known(facts, seconds, verdict):
    record = Record("id", "chat/completions", **facts)
    record.began -= seconds
    record.close()
    assert (record.start_kept, record.good) == verdict


def test_a_paused_step_is_summed_whole_and_described_on_one_lane():
    step = {"lane": "a", "engine": "llama.cpp", "model": "m", "route": "draft", "aside": True}
    first = Attempt(**step, tokens=30, outcome="paused", pause_cause="floor")
    rest = Attempt(**step, continues=True, resumes=True, written_before=30, prompt_tokens=130, tokens=20, outcome="ok")
    record = Record("id", "chat/completions", attempts=[first, rest], pauses=1)
    record.close()
    assert (record.prompt_tokens, record.completion_tokens) == (100, 50)
    assert "on a  paused 1x for 0.0 s (floor)" in record.describe()


@pytest.mark.virtual_clock
async def test_explain_names_whom_it_would_pause_and_pauses_nobody(engines, front):
    gateway = await one_slot(engines, front)
    async with gateway.running("chat", max_tokens=300, headers=LOW) as batch:
        answer = await explain(gateway, within(2))
        await batch.read()
    assert (answer["outcome"], answer["start_within"], answer["late"]) == ("start", 2, False)
    (victim,) = answer["pauses"]
    assert (victim["id"], victim["lane"], victim["cause"]) == (batch.headers["x-request-id"], "a", "priority")
    assert (await gateway.record(batch))["pauses"] == 0
    assert (await explain(gateway, within(0)))["error"]["param"] == "x-pacelane-start-within"


@pytest.mark.virtual_clock
async def test_explain_counts_the_queue_and_refuses_as_a_request_would_be(engines, front):
    gateway = await one_slot(engines, front, {"late": "refuse"})
    async with gateway.running("chat", max_tokens=200):
        alone = await explain(gateway, {})
        ahead = asyncio.create_task(gateway.chat("chat", max_tokens=200))
        await gateway.until_queued(1)
        behind, hurried = await explain(gateway, {}), await explain(gateway, within(0.5))
        assert (await gateway.chat("chat", headers=within(0.5))).code == "start_unreachable"
    await ahead
    assert behind["predicted_start"] - alone["predicted_start"] == pytest.approx(2, abs=0.3)
    assert (behind["outcome"], hurried["outcome"], hurried["late"]) == ("wait", "refuse", True)
    assert "start_unreachable" in hurried["message"]


async def test_the_terminal_shows_who_would_be_paused_and_who_is(engines, front):
    gateway = await one_slot(engines, front, fault=Fault("hang", after=3, times=2))

    async def pacelane(*arguments):
        return (await asyncio.to_thread(CliRunner().invoke, main, [*arguments, "--url", gateway.url])).output

    async with gateway.running("chat", headers=LOW) as batch:
        explained = await pacelane("explain", "chat", "--start-within", "30")
        as_an_equal = await pacelane("explain", "chat", "--priority", "low")
        async with gateway.running("chat"):
            status = await pacelane("status")
        await batch.read()
    await gateway.record(batch)
    assert "within its target of 30 s" in explained
    assert batch.headers["x-request-id"] in explained
    assert "It would wait" in as_an_equal
    assert "1 waiting (1 paused)" in status
    assert "paused on a" in status
    assert "pauses for priority" in await pacelane("status")


async def test_a_listed_web_page_may_send_the_headers(engines, configure):
    origin = "https://app.example"
    gateway = await configure({"lanes": {"a": await engines()}, "access": {"origins": [origin]}})
    names = ["x-pacelane-start-within", "x-pacelane-pause"]
    asked = {"access-control-request-method": "POST", "access-control-request-headers": ", ".join(names)}
    async with gateway.open("OPTIONS", CHAT, None, {"origin": origin} | asked) as reply:
        assert reply.status == 204
        assert set(names) <= set(reply.headers["access-control-allow-headers"].split(", "))
