"""The order in which lines run, what that saves, and the estimate of a job's end."""

import asyncio
import random
import time
from itertools import groupby

import pytest

from gateway.simulator import Curve, Fault
from tests.harness import chat_config
from tests.harness.jobs import ended, line, lines, results, submit, until_answered, until_job

pytestmark = pytest.mark.virtual_clock

BATCHES_PAY = Curve({1: 60, 2: 50, 4: 40}, prefill=1000)


def review(documents, questions, words=lambda document: 1500):
    rows = [
        line(f"{document}/{question}", f"d{document} " * words(document) + f"\nq{question} " * 40, max_tokens=20)
        for document in range(documents)
        for question in range(questions)
    ]
    return random.Random(1).sample(rows, len(rows))


def answering(log):
    """An engine's `answer`, which notes what it is asked."""

    def answer(body):
        log.append((body["model"], body["messages"][0]["content"].split()[0]))
        return "one two three"

    return answer


@pytest.mark.parametrize(("dialect", "slots"), [("llama.cpp", 4), ("llama.cpp", 1), ("vllm", 8)])
async def test_each_document_is_read_once_whatever_the_order_of_its_lines(engines, front, dialect, slots):
    lanes = [await engines(dialect=dialect, slots=slots, curve=BATCHES_PAY) for _ in range(2)]
    gateway = await front(*({"url": lane, "slots": slots} for lane in lanes))
    job = await ended(gateway, await submit(gateway, review(20, 5)), timeout=600)
    usage, read = job["usage"], sum(lane.batch.read for lane in lanes)
    assert job["request_counts"]["completed"] == 100 and read < 1.4 * usage["input_tokens"] / 5
    if dialect != "vllm":  # which by default does not say
        assert usage["input_tokens_details"]["cached_tokens"] == pytest.approx(usage["input_tokens"] - read, rel=0.05)


async def test_lines_that_all_share_one_prefix_still_fill_the_slots(engines, front):
    gateway = await front(await engines(slots=4, curve=BATCHES_PAY))
    job = await ended(gateway, await submit(gateway, lines(200, "rule " * 1500, max_tokens=40)), timeout=600)
    assert job["completed_at"] - job["created_at"] < 0.6 * 200 * 40 / 60  # of what one slot would take


async def test_a_servers_models_run_one_after_the_other(engines, serve):
    asked = []
    engine = await engines(dialect="ollama", models=["one", "two"], curve=Curve({1: 10}), answer=answering(asked))
    gateway = await serve({"lanes": {"a": engine}})
    rows = [line(f"line-{number}", "Mine", model=["one", "two"][number % 2]) for number in range(40)]
    answers, _ = await results(gateway, await submit(gateway, rows))
    assert len(answers) == 40
    assert len(list(groupby(model for model, word in asked if word == "Mine"))) == 2


async def test_a_keys_job_with_the_nearer_window_goes_first_and_another_key_need_not_wait(engines, serve):
    keys = {name: {"key": f"{name}-secret"} for name in ("tax", "other")}
    tax, other = ({"authorization": f"Bearer {name}-secret"} for name in keys)
    gateway = await serve(chat_config(await engines(slots=1, curve=Curve({1: 10})), keys=keys))
    slow = await until_answered(gateway, await submit(gateway, lines(500), tax, completion_window="3d"), 2, tax)
    urgent = await submit(gateway, lines(30), tax, completion_window="1h")
    waiting = await until_job(gateway, slow, lambda now: now["waiting_for"], tax)
    assert "earlier job" in waiting["waiting_for"]
    await ended(gateway, urgent, tax)
    await ended(gateway, await submit(gateway, lines(30), other), other)
    assert (await until_answered(gateway, slow, 2, tax))["request_counts"]["completed"] < 70


async def test_a_job_waits_while_its_quota_is_spent_and_says_so(engines, serve):
    engine, key = await engines(slots=1), {"key": "tax-secret", "admin": True}
    limited = chat_config(engine, keys={"tax": key | {"quota": {"tokens": 100, "per": "month"}}})
    gateway = await serve(limited, headers={"authorization": "Bearer tax-secret"})
    job = await until_job(gateway, await submit(gateway, lines(50)), lambda now: "quota" in (now["waiting_for"] or ""))
    assert 0 < job["request_counts"]["completed"] < 50 and job["estimated_completion_at"] is None
    await gateway.reload(chat_config(engine, keys={"tax": key}))
    answers, failures = await results(gateway, job)
    assert (len(answers), len(failures)) == (50, 0)


async def test_the_estimate_is_within_a_fifth_from_a_fifth_of_the_way(engines, front):
    slow = Curve({1: 25, 2: 20}, prefill=300)
    gateway = await front(await engines(slots=4, curve=BATCHES_PAY), await engines(slots=2, curve=slow))
    job = await submit(gateway, review(60, 4, lambda document: random.Random(document).randint(300, 3000)))
    estimates = []
    for count in (48, 96, 144, 192):
        now = await until_job(gateway, job, lambda now, n=count: now["request_counts"]["completed"] >= n, timeout=600)
        estimates.append((time.time(), now["estimated_completion_at"]))
    end = (await ended(gateway, job, timeout=600))["completed_at"]
    assert all(abs(estimate - end) <= 0.2 * (end - at) + 2 for at, estimate in estimates), (estimates, end)


@pytest.mark.parametrize("status", [401, 502])
async def test_a_lane_that_fails_every_request_makes_lines_wait_and_not_fail(engines, front, status):
    engine = await engines(slots=1, curve=Curve({1: 10}))
    gateway = await front(engine)
    job = await until_answered(gateway, await submit(gateway, lines(20)), 2)
    engine.fault = Fault("status", status=status, message="No")
    await asyncio.sleep(150)
    engine.fault = None
    answers, failures = await results(gateway, job)
    assert (len(answers), len(failures)) == (20, 0)


async def test_lines_that_need_a_lane_which_is_down_hold_up_no_others(engines, front):
    small, large = await engines(context=2048, slots=2), await engines()
    gateway = await front(small, large)
    await large.kill()
    await gateway.until_state("b", "down")
    long = [line(f"long-{number}", f"l{number} " * 6000) for number in range(8)]
    job = await submit(gateway, [*lines(30), *long])
    await ended(gateway, await submit(gateway, lines(5)))
    assert (await until_answered(gateway, job, 30))["request_counts"]["completed"] == 30
    await large.start()
    assert len((await results(gateway, job))[0]) == 38


async def test_a_model_that_a_silent_server_may_have_is_judged_once_that_answers(engines, serve):
    engine = await engines()
    await engine.kill()
    gateway = await serve({"lanes": {"a": engine}})
    right, wrong = [await submit(gateway, lines(3, model=model)) for model in ("m@20", "typo")]
    await until_job(gateway, wrong, lambda now: now["waiting_for"])
    await engine.start()
    assert [(await ended(gateway, job))["status"] for job in (right, wrong)] == ["completed", "failed"]


async def test_a_job_goes_on_when_its_alias_is_removed(engines, serve):
    engine = await engines(slots=1, curve=Curve({1: 10}))
    gateway = await serve(chat_config(engine, aliases=["gpt"]))
    job = await until_answered(gateway, await submit(gateway, lines(30, model="gpt")), 2)
    await gateway.reload(chat_config(engine))
    assert len((await results(gateway, job))[0]) == 30


async def test_the_lines_of_a_revoked_key_stop_though_they_have_been_sent(engines, serve):
    engine, admin = await engines(slots=1, curve=Curve({1: 2})), {"ops": {"key": "ops-secret", "admin": True}}
    both, tax = chat_config(engine, keys=admin | {"tax": {"key": "tax-secret"}}), {"authorization": "Bearer tax-secret"}
    gateway = await serve(both, headers={"authorization": "Bearer ops-secret"})
    job = await until_answered(gateway, await submit(gateway, lines(20, "rule " * 1500), tax), 3, tax)
    await gateway.reload(chat_config(engine, keys=admin))
    await asyncio.sleep(40)
    assert (await gateway.get("/admin/jobs")).json["jobs"][0]["request_counts"]["completed"] <= 5
    await gateway.reload(both)
    assert len((await results(gateway, job, tax))[0]) == 20


async def test_no_step_of_a_line_is_refused_for_starting_late(engines, serve):
    config = chat_config(await engines(slots=1, curve=Curve({1: 5})), start_within=0.5, late="refuse")
    config["routes"]["outer"] = {"steps": [{"name": "draft", "route": "chat"}, {"route": "chat"}]}
    gateway = await serve(config)
    await gateway.chat("chat")
    assert len((await results(gateway, await submit(gateway, lines(6, model="outer"))))[0]) == 6
