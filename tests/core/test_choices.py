"""A request for several choices is a batch, even on an idle lane."""

import pytest

from gateway.core.fleet.lane import Sparsity
from gateway.domain import Code
from gateway.simulator import Curve
from tests.core.world import World, lane


def test_choices_that_would_touch_too_many_experts_are_refused():
    world = World(lane(sparsity=Sparsity(32, 8, 0.5)))
    assert world.ask(choices=8).error == (400, "invalid_request")
    assert world.ask(choices=2).lane == "a"


def test_choices_that_would_be_under_their_floor_are_refused():
    world = World(lane(speeds={1: 100, 2: 80, 4: 40}))
    assert world.ask(choices=4, floor=60, own_floor=True).error == (400, "floor_unreachable")
    assert world.ask(choices=2, floor=60, own_floor=True).lane == "a"


def test_a_batch_that_was_never_measured_waits_for_a_probe():
    world = World(lane(speeds={1: 100}, probeable=True))
    assert world.ask(choices=4, floor=60, own_floor=True).cause is Code.UNMEASURED


@pytest.mark.parametrize(("speeds", "code"), [({1: 400}, None), ({1: 400, 4: 100}, "floor_unreachable")])
async def test_the_probe_settles_it(engines, front, speeds, code):
    gateway = await front(await engines(curve=Curve(speeds)))
    assert (await gateway.chat("chat@180", n=4)).code == code


async def test_llama_cpps_usage_for_one_choice_teaches_nothing_wrong(engines, front):
    gateway = await front(await engines(curve=Curve({1: 200})))
    reply = await gateway.chat("chat", n=4, max_tokens=24, stream=True)
    assert (await gateway.record(reply))["completion_tokens"] == 96
    async with gateway.running("chat", max_tokens=500) as reply:
        await gateway.until_status(lambda now: now["lanes"][0]["speed"]["decode"])
        assert (await gateway.lanes())["a"]["speed"]["decode"] > 100
