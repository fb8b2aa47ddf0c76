"""The ledger of a single gateway. The Redis ledger extends it, and fills in what only replicas need."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum

from gateway.domain import CacheChange, Hold, Lease


class Kept(IntEnum):
    """What replicas leave for each other to fetch."""

    RECORDS = 0
    PROFILES = 1


class Ledger:
    """Admission reads the lists and counts here directly, so they are changed in place and never replaced."""

    kind = "local"
    connected = True

    def __init__(self) -> None:
        self.leases: defaultdict[str, list[Lease]] = defaultdict(list)  # by lane id
        self.holds: defaultdict[str, list[Hold]] = defaultdict(list)  # other replicas', by lane id
        self.streams: Counter[str] = Counter()  # by key name
        self.drained: set[str] = set()  # lane names
        self.on_state: Callable[[], None] = lambda: None  # drains or shares have changed
        # Other replicas have changed these lanes, and on the second set, the batch.
        self.on_leases: Callable[[set[str], set[str]], None] = lambda lane_ids, batches: None
        # Both come before `on_leases`: another replica has admitted this lease, or ended streams of these keys.
        self.on_admission: Callable[[Lease], object] = lambda lease: None
        self.on_keys: Callable[[set[str]], object] = lambda keys: None
        self.on_cache: Callable[[CacheChange], None] = lambda change: None  # another replica's, also before `on_leases`
        self.capacities: Callable[[], dict[str, int]] = dict  # the most streams of each lane, by its id

    def claim(self, lease: Lease, scopes: Sequence[str]) -> None:
        """Records a lease at once, so that the next decision sees it. `scopes` name what its admission depended on."""
        self.add(lease)

    async def confirm(self, lease: Lease) -> bool:
        """Whether a claim stands. If not, the caller releases it and decides again."""
        return True

    def release(self, lease: Lease) -> None:
        """Never waits, so that no cancellation can come between a request's end and its release."""
        self.remove(lease)

    async def flush(self) -> None:
        """Waits until the other replicas have been told of every release so far, or cannot be.

        A reply should end only after it. Were Redis to stop in between, they would count a stream that is over.
        """

    async def drain(self, lanes: set[str], drained: bool) -> None:
        (self.drained.update if drained else self.drained.difference_update)(lanes)
        self.on_state()

    def add(self, lease: Lease) -> None:
        self.leases[lease.lane].append(lease)
        self.streams[lease.key] += 1

    def remove(self, lease: Lease) -> None:
        self.leases[lease.lane].remove(lease)
        self.streams[lease.key] -= 1

    def forget(self, lane_id: str) -> None:
        """The lane is gone, and has no leases."""
        if not self.holds[lane_id]:
            del self.leases[lane_id], self.holds[lane_id]

    async def run(self) -> None:
        """Background work, until cancelled."""

    def share(self, slots: int) -> int | None:
        """How many of a lane's slots this replica may use while it cannot see the others. None if it can."""
        return None

    def publish(self, holds: Callable[[float], list[Hold]]) -> None:
        """This replica's holds may have changed."""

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
