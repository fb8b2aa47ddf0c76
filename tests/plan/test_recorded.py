"""What a plan makes of the history."""

import pytest
from pytest import approx

from bench import plan as bench
from gateway.domain import Priority
from gateway.plan.planner import Change, Planner
from gateway.plan.recorded import from_records
from gateway.plan.results import recorded_figures
from gateway.telemetry.record import Attempt, Record
from tests.plan.paper import by_id, config_of, lane, measured, today

CONFIG = config_of({"a": lane(0)}, floor=20, start_within=5)


def served(at, prompt=100, reply=50, **fields):
    attempt = Attempt("a", "llama.cpp", "m", "chat", prompt_tokens=prompt, tokens=reply, outcome="ok")
    usual = {"route": "chat", "floor": 20, "start_within": 5, "priority": "normal", "attempts": [attempt]}
    return Record(str(at), "chat/completions", at, prompt_tokens=prompt, completion_tokens=reply, **usual | fields)


def unserved(at, status, error, **fields):
    return served(at, None, 0, status=status, error=error, attempts=[], **fields)


def test_only_terms_that_the_file_does_not_explain_stay_with_a_request():
    usual, own = from_records([served(1), served(2, floor=35, start_within=None, priority="low")], CONFIG).arrivals

    assert (usual.floor, usual.start_within, usual.priority) == (None, None, None)
    assert (own.floor, own.start_within, own.priority) == (35, 0, Priority.LOW)


@pytest.mark.parametrize(
    ("api", "stream", "way", "terms", "ways"),
    [
        ("chat/completions", True, "resume", {}, (True, False)),
        ("chat/completions", False, "restart", {}, (False, True)),
        ("chat/completions", False, "run_on", {}, (False, False)),
        ("chat/completions", True, "run_on", {"pause": "never"}, (True, False)),  # which another file may lift
        ("messages", True, None, {}, (True, False)),
        ("responses", False, None, {}, (True, True)),
        ("completions", True, None, {}, (False, False)),
    ],
)
def test_a_request_gives_way_as_it_was_recorded_to_or_else_as_its_api_allows(api, stream, way, terms, ways):
    record = served(1, stream=stream)
    record.api, record.attempts[0].way = api, way
    (arrival,) = from_records([record], config_of({"a": lane(0)}, **terms)).arrivals

    assert (arrival.resumable, arrival.restartable) == ways


def test_a_refused_request_is_replayed_and_a_mistaken_one_is_not():
    refused, left = unserved(2, 429, "queue_timeout"), unserved(3, 499, "cancelled", seconds=7)
    mistaken = [unserved(4, 400, "invalid_request"), unserved(5, 429, "quota_exceeded")]
    traffic = from_records([*mistaken, left, refused, served(1, 700, 80)], CONFIG)

    assert [(each.at, each.prompt, each.reply) for each in traffic.arrivals] == [(at, 700, 80) for at in (1, 2, 3)]
    assert traffic.arrivals[2].patience == 7
    assert [note[-4:] for note in traffic.notes] == [": 2.", ": 2."]


def test_each_step_is_replayed_on_its_own_route():
    draft = Attempt("a", "", "m", "small", aside=True, wait=1, seconds=2, prompt_tokens=30, tokens=5, outcome="ok")
    record = served(1, 130, 55, route="pipeline", attempts=[draft, served(1).attempts[0]])

    (answer,) = from_records([record], CONFIG).arrivals
    parts = [*answer.asides, answer]
    assert [(each.route, each.prompt, each.reply) for each in parts] == [("small", 30, 5), ("chat", 100, 50)]


def test_tokens_that_were_cached_are_cached_in_the_replay():
    turns = [served(0, 1000), served(10, 2000, cached_tokens=1050), served(20, 3500, cached_tokens=2050)]
    figures = today(CONFIG, [measured("a", {1: 50})], from_records(turns, CONFIG).arrivals)

    assert figures.wait_p95 == approx(1.47, abs=0.06)


@pytest.mark.virtual_clock
async def test_a_plan_predicts_what_another_lane_does_for_a_real_gateway(tmp_path):
    crowded = bench.SCENARIOS["add"]._replace(per_minute=120)
    result = await bench.check_simulated(tmp_path, crowded, seconds=12, seed=1)

    assert result.changed - result.today > 0.2
    assert result.miss <= bench.SIMULATED_TARGET


@pytest.mark.parametrize("recorded", [{"floor": 0}, {"start_within": None}, {"priority": "low"}])
def test_terms_that_are_not_the_files_are_noted(recorded):
    (note,) = from_records([served(1), served(2, **recorded)], CONFIG).notes

    assert "recorded with" in note and note.endswith(": 1.")


@pytest.mark.parametrize(("good", "cautions"), [(True, 0), (False, 1)])
def test_a_replay_that_is_far_from_what_was_recorded_says_so(good, cautions):
    traffic = from_records([served(10 * number, good=good) for number in range(5)], CONFIG)
    plan = Planner(CONFIG, by_id(CONFIG, measured("a", {1: 50})), traffic).compare(Change())

    assert plan.today.good == 1
    assert sum("recorded 0.0% of requests as good" in note for note in plan.notes) == cautions


def test_the_recorded_share_counts_refusals_that_cannot_be_replayed():
    at_its_first_step = unserved(2, 429, "queue_timeout", route="pipeline", good=False)
    traffic = from_records([served(1, good=True), at_its_first_step], CONFIG)

    assert (len(traffic.arrivals), recorded_figures(traffic).good) == (1, 0.5)


def test_outside_work_is_noted_as_not_replayed():
    (note,) = from_records([served(1), served(2, outside_streams=3)], CONFIG).notes

    assert "outside work" in note and note.endswith(": 1.")
