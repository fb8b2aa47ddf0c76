"""The order in which lines run, what that saves, and the estimate of a job's end."""

import random
import time
from itertools import groupby

import pytest

from gateway.simulator import Curve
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
