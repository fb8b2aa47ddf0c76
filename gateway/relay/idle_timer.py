"""A timer for silence."""

import asyncio
import time
from collections.abc import Callable

LATE = 0.1  # seconds by which a timer must be late to show that this process has stalled
FIRST_LOOK = 1  # seconds; so soon that `change` seldom has to set the timer again


class IdleTimer:
    """Rings whenever `seconds` pass after `since`. Moving `since` on is cheap enough for every token."""

    def __init__(self, seconds: float, ring: Callable[[], object]) -> None:
        self.since = time.monotonic()
        self.seconds = seconds
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._look_at(self.since + min(seconds, FIRST_LOOK))

    def change(self, seconds: float) -> None:
        self.seconds = seconds
        if self.since + seconds < self._next_look:
            self._timer.cancel()
            self._look_at(self.since + seconds)

    def stop(self) -> None:
        self._timer.cancel()
        self._ring = bool  # or its owner, and the request's body, would wait for the cycle collector

    def _check(self) -> None:
        now = time.monotonic()
        if now > self._next_look + LATE:  # what came during the stall has not been read yet
            self._look_at(now + LATE)
            return
        if now >= self.since + self.seconds - 0.001:
            self.since = now
            self._ring()
        self._look_at(self.since + self.seconds)

    def _look_at(self, when: float) -> None:
        self._timer, self._next_look = self._loop.call_at(when, self._check), when
