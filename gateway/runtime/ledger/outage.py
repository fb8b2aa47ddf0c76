"""Keeps replicas within a lane's slots while Redis stands still, and they cannot hear each other.

All of them heard the same leases before it stopped. So each can work out the same allowances alone: a replica keeps the
slots that it held, and the free ones are dealt to those that have fewest. A lane on which this replica has used up its
allowance gets a hold, so that requests wait as they would for another replica's waiter.
"""

import asyncio
import hashlib
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from gateway.domain import Hold, Lease

LONGEST_PAUSE = 10  # seconds; after them, serving on every replica matters more than streams that have probably ended
LOOK_AGAIN = 0.1  # seconds between looks at what changes with time
SLOWER, LATER = 3, 2  # a reply is surely over after so many times its predicted length, and so many seconds more


class Outage:
    """Lasts from the loss of Redis until the replicas have all registered again, or for LONGEST_PAUSE."""

    def __init__(self, replica: str, own: Callable[[], Iterable[Lease]], on_change: Callable[[], None]) -> None:
        self._on_change = on_change  # of `holds`
        self._replica = replica
        self._own = own  # the leases that stand for this replica now
        self._replicas = {replica}
        self._held: defaultdict[str, dict[str, Lease]] = defaultdict(dict)  # by lane id and field, as last heard
        self._slots: dict[str, int] = {}  # by lane id; empty between outages
        self._allowances: dict[str, int] = {}  # this replica's, by lane id
        self._holds: dict[str, Hold] = {}  # by lane id
        self._deferred: dict[Lease, asyncio.Future[None]] = {}
        self._noticed_at = self._ends_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def holds(self) -> Iterable[Hold]:
        return self._holds.values()

    def begin(self, others: set[str], theirs: dict[str, Lease], slots: dict[str, int], noticed_in: float) -> None:
        """`theirs` are by field. For `noticed_in` seconds the others may still think all slots theirs to claim."""
        if not self._slots:  # else Redis was back only for a moment, and the first deal stands
            for lease in self._own():
                self._held[lease.lane][f"{self._replica} lease {lease.id}"] = lease
        for field, lease in theirs.items():
            self._held[lease.lane][field] = lease
        self._replicas |= others
        self._slots = slots
        self._noticed_at, self._ends_at = time.monotonic() + noticed_in, time.monotonic() + LONGEST_PAUSE
        self._look()

    def reconnected(self) -> None:
        """Claims are checked again, so a replica that never noticed is no danger. One that is not back yet still is."""
        self._noticed_at = 0

    def end(self) -> None:
        self._replicas, self._slots, self._allowances = {self._replica}, {}, {}
        self._held.clear()
        if self._timer:
            self._timer.cancel()
        self._update({*self._holds, *(lease.lane for lease in self._deferred)})

    def recount(self, lane_id: str) -> None:
        """To be called when this replica's leases on a lane have changed."""
        full = lane_id in self._allowances and self._used(lane_id) >= self._allowances[lane_id]
        if full and lane_id not in self._holds:
            self._holds[lane_id] = Hold(lane_id, wide=False, priority=sys.maxsize, since=-math.inf)
            self._announce_soon()
        elif not full and lane_id in self._holds:
            del self._holds[lane_id]
            self._announce_soon()

    def defer_if_over(self, lease: Lease) -> bool:
        """Holds do not stop a probe, nor a request for more slots than are left. Those must `wait`."""
        if lease.lane in self._allowances and self._used(lease.lane) + lease.slots > self._allowances[lease.lane]:
            self._deferred[lease] = asyncio.get_running_loop().create_future()
        return lease in self._deferred

    async def wait(self, lease: Lease) -> bool:
        """Whether the lease was deferred, in which case there may now be room, and it must be decided again."""
        if lease in self._deferred:
            await self._deferred[lease]
            return True
        return False

    def release(self, lease: Lease) -> None:
        if self._deferred.pop(lease, None) is None:
            self._wake({lease.lane})
        self.recount(lease.lane)

    def _look(self) -> None:
        now = time.monotonic()
        if now >= self._ends_at:
            self.end()
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(LOOK_AGAIN, self._look)
        before = self._allowances
        self._allowances = {lane: self._deal(lane, now) if now >= self._noticed_at else 0 for lane in self._slots}
        self._update({lane for lane, allowance in self._allowances.items() if allowance != before.get(lane)})

    def _update(self, lane_ids: set[str]) -> None:
        for lane_id in lane_ids:
            self.recount(lane_id)
        if lane_ids:
            self._wake(lane_ids)

    def _announce_soon(self) -> None:
        """Not at once, since claims and releases come while the scheduler's commands are being carried out."""
        asyncio.get_running_loop().call_soon(self._on_change)

    def _wake(self, lane_ids: set[str]) -> None:
        for lease, waiting in self._deferred.items():
            if lease.lane in lane_ids and not waiting.done():
                waiting.set_result(None)

    def _used(self, lane_id: str) -> int:
        return sum(lease.slots for lease in self._own() if lease.lane == lane_id)

    def _deal(self, lane_id: str, now: float) -> int:
        """This replica's allowance. A release that the others never heard of can only make it smaller."""
        slots = self._slots[lane_id]
        share = max(slots // len(self._replicas), 1)
        held: Counter[str] = Counter()
        running: Counter[str] = Counter()
        for field, lease in self._held[lane_id].items():
            owner = field.partition(" ")[0]
            held[owner] += lease.slots
            if now < _surely_over(lease):
                running[owner] += lease.slots
        # Ties fall differently on each lane, so that no one replica gets every lane that has a single slot.
        order = sorted(self._replicas, key=lambda replica: hashlib.sha256(f"{lane_id} {replica}".encode()).digest())
        # A replica replaces the streams that end, but only up to its share.
        dealt = {replica: max(running[replica], min(held[replica], share)) for replica in order}
        for _ in range(slots - sum(dealt.values())):
            dealt[min(dealt, key=dealt.__getitem__)] += 1
        return min(dealt[self._replica], share)


def _surely_over(lease: Lease) -> float:
    """Only a limit on its tokens and a known speed can tell."""
    if lease.max_tokens is None or not lease.step:
        return math.inf
    predicted = lease.stall + lease.max_tokens * lease.step
    return (lease.first_at or lease.admitted_at) + SLOWER * predicted + LATER
