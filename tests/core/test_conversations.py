"""A conversation is sized by its earlier turn, settles where it has room, and stays with its cache."""

import pytest

from gateway.core.model.tokens import Tokenizer, measure
from tests.core.world import World, flat, lane, text

PROSE = "the quick brown fox jumps over the lazy dog " * 400  # about 4,000 tokens


def test_only_the_new_part_of_a_conversation_is_guessed():
    tokenizer, first = Tokenizer(), text(PROSE)
    counted = round(tokenizer.estimate(first) * 0.8)
    tokenizer.learn(first, counted)
    for _ in range(10):  # other text pulls the lane's rates away
        tokenizer.learn(text("Other " + PROSE), round(counted * 1.3))
    assert counted < tokenizer.estimate(text(PROSE, "Yes.", "And then?")) < counted + 30


def test_a_turn_that_drops_its_images_is_not_sized_by_the_turn_that_had_them():
    tokenizer, with_images = Tokenizer(), measure([PROSE[:3000]], 1, 3, b"secret")
    tokenizer.learn(with_images, tokenizer.estimate(with_images))
    without = text(PROSE[:3000], "Yes.", "And then?")
    assert tokenizer.estimate(without) == Tokenizer().estimate(without)


def two_lanes_with_a_conversation_on_the_faster():
    world = World(lane("fast", flat(100), 1100, context_pool=8000), lane("slow", flat(100), 1000, 1, context_pool=8000))
    for turns in (1, 2):
        world.finish(world.ask("fast", text(PROSE, *["Go on."] * turns)))
    return world


def test_a_new_conversation_avoids_a_lane_that_another_will_come_back_to():
    assert two_lanes_with_a_conversation_on_the_faster().ask(prompt=text("New " + PROSE)).lane == "slow"


def test_a_conversation_that_has_fallen_silent_crowds_nothing():
    world = two_lanes_with_a_conversation_on_the_faster()
    world.wait(61)
    assert world.ask(prompt=text("New " + PROSE)).lane == "fast"


@pytest.mark.parametrize(("document_alone_first", "counted"), [(False, 0), (True, 1)])
def test_questions_on_one_document_are_not_a_conversation_each(document_alone_first, counted):
    world = World(lane("a", flat(100), 1000, context_pool=8000))
    if document_alone_first:
        world.finish(world.ask("a", text(PROSE)))
    for number in range(30):
        world.finish(question := world.ask("a", text(PROSE, f"Question {number:02}?")))
    crowd = sum(entry.prompt.tokens for entry in world.lanes["a"].cache.conversations(world.now))
    assert crowd == pytest.approx(counted * question.lease.prompt_tokens, rel=0.05)


def test_a_conversation_stays_with_its_cache():
    world = two_lanes_with_a_conversation_on_the_faster()
    assert world.ask(prompt=text(PROSE, *["Go on."] * 3)).lane == "fast"


@pytest.mark.parametrize("max_wait", [0, 2])
def test_a_cache_is_waited_for_no_longer_than_half_of_max_wait(max_wait):
    world = World(lane("a", flat(100), 200), lane("b", flat(100), 200, 1))
    world.lanes["b"].cache.engine = world.lanes["b"].server.engine._replace(keeps_prompts=True)
    world.finish(world.ask("b", text(PROSE)))
    world.write(world.ask("b", max_tokens=30), 10)
    turn = world.ask(prompt=text(PROSE, "Go on."), max_wait=max_wait, deadline=world.now + max_wait)
    assert (turn.lane is None) == (max_wait > 0)
    world.wait(max_wait / 2 + 0.1)
    assert turn.lane == "a"
