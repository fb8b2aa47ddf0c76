"""A lease in the hands of the request that has it."""

from typing import TYPE_CHECKING

from gateway.core.commands import Dropped, Grant, Outcome

if TYPE_CHECKING:
    from gateway.runtime.driver import Driver


class HeldLease:
    """Its holder reports what the lane does, and sets `outcome` before the lease is released."""

    def __init__(self, driver: "Driver", grant: Grant) -> None:
        self.demand, self.lane, self.lease, self.progress = grant.demand, grant.lane, grant.lease, grant.progress
        self.predicted_speed = grant.predicted_speed
        self.watcher = driver.discovery.watcher_of(grant.lane)
        self.outcome: Outcome = Dropped()
        self._driver = driver
        self._grant = grant
        self._released = False

    @property
    def below_floor(self) -> bool:
        return self.lease.floor < self.demand.floor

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

    def unobserved(self) -> None:
        """The tokens will not be seen as they are written."""
        self._driver.unobserved(self._grant)

    def disturbed(self) -> None:
        """The lane has done other work for this request, such as loading its model."""
        self._driver.disturbed(self.lane)

    def release(self) -> None:
        """Never waits, so that no cancellation can come between an attempt's end and its release."""
        if not self._released:
            self._released = True
            self._driver.ended(self._grant, self.outcome)
