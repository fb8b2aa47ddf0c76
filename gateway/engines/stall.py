"""Tells a server that did not answer from a gateway that was not running to hear it."""

import asyncio


class StallWatch:
    """Watches one wait of `timeout` seconds, by how late a timer at its middle fires.

    If that timer is on time, the server has had half of the wait. If it is late, the process was stopped or its loop
    was blocked, and the timeout says nothing about the server.
    """

    def __init__(self, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._allowed = timeout / 4
        self._middle = self._loop.time() + timeout / 2
        self._timer = self._loop.call_at(self._middle, self._fire)
        self._fired_at: float | None = None

    @property
    def stalled(self) -> bool:
        return (self._fired_at or self._loop.time()) - self._middle > self._allowed

    def stop(self) -> None:
        self._timer.cancel()

    def _fire(self) -> None:
        self._fired_at = self._loop.time()
