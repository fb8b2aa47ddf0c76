"""Divides each lane's slots among the replicas while Redis is away, and they cannot hear each other.

All of them heard the same leases before it stopped, so each can work out the same division alone. A stream keeps its
slot, and the free slots go to the replicas that have fewest. The division stands for as long as the outage does.
"""

import asyncio
import hashlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from gateway.cluster.local import Capacities
from gateway.cluster.wire import STREAM
from gateway.core.fleet.lane import Allowances
from gateway.core.fleet.lease import Lease

LONGEST_PAUSE = 10  # seconds for which a request may wait for Redis, on a replica that has no slot for it
LOOK_AGAIN = 0.25  # seconds between looks at what changes with time, and at the fleet's lanes
SLOWER, LATER = 3, 2  # a reply is taken to be over after so many times its predicted length, and so many seconds more


class Outage:
    """Lasts from the loss of Redis until the replicas have all registered again."""

    def __init__(
        self, replica: str, expected: int | None, capacities: Callable[[], Capacities], on_change: Callable[[], None]
    ) -> None:
        self._replica = replica
        self._expected = expected or 1
        self._capacities = capacities
        self._on_change = on_change  # of `allowances`
        self._members: set[str] = set()  # the replicas known when it began, this one too; empty between outages
        self._is_newcomer = False  # this replica started during it, so the others have not heard of it
        self._held: defaultdict[str, dict[str, Lease]] = defaultdict(dict)  # by lane id and field, as last heard
        self._allowances: Allowances | None = None
        self._noticed_at = self._lasting_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def allowances(self, theirs: Iterable[Lease]) -> Allowances | None:
        """None between outages. `theirs` are the others' leases that the scheduler sees again, and will count too."""
        if self._allowances is None:
            return None
        slots = dict(self._allowances.slots)
        for lease in theirs:
            if lease.lane in slots:
                slots[lease.lane] += lease.slots
        return self._allowances._replace(slots=slots)

    def begin(self, others: set[str], own: Iterable[Lease], theirs: Mapping[str, Lease], noticed_in: float) -> None:
        """`theirs` are by field. For `noticed_in` seconds the others may still think all slots theirs to claim."""
        if not self._members:  # else Redis was back only for a moment, and the first division stands
            for lease in own:
                self._held[lease.lane][f"{self._replica} {STREAM} {lease.id}"] = lease
        for field, lease in theirs.items():
            self._held[lease.lane][field] = lease
        self._members |= {self._replica, *others}
        now = time.monotonic()
        self._noticed_at, self._lasting_at = now + noticed_in * bool(others), now + LONGEST_PAUSE
        self._divide()

    def begin_as_newcomer(self) -> None:
        """This replica has never reached Redis. It takes the slots that the others leave for an expected replica."""
        self._is_newcomer = True
        self.begin(set(), (), {}, 0)

    def reconnected(self) -> None:
        """Claims are checked again, so a replica that never noticed is no danger. One that is not back yet still is."""
        self._noticed_at, self._lasting_at = 0, math.inf

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._members, self._is_newcomer = set(), False
        self._held.clear()
        if self._allowances is not None:
            self._allowances = None
            self._on_change()

    def _look(self) -> None:
        before = self._allowances
        self._divide()
        if self._allowances != before:
            self._on_change()

    def _divide(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(LOOK_AGAIN, self._look)
        now = time.monotonic()
        slots: dict[str, int] = {}
        for lane_ids, capacity in self._capacities().items():
            slots |= dict.fromkeys(lane_ids, self._allowance(lane_ids, capacity, now) if now >= self._noticed_at else 0)
        self._allowances = Allowances(slots, lasting=now >= self._lasting_at)

    def _allowance(self, lane_ids: tuple[str, ...], capacity: int, now: float) -> int:
        """The slots that this replica may fill. A release that the others never heard of can only make them fewer."""
        for_newcomer = capacity // self._expected
        slots = capacity - for_newcomer * max(self._expected - len(self._members), 0)
        held: Counter[str] = Counter()
        running: Counter[str] = Counter()
        for lane_id in lane_ids:
            for field, lease in self._held.get(lane_id, {}).items():
                owner = field.partition(" ")[0]
                held[owner] += lease.slots
                # Its own streams beyond its share are not replaced, since the others may take their slots.
                if owner != self._replica and now < _surely_over(lease):
                    running[owner] += lease.slots
        # Ties fall differently on each lane, so that no one replica gets every lane that has a single slot.
        order = sorted(self._members, key=lambda member: hashlib.sha256(f"{lane_ids[0]} {member}".encode()).digest())
        share = max(slots // len(order), 1)
        dealt = {member: max(running[member], min(held[member], share)) for member in order}
        for _ in range(slots - sum(dealt.values())):
            dealt[min(dealt, key=dealt.__getitem__)] += 1
        return min(dealt[self._replica], for_newcomer) if self._is_newcomer else dealt[self._replica]


def _surely_over(lease: Lease) -> float:
    """Only a limit on its tokens and a known speed can tell."""
    if lease.max_tokens is None or not lease.state.step:
        return math.inf
    predicted = lease.state.prefill.stall + lease.max_tokens * lease.state.step
    return (lease.state.first_at or lease.admitted_at) + SLOWER * predicted + LATER
