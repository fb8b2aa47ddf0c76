"""A conversation is sized by its earlier turn, and settles where it has room."""

from gateway.core.prompts import Tokenizer
from gateway.domain import Code
from tests.core.world import World, flat, lane, text

PROSE = "the quick brown fox jumps over the lazy dog " * 400  # about 4,000 tokens


def test_only_the_new_part_of_a_conversation_is_guessed():
    tokenizer, first = Tokenizer(), text(PROSE)
    counted = round(tokenizer.estimate(first) * 0.8)
    tokenizer.learn(first, counted)
    for _ in range(10):  # other text pulls the lane's rates away
        tokenizer.learn(text("Other " + PROSE), round(counted * 1.3))
    assert counted < tokenizer.estimate(text(PROSE, "Yes.", "And then?")) < counted + 30


def two_lanes_with_a_conversation_on_the_faster():
    world = World(lane("fast", flat(100), 1100, context_pool=8000), lane("slow", flat(100), 1000, 1, context_pool=8000))
    for turns in (1, 2):
        world.finish(world.ask("fast", text(PROSE, *["Go on."] * turns)))
    return world


def test_a_new_conversation_avoids_a_lane_that_another_will_come_back_to():
    assert two_lanes_with_a_conversation_on_the_faster().ask(prompt=text("New " + PROSE)).lane == "slow"


def test_it_waits_a_little_for_the_lane_with_room():
    world = two_lanes_with_a_conversation_on_the_faster()
    brief = world.write(world.ask("slow", max_tokens=20), 10)
    new = world.ask(prompt=text("New " + PROSE))
    assert new.cause is Code.SLOTS
    world.finish(brief)
    assert new.lane == "slow"


def test_a_conversation_that_has_fallen_silent_crowds_nothing():
    world = two_lanes_with_a_conversation_on_the_faster()
    world.wait(61)
    assert world.ask(prompt=text("New " + PROSE)).lane == "fast"


def test_a_conversation_stays_with_its_cache():
    world = two_lanes_with_a_conversation_on_the_faster()
    assert world.ask(prompt=text(PROSE, *["Go on."] * 3)).lane == "fast"
