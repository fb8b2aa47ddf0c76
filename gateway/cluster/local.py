"""The ledger of a single gateway. The Redis ledger extends it, and fills in what only replicas need."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gateway.cluster.alerts import AlertBoard
from gateway.cluster.names import Kept
from gateway.cluster.questions import Questions
from gateway.cluster.spending import Spending, Spent
from gateway.cluster.usage import UsageBoard
from gateway.core.fleet.lease import Lease
from gateway.core.messages import Replicas
from gateway.domain import CacheChange, Wants

Capacities = Mapping[tuple[str, ...], int]  # the most streams, by the sorted ids of the lanes that share them


class Replica(Protocol):
    """What a ledger asks of the gateway that it serves."""

    def hear_replicas(self) -> None:
        """There is `news`."""

    def wants(self) -> Wants: ...

    def capacities(self) -> Capacities: ...


class Ledger:
    kind = "local"
    connected = True

    def __init__(self) -> None:
        self.drained: set[str] = set()  # lane names
        self.spending = Spending()
        self.usage: UsageBoard | None = None  # these three only with Redis
        self.questions: Questions | None = None
        self.alerts: AlertBoard | None = None

    async def run(self, replica: Replica) -> None:
        """Background work, until cancelled."""

    def news(self) -> Replicas:
        return Replicas(drained=frozenset(self.drained))

    def claim(self, lease: Lease, scopes: Sequence[str]) -> None:
        """`scopes` name what its admission depended on."""

    async def confirm(self, lease: Lease) -> bool:
        """Whether a claim stands. If not, the caller releases it and decides again."""
        return True

    def release(self, lease: Lease) -> None:
        """Never waits, so that no cancellation can come between a request's end and its release."""

    async def flush(self) -> None:
        """Waits until the other replicas have been told of every release so far, or cannot be.

        A reply should end only after it. Were Redis to stop in between, they would count a stream that is over.
        """

    def drain(self, lanes: set[str], drained: bool) -> None:
        (self.drained.update if drained else self.drained.difference_update)(lanes)

    def tell_spent(self, spent: Spent) -> None:
        """It reaches the other replicas no later than a release that follows it."""

    def wants_changed(self) -> None:
        """This replica's may have."""

    def progressed(self) -> None:
        """A stream has news that other replicas could use."""

    def cache_changed(self, change: CacheChange) -> None:
        """A request of this replica has changed what a lane has cached."""

    @property
    def shared(self) -> bool:
        """Whether there are other replicas."""
        return False

    def keep(self, kind: Kept, name: str, value: bytes) -> None:
        """Leaves something for other replicas to fetch."""

    async def fetch(self, kind: Kept, name: str) -> bytes | None:
        return None
