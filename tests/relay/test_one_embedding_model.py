"""Two models' vectors cannot be compared, so a route's embeddings all come from one."""

import pytest

from tests.harness import chat_config

pytestmark = pytest.mark.virtual_clock


async def embed(gateway):
    return await gateway.post("/v1/embeddings", {"model": "chat", "input": "a lease"})


@pytest.mark.parametrize("place", ["lanes", "fallback"])
@pytest.mark.parametrize(("model", "status"), [("m", 200), ("other", 502)])
async def test_only_a_lane_with_the_same_model_stands_in(engines, front, place, model, status):
    first, second = await engines(), await engines(model=model)
    gateway = await (front(first, second) if place == "lanes" else front(first, fallback=[second]))
    await first.kill()
    assert (await embed(gateway)).status == status


async def test_a_lane_that_turns_out_not_to_embed_does_not_set_the_model(engines, front):
    gateway = await front(await engines(abilities=frozenset()), await engines(model="embedder"))
    assert (await embed(gateway)).lane == "b"


async def test_no_lane_stands_in_for_one_that_has_never_told_its_model(engines, configure):
    first, second = await engines(), await engines(model="other")
    await first.kill()
    gateway = await configure(chat_config(first, second), up=False)
    assert (await embed(gateway)).code == "no_lane_available"
