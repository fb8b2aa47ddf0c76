"""Work whose time grows with a client's or a lane's bytes."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

LARGE = 2**20  # bytes; less takes a few milliseconds, and a thread would cost more than it saves


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if size > LARGE else work()
