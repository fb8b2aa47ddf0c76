"""A lease in the hands of the request that has it."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Dropped, Grant, Limitation, Outcome, Pause
from gateway.core.model.prefill import checkpoint_at, may_need_checkpoint, resume_after
from gateway.domain import Resume
from gateway.engines.watcher import Watcher


class Lessor(Protocol):
    """Who is told what becomes of a lease."""

    async def confirm(self, grant: Grant) -> bool: ...
    def sent(self, grant: Grant) -> None: ...
    def counted(self, grant: Grant, prompt_tokens: int) -> None: ...
    def sliced(self, grant: Grant, done: int, total: int, read: int, seconds: float) -> None: ...
    def progressed(self, grant: Grant, events: int, count: int | None) -> None: ...
    def limited(self, grant: Grant, limitation: Limitation, why: str) -> None: ...
    def disturbed(self, lane: Lane) -> None: ...
    def ended(self, grant: Grant, outcome: Outcome) -> None: ...


class HeldLease:
    """Its holder reports what the lane does, and sets `outcome` before the lease is released."""

    def __init__(self, lessor: Lessor, grant: Grant, watcher: Watcher) -> None:
        self.demand, self.lane, self.lease, self.progress = grant.demand, grant.lane, grant.lease, grant.progress
        self.predicted_speed, self.reuse = grant.predicted_speed, grant.reuse
        self.watcher = watcher
        self.outcome: Outcome = Dropped()
        self.floor = grant.lease.state.floor  # as admitted
        self.floor_lost = False  # for good, so that it is no longer defended
        self.pause: Pause | None = None  # while one is asked for
        self.sliced_at = 0.0  # when its last slice ended
        self.on_abandoned: Callable[[], object] | None = None  # set by a holder that can be interrupted
        self._on_pause: Callable[[], object] | None = None
        self._lessor = lessor
        self._grant = grant
        self._released = False
        self._kept_by: asyncio.Task[None] | None = None

    @property
    def below_floor(self) -> bool:
        return self.floor < self.demand.floor

    @property
    def may_need_load(self) -> bool:
        """The last report on a model can be from before it was evicted."""
        return not self.lane.loaded or self._grant.predicted_load is not None

    @property
    def resumes_here(self) -> bool:
        """Whether this lane paused the answer, after it had shown that it can go on with it."""
        resume = self.demand.resume
        return resume is not None and resume.checked == self.lane.id

    async def confirm(self) -> bool:
        """Whether the other replicas and the census agree. If not, or if cancelled, it has been released."""
        confirmed = False
        try:
            confirmed = await self._lessor.confirm(self._grant)
        finally:
            if not confirmed:
                self.outcome = Dropped(sent=False)
                self.release()
        return confirmed

    def progressed(self, events: int, count: int | None = None) -> None:
        """So many token events have come, with the engine's running count of tokens if it gives one."""
        self._lessor.progressed(self._grant, events, count)

    def counted(self, prompt_tokens: int) -> None:
        """The lane has given its own count of the prompt."""
        self._lessor.counted(self._grant, prompt_tokens)

    def sent(self) -> None:
        """Its request goes to the lane only now, some time after the lease began."""
        self._lessor.sent(self._grant)

    def limited(self, limitation: Limitation, why: str = "") -> None:
        """The attempt turns out to allow less than its lease says. All but `NO_SLICES` decline a pause."""
        if limitation is not Limitation.NO_SLICES:
            self.pause = None
        if not self._released:
            self._lessor.limited(self._grant, limitation, why)

    def disturbed(self) -> None:
        """The lane has done other work for this request, such as loading its model."""
        self._lessor.disturbed(self.lane)

    @property
    def slice_tokens(self) -> int:
        """How much of the prompt to prefill at a time, or 0 if it is not to be sliced."""
        return self.lease.state.prefill.slice_tokens

    @property
    def may_need_checkpoint(self) -> bool:
        return may_need_checkpoint(self._grant)

    def checkpoint_at(self, tokens: int) -> int:
        """How many of its prompt's tokens to prefill by themselves, if any. That can change as followers arrive."""
        return checkpoint_at(self._grant, tokens)

    def sliced(self, done: int, total: int, read: int, seconds: float) -> None:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        self.sliced_at = time.monotonic()
        self._lessor.sliced(self._grant, done, total, read, seconds)

    def when_asked_to_pause(self, callback: Callable[[], object]) -> None:
        """The holder must then end as `Paused`, or say how it is `limited`, unless it ends anyway."""
        self._on_pause = callback
        if self.pause:
            self.ask_to_pause(self.pause)

    def ask_to_pause(self, pause: Pause) -> None:
        self.pause = pause
        asyncio.get_running_loop().call_soon(self._tell_holder)  # not while commands are being carried out

    def _tell_holder(self) -> None:
        if self._on_pause and self.pause:
            self._on_pause()

    def abandon(self) -> None:
        """Its lane has hung. The scheduler repeats this until the lease ends."""
        if self.on_abandoned:
            self.on_abandoned()

    def resume(self, restarts: bool = False) -> Resume:
        """For the next demand of a request that is being paused now."""
        resume, pause = resume_after(self._grant, time.monotonic(), restarts), self.pause
        return resume._replace(cause=pause.cause, for_request=pause.for_request) if pause else resume

    def release_after(self, task: asyncio.Task[None]) -> None:
        """Puts off `release` until the task has ended, as the engine is still at work."""
        self._kept_by = task
        task.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        """Never waits, so that no cancellation can come between an attempt's end and its release."""
        if not self._released and (self._kept_by is None or self._kept_by.done()):
            self._released, self._on_pause = True, None
            self._lessor.ended(self._grant, self.outcome)
