"""Timers for what nearly every request sets and then cancels.

A timer of the loop's own costs over 1% of a request's CPU, so alarms that are due close together share one.
"""

import asyncio
import math
from collections.abc import Callable

GRAIN = 0.02  # seconds; the most by which sharing makes an alarm late
NEVER = 1e12  # seconds; a timeout may be so long that counting its grains would overflow


class Alarm:
    """Rings once, at its `when`, which is the time that was asked for, rounded up."""

    def __init__(self, when: float, ring: Callable[[], object]) -> None:
        self.when = math.ceil(min(when, NEVER) / GRAIN) * GRAIN
        key = asyncio.get_running_loop(), self.when
        self._tick = _ticks.get(key) or _Tick(key)
        self._tick.alarms[self] = ring

    def cancel(self) -> None:
        self._tick.remove(self)


Key = tuple[asyncio.AbstractEventLoop, float]


class _Tick:
    """One timer of the loop's. It is in `_ticks` until it rings or has no alarm left."""

    def __init__(self, key: Key) -> None:
        loop, when = self._key = key
        self.alarms: dict[Alarm, Callable[[], object]] = {}
        self._timer: asyncio.TimerHandle | None = loop.call_at(when, self._ring)
        _ticks[key] = self

    def remove(self, alarm: Alarm) -> None:
        self.alarms.pop(alarm, None)
        if self._timer and not self.alarms:
            self._timer.cancel()
            self._end()

    def _ring(self) -> None:
        self._end()
        for alarm in self.alarms:  # each by itself, so that one that fails silences no other
            asyncio.get_running_loop().call_soon(self._ring_unless_cancelled, alarm)

    def _ring_unless_cancelled(self, alarm: Alarm) -> None:
        if ring := self.alarms.pop(alarm, None):
            ring()

    def _end(self) -> None:
        self._timer = None
        del _ticks[self._key]


_ticks: dict[Key, _Tick] = {}
