"""Speeds. A busy machine only makes things slower, so times are bounded from below."""

import asyncio
from itertools import pairwise

import pytest

from gateway.simulator import Curve, Device
from gateway.simulator.batch import Batch, Job
from gateway.simulator.settings import Settings
from gateway.simulator.text import count_tokens
from tests.harness import Client


def test_step_time_is_linear_between_and_beyond_the_points():
    curve = Curve({1: 100, 3: 50}, context_cost=1e-6)
    assert [curve.step_seconds(batch) for batch in (0, 1, 2, 3, 5)] == pytest.approx([0, 0.01, 0.015, 0.02, 0.03])
    assert curve.step_seconds(1, context_tokens=5000) == pytest.approx(0.015)


@pytest.mark.parametrize("decode", [{}, {1: 0}, {0: 10}])
def test_a_curve_must_be_positive(decode):
    with pytest.raises(ValueError, match="positive"):
        Curve(decode)


async def test_requests_beyond_the_slots_wait_inside_the_engine(engines):
    engine = await engines(slots=1, curve=Curve({1: 100}))
    async with Client(engine.url) as client:
        await asyncio.gather(client.chat("m", max_tokens=30), client.chat("m", max_tokens=30))
    first, second = sorted(request.token_times for request in engine.requests)
    assert first[-1] <= second[0]
    assert engine.peak == 2


async def test_engines_on_one_device_take_turns(engines):
    device = Device()
    busy, other = [await engines(curve=Curve({1: 200}), device=device) for _ in range(2)]
    async with Client(busy.url) as background, Client(other.url) as client, background.stream("m", max_tokens=9000):
        await client.chat("m", max_tokens=60)
    assert other.requests[0].speed < 115


async def test_a_long_prompt_stalls_a_running_stream_unless_it_is_cached(engines):
    engine = await engines(curve=Curve({1: 200}, prefill=2000), prefill_chunk=2048)
    async with Client(engine.url) as client, client.stream("m", max_tokens=9000):
        cold, warm = [await client.chat("m", "stone " * 600, max_tokens=2) for _ in range(2)]
    assert max(later - earlier for earlier, later in pairwise(engine.requests[0].token_times)) > 0.2
    assert cold.json["timings"]["prompt_n"] > 600
    assert warm.json["timings"]["prompt_n"] == 1


async def test_an_exhausted_pool_fails_every_running_request(engines):
    engine = await engines(context=1000, pool=1000)
    async with Client(engine.url) as client:
        replies = await asyncio.gather(*(client.chat("m", "stone " * 400, max_tokens=500, stream=True) for _ in "ab"))
    assert [reply.error["message"] for reply in replies] == ["Context size has been exceeded."] * 2


@pytest.mark.virtual_clock
async def test_what_was_read_of_a_prompt_stays_cached_and_takes_one_place():
    batch = Batch(Settings(curve=Curve({1: 100}, prefill=1000), prefill_chunk=100, slots=2))
    other, prompt = "other " * 50, "word " * 1000

    async def send(text, seconds):
        with batch.hold(job := Job(text, count_tokens(text), length=0), ""):
            await asyncio.sleep(seconds)
        await asyncio.sleep(1)  # for the step that it left in
        return job

    await send(other, 1)
    left = [await send(prompt, 0.25) for _ in range(3)]
    assert [job.cached for job in left] == pytest.approx([0, 200, 400], abs=5)
    assert (await send(other, 1)).cached > 0
