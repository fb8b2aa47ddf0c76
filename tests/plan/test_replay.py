"""A replay's physics and verdicts, on cases that can be worked out by hand."""

import pytest
from pytest import approx

from gateway.plan import traces
from gateway.plan.errors import CannotPlan
from gateway.plan.planner import Change, Planner
from gateway.plan.traffic import Traffic, from_trace, scaled
from tests.plan.paper import asks, by_id, config_of, lane, measured, planner, today

ONE, TWO = {"a": lane(0)}, {"a": lane(0), "b": lane(1)}
ONE_SLOT, BATCHING = measured("a", {1: 50}), measured("a", {1: 50, 2: 40, 3: 20})
WITH_BATCH = {"chat": {"lanes": ["a"], "start_within": 2}, "batch": {"lanes": ["a"], "priority": "low"}}
ONE_LANES_SHARE = 1.1 / 2.12  # the most that one slot can start in time, of requests that come 1.1 s apart


def steady(count, every):
    return [asks(number * every) for number in range(count)]


def test_a_request_waits_for_the_slot_and_then_for_its_prompt():
    figures = today(config_of(ONE, start_within=2), [ONE_SLOT], [asks(0, prompt=1000), asks(0, prompt=1000)])

    assert (figures.wait_p50, figures.wait_p95) == (approx(1.02, abs=0.01), approx(4.04, abs=0.02))
    assert (figures.good, figures.held[0].rule, figures.held[0].requests) == (0.5, "slots", 1)


def test_a_floor_limits_the_batch_by_the_profiles_curve():
    figures = today(config_of(ONE, floor=30), [BATCHING], [asks(0, 10, 401), asks(0.5, 10, 401), asks(1, 10, 401)])

    assert figures.floors_kept == 1 and figures.wait_p50 < 0.1
    assert (figures.held[0].rule, figures.wait_p95) == ("speed", approx(8.9, abs=0.3))


@pytest.mark.parametrize(("gpu", "seconds"), [(1, 10), (0, 20)], ids=["apart", "neighbours"])
def test_lanes_on_one_device_take_turns(gpu, seconds):
    lanes = {"a": lane(0), "b": lane(1, gpus=[gpu])}
    figures = today(config_of(lanes, priority="low"), [ONE_SLOT, measured("b", {1: 50})], [asks(0, 10, 501)] * 2)

    assert figures.batch_p50 == approx(seconds, abs=0.2)


def test_a_read_freezes_the_streams_beside_it():
    routes = {"chat": {"lanes": ["a"], "priority": "low"}, "other": {"lanes": ["a"]}}
    arrivals = [asks(0, 10, 501), asks(1, prompt=5000, reply=1, route="other")]

    assert today(config_of(ONE, routes), [BATCHING], arrivals).batch_p50 == approx(10 + 5, abs=0.2)


@pytest.mark.parametrize(("loss", "read_again"), [(0, 0), (1, 3.1)])
def test_batch_work_is_paused_at_the_lanes_price(loss, read_again):
    profile = measured("a", {1: 50}, pause_loss=loss, slices=False)
    figures = today(config_of(ONE, WITH_BATCH), [profile], [asks(0, 3000, 501, "batch"), asks(5)])

    assert (figures.good, figures.pauses) == (1, 1)
    assert figures.batch_p50 == approx(3 + 10 + 2.1 + read_again, abs=0.2)


@pytest.mark.parametrize(("restartable", "good", "seconds"), [(True, 1, 5 + 2.1 + 10.1), (False, 0, 10.1)])
def test_work_that_cannot_be_resumed_starts_again_or_runs_on(restartable, good, seconds):
    batch = asks(0, 100, 501, "batch", resumable=False, restartable=restartable)
    figures = today(config_of(ONE, WITH_BATCH), [measured("a", {1: 50})], [batch, asks(5)])

    assert (figures.good, figures.pauses) == (good, restartable)
    assert figures.batch_p50 == approx(seconds, abs=0.3)


@pytest.mark.parametrize(("slices", "good"), [(True, 1), (False, 0)])
def test_a_read_stops_only_at_the_end_of_a_slice_or_of_the_engines_step(slices, good):
    profile = measured("a", {1: 50}, prefill=200, slices=slices)

    assert today(config_of(ONE, WITH_BATCH), [profile], [asks(0, 8000, 10, "batch"), asks(3)]).good == good


def test_blocks_that_a_lane_has_served_are_not_read_again():
    def second_wait(blocks):
        turns = [traces.Request(0, 100, 1, "", ("0",)), traces.Request(1, 2048, 1, "", ("0", "1", "2", "3"))]
        traffic = from_trace([*turns, traces.Request(9, 4608, 1, "", blocks)], "chat", "a test")
        return today(config_of(ONE), [ONE_SLOT], traffic.arrivals).wait_p95

    assert second_wait(tuple("012345678")) == approx(2.58, abs=0.05)
    assert second_wait(tuple("abcdefghi")) == approx(4.63, abs=0.05)


def test_refusals_are_not_good_and_a_client_that_left_early_is_not_judged():
    arrivals = [asks(0, reply=501), asks(1), asks(2, patience=1), asks(20, prompt=5000)]
    figures = today(config_of({"a": lane(0, context=4096)}, floor=10, max_wait=3), [ONE_SLOT], arrivals)

    assert figures.refusals == {"queue_timeout": 1, "client_left": 1, "context_length_exceeded": 1}
    assert (figures.judged, figures.good) == (3, approx(1 / 3))


def test_a_keys_terms_apply():
    keys = {"team": {"key": "sk-0123456789abcdef", "max_streams": 1, "start_within": 1}}
    figures = today(config_of(ONE, keys=keys), [BATCHING], [asks(0, key="team"), asks(0.1, key="team")])

    assert (figures.good, figures.held[0].rule) == (0.5, "key_limit")


def test_an_added_lane_has_hardware_of_its_own():
    plan = planner(config_of(ONE, start_within=1), [ONE_SLOT], steady(40, 1.1)).compare(Change(add_lanes=["a"]))

    assert plan.today.good < ONE_LANES_SHARE and plan.changed.good == 1
    assert plan.changed.lanes == ["a", "a+1"]


def test_a_removed_lane_leaves_its_routes():
    plans = planner(config_of(TWO, start_within=1), [ONE_SLOT, measured("b", {1: 50})], steady(40, 1.1))
    plan = plans.compare(Change(remove_lanes=["b"]))

    assert plan.today.good == 1 and plan.changed.good < ONE_LANES_SHARE
    with pytest.raises(CannotPlan, match="`chat`, which would have no lane"):
        plans.compare(Change(remove_lanes=["a", "b"]))


def test_a_new_floor_is_not_for_batch_work():
    arrivals = [asks(0), asks(10, route="batch")]
    changed = planner(config_of(ONE, WITH_BATCH), [ONE_SLOT], arrivals).compare(Change(floor=60)).changed

    assert (changed.judged, changed.floors_kept) == (1, 0)


def test_a_search_finds_the_floor_that_still_lets_two_streams_run():
    arrivals = [asks(10 * pair + late, prompt=10, reply=201) for pair in range(10) for late in (0, 1)]
    plan = planner(config_of(ONE, start_within=1), [BATCHING], arrivals).search(Change(), "floor", 0.95)

    assert 37 < plan.search.best < 40 and plan.changed.good == 1
    assert all(trial.good < 0.95 for trial in plan.search.trials if trial.value > plan.search.best)


def test_a_search_for_load_goes_down_as_well_as_up():
    def best(every):
        plans = planner(config_of(ONE, start_within=5, max_wait=5), [ONE_SLOT], steady(40, every))
        return plans.search(Change(), "load", 0.9).search.best

    assert 1 < best(every=6) < 6 / 2.12 * 1.3
    assert 0.2 < best(every=1) < 1 / 2.12 * 1.3


def test_more_load_keeps_the_traffic_and_its_length():
    traffic = Traffic(steady(400, 10), "a test")
    more = scaled(traffic, 2.5)

    assert len(more.arrivals) == approx(1000, abs=30) and more.seconds == traffic.seconds
    assert set(scaled(traffic, 0.5).arrivals) < set(traffic.arrivals) < set(more.arrivals)


def test_what_was_not_measured_is_said():
    figures = today(config_of({"a": lane(0, slots=2)}), [ONE_SLOT], [asks(0), asks(0)])
    assert "batches over 1, the largest measured" in " ".join(figures.thin["a"])
    assert today(config_of(ONE), [BATCHING], [asks(0), asks(0)]).thin == {}


def test_a_profile_of_the_first_release_has_its_slots_assumed():
    figures = today(config_of(ONE), [measured("a", {1: 50, 2: 40}, slots=None)], [asks(0), asks(0)])

    assert figures.thin == {"a": ["`slots: 1` is assumed"]} and figures.held[0].rule == "slots"


def test_a_server_with_several_models_has_a_lane_for_each():
    config = config_of({"s": lane(0)}, {"chat": {"lanes": ["s/big"]}})
    profiles = [measured("s", {1: 50}, model=model) for model in ("big", "small")]
    plans = by_id(config, *profiles)
    for each in profiles:
        each.about.lane = f"s/{each.about.model}"
    plan = Planner(config, plans, Traffic([asks(0), asks(0)], "a test")).compare(Change(add_lanes=["s"]))

    assert sorted(plan.changed.lanes) == ["s+1/big", "s+1/small", "s/big", "s/small"]
    assert plan.today.wait_p95 > 2 > plan.changed.wait_p95


def test_a_route_that_the_other_file_has_renamed_is_named_as_the_cause():
    plans = planner(config_of(ONE), [ONE_SLOT], [asks(0)])
    with pytest.raises(CannotPlan, match=r"no route `chat`.*`aliases`"):
        plans.compare(Change(config_of(ONE, {"talk": {"lanes": ["a"]}})))

    assert plans.compare(Change(config_of(ONE, {"talk": {"lanes": ["a"], "aliases": ["chat"]}}))).changed.requests == 1
