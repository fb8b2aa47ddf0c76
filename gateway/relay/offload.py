"""Keeps one request's work from holding up the loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

LARGE = 2**18  # bytes; less takes a few milliseconds, and a thread would cost more than it saves


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    """Runs `work`, whose time grows with a client's or a lane's `size` bytes, in a thread if they are many."""
    return await asyncio.to_thread(work) if size > LARGE else work()


def next_stage() -> Awaitable[None]:
    """Lets whatever else is ready run first.

    Requests that came together then go through each stage together, while its code is still in the processor's cache.
    That saves about a tenth of their CPU, and tokens are relayed between the stages of a burst.
    """
    return asyncio.sleep(0)
