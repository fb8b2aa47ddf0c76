"""Keys share lane time, and no priority is starved."""

import gc
import weakref
from collections import Counter

import pytest

from gateway.domain import Priority
from tests.core.world import World, lane

LOW, NORMAL, HIGH = Priority


@pytest.fixture
def busy():
    """Lane `a` has one slot, which is taken by a stream that cannot be paused. Lane `b` is free."""
    world = World(lane("a", slots=1), lane("b"))
    world.write(world.ask("a"), 1)
    return world


def serve(world, count, seconds=lambda request: 1):
    """Lane `a` serves so many requests, each for its time."""
    served = []
    for _ in range(count):
        request = next(each for each in world.running if each.lane == "a")
        world.write(request, 1)
        world.wait(seconds(request))
        world.finish(request)
        served.append(request)
    return served


def keys(requests):
    return "".join(request.demand.key for request in requests)


def test_keys_with_equal_requests_take_turns(busy):
    for key in "x" * 40 + "yyy":
        busy.ask("a", key=key)
    assert keys(serve(busy, 9)) == "xyxyxyxx"


def test_keys_share_time_and_not_turns(busy):
    for key in "L" * 20 + "s" * 400:
        busy.ask("a", key=key)
    seconds = {"L": 5, "s": 0.25, "": 0}
    counts = Counter(keys(serve(busy, 210, lambda request: seconds[request.demand.key])))
    assert counts["s"] * seconds["s"] == pytest.approx(counts["L"] * seconds["L"], rel=0.15)


def test_a_key_that_was_quiet_has_saved_up_nothing(busy):
    for _ in range(40):
        busy.ask("a", key="x")
    serve(busy, 20)
    for _ in range(10):
        busy.ask("a", key="y")
    assert "yyy" not in keys(serve(busy, 30))


@pytest.mark.parametrize("aside", [{"route": "b"}, {"route": "a", "priority": HIGH}], ids=["elsewhere", "urgent"])
def test_a_flooding_key_that_is_served_out_of_turn_does_not_bury_the_others(busy, aside):
    for _ in range(40):
        busy.ask("a", key="x")
    busy.ask(key="x", **aside)
    serve(busy, 1)
    assert busy.ask("a", key="y") in serve(busy, 4)


@pytest.mark.parametrize("newcomer", [{"key": "y"}, {"key": "x", "priority": HIGH}], ids=["key", "priority"])
def test_an_old_backlog_shuts_nobody_out(busy, newcomer):
    for _ in range(400):
        busy.ask("a", key="x")
    serve(busy, 200)
    assert busy.ask("a", **newcomer) in serve(busy, 3)


@pytest.mark.parametrize(("lower", "higher"), [(LOW, NORMAL), (LOW, HIGH), (NORMAL, HIGH)])
def test_a_lower_priority_gets_a_tenth_of_a_contended_lane(busy, lower, higher):
    for priority in [lower] * 50 + [higher] * 300:
        busy.ask("a", priority=priority)
    served = Counter(request.demand.priority for request in serve(busy, 301)[1:])
    assert 29 <= served[lower] <= 36


def test_waiters_of_one_priority_go_in_order_of_their_start_targets(busy):
    patient, plain, urgent = busy.ask("a", start_within=60), busy.ask("a"), busy.ask("a", start_within=5)
    assert busy.serve_all()[1:] == [urgent, plain, patient]


def test_one_that_is_late_anyway_lets_others_be_on_time_but_not_for_ever(busy):
    late = busy.ask("a", start_within=1)
    busy.wait(2)
    on_time = busy.ask("a", start_within=7.5)
    busy.wait(3)
    much_later = busy.ask("a", start_within=7.5)
    assert busy.serve_all()[1:] == [on_time, late, much_later]


def test_nor_until_its_wait_is_over(busy):
    late = busy.ask("a", start_within=1, max_wait=20)
    busy.wait(2)
    for _ in range(30):
        busy.ask("a", start_within=3)
        serve(busy, 1, lambda _: 0.5)
    assert late.grant and not late.refusal


def test_its_tenth_is_not_used_up_by_work_on_lanes_that_it_cannot_use(busy):
    busy.write(busy.ask("all", priority=LOW), 5)
    for _ in range(30):
        busy.ask("a")
    assert busy.ask("a", priority=LOW) in serve(busy, 20)


def test_a_long_wait_earns_no_long_turn(busy):
    batch = busy.ask("a", priority=LOW, max_wait=3600)
    busy.ask("a", max_wait=3600)
    serve(busy, 1, lambda _: 600)
    assert 1 <= batch.lease.protected_until - batch.lease.admitted_at <= 10


def test_waiting_for_its_own_key_earns_none():
    world = World(lane("a", slots=2))
    running = world.write(world.ask(key="k", max_streams=1), 5)
    batch = world.ask(key="k", max_streams=1, priority=LOW)
    world.wait(100)
    world.finish(running)
    assert batch.lease.protected_until == batch.lease.admitted_at


def test_the_account_of_a_route_does_not_outlive_its_lanes(busy):
    """Or each pod that is replaced would leave one, to be counted at every admission."""
    waiting = busy.ask("a", priority=LOW)
    lanes = weakref.ref(waiting.waiter.lanes)
    serve(busy, 1)
    busy.finish(waiting)
    busy.remove("a")
    gc.collect()
    assert lanes() is None
