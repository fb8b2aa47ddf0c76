"""Tells a server that did not answer from a gateway that was not running to hear it."""

import time

from gateway.engines.alarm import Alarm


class StallWatch:
    """Watches one wait of `timeout` seconds, by how late a timer at its middle fires.

    If that timer is on time, the server has had half of the wait. If it is late, the process was stopped or its loop
    was blocked, and the timeout says nothing about the server.
    """

    def __init__(self, timeout: float) -> None:
        self._allowed = timeout / 4
        self._alarm = Alarm(time.monotonic() + timeout / 2, self._fire)
        self._fired_at: float | None = None

    @property
    def stalled(self) -> bool:
        return (self._fired_at or time.monotonic()) - self._alarm.when > self._allowed

    def stop(self) -> None:
        self._alarm.cancel()

    def _fire(self) -> None:
        self._fired_at = time.monotonic()
