"""Memory that is free in the middle of the heap goes back to the system."""

import platform

import psutil
import pytest

from gateway.http.memory import return_free_pages


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps them")
def test_gaps_between_blocks_that_live_on_are_returned():
    blocks = [b"x" * size for size in [60_000] * 600]
    del blocks[::2]  # 18 MB
    before = psutil.Process().memory_info().rss
    return_free_pages()
    assert before - psutil.Process().memory_info().rss > 10e6
