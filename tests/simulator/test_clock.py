"""Virtual time passes at once, only inside its loop, and never ahead of bytes that are on their way."""

import asyncio
import time

import pytest

from gateway.simulator import Curve, clock
from tests.harness import Client

DAY = 86_400


def test_a_day_passes_on_every_clock_and_each_loop_starts_alike():
    async def sleep_for_a_day():
        wall = time.time()
        await asyncio.sleep(DAY)
        return time.monotonic(), asyncio.get_running_loop().time(), time.time() - wall

    first, second = clock.run(sleep_for_a_day()), clock.run(sleep_for_a_day())
    assert first == pytest.approx((clock.START + DAY, clock.START + DAY, DAY), abs=0.001)
    assert first[0] == second[0]


def test_time_is_left_as_it_was_even_after_an_error():
    real, kept = (time.monotonic, time.time), []

    async def fail():
        kept.append(time.time)
        await asyncio.sleep(DAY)
        raise KeyError

    with pytest.raises(KeyError):
        clock.run(fail())
    assert (time.monotonic, time.time) == real
    assert time.time() <= kept[0]() <= time.time()


@pytest.mark.virtual_clock
async def test_a_threads_work_takes_no_time_and_raises_its_errors():
    async with asyncio.timeout(0.001):
        await asyncio.to_thread(time.sleep, 0.01)
        with pytest.raises(ValueError):
            await asyncio.to_thread(int, "one")


@pytest.mark.virtual_clock
async def test_a_reply_over_real_sockets_takes_just_as_long_as_its_engine(engines):
    engine = await engines(curve=Curve({1: 0.5}))
    async with Client(engine.url) as client:
        began = time.monotonic()
        assert (await client.chat("m", "[[tokens=101]]", stream=True)).whole
    assert time.monotonic() - began == pytest.approx(200, abs=0.01)
