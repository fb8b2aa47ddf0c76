"""A lease in the hands of the request that has it."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.core.messages import Dropped, Grant, Outcome
from gateway.core.policy import pausing
from gateway.domain import PauseCause, Resume

if TYPE_CHECKING:
    from gateway.runtime.driver import Driver


class HeldLease:
    """Its holder reports what the lane does, and sets `outcome` before the lease is released."""

    def __init__(self, driver: "Driver", grant: Grant) -> None:
        self.demand, self.lane, self.lease, self.progress = grant.demand, grant.lane, grant.lease, grant.progress
        self.predicted_speed = grant.predicted_speed
        self.watcher = driver.discovery.watcher_of(grant.lane)
        self.outcome: Outcome = Dropped()
        self.floor = grant.lease.floor  # as admitted; the lease's falls to 0 if it is lost for good
        self.pause_cause: PauseCause | None = None  # while a pause is asked for
        self.sliced_at = 0.0  # when its last slice ended
        self.on_abandoned: Callable[[], object] | None = None  # set by a holder that can be interrupted
        self._on_pause: Callable[[], object] | None = None
        self._driver = driver
        self._grant = grant
        self._released = False

    @property
    def below_floor(self) -> bool:
        return self.floor < self.demand.floor

    @property
    def resumes_here(self) -> bool:
        """Whether this lane paused the answer, after it had shown that it can go on with it."""
        resume = self.demand.resume
        return resume is not None and resume.checked == self.lane.id

    async def confirm(self) -> bool:
        """Whether the other replicas agree. If not, or if cancelled, the lease has been released."""
        confirmed = False
        try:
            confirmed = await self._driver.ledger.confirm(self.lease)
        finally:
            if not confirmed:
                self.outcome = Dropped(sent=False)
                self.release()
        return confirmed

    def progressed(self, events: int, count: int | None = None) -> None:
        """So many token events have come, with the engine's running count of tokens if it gives one."""
        self._driver.progressed(self._grant, events, count)

    def counted(self, prompt_tokens: int) -> None:
        """The lane has given its own count of the prompt."""
        self._driver.counted(self._grant, prompt_tokens)

    def unobserved(self) -> None:
        """The tokens will not be seen as they are written."""
        self._driver.unobserved(self._grant)

    def disturbed(self) -> None:
        """The lane has done other work for this request, such as loading its model."""
        self._driver.disturbed(self.lane)

    @property
    def slice_tokens(self) -> int | None:
        """How much of the prompt to have read at a time, if it is to be read in slices."""
        return self.lease.slice_tokens if self.lease.sliced else None

    def sliced(self, done: int, total: int, read: int, seconds: float) -> None:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        self.sliced_at = time.monotonic()
        self._driver.sliced(self._grant, done, total, read, seconds)

    def cannot_slice(self) -> None:
        """The rest of the prompt will be read in the engine's own steps."""
        self._driver.cannot_slice(self._grant)

    def cannot_stop_reading(self) -> None:
        """It must not be paused before its first token."""
        self.pause_cause = None
        self._driver.cannot_stop_reading(self._grant)

    def when_asked_to_pause(self, callback: Callable[[], object]) -> None:
        """The holder must then end as `Paused`, or call `cannot_pause`, unless it ends anyway."""
        self._on_pause = callback
        if self.pause_cause:
            self.ask_to_pause(self.pause_cause)

    def ask_to_pause(self, cause: PauseCause) -> None:
        self.pause_cause = cause
        asyncio.get_running_loop().call_soon(self._tell_holder)  # not while commands are being carried out

    def _tell_holder(self) -> None:
        if self._on_pause and self.pause_cause:
            self._on_pause()

    def cannot_pause(self) -> None:
        """The answer has begun, and could not be taken up again."""
        self.pause_cause = None
        if not self._released:
            self._driver.cannot_pause(self._grant)

    def abandon(self) -> None:
        """Its lane has hung. The scheduler repeats this until the lease ends."""
        if self.on_abandoned:
            self.on_abandoned()

    def resume(self) -> Resume:
        """For the next demand of a request that is being paused now."""
        return pausing.resume_after(self._grant, time.monotonic())

    def release(self) -> None:
        """Never waits, so that no cancellation can come between an attempt's end and its release."""
        if not self._released:
            self._released, self._on_pause = True, None
            self._driver.ended(self._grant, self.outcome)
