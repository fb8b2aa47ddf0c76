"""Alarms share the loop's timers, and each still behaves as a timer of its own."""

import asyncio
import time

import pytest

from gateway.engines import alarm
from gateway.engines.alarm import GRAIN, Alarm

pytestmark = pytest.mark.virtual_clock


async def test_each_rings_once_and_at_most_a_grain_late():
    start, late = time.monotonic(), []
    for due in (start + 1 + n * GRAIN / 7 for n in range(30)):
        Alarm(due, lambda due=due: late.append(time.monotonic() - due))
    await asyncio.sleep(5)
    assert len(late) == 30
    assert -1e-6 < min(late) <= max(late) < GRAIN + 0.001


async def test_cancelling_one_leaves_the_others_of_its_time():
    due, rung = time.monotonic() + 1, []
    first, _ = Alarm(due, lambda: rung.append(1)), Alarm(due, lambda: rung.append(2))
    first.cancel()
    first.cancel()
    await asyncio.sleep(2)
    assert rung == [2]


async def test_one_may_cancel_another_that_is_due_with_it():
    due, rung = time.monotonic() + 1, []
    Alarm(due, lambda: second.cancel())
    second = Alarm(due, lambda: rung.append(2))
    await asyncio.sleep(2)
    assert rung == []


async def test_one_that_fails_silences_no_other():
    due, rung, errors = time.monotonic() + 1, [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    Alarm(due, lambda: 1 / 0)
    Alarm(due, lambda: rung.append(2))
    await asyncio.sleep(2)
    assert (rung, errors) == ([2], [ZeroDivisionError])


async def test_a_time_whose_alarms_were_all_cancelled_leaves_nothing_and_can_be_used_again():
    due, rung, before = time.monotonic() + 1, [], set(alarm._ticks)
    old = Alarm(due, lambda: rung.append(1))
    old.cancel()
    assert set(alarm._ticks) == before
    Alarm(due, lambda: rung.append(2))
    old.cancel()
    await asyncio.sleep(2)
    assert (rung, set(alarm._ticks)) == ([2], before)


async def test_the_longest_timeout_that_a_config_allows_can_be_set():
    never = Alarm(1e308, pytest.fail)
    never.cancel()
    assert never.when > time.monotonic() + 10**9
