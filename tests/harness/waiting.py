"""Waiting for conditions."""

import asyncio
import inspect
import time


async def until(condition, *, timeout=30.0, every=0.02, describe=None):
    """Poll a plain or async function until its result is true, and return that. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            what = describe() if describe else inspect.getsource(condition).strip()
            raise AssertionError(f"still not so after {timeout} s: {what}")
        await asyncio.sleep(every)


async def leave(task):
    """Disconnect the client whose request this task is still making."""
    assert not task.done(), task.result()
    task.cancel()
    await asyncio.wait([task])
