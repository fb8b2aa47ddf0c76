"""Who is paused, for whom, and when it goes on."""

from copy import deepcopy

import pytest

from gateway.core.fleet.breaker import FAILURES
from gateway.core.model.reserves import reserve
from gateway.domain import Code, PauseCause, Place, Priority, Purpose, Reservation, State, Wants
from tests.core.world import World, flat, lane, lease, text

LOW, NORMAL, HIGH = Priority
BATCH = {"priority": LOW, "pausable": True}


def engine(name="a", speeds=None, prefill=1000, slots=1, **fields):
    """Like llama.cpp: it keeps prompts and continues answers."""
    fields = {"keeps_prompts": True, "may_continue": True, "read_step": 512} | fields
    return lane(name, speeds or flat(100), prefill, slots, **fields)


def test_a_person_takes_the_place_of_a_batch_answer_which_then_resumes():
    world = World(engine())
    batch = world.write(world.ask(**BATCH), 50)
    person = world.ask()
    assert (batch.asked_to_pause, person.cause) == (PauseCause.PRIORITY, Code.PAUSING)
    world.pause(batch)
    assert (person.lane, batch.lane) == ("a", None)
    world.finish(person)
    assert (batch.lane, batch.demand.resume.written) == ("a", 50)


@pytest.mark.parametrize("running", [{"priority": LOW}, {"pausable": True}], ids=["cannot continue", "an equal"])
def test_these_answers_are_not_paused(running):
    world = World(engine())
    stream = world.write(world.ask(**running), 50)
    assert (world.ask().cause, stream.asked_to_pause) == (Code.SLOTS, None)


def test_before_its_first_token_any_request_can_be():
    world = World(engine(may_continue=False))
    reading = world.ask(prompt=9000, priority=LOW)
    world.ask()
    assert reading.asked_to_pause is PauseCause.PRIORITY


def test_a_read_that_has_just_failed_is_not_paused_for_the_canary_that_follows():
    world = World(engine(slots=3, prefill=100))
    for _ in range(FAILURES - 1):
        world.fail(world.ask())
    person = world.write(world.ask(floor=20), 301, seconds=3)
    read = world.ask(prompt=400, **BATCH)
    world.write(person, 301, seconds=15)  # its reserve is gone, so the canary must wait
    world.fail(read)
    assert read.asked_to_pause is None
    assert [demand.purpose for demand in world.queue.waiters] == [Purpose.CANARY]


def test_nobody_is_paused_where_that_would_not_let_the_waiter_start():
    world = World(engine(slots=2))
    batch, _ = world.write(world.ask(**BATCH), 5), world.write(world.ask(), 5)
    assert (world.ask(choices=2).cause, batch.asked_to_pause) == (Code.SLOTS, None)


def test_nor_where_another_lane_is_free():
    world = World(engine("a"), engine("b"))
    batch = world.write(world.ask("a", **BATCH), 5)
    assert (world.ask().lane, batch.asked_to_pause) == ("b", None)


def test_the_cheapest_victim_is_chosen_and_no_other():
    world = World(engine(slots=3, keeps_prompts=False))
    streams = [world.write(world.ask(prompt=size, **BATCH), 5) for size in (4000, 100, 900)]
    world.ask()
    world.wait(1)
    assert [bool(each.asked_to_pause) for each in streams] == [False, True, False]


def test_a_victim_that_declines_is_replaced_by_the_next():
    world = World(engine(slots=2, keeps_prompts=False))
    cheap, dear = (world.write(world.ask(prompt=size, **BATCH), 5) for size in (100, 900))
    world.ask()
    world.decline(cheap)
    assert dear.asked_to_pause


def test_a_batch_read_does_not_delay_a_person_even_beside_a_free_slot():
    world = World(engine(slots=4))
    reading = world.ask(prompt=20_000, **BATCH)
    world.wait(3)
    person = world.ask(floor=20)
    world.pause(reading)
    assert (person.lane, reading.cause) == ("a", Code.STALL)
    assert reading.demand.resume.read == pytest.approx(3000, rel=0.05)


def test_a_read_runs_beside_a_floor_for_as_long_as_the_reserve_allows():
    world = World(engine(slots=4))
    person = world.write(world.ask(floor=20), 101, seconds=1)  # about 4 s ahead
    reading = world.ask(prompt=20_000, **BATCH)
    world.wait(2.5)
    assert (reading.lane, reading.asked_to_pause) == ("a", None)
    world.wait(0.7)
    assert (reading.asked_to_pause, person.lease.state.floor) == (PauseCause.FLOOR, 20)


def test_a_read_that_has_missed_the_cache_is_paused_to_keep_a_floor():
    world, document = World(engine(slots=4)), text("river stone " * 9000)
    world.finish(world.ask(prompt=document))
    world.write(world.ask(floor=20), 41, seconds=0.4)  # about 1.5 s ahead
    turn = world.ask(prompt=document)
    assert (turn.lane, turn.lease.state.prefill.uncached) == ("a", 1)
    world.wait(0.9)
    assert turn.asked_to_pause is PauseCause.FLOOR


def test_a_stream_with_no_floor_gives_way_when_the_lane_slows():
    world = World(engine(slots=4))
    free, floored = world.ask(pausable=True), world.ask(floor=50)
    world.decode([free, floored], speed=100, seconds=1)
    while not free.asked_to_pause and reserve(floored.lease, 1 / 100, world.now) > 0:
        world.decode([free, floored], speed=30, seconds=0.1)
    assert free.asked_to_pause is PauseCause.FLOOR
    world.pause(free)
    assert free.cause in (Code.SPEED, Code.STALL)


def test_and_to_let_an_equal_reach_its_floor_without_then_taking_the_place_back():
    world = World(engine(speeds={1: 100, 2: 50}, slots=4))
    free = world.write(world.ask(pausable=True), 5)
    floored = world.ask(floor=80, start_within=600)
    world.pause(free)
    assert (floored.lane, free.cause) == ("a", Code.SPEED)


SLOWING = {1: 100, 2: 80, 3: 55, 4: 45, 5: 40}  # a floor of 60 allows two streams


def a_crowded_lane_and_one_with_room_soon(priority=NORMAL, slots=5, speeds=SLOWING):
    """`a` has four streams with no floor, and `b` one that has yet to earn a reserve."""
    world = World(engine("a", SLOWING, slots=5), engine("b", speeds, slots=slots))
    crowd = [world.write(world.ask("a", priority=priority, pausable=True), 5) for _ in range(4)]
    return world, crowd, world.write(world.ask("b", floor=60), 30, seconds=0.45)


def count_paused(streams):
    return sum(bool(each.asked_to_pause) for each in streams)


def test_equals_are_not_paused_if_a_reserve_elsewhere_will_soon_be_enough():
    world, crowd, floored = a_crowded_lane_and_one_with_room_soon()
    newcomer = world.ask(prompt=50, floor=60)
    assert newcomer.cause is Code.STALL
    world.write(crowd[0], 6)  # news of that lane alone
    world.write(floored, 40, seconds=0.5)
    assert (newcomer.lane, count_paused(crowd)) == ("b", 0)


def write_at_the_floor(world, floored, seconds):
    """Its reserve stays just short of enough."""
    for _ in range(round(seconds * 20)):
        world.now += 0.05
        world.write(floored, floored.lease.state.tokens + 3, seconds=(floored.lease.state.tokens + 2) / 62.5)
        world.wait(0)


def test_but_it_is_waited_for_no_longer_than_a_second():
    world, crowd, floored = a_crowded_lane_and_one_with_room_soon()
    world.ask(prompt=50, floor=60)
    assert count_paused(crowd) == 0
    write_at_the_floor(world, floored, 1.05)
    assert count_paused(crowd) == 3


def test_nor_once_that_reserve_shrinks():
    world, crowd, _ = a_crowded_lane_and_one_with_room_soon()
    world.ask(prompt=50, floor=60)
    world.wait(0.5)
    assert count_paused(crowd) == 3


def test_a_route_that_refuses_the_late_does_not_take_that_wait_for_a_long_one():
    world, _, _ = a_crowded_lane_and_one_with_room_soon()
    newcomer = world.ask(prompt=50, floor=60, start_within=2, refuse_late=True)
    assert (newcomer.error, newcomer.cause) == (None, Code.STALL)


def test_the_wait_ends_when_a_more_urgent_request_holds_that_lane():
    world, crowd, _ = a_crowded_lane_and_one_with_room_soon()
    world.ask(prompt=50, floor=60)
    world.ask("b", prompt=20_000, priority=HIGH, floor=60)
    world.write(crowd[0], 6)
    assert count_paused(crowd) == 3


@pytest.mark.parametrize(
    "setting, request_fields",
    [
        pytest.param({}, {"start_within": 1}, id="a near start target"),
        pytest.param({"slots": 1}, {}, id="no slot there"),
        pytest.param({}, {"prompt": 20_000}, id="a reserve that is far too small"),
        pytest.param({"speeds": {1: 68, 2: 66}}, {}, id="a much slower lane"),
    ],
)
def test_and_there_is_no_wait_with(setting, request_fields):
    world, crowd, _ = a_crowded_lane_and_one_with_room_soon(**setting)
    world.ask(floor=60, **({"prompt": 50} | request_fields))
    assert count_paused(crowd) == 3


def test_a_floor_that_is_lost_for_good_closes_nothing():
    world = World(a := engine("a"), b := engine("b"))
    world.link(a, b)
    stuck = world.write(world.ask("a", floor=20, max_tokens=100), 21, seconds=0.2)
    world.wait(2)
    waiting = world.ask("b", prompt=500)
    assert waiting.cause is Code.STALL
    world.wait(4)
    assert (waiting.lane, stuck.lease.state.floor) == ("b", 0)


@pytest.mark.parametrize(("written", "paused"), [(20, False), (400, True)])
def test_a_stream_that_has_a_floor_is_paused_only_within_its_reserve(written, paused):
    world = World(engine())
    stream = world.write(world.ask(floor=20, **BATCH), written, seconds=written / 100)
    world.ask(max_tokens=300)
    assert bool(stream.asked_to_pause) is paused


def test_and_it_gets_its_place_back_before_those_of_higher_priority():
    world = World(engine())
    stream = world.write(world.ask(floor=20, **BATCH), 201, seconds=2)  # about 8 s ahead
    person = world.ask(max_tokens=300)
    world.pause(stream)
    world.write(person, 300, seconds=3)
    world.ask()
    world.finish(person)
    assert stream.lane == "a"


def test_it_is_not_paused_for_an_answer_that_could_outlast_its_reserve():
    world = World(engine())
    stream = world.write(world.ask(floor=20, **BATCH), 201, seconds=2)
    world.ask(pausable=True)  # it may turn out to be a tool call, which cannot be paused in its turn
    assert not stream.asked_to_pause


def test_a_tiny_floor_buys_neither_a_place_nor_safety_from_pauses():
    world = World(engine(context=8192))
    stream = world.write(world.ask(floor=0.01, max_wait=3600, **BATCH), 60)
    person = world.ask(floor=20)
    world.pause(stream)
    world.write(person, 5)
    another = world.ask()
    world.finish(person)
    assert (another.lane, stream.lane) == ("a", None)


def test_a_waiter_on_another_replica_keeps_the_place_that_it_has_had_cleared():
    here, there = World(engine(read_step=128)), World(engine(read_step=128))
    reading = here.ask(prompt=30_000, max_wait=600)
    for world in (here, there):
        world.wait(9)
    there.hear(leases={"r": deepcopy(reading.lease)})
    there.ask(start_within=3)
    here.hear(wants=there.scheduler.wants)
    here.pause(reading)
    assert (reading.lane, reading.cause) == (None, Code.HELD)


def test_a_paused_request_does_not_wait_for_ever_for_a_lane_that_never_comes_back():
    world = World(a := engine())
    batch = world.write(world.ask(max_wait=5, **BATCH), 5)
    person = world.ask()
    world.pause(batch)
    world.turn(a, State.LOADING)
    world.finish(person)
    for _ in range(30):
        world.wait(10)
    assert batch.refusal.code == "queue_timeout"


@pytest.mark.parametrize(("target", "gives_way"), [(5, True), (60, False), (0.2, False)])
def test_a_long_read_gives_way_to_an_equal_that_can_meet_its_target_only_so(target, gives_way):
    world = World(engine(slots=4))
    cold = world.ask(prompt=20_000, floor=20, start_within=5)
    world.ask(prompt=300, floor=20, start_within=target)
    assert cold.asked_to_pause is (PauseCause.START if gives_way else None)


def test_a_request_that_has_used_up_its_wait_is_resumed_and_left_alone():
    world = World(engine())
    batch = world.write(world.ask(max_wait=3, **BATCH), 5)
    first, second = world.ask(), world.ask()
    world.pause(batch)
    world.write(first, 5)
    world.wait(4)
    world.finish(first)
    world.write(batch, 5)
    assert (batch.refusal, batch.asked_to_pause, second.cause) == (None, None, Code.SLOTS)


def test_a_request_is_never_paused_in_circles_where_each_pause_loses_all():
    world = World(engine(keeps_prompts=False))
    batch, pauses = world.ask(prompt=5000, **BATCH), 0
    for _ in range(10):
        world.write(batch, 5)
        person = world.ask()
        if not batch.asked_to_pause:
            break
        world.pause(batch)
        world.finish(person)
        pauses += 1
    assert 1 <= pauses <= 3


def test_it_waits_for_the_lane_that_has_it_cached():
    world = World(engine("a"), engine("b"))
    other = world.write(world.ask("b"), 5)
    batch = world.write(world.ask(prompt=9000, **BATCH), 5)
    person = world.ask("a")
    world.pause(batch)
    world.finish(other)
    assert batch.waiter.reasons["b"].code is Code.CACHE
    world.finish(person)
    assert batch.lane == "a"


@pytest.mark.parametrize("change", ["drain", "reload"])
def test_a_paused_answer_may_end_on_a_lane_that_takes_no_new_request(change):
    world = World(engine("a"), engine("b"))
    batch = world.write(world.ask("a", **BATCH), 5)
    person = world.ask("a")
    world.pause(batch)
    world.hear(drained=frozenset("a")) if change == "drain" else world.remove("a")
    world.finish(person)
    world.wait(1)
    assert (batch.lane, world.ask("a").lane) == ("a", None)


def test_it_goes_on_elsewhere_if_its_lane_dies():
    world = World(a := engine("a"), engine("b"))
    other = world.write(world.ask("b"), 5)
    batch = world.write(world.ask(**BATCH), 5)
    world.ask("a")
    world.pause(batch)
    world.turn(a, State.DOWN)
    world.finish(other)
    assert batch.lane == "b"


def test_another_replica_is_asked_to_pause_its_stream_and_does():
    here, there = World(engine()), World(engine())
    batch = there.write(there.ask(**BATCH), 5)
    here.hear(leases={"theirs": batch.lease})
    person = here.ask()
    there.hear(wants=here.scheduler.wants)
    assert batch.asked_to_pause is PauseCause.PRIORITY
    here.hear(leases={})
    assert (person.lane, here.scheduler.wants.pauses) == ("a", [])


def test_a_lease_that_another_replica_declines_to_pause_is_no_longer_counted_on():
    here, there = World(engine()), World(engine())
    batch = there.write(there.ask(**BATCH), 5)
    here.hear(leases={"theirs": deepcopy(batch.lease)})
    person = here.ask()
    there.decline(batch)
    here.hear(leases={"theirs": deepcopy(batch.lease)})
    assert (person.cause, here.scheduler.wants.pauses) == (Code.SLOTS, [])


def test_another_replicas_lease_that_cannot_be_paused_is_waited_for():
    world = World(only := engine())
    world.hear(leases={"theirs": lease(only.id, world.now)}, wants=Wants([Reservation("b", False, Place(0, True, 0))]))
    assert world.ask(priority=HIGH).cause is Code.SLOTS


@pytest.mark.parametrize(("prefill", "sliced"), [(300, True), (5000, False)])
def test_a_prompt_is_read_in_slices_only_where_a_step_is_long(prefill, sliced):
    world = World(engine(prefill=prefill, slices=True, read_step=2048))
    assert bool(world.ask(prompt=9000, **BATCH).lease.state.prefill.slice_tokens) is sliced


@pytest.mark.parametrize(("queued", "prompt", "refused"), [(0, 10, False), (0, 9000, True), (30, 10, True)])
def test_a_start_that_cannot_be_made_is_refused_at_once_if_asked(queued, prompt, refused):
    world = World(engine())
    world.write(world.ask(max_tokens=100), 5)
    for _ in range(queued):
        world.ask(max_tokens=100, start_within=4)
    request = world.ask(prompt=prompt, start_within=5, refuse_late=True)
    assert request.error == ((429, "start_unreachable") if refused else None)


def test_a_lane_that_is_known_to_be_slower_than_the_floor_spends_the_reserve():
    stream = lease(floor=50, tokens=101, first_at=0.0)
    assert reserve(stream, step=1 / 30, now=3) == pytest.approx(-1)


def test_a_sliced_read_has_got_as_far_as_its_last_slice_however_long_the_next_takes():
    world = World(engine(prefill=200, slots=4, slices=True, read_step=2048))
    batch = world.ask(prompt=2000, **BATCH)
    world.scheduler.sliced(batch.grant, 400, 2000, 200, 1, world.now)
    world.wait(6)
    world.ask(floor=20, start_within=3)
    world.pause(batch)
    assert batch.demand.resume.read == 400


def test_batch_prompts_are_sliced_one_at_a_time_so_that_a_step_stays_short():
    world = World(engine(prefill=200, slots=4, slices=True, read_step=2048))
    first, second = world.ask(prompt=2000, **BATCH), world.ask(prompt=2000, **BATCH)
    assert second.cause is Code.STALL
    world.write(first, 40, seconds=1)
    assert second.lane == "a"


def test_an_overdue_resume_is_taken_to_be_slow_once_and_then_to_have_missed_the_cache():
    world = World(engine(read_step=100))
    batch, believed = world.write(world.ask(prompt=9000, **BATCH), 5), []
    for _ in range(3):
        person = world.ask()
        world.pause(batch)
        believed.append(batch.demand.resume.read)
        world.finish(person)
        world.wait(0.9)
    assert believed == pytest.approx([9000, 9000, 900], abs=150)


def test_an_unseen_answer_that_cannot_be_resumed_restarts_three_times_at_most():
    world = World(engine())
    batch, restarts = world.ask(restartable=True, priority=LOW), 0
    for _ in range(6):
        world.write(batch, 5)
        person = world.ask()
        if not batch.asked_to_pause:
            break
        world.pause(batch, restarts=True)
        world.finish(person)
        restarts += 1
    assert (restarts, batch.demand.resume.written) == (3, 0)
    assert "cannot be paused" in person.waiter.reasons["a"].message


def test_an_answer_that_resumes_gives_way_before_one_that_would_lose_its_work():
    world = World(engine(slots=2))
    restarts = world.write(world.ask(restartable=True, priority=LOW), 200, seconds=2)
    resumes = world.write(world.ask(**BATCH), 200, seconds=2)
    world.ask()
    assert (bool(resumes.asked_to_pause), bool(restarts.asked_to_pause)) == (True, False)


def test_a_prefill_that_is_on_time_keeps_its_slot_from_an_equal_with_a_target():
    world = World(engine(speeds=flat(10)))
    first = world.ask(prompt=500, start_within=8)
    world.ask(prompt=100, start_within=8)
    assert first.asked_to_pause is None


def test_a_sliced_prefill_resumes_by_the_engines_count_and_not_by_a_low_estimate():
    world = World(engine(prefill=300, slices=True, read_step=2048))
    batch = world.ask(prompt=14_000, **BATCH)
    world.scheduler.sliced(batch.grant, 14_000, 16_000, 320, 1, world.now)
    person = world.ask()
    world.pause(batch)
    world.finish(person)
    assert batch.lease.state.prefill.uncached == 2000 and batch.lease.state.prefill.slice_tokens
