"""Memory that is no longer used goes back to the system."""

import gc
import platform

import psutil
import pytest

from gateway.core.fleet.lane import Lane
from gateway.http.memory import return_free_pages
from tests.harness import chat_config, until


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps them")
def test_gaps_between_blocks_that_live_on_are_returned():
    blocks = [b"x" * size for size in [60_000] * 600]
    del blocks[::2]  # 18 MB
    before = psutil.Process().memory_info().rss
    return_free_pages()
    assert before - psutil.Process().memory_info().rss > 10e6


@pytest.mark.virtual_clock
async def test_a_lane_that_has_left_is_freed_without_waiting_for_the_collector(engines, front, request):
    def is_in_memory():
        # Not `isinstance`, which asks any proxy that another test has left, and a dead one raises.
        return any(type(each) is Lane and each.settings.host == "leaves" for each in gc.get_objects())

    gateway = await front(stays := await engines())
    gc.disable()  # a serving gateway can go for hours without a full collection
    request.addfinalizer(gc.enable)
    await gateway.reload(chat_config(stays, {"url": await engines(), "host": "leaves"}))
    assert is_in_memory()
    await gateway.reload(chat_config(stays))
    await until(lambda: not is_in_memory(), timeout=30, every=1)
