"""Stopping a request that its lane does not stream, which not every engine does when the socket closes."""

import asyncio
import time

from gateway.core.messages import Limitation
from gateway.engines.openai import OnClose
from gateway.runtime.lease import HeldLease

QUIET = 1.1  # seconds with no token for anyone, within which an engine that `STOPS_WHEN_QUIET` does so
LOOK_EVERY = 0.25  # seconds between looks at whether an abandoned request could now be stopped
MAY_NOT_STOP = "its engine is not known to stop a reply that it does not stream"
KEPT_BY_STREAMS = "its engine cannot stop a reply that it does not stream while it streams another"


def is_hard_to_stop(held: HeldLease) -> bool:
    """Whether a stream in another slot could keep the engine from stopping this unstreamed request."""
    lane = held.lane
    has_other_slots = max(lane.slots, lane.facts.slots if lane.facts else 1) > 1
    return has_other_slots and held.watcher.engine.on_close(lane.model) is OnClose.STOPS_WHEN_QUIET


class HardToStop:
    """Such a request. It runs in a task of its own, so that it can outlive its client."""

    def __init__(self, held: HeldLease, exchange: asyncio.Task[None], timeout: float) -> None:
        self._held = held
        self._exchange = exchange
        self._deadline = time.monotonic() + timeout

    async def wait(self) -> None:
        """Waits for the reply. Cancelling this leaves the request running."""
        await asyncio.shield(self._exchange)

    def seconds_to_stop(self) -> float | None:
        """How long nothing new may stream there, were its socket closed now. None if that would not stop it."""
        if self._held.lease.unstoppable_stall(time.monotonic()) > QUIET:
            return 0  # its own prefill keeps the engine quiet
        others = (lease for lease in self._held.lane.leases if lease is not self._held.lease)
        return None if any(lease.state.watched for lease in others) else QUIET

    async def close(self) -> None:
        self._exchange.cancel()
        await asyncio.gather(self._exchange, return_exceptions=True)

    def abandon(self) -> None:
        """Its client has left. The lease is kept for as long as the engine would keep the slot."""
        if self.seconds_to_stop() is None:
            self._held.limited(Limitation.NO_PAUSE, KEPT_BY_STREAMS)
        self._held.release_after(asyncio.create_task(self._drain()))

    async def _drain(self) -> None:
        """The socket stays open, since only the reply tells when the slot is free."""
        try:
            while not self._exchange.done() and self.seconds_to_stop() is None:
                if self._held.lane.silence.hung or time.monotonic() > self._deadline:
                    break
                await asyncio.wait([self._exchange], timeout=LOOK_EVERY)
        finally:
            await self.close()
