"""A wait ends in a lease, a refusal or a departure, and leaves nothing behind."""

import asyncio

import pytest

from gateway.domain import Code, Refusal
from tests.runtime.replica import Replica, config_of


@pytest.fixture
async def full(engines):
    """A scheduler whose only slot is taken by `full.stream`, and whose queue holds two."""
    config = config_of(a={"url": await engines(slots=1)})
    config = config.model_copy(update={"limits": config.limits.model_copy(update={"max_queue": 2})})
    async with Replica.open(config) as replica:
        replica.stream = await replica.ask()
        yield replica
        assert not replica.waiters
        assert not any(replica.wants())


@pytest.mark.parametrize("max_wait", [0, 0.05])
async def test_a_wait_that_runs_out_says_what_it_waited_for(full, max_wait):
    with pytest.raises(Refusal, match="a: 1 of 1 slots are taken") as refusal:
        await full.ask(max_wait=max_wait)
    assert (refusal.value.status, refusal.value.code) == (429, "queue_timeout")


async def test_a_full_queue_refuses_the_newcomer_and_keeps_the_others(full):
    first, second = await full.waits(Code.SLOTS), await full.waits(Code.HELD)
    with pytest.raises(Refusal) as refusal:
        await full.ask()
    assert (refusal.value.status, refusal.value.code) == (429, "queue_full")
    full.release(full.stream)
    full.release(await first)
    await second


@pytest.mark.parametrize("leaves", ["just before", "just after"])
async def test_a_client_that_leaves_as_its_turn_comes_passes_the_slot_on(full, leaves):
    leaving, behind = await full.waits(Code.SLOTS), await full.waits(Code.HELD)
    if leaves == "just before":
        leaving.cancel()
    full.release(full.stream)
    leaving.cancel()
    admission = await asyncio.wait_for(behind, 10)
    assert leaving.cancelled()
    assert full.lane().leases == [admission.lease]
