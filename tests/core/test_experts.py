"""How many streams a mixture of experts is given, as its speeds come to be known."""

import pytest

from gateway.core.model.sparsity import Sparsity
from gateway.core.model.speed.curve import Sample
from gateway.domain import Code, OwnRoute, Purpose
from gateway.runtime.bottleneck import bottleneck
from tests.core.world import World, flat, lane

GRANITE = {1: 50, 2: 40, 3: 45, 4: 48, 5: 52, 6: 56, 7: 60, 8: 63}  # tokens/s in all, by batch
THRASHES = {batch: 100 / batch**0.7 for batch in range(1, 17)}
PEAKS_AT_3 = {1: 100, 2: 130, 3: 150} | {batch: 150 - 5 * batch for batch in range(4, 17)}
LOSES = {1: 100, 2: 30, 3: 17, 4: 11}  # for each stream


def mixture(speeds=None, slots=8, experts=(32, 8), **fields):
    """The engine reports its experts, and the file says nothing of them."""
    return World(lane(speeds=speeds, slots=slots, experts=experts, **fields))


def batch_for(world, count=20, *route, **fields):
    """How many of so many requests start at once. They all go away again."""
    requests = [world.ask(*route, **fields) for _ in range(count)]
    world.write(requests[0], 1)  # news of the lane has the queue looked at again, now that all are in it
    batch = len(world.running)
    for request in requests:
        if not request.grant:
            world.leave(request)
    world.serve_all()
    return batch


def batches_under_load(world, totals, rounds=12):
    """Only the batches that are admitted get measured."""
    batches = []
    for _ in range(rounds):
        batches.append(batch := batch_for(world))
        world.lanes["a"].profile.add_step(Sample(batch, 0, batch / totals[batch], 64))
    return batches


def limit_of(world, floor=0):
    return bottleneck(world.lanes["a"], floor, 0)


@pytest.mark.parametrize("totals", [GRANITE, {batch: 100 * batch**0.5 for batch in range(1, 9)}])
def test_where_batching_pays_every_slot_comes_to_be_used_even_past_a_dip(totals):
    batches = batches_under_load(world := mixture(), totals)

    assert batches[0] == 2 and batches[-6:] == [8] * 6
    assert limit_of(world) == (8, "slots", "its 8 slots")


@pytest.mark.parametrize("experts", [(32, 8), (128, 8), (256, 8)])
@pytest.mark.parametrize("offloaded", [True, False])
@pytest.mark.parametrize(("totals", "best"), [(THRASHES, 1), (PEAKS_AT_3, 3)])
def test_where_it_defeats_sparsity_the_lane_is_held_at_its_best_batch(totals, best, offloaded, experts):
    world = mixture(slots=16, experts=experts, offloaded=offloaded)

    assert batches_under_load(world, totals)[-3:] == [best] * 3
    assert limit_of(world)[:2] == (best, "measured")
    assert f"{totals[best]:.1f} tok/s in all" in limit_of(world).message


def test_a_lane_that_loses_at_once_is_not_tried_with_large_batches():
    assert max(batches_under_load(mixture(slots=16), THRASHES)) == 4


@pytest.mark.parametrize(("offloaded", "prior"), [(False, 10), (True, 4)])
def test_until_it_is_measured_the_share_of_experts_is_the_limit(offloaded, prior):
    world = mixture(slots=16, experts=(128, 8), offloaded=offloaded)

    assert batch_for(world) == prior
    assert limit_of(world)[:2] == (prior, "prior")


@pytest.mark.parametrize("fields", [{}, {"start_within": 3}, {"purpose": Purpose.CALIBRATION}])
def test_an_admins_max_touched_is_a_cap_however_well_batching_pays(fields):
    world = World(lane(speeds=flat(100), sparsity=Sparsity(32, 8, 0.5)))
    route = OwnRoute(world.lanes["a"].id) if "purpose" in fields else "all"

    assert batch_for(world, 8, route, **fields) == 2
    assert limit_of(world) == (2, "cap", "its `max_touched` of 0.5, since 3 streams would touch 58% of its experts")


@pytest.mark.parametrize("speeds", [None, LOSES])
@pytest.mark.parametrize("fields", [{"start_within": 3}, {"max_tokens": 0}, {"purpose": Purpose.CALIBRATION}])
def test_people_embeddings_and_calibration_are_not_held_back_for_throughput(speeds, fields):
    world = mixture(speeds, slots=4)
    route = OwnRoute(world.lanes["a"].id) if "purpose" in fields else "all"

    assert batch_for(world, 4, route, **fields) == 4


@pytest.mark.parametrize(
    ("fields", "held"), [({}, False), ({"offloaded": True}, True), ({"speeds": LOSES, "slots": 4}, True)]
)
def test_nothing_waits_for_a_measurement_that_whole_replies_cannot_give(fields, held):
    world = mixture(experts=(8, 4), **fields)
    world.hide(world.ask())

    assert world.ask().cause is (Code.SPARSITY if held else None)


def test_a_model_that_uses_all_its_experts_has_no_sparsity_to_lose():
    assert batch_for(mixture(experts=(4, 4))) == 8


@pytest.mark.parametrize(("floor", "limit"), [(60, (2, "floor")), (90, (1, "floor")), (10, (4, "slots"))])
def test_a_floor_is_named_where_it_is_the_tightest_limit(floor, limit):
    world = mixture({1: 100, 2: 70, 3: 58, 4: 50}, slots=4)

    assert limit_of(world, floor)[:2] == limit
    assert batch_for(world, floor=floor) == limit[0]
