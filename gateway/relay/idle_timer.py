"""A timer for silence."""

import time
from collections.abc import Callable

from gateway.engines.alarm import Alarm

LATE = 0.1  # seconds by which a timer must be late to show that this process has stalled
FIRST_LOOK = 1  # seconds; so soon that `change` seldom has to set the timer again


class IdleTimer:
    """Rings whenever `seconds` pass after `since`. Moving `since` on is cheap enough for every token."""

    def __init__(self, seconds: float, ring: Callable[[], object]) -> None:
        self.since = time.monotonic()
        self.seconds = seconds
        self._ring = ring
        self._alarm = Alarm(self.since + min(seconds, FIRST_LOOK), self._check)

    def change(self, seconds: float) -> None:
        self.seconds = seconds
        if self.since + seconds < self._alarm.when:
            self._alarm.cancel()
            self._alarm = Alarm(self.since + seconds, self._check)

    def stop(self) -> None:
        self._alarm.cancel()
        self._ring = bool  # or its owner, and the request's body, would wait for the cycle collector

    def _check(self) -> None:
        now = time.monotonic()
        if now > self._alarm.when + LATE:  # what came during the stall has not been read yet
            self._alarm = Alarm(now + LATE, self._check)
            return
        if now >= self.since + self.seconds - 0.001:
            self.since = now
            self._ring()
        self._alarm = Alarm(self.since + self.seconds, self._check)
