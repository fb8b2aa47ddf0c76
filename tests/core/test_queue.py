"""Who goes next, and what a waiter holds meanwhile."""

import pytest

from gateway.core.policy.tuning import ASSUMED_START
from gateway.domain import Code, Place, Priority, Reservation, State, Wants
from tests.core.world import World, flat, lane

LOW, NORMAL, HIGH = Priority


@pytest.fixture
def busy():
    """Lane `a` has one slot, which is taken. Lane `b` is free."""
    world = World(lane("a", slots=1), lane("b"))
    world.ask("a")
    return world


def test_priority_comes_before_arrival(busy):
    low, first, high, second = (busy.ask("a", priority=priority) for priority in (LOW, NORMAL, HIGH, NORMAL))
    assert busy.serve_all()[1:] == [high, first, second, low]


def test_a_long_line_keeps_its_order(busy):
    requests = [busy.ask("a") for _ in range(100)]
    assert busy.serve_all()[1:] == requests


def test_requests_that_lose_their_lane_keep_their_places():
    world = World(only := lane(slots=2))
    requests = [world.ask() for _ in range(4)]
    world.turn(only, State.LOADING)
    for request in requests[:2]:
        world.retry(request)
    world.turn(only, State.UP, slots=1)
    assert world.serve_all() == requests


def test_a_key_at_its_limit_holds_no_lane_and_goes_on_when_any_of_its_streams_ends():
    world = World(lane("a"), lane("b"))
    first, second = world.ask("a", key="x", max_streams=1), world.ask("b", key="x", max_streams=1)
    assert second.cause is Code.KEY_LIMIT
    assert world.ask("b", key="y").lane == "b"
    world.finish(first)
    assert second.lane == "b"


def held_from_equals(world):
    return [hold for hold in world.queue.reservations.of_lanes() if hold.place.rank == -Priority.NORMAL]


@pytest.fixture
def stalled():
    """A long prompt waits on `a` for a stream's reserve. `near` is a neighbour, and `far` is not."""
    world = World(*(lane(name, flat(200), 1000) for name in ("a", "near", "far")))
    world.link(world.lanes["a"], world.lanes["near"])
    world.write(world.ask("a", floor=40), 51, seconds=0.25)
    world.long = world.ask("a", prompt=8000)
    assert world.long.cause is Code.STALL
    return world


def test_a_waiter_holds_its_lane_and_the_neighbours_and_leaves_the_rest(stalled):
    assert [stalled.ask(name, prompt=500).cause for name in ("a", "near", "far")] == [Code.HELD, Code.HELD, None]
    assert stalled.ask("all", prompt=500).lane == "far"
    assert [(hold.lane, hold.wide) for hold in held_from_equals(stalled)] == [(stalled.lanes["a"].id, True)]


def test_a_later_request_that_hardly_delays_it_fills_in(stalled):
    assert stalled.ask("a", prompt=10).lane == "a"


def test_a_higher_priority_passes_a_hold(stalled):
    assert stalled.ask("a", priority=HIGH).lane == "a"


def test_a_waiter_that_leaves_frees_what_it_held(stalled):
    behind = [stalled.ask("a", prompt=500), stalled.ask("near", prompt=300)]
    assert not any(request.lane for request in behind)
    stalled.leave(stalled.long)
    assert [request.lane for request in behind] == ["a", "near"]
    assert stalled.queue.reservations.of_lanes() == []


def test_a_waiter_holds_one_lane_but_takes_whichever_comes_free():
    world = World(lane("a", slots=1), lane("b", slots=1))
    running = {name: world.ask(name) for name in "ab"}
    waiter = world.ask()
    [hold] = held_from_equals(world)
    other = next(name for name in "ab" if world.lanes[name].id != hold.lane)
    world.finish(running[other])
    assert waiter.lane == other


def test_small_requests_do_not_starve_one_that_needs_the_whole_lane():
    world = World(lane(slots=4))
    for _ in range(4):
        world.ask()
    large = world.ask(choices=4)
    for _ in range(4):
        world.finish(world.running[0])
        world.ask()
    assert world.running == [large]


def test_a_busy_exclusive_partner_does_not_keep_the_card_for_ever():
    world = World(a := lane("a"), b := lane("b"))
    world.link(a, b, exclusive=True)
    first, waiter, later = world.ask("a"), world.ask("b"), world.ask("a")
    assert world.serve_all() == [first, waiter, later]


def test_a_line_that_only_a_large_lane_can_serve_does_not_block_a_small_one():
    world = World(lane("large", slots=1, context=100_000), lane("small", slots=1, context=1000))
    for _ in range(40):
        world.ask(prompt=20_000)
    assert world.ask().lane == "small"


@pytest.mark.parametrize(
    ("priority", "age", "wide", "held"),
    [(NORMAL, 1, False, {"a"}), (NORMAL, 1, True, {"a", "b"}), (LOW, 1, True, set()), (NORMAL, -1, True, set())],
)
def test_another_replicas_hold_binds_the_requests_that_come_after_it(priority, age, wide, held):
    world = World(a := lane("a"), b := lane("b"))
    world.link(a, b)
    world.hear(wants=Wants([Reservation(a.id, wide, Place(-priority, True, world.now - age + ASSUMED_START))]))
    assert {name for name in "ab" if world.ask(name).cause is Code.HELD} == held


def test_every_waiter_is_refused_when_its_last_lane_stays_down(busy):
    waiters = [busy.ask("a") for _ in range(50)]
    busy.turn(busy.lanes["a"], State.DOWN)
    busy.wait(11)
    assert not any(request.error for request in waiters)
    busy.wait(2)
    assert {request.error for request in waiters} == {(503, "no_lane_available")}


def test_every_waiter_moves_to_the_fallback_when_its_lane_goes_down():
    world = World(main := lane("main", slots=1), fallback=[lane("spare", slots=50)])
    waiters = [world.ask() for _ in range(41)][1:]
    assert not any(request.lane for request in waiters)
    world.turn(main, State.DOWN)
    assert {request.lane for request in waiters} == {"spare"}


def test_a_request_that_waits_for_a_first_probe_says_why_it_passes_each_free_lane_over():
    world = World(a := lane("a", flat(100)), new := lane("new", probeable=True), lane("apart", flat(20)))
    world.link(a, new)
    request = world.ask(floor=10)
    assert request.cause is Code.UNMEASURED
    codes = {name: reason.code for name, reason in request.waiter.reasons.items()}
    assert codes == {"a": Code.NOT_CHOSEN, "new": Code.UNMEASURED, "apart": Code.NOT_CHOSEN}
