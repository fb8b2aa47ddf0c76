"""Followers wait for their leader, and conversations of low priority take turns at a full cache."""

import pytest

from gateway.core.policy import tuning
from gateway.domain import Code, Priority
from tests.core.test_cache import LLAMA, VLLM, cached_share, document, fleet, serve
from tests.core.world import text

BATCH = {"priority": Priority.LOW, "pausable": True, "max_tokens": 50}


def question(world, name, number, tokens=4000, **fields):
    return world.ask(prompt=text(f"{document(name, tokens)} Question {number}?"), **BATCH | fields)


def test_followers_take_the_slot_in_turn_beside_a_free_lane():
    world = fleet(lanes="ab")
    leader, *followers = (question(world, 1, number) for number in range(4))
    assert [each.cause for each in followers] == [Code.CACHE] * 3
    assert world.serve_all() == [leader, *followers]
    assert all(each.lane == leader.lane and cached_share(each) > 0.98 for each in followers)


def test_where_blocks_are_shared_they_all_start_at_the_leaders_first_token():
    world = fleet(VLLM)
    leader, *followers = (question(world, 1, number) for number in range(4))
    assert not any(each.lane for each in followers)
    world.write(leader, 1)
    assert all(cached_share(each) > 0.98 for each in followers)


def test_a_long_line_of_followers_hides_no_other_document():
    world = fleet()
    requests = [question(world, name, number) for name in range(3) for number in range(3 * tuning.FRONT)]
    for number in range(2):
        world.write(world.running[number], 1)
    assert world.running == requests[:: 3 * tuning.FRONT]


def test_on_one_slot_a_follower_goes_before_the_document_that_would_evict_its_prefix():
    world = fleet({"caches": True}, slots=1)
    first, other, second = question(world, 1, 0), question(world, 2, 0), question(world, 1, 1)
    assert world.serve_all() == [first, second, other]


def test_long_answers_to_a_short_prefix_decode_together():
    world = fleet()
    requests = [question(world, 1, number, tokens=600, max_tokens=1000) for number in range(3)]
    assert world.running == requests


def test_nobody_follows_on_an_engine_that_is_not_known_to_cache():
    world = fleet({})
    assert all(question(world, 1, number).lane for number in range(2))


def test_nobody_follows_another_cache_group():
    world = fleet()
    assert all(question(world, 1, 0, cache_group=group).lane for group in ("buyer", "seller"))


def test_a_person_gives_up_on_a_leader_in_time_to_meet_the_target():
    world, person = fleet(), {"priority": Priority.NORMAL, "start_within": 8}
    world.write(question(world, 1, 0, **person), 1)
    follower = question(world, 1, 1, **person)
    assert follower.cause is Code.CACHE
    while not follower.lane:
        world.wake()
    assert follower.grant.predicted_first_at < follower.demand.arrived + 8


def test_batch_work_gives_up_on_a_leader_before_its_max_wait():
    world = fleet()
    world.write(question(world, 1, 0), 1)
    follower = question(world, 1, 1, max_wait=8, deadline=world.now + 8)
    while not (follower.lane or follower.refusal):
        world.wake()
    assert follower.lane == "a"


def test_a_paused_request_whose_prompt_was_taken_follows_the_one_that_took_it():
    world = fleet(slots=2)
    world.write(world.ask(), 5)
    paused, person = world.write(question(world, 1, 0), 5), question(world, 1, 1, priority=Priority.HIGH)
    world.pause(paused)
    world.write(person, 1)
    world.finish(world.running[0])
    assert (cached_share(person) > 0.98, paused.cause) == (True, Code.CACHE)


class Sessions:
    """Three conversations, on a lane whose cache has room for two."""

    def __init__(self, **fields):
        self.world, self._turns, self._fields = fleet(LLAMA), dict.fromkeys(range(3), 0), BATCH | fields
        for depth in (9000, 11000) * 3:
            self.world.lanes["a"].cache.learned.note(depth, hit=depth < 10000)
        for name in (2, 0, 1, 0, 1):
            self.world.finish(self.turn(name))

    def turn(self, name):
        self._turns[name] += 1
        return self.world.ask(prompt=text(document(name), *["Go on."] * self._turns[name]), **self._fields)

    def keep_busy(self, until):
        """Returns the turns that the two have had."""
        turns = [self.turn(0)]
        while not until():
            turns.append(self.turn(len(turns) % 2))
            for request in [each for each in self.world.running if not each.grant.progress.events]:
                self.world.write(request, 1)
            self.world.wait(5)
            if turns[-2] in self.world.running:
                self.world.finish(turns[-2])
        return turns


@pytest.mark.parametrize(("max_wait", "waited"), [(900, tuning.SPELL), (60, 45)])
def test_a_conversation_waits_for_a_place_in_the_cache_and_never_starves(max_wait, waited):
    sessions = Sessions(max_wait=max_wait)
    outside = sessions.turn(2)
    turns = sessions.keep_busy(until=lambda: outside.lane)
    assert outside.lease.admitted_at - outside.demand.arrived == pytest.approx(waited, abs=6)
    assert all(cached_share(each) > 0.98 for each in turns[:-1])


def test_it_does_not_wait_beside_idle_hardware_for_long():
    sessions = Sessions()
    outside = sessions.turn(2)
    assert outside.cause is Code.CACHE
    sessions.world.wait(tuning.LONGEST_IDLE)
    assert outside.lane == "a"


@pytest.mark.parametrize("terms", [{"priority": Priority.NORMAL}, {"start_within": 30}], ids=str)
def test_a_person_never_waits_for_a_place(terms):
    assert Sessions(**terms).turn(2).lane == "a"


def test_a_lane_that_rereads_before_a_fork_is_taken_not_to_rewind():
    world = fleet()
    first = serve(world, text(document(1) + " Why?"))
    serve(world, text(document(1) + " Who?"), cached=first.lease.prompt_tokens - 516)
    assert world.lanes["a"].cache.rewind < 0.97


def test_each_follower_gives_up_in_its_own_time():
    world = fleet()
    world.write(question(world, 1, 0), 1)
    question(world, 1, 1, max_wait=900, deadline=world.now + 900)
    hasty = question(world, 1, 2, max_wait=8, deadline=world.now + 8)
    while not (hasty.lane or hasty.refusal):
        world.wake()
    assert hasty.lane == "a"


def test_a_person_with_a_target_follows_no_leader_that_may_run_long():
    world, person = fleet(), {"priority": Priority.NORMAL, "start_within": 15, "max_tokens": None}
    world.write(question(world, 1, 0, **person), 1)
    assert question(world, 1, 1, **person).lane == "a"


def test_a_follower_asks_for_no_checkpoint_that_would_cut_its_leaders_cache():
    world = fleet()
    world.lanes["a"].cache.rewind = 0.8
    serve(world, text(document(1), document(2)))
    leader = world.ask(prompt=text(document(1), document(2), "And?"), **BATCH)
    assert world.ask(prompt=text(document(1), document(3)), **BATCH).cause is Code.CACHE
    assert leader.grant.reuse.fork == 0


def test_a_waiter_that_has_had_a_place_cleared_takes_it_though_a_leader_appears():
    world = fleet(lanes="ab", slots=1)
    batch = world.write(world.ask("a", **BATCH), 5)
    other = world.write(world.ask("b"), 5000)
    person = question(world, 1, 1, priority=Priority.NORMAL)
    world.ask("b", text(document(1)), priority=Priority.HIGH, max_tokens=1, own_floor=True)
    world.finish(other)
    world.write(world.running[-1], 1)
    world.pause(batch)
    assert person.lane
