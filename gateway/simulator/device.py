"""The clock of a piece of hardware."""

import asyncio
import time

# Timers wake late. Up to this many seconds of lateness are made up, so that speeds hold on a busy machine.
_CATCH_UP = 0.05


class Device:
    """Hardware that runs one step at a time. Engines that share it take turns, so their step times add."""

    def __init__(self) -> None:
        self._free_at = 0.0

    async def run(self, seconds: float, *, ready_at: float) -> float:
        """Run a step that could have begun at `ready_at`, and return when it was due to end, in monotonic time."""
        now = time.monotonic()
        end = self._free_at = max(self._free_at, ready_at, now - _CATCH_UP) + seconds
        await asyncio.sleep(end - now)
        return end
