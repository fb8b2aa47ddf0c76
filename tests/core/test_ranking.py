"""Among the lanes that pass the rules, the earliest predicted finish wins."""

import pytest

from gateway.domain import Code
from tests.core.world import World, flat, lane, text

DOCUMENT = "the quick brown fox jumps over the lazy dog " * 400  # about 4,000 tokens


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "chosen"), [(20, None, "writer"), (20_000, None, "reader"), (500, 1, "reader")]
)
def test_long_prompts_go_to_the_fast_reader_and_long_replies_to_the_fast_writer(prompt, max_tokens, chosen):
    world = World(lane("reader", {1: 40}, 4000), lane("writer", {1: 100}, 400))
    assert world.ask(prompt=prompt, max_tokens=max_tokens).lane == chosen


def test_prefill_that_is_already_admitted_counts():
    world = World(lane("a", flat(100), 1000), lane("b", flat(80), 1000))
    reading = world.ask("a", prompt=10_000)
    assert world.ask().lane == "b"
    world.write(reading, 1)
    assert world.ask().lane == "a"


@pytest.mark.parametrize("speeds", [None, {1: 100, 2: 70, 3: 50}], ids=["unknown", "measured"])
def test_equal_lanes_share_the_load(speeds):
    world = World(lane("a", speeds), lane("b", speeds))
    assert sorted(world.ask().lane for _ in range(4)) == ["a", "a", "b", "b"]


def test_an_idle_lane_that_is_unmeasured_gets_its_turn():
    assert World(lane("known", {1: 500}), lane("new")).ask().lane == "new"


def test_a_rule_is_never_outweighed():
    world = World(lane("reader", {1: 39}, 1e6), lane("writer", {1: 41}, 10))
    assert world.ask(prompt=20_000, floor=40).lane == "writer"


def test_the_fallback_serves_when_the_lanes_are_unable_and_never_because_they_are_busy():
    world = World(main := lane("main", {1: 50}, slots=1), fallback=[lane("spare", flat(500))])
    assert world.ask(floor=100).lane == "spare"
    assert [world.ask().lane for _ in range(2)] == ["main", None]
    world.hear(drained=frozenset({main.name}))
    assert world.ask().lane == "spare"


def test_a_routes_floor_that_nothing_reaches_is_served_on_the_fastest_lane():
    world = World(lane("slow", {1: 10}), lane("fastest", {1: 30}, slots=1))
    assert [world.ask(floor=40).lane for _ in range(2)] == ["fastest", None]
    assert world.ask(floor=40, own_floor=True).error == (400, "floor_unreachable")


@pytest.fixture
def cached():
    """Lane `b` is the slower, and has just read DOCUMENT."""
    world = World(lane("a", flat(100), 1000), lane("b", flat(90), 1000, slots=2))
    world.finish(world.ask("b", text(DOCUMENT, "Summarise it.")))
    return world


def test_a_conversation_returns_to_the_lane_that_has_it(cached):
    assert cached.ask(prompt=text("Another " + DOCUMENT)).lane == "a"
    turn = cached.ask(prompt=text(DOCUMENT, "Summarise it.", "A fox jumps.", "Why?"))
    assert turn.lane == "b"
    assert turn.lease.state.prefill.uncached < turn.lease.prompt_tokens / 20


def test_a_new_question_about_the_same_document_does_too(cached):
    assert cached.ask(prompt=text(DOCUMENT + "Who jumps?")).lane == "b"


def fill_shared_cache(world, max_tokens):
    world.lanes["b"].cache.engine = world.lanes["b"].server.engine._replace(keeps_prompts=True)
    return [world.write(world.ask("b", max_tokens=max_tokens), 1) for _ in range(2)]


def test_a_busy_cached_lane_is_waited_for(cached):
    running = fill_shared_cache(cached, max_tokens=20)
    turn = cached.ask(prompt=text(DOCUMENT, "Why?"))
    assert turn.waiter.reasons["a"].code is Code.CACHE
    assert cached.ask().lane == "a"
    cached.finish(running[0])
    assert turn.lane == "b"


def test_but_for_no_longer_than_the_prefill_that_it_saves(cached):
    fill_shared_cache(cached, max_tokens=20)
    turn = cached.ask(prompt=text(DOCUMENT, "Why?"))
    cached.wait(cached.lanes["a"].prompt_tokens(turn.demand) / 1000)
    assert turn.lane == "a"


@pytest.mark.parametrize("words", range(1, 5))
def test_that_wait_ends_on_a_clock_that_stops_at_each_wake(cached, words):
    fill_shared_cache(cached, max_tokens=20)
    turn = cached.ask(prompt=text(DOCUMENT, "Why? " * words))
    while turn.lane is None:
        assert cached.scheduler.next_wake > cached.now
        cached.wake()
    assert turn.lane == "a"


def test_and_not_at_all_when_it_will_be_busy_for_longer(cached):
    fill_shared_cache(cached, max_tokens=1000)
    assert cached.ask(prompt=text(DOCUMENT, "Why?")).lane == "a"
