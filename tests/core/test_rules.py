"""Each rule, by example."""

import pytest

from gateway.core.fleet.lane import Sparsity
from gateway.core.model import reserves
from gateway.core.model.speed.profile import Solo
from gateway.domain import Api, Code, Feature, OwnRoute, Priority, Purpose, Reason, State
from tests.core.world import World, flat, lane, lease


def started(requests):
    return sum(bool(request.lane) for request in requests)


@pytest.mark.parametrize(
    ("about", "asked", "error", "words"),
    [
        ({"state": State.DOWN, "detail": "refused"}, {}, (503, "no_lane_available"), "a: down (refused)"),
        ({"state": State.RESTING}, {}, (503, "no_lane_available"), "a: resting"),
        ({"state": State.DRAINED}, {}, (503, "no_lane_available"), "a: drained"),
        ({}, {"failed": {"a": Reason(Code.FAILED, "a", "crashed")}}, (502, "lane_failed"), "a: crashed"),
        ({"lacks": {Api.EMBEDDINGS}}, {"api": Api.EMBEDDINGS}, (400, "invalid_request"), "/v1/embeddings"),
        ({"lacks": {Feature.IMAGES}}, {"needs": frozenset({Feature.IMAGES})}, (400, "invalid_request"), "images"),
        ({"slots": 2}, {"choices": 3}, (400, "invalid_request"), "2 slots for 3 choices"),
        ({"context": 512}, {"prompt": 9000}, (400, "context_length_exceeded"), "maximum context length is 512"),
        ({"context": 512}, {"counted": {"a": 513}}, (400, "context_length_exceeded"), "the prompt has 513"),
        ({"context": 512, "state": State.DOWN}, {"prompt": 9000}, (400, "context_length_exceeded"), "9000"),
        ({"speeds": {1: 30}}, {"floor": 40, "own_floor": True}, (400, "floor_unreachable"), "30.0 tok/s alone"),
        ({"speeds": {1: 30}}, {"floor": 40}, (503, "floor_unreachable"), "under the floor of 40"),
    ],
)
def test_a_request_that_no_lane_is_able_to_serve_is_refused_at_once(about, asked, error, words):
    world = World(lane(**about), below_floor="refuse")
    request = world.ask(**asked)
    assert request.error == error
    assert words in request.refusal.message
    assert not world.queue.waiters


def test_more_choices_than_slots_do_not_close_a_busy_lane():
    world = World(lane(slots=2))
    world.ask()
    assert world.ask(choices=3).error == (400, "invalid_request")
    assert world.ask().lane == "a"


def test_a_loading_lane_is_waited_for():
    world = World(lane("a", state=State.DOWN), loading := lane("b", state=State.LOADING))
    request = world.ask()
    assert request.cause is Code.LOADING
    world.turn(loading, State.UP)
    assert request.lane == "b"


def test_near_the_limit_only_a_lane_that_cuts_silently_is_judged_by_the_estimate():
    world = World(lane("refuses", context=1000), lane("cuts", context=1000, truncates=True))
    assert world.ask("refuses", prompt=1100).lane == "refuses"
    assert world.ask("cuts", prompt=1100).error == (400, "context_length_exceeded")


def test_an_idle_lane_is_judged_without_margin():
    assert World(lane(speeds={1: 40.2})).ask(floor=40, own_floor=True).lane == "a"


def test_a_declared_speed_can_rule_a_lane_out_and_one_slow_run_cannot():
    world = World(declared := lane("declared"), once := lane("once"))
    declared.profile.curve.declared = 1 / 20
    once.profile.add_solo(Solo(world.now, 1 / 20, 0))
    assert world.ask("declared", floor=40, own_floor=True).error == (400, "floor_unreachable")
    assert world.ask("once", floor=40, own_floor=True).lane == "once"


def test_a_verdict_of_too_slow_lapses_when_the_model_unloads_or_it_grows_old():
    assert World(lane(speeds={1: 20}, loaded=False)).ask(floor=40, own_floor=True).lane == "a"
    world = World(lane(speeds={1: 20}))
    world.wait(86400)
    assert world.ask(floor=40, own_floor=True).lane == "a"


def test_a_floor_waits_for_a_probe_where_one_can_be_sent():
    world = World(unknown := lane(probeable=True))
    assert world.ask(floor=40).cause is Code.UNMEASURED
    assert [probe.lane.name for probe in world.probes] == [unknown.name]
    assert World(lane(probeable=True)).ask().lane == "a"


def test_each_choice_takes_a_slot():
    world = World(lane(slots=4))
    first, second = world.ask(choices=3), world.ask(choices=2)
    assert second.cause is Code.SLOTS
    world.finish(first)
    assert second.lane == "a"


def test_exclusive_partners_take_turns():
    world = World(a := lane("a"), b := lane("b"))
    world.link(a, b, exclusive=True)
    first, second = world.ask("a"), world.ask("b")
    assert second.cause is Code.EXCLUSIVE
    world.finish(first)
    assert second.lane == "b"


@pytest.mark.parametrize(("max_tokens", "fit"), [(100, 5), (1000, 3), (30_000, 2), (None, 2)])
def test_a_pool_holds_each_prompt_and_its_output_up_to_1024_tokens(max_tokens, fit):
    world = World(lane(context_pool=6000))
    requests = [world.ask(prompt=1000, max_tokens=max_tokens) for _ in range(8)]
    assert started(requests) == fit
    assert requests[fit].cause is Code.POOL


def test_a_streams_share_of_the_pool_grows_with_its_output():
    world = World(lane(context_pool=6000))
    world.write(world.ask(prompt=1000), 3500)
    assert world.ask(prompt=1000).cause is Code.POOL


def test_a_request_alone_may_fill_the_pool():
    assert World(lane(context_pool=1000)).ask(prompt=900).lane == "a"


@pytest.mark.parametrize(
    ("total", "active", "limit", "streams"),
    [(256, 8, 0.5, 21), (256, 8, 0.25, 9), (8, 2, 0.1, 1), (4, 2, 0.75, 2), (4, 4, 0.5, 1), (8, 2, 1, 30)],
)
def test_a_batch_touches_at_most_its_share_of_the_experts(total, active, limit, streams):
    world = World(lane(slots=30, sparsity=Sparsity(total, active, limit)))
    requests = [world.ask() for _ in range(31)]
    assert started(requests) == streams
    assert requests[streams].cause is (Code.SLOTS if limit == 1 else Code.SPARSITY)


@pytest.mark.parametrize(("floor", "streams"), [(90, 1), (60, 2), (45, 3), (10, 4)])
def test_streams_join_while_the_curve_stays_over_the_floor(floor, streams):
    world = World(lane(speeds={1: 100, 2: 70, 3: 52, 4: 40}, prefill=1e6, slots=4))
    assert started([world.ask(floor=floor) for _ in range(5)]) == streams


def test_the_strictest_floor_running_binds_a_request_that_has_none():
    world = World(lane(speeds={1: 100, 2: 70}, prefill=1e6))
    strict, free = world.ask(floor=90), world.ask()
    assert free.cause is Code.SPEED
    assert "under a floor of 90" in free.waiter.reasons["a"].message
    world.finish(strict)
    assert free.lane == "a"


@pytest.mark.parametrize(("floor", "correction", "fits"), [(40, 1, True), (60, 1, False), (60, 0.6, True)])
@pytest.mark.parametrize("floored", ["a", "b"])
def test_busy_neighbours_add_their_steps(floor, correction, fits, floored):
    world = World(a := lane("a", {1: 100}, 1e6), b := lane("b", {1: 100}, 1e6))
    world.link(a, b)
    for each in (a, b) * 8:
        each.profile.add_sharing(correction, 64)
    world.write(world.ask("a", floor=floor * (floored == "a")), 100, seconds=1)
    second = world.ask("b", floor=floor * (floored == "b"))
    assert second.cause is (None if fits else Code.SPEED)


def test_an_unmeasured_neighbour_does_not_run_beside_a_floor():
    world = World(a := lane("a", {1: 100}, 1e6), b := lane("b"), lane("apart"))
    world.link(a, b)
    world.ask("a", floor=10)
    assert world.ask("b").cause is Code.UNMEASURED
    assert world.ask("apart").lane == "apart"


def test_a_reserve_is_the_lead_over_the_floor():
    stream = lease(floor=40, first_at=0, tokens=401)
    assert reserves.reserve(stream, 1 / 100, now=4) == pytest.approx(400 / 40 - 4, rel=0.1)
    assert reserves.reserve(stream, 1 / 100, now=4) <= 400 / 40 - 4


def test_a_young_stream_counts_what_it_will_gain_by_its_sixteenth_token():
    gain = 15 * (1 / 40 - 1 / 100)
    assert 0.8 * gain < reserves.reserve(lease(floor=40), 1 / 100, now=0) <= gain


@pytest.mark.parametrize("where", ["a", "b"])
def test_a_long_prompt_waits_until_the_streams_can_afford_its_stall(where):
    world = World(a := lane("a", flat(200), 1000), b := lane("b", flat(200), 1000))
    world.link(a, b)
    stream = world.write(world.ask("a", floor=40), 51, seconds=0.25)  # 1 s ahead
    long = world.ask(where, prompt=3000)
    assert long.cause is Code.STALL
    assert 0 < world.scheduler.next_wake - world.now < 1
    world.write(stream, 201, seconds=1)  # 4 s ahead
    assert long.lane == where


def test_stalls_that_are_already_admitted_count():
    world = World(lane("a", flat(200), 1000))
    world.write(world.ask(floor=40), 201, seconds=1)
    first, second = world.ask(prompt=2500), world.ask(prompt=2500)
    assert (first.lane, second.cause) == ("a", Code.STALL)


def test_short_prompts_start_together():
    world = World(lane("a", flat(200), 2000))
    assert started([world.ask(prompt=50, floor=40) for _ in range(4)]) == 4


def test_a_stream_that_cannot_be_watched_is_credited_at_its_predicted_speed():
    world = World(lane("a", flat(200), 1000))
    silent = world.ask(floor=40)
    world.hide(silent)
    first = world.ask(prompt=3000)
    world.wait(0.3)
    assert first.cause is Code.STALL
    world.wait(0.7)
    assert first.lane == "a"
    # It stood still for those 3 s, and earned nothing in them.
    world.now += 3
    world.write(first, 1)
    assert world.ask(prompt=3000).cause is Code.STALL


def test_a_stream_served_below_its_floor_protects_nothing():
    world = World(lane("a", {1: 20, 2: 11}, 100))
    slow = world.ask(floor=40)
    assert (slow.lane, slow.lease.state.floor) == ("a", 0)
    assert world.ask(prompt=5000).lane == "a"


@pytest.mark.parametrize(("running", "asked", "anothers"), [(90, 0, True), (90, 50, True), (50, 90, False)])
def test_a_reason_says_when_the_floor_in_the_way_is_another_streams(running, asked, anothers):
    world = World(lane(speeds={1: 100, 2: 70}, prefill=1e6))
    world.ask(floor=running)
    message = world.ask(floor=asked).waiter.reasons["a"].message
    assert message.endswith("under a floor of 90 (another stream's)" if anothers else "under a floor of 90")


@pytest.mark.parametrize(("slots", "code"), [(1, Code.SLOTS), (2, Code.SPEED)])
@pytest.mark.parametrize("probe", [True, False])
def test_a_reason_says_when_the_stream_in_the_way_is_a_probe(slots, code, probe):
    world = World(a := lane(speeds={1: 100, 2: 70}, prefill=1e6, slots=slots))
    assert (world.ask(OwnRoute(a.id), purpose=Purpose.CALIBRATION) if probe else world.ask()).lane == "a"
    reason = world.ask(floor=90, priority=Priority.LOW).waiter.reasons["a"]
    assert (reason.code, reason.message.endswith("; one stream is the gateway's own probe")) == (code, probe)
