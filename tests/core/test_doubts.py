"""Start targets, where a prediction is only a guess or an upper bound."""

import pytest

from gateway.domain import PauseCause
from tests.core.test_pausing import BATCH, engine
from tests.core.world import World


@pytest.mark.parametrize("slots", [1, 2])
def test_a_start_is_not_given_up_for_a_last_step_that_may_end_at_once(slots):
    world = World(engine(slots=slots, read_step=2048, keeps_prompts=False))
    batch = world.ask(prompt=3000, **BATCH)
    world.wait(0.9)
    person = world.ask(start_within=1, refuse_late=True)
    assert (person.error, batch.asked_to_pause) == (None, PauseCause.PRIORITY)
    world.pause(batch)
    assert person.lane == "a"


@pytest.mark.parametrize(("prefill", "error"), [(None, None), (400, (429, "start_unreachable"))])
def test_nobody_is_refused_for_a_prefill_speed_that_is_a_guess(prefill, error):
    world = World(engine(prefill=prefill))
    assert world.ask(prompt=1000, start_within=1, refuse_late=True).error == error


@pytest.mark.parametrize("sound", [(100, 0.1), (1000, 1), None], ids=["its own size", "a longer one", "no other"])
def test_nor_for_a_slow_prefill_that_another_contradicts(sound):
    world = World(only := engine(prefill=None))
    if sound:
        only.profile.add_prefill(*sound)
    only.profile.add_prefill(100, 2)
    error = None if sound else (429, "start_unreachable")
    assert world.ask(prompt=100, start_within=1, refuse_late=True).error == error


def test_but_slow_prefills_that_agree_outweigh_an_old_quick_one():
    world = World(only := engine(prefill=None))
    only.profile.add_prefill(20000, 20)
    for _ in range(2):
        only.profile.add_prefill(1000, 10)
    assert world.ask(prompt=1000, start_within=2, refuse_late=True).error == (429, "start_unreachable")


@pytest.mark.parametrize(("timed", "cause"), [(1000, PauseCause.PRIORITY), (3000, None)])
def test_a_target_is_not_staked_on_a_guess_at_the_prefill_ahead(timed, cause):
    world = World(only := engine(slots=2, prefill=None, keeps_prompts=False))
    only.profile.add_prefill(timed, timed / 1000)
    batch = world.ask(prompt=3000, **BATCH)
    world.wait(1.6)
    world.ask(start_within=2.5)
    assert batch.asked_to_pause == cause
