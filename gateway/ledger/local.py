"""The ledger of a single gateway. The Redis ledger extends it, using it as its mirror."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from gateway.domain import Hold, Lease


class Ledger:
    """Admission reads the lists and counts here directly, so they are changed in place and never replaced."""

    kind = "local"
    connected = True

    def __init__(self) -> None:
        self.leases: defaultdict[str, list[Lease]] = defaultdict(list)  # by lane id, oldest first
        self.holds: defaultdict[str, list[Hold]] = defaultdict(list)  # other replicas', by lane id
        self.streams: Counter[str] = Counter()  # by key name
        self.drained: set[str] = set()  # lane names
        self.on_drains: Callable[[], None] = lambda: None
        self.on_leases: Callable[[Iterable[str], bool], None] = lambda lane_ids, batch_changed: (
            None
        )  # by other replicas

    async def run(self) -> None:
        """Background work, until cancelled."""

    def share(self, slots: int) -> int:
        """How many of a lane's slots this replica may use."""
        return slots

    def publish(self, holds: Callable[[float], list[Hold]]) -> None:
        """Tells other replicas that this one's holds may have changed."""

    def progressed(self) -> None:
        """A stream has news that other replicas' waiters could use."""

    def others_on(self, lane_id: str) -> bool:
        """Whether other replicas use the lane too."""
        return False

    def keep(self, name: str, value: bytes, seconds: int) -> None:
        """Leaves a record or a profile for other replicas to fetch."""

    async def fetch(self, name: str) -> bytes | None:
        return None

    def claim(self, lease: Lease, scopes: Sequence[str]) -> None:
        """Records a lease at once, so that the next decision sees it. `scopes` name what its admission depended on."""
        self._add(lease)

    async def confirm(self, lease: Lease) -> bool:
        """Whether a claim stands. If not, the caller releases it and decides again."""
        return True

    def release(self, lease: Lease) -> None:
        """Never waits, so that no cancellation can come between a request's end and its release."""
        self._remove(lease)

    async def drain(self, lanes: set[str], drained: bool) -> None:
        (self.drained.update if drained else self.drained.difference_update)(lanes)
        self.on_drains()

    def _add(self, lease: Lease) -> None:
        self.leases[lease.lane].append(lease)
        self.streams[lease.key] += 1

    def _remove(self, lease: Lease) -> None:
        self.leases[lease.lane].remove(lease)
        self.streams[lease.key] -= 1
