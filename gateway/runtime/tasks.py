"""Background tasks, which outlive whoever starts them but not the gateway."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger("pacelane")


class Tasks:
    """Unlike a TaskGroup, one that fails is logged and stops no other."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[None], None] = {}
        self._closing = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._ended)
        if self._closing:
            task.cancel()
        return task

    async def close(self) -> None:
        self._closing = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
