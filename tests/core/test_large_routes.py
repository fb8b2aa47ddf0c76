"""A route of many lanes looks at only some of them for each request, and must lose nothing by it."""

from gateway.core.policy.tuning import LARGE_ROUTE
from tests.core.world import World, flat, lane, text

LANES = LARGE_ROUTE + 9


def large():
    return World(*(lane(f"n{number}", flat(100), prefill=1000) for number in range(LANES)))


def test_every_lane_is_used_long_before_any_is_full():
    world = large()
    assert {world.ask().lane for _ in range(2 * LANES)} == set(world.lanes)


def test_a_conversation_returns_to_its_lane():
    world, messages, served = large(), ["river stone " * 500], []
    for turn in range(8):
        request = world.ask(prompt=text(*messages))
        served.append(request.lane)
        world.finish(request)
        world.finish(world.ask())
        messages += [f"Answer {turn}", f"Question {turn}"]
    assert served == [served[0]] * 8
