"""Reservations: who may fill in round them, and the starts that are predicted behind them."""

import pytest

from gateway.core.policy import tuning
from gateway.domain import Code, Wants
from tests.core.test_pausing import BATCH, HIGH, LOW, NORMAL, engine
from tests.core.world import World, flat


def predicted_start(world, request):
    return world.queue.predicted_start(request.waiter, world.queue.decide(request.waiter, world.now))


def test_a_waiter_that_has_had_a_place_cleared_takes_it_however_many_have_passed_it_in_line():
    world = World(engine())
    batch, person = world.write(world.ask(**BATCH), 50), world.ask()
    for _ in range(2 * tuning.FRONT):
        world.ask(start_within=1)
    world.pause(batch)
    assert person.lane == "a"


def test_an_answer_that_is_served_below_its_floor_has_no_reserve_to_come_back_for():
    world = World(engine(speeds=flat(10)), below_floor="serve")
    slow = world.write(world.ask(floor=50, pausable=True), 50)
    urgent = world.ask(priority=HIGH, pausable=True)
    world.pause(slow)
    assert slow.waiter.resume_by is None
    world.write(urgent, 5)
    world.wait(2)
    assert (urgent.lane, urgent.asked_to_pause) == ("a", None)


def test_work_that_a_reservation_would_preempt_does_not_fill_in():
    world = World(engine(slots=4, keeps_prompts=False))
    world.write(world.ask(floor=90), 201, seconds=2)
    assert world.ask(prompt=3000).cause is Code.STALL
    world.write(world.running[0], 2001, seconds=20)
    assert (world.ask(prompt=1, floor=0, **BATCH).cause) is Code.HELD


def test_the_second_person_is_predicted_to_preempt_batch_work_as_the_first_does():
    world = World(engine(slots=2))
    for _ in range(2):
        world.write(world.ask(**BATCH), 2000)
    world.ask()
    assert predicted_start(world, world.ask()) < 0.5


def test_people_for_whom_there_will_be_slots_are_not_predicted_to_wait_for_each_other():
    world = World(engine(slots=8))
    for _ in range(8):
        world.write(world.ask(**BATCH), 2000)
    people = [world.ask() for _ in range(8)]
    assert predicted_start(world, people[-1]) < 0.5


def test_a_turn_of_the_low_priority_is_predicted_to_end_when_its_protection_does():
    world = World(engine())
    first, batch = world.write(world.ask(), 5), world.ask(**BATCH)
    world.wait(20)
    world.finish(first)
    world.write(batch, 5000)
    assert predicted_start(world, world.ask()) == pytest.approx(batch.lease.protected_until - world.now, abs=0.2)


@pytest.mark.parametrize(("written", "restarts"), [(3998, False), (2000, True)])
def test_an_answer_that_is_about_to_end_is_not_thrown_away(written, restarts):
    world = World(engine(may_continue=False))
    batch = world.write(world.ask(max_tokens=4000, restartable=True, **BATCH), written)
    world.ask()
    assert bool(batch.asked_to_pause) == restarts


def test_the_look_at_every_line_stops_once_the_lanes_are_reserved(monkeypatch):
    world, looks = World(engine()), []
    world.write(world.ask(), 5)
    for key in range(100):
        world.ask(key=str(key))
    decide = world.queue.decide
    monkeypatch.setattr(world.queue, "decide", lambda *args: looks.append(args) or decide(*args))
    world.wait(1.1)
    assert 0 < len(looks) <= 1 + tuning.BACKFILL_DEPTH


def pass_over_b(running_on_b, max_tokens=20, prefill_on_b=1000):
    """A person waits for `a`, whose answer should soon end, though the slower `b` has a free slot."""
    world = World(engine("a"), engine("b", flat(80), prefill_on_b, slots=2))
    world.write(world.ask("a", max_tokens=max_tokens), 1)
    for _ in range(running_on_b):
        world.write(world.ask("b"), 1)
    person = world.ask()
    assert person.waiter.reserved.name == "a"
    return world, person


@pytest.mark.parametrize("running_on_b", [0, 1])
def test_a_lane_that_a_waiter_may_come_back_for_is_kept_from_lower_priorities(running_on_b):
    world, person = pass_over_b(running_on_b)
    assert world.ask("b", priority=LOW).cause is Code.HELD
    world.wait(1)
    assert person.lane == "b"


def test_but_not_from_equals_nor_once_the_waiter_has_gone():
    world, person = pass_over_b(running_on_b=0)
    batch = world.ask("b", priority=LOW)
    assert world.ask("b").lane == "b"
    world.leave(person)
    assert batch.lane == "b"


@pytest.mark.parametrize(("running_on_b", "max_tokens", "prefill_on_b"), [(1, 20, 1), (0, 150, 6)])
def test_nor_if_the_other_lane_is_far_better_or_hardware_would_idle_for_long(running_on_b, max_tokens, prefill_on_b):
    world, _ = pass_over_b(running_on_b, max_tokens, prefill_on_b)
    assert world.ask("b", priority=LOW).lane == "b"


@pytest.mark.parametrize(("priority", "lane"), [(LOW, None), (NORMAL, "b")])
def test_a_lane_that_comes_free_on_another_replica_goes_by_priority(priority, lane):
    here, there = (World(engine("a"), engine("b", flat(50))) for _ in range(2))
    for name in "ab":
        here.write(here.ask(name), 1)
    assert here.ask().waiter.reserved.name == "a"
    there.hear(wants=Wants(here.scheduler.wants.lanes))
    assert there.ask("b", priority=priority).lane == lane


def test_batch_work_does_not_join_what_a_waiter_has_put_off_preempting():
    world = World(engine("a"), engine("b", slots=3, keeps_prompts=False, read_step=64))
    world.write(world.ask("a", max_tokens=100), 1)
    world.ask("b", prompt=9000, **BATCH)
    world.wait(3)
    assert world.ask().waiter.reserved.name == "a"
    assert world.ask("b", **BATCH).cause is Code.HELD
