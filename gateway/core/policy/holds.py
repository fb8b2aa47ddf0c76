"""A waiter that does not fit holds one lane, and so keeps later requests off it."""

from gateway.core.fleet.lane import Lane
from gateway.core.leases import LeaseBook
from gateway.core.policy.waiter import ASSUMED_START, Waiter
from gateway.domain import Code, Hold, Reason

# Only these are cured by keeping the neighbours clear. A waiter for a slot has no claim on other lanes.
WIDE = frozenset({Code.EXCLUSIVE, Code.UNMEASURED, Code.SPEED, Code.STALL, Code.PAUSING, Code.RESIDENCY})
LONGER_THAN_ANY_WAIT = 1e6  # seconds


class Holds:
    def __init__(self, book: LeaseBook) -> None:
        self._book = book
        self._of_lanes: dict[Lane, Waiter] = {}
        self._of_keys: dict[str, Waiter] = {}  # key name -> its first waiter at the key's limit

    def listed(self) -> list[Hold]:
        """For the other replicas."""
        held = [(lane.id, waiter.wide, waiter) for lane, waiter in self._of_lanes.items()]
        held += [(Hold.KEY + key, False, waiter) for key, waiter in self._of_keys.items()]
        return [Hold(what, wide, *_place(waiter)) for what, wide, waiter in held]

    def take(self, waiter: Waiter, lane: Lane, reason: Reason) -> None:
        if waiter.hold is not lane:
            if later := self._of_lanes.get(lane):
                later.hold = None
            waiter.hold, waiter.wide, self._of_lanes[lane] = lane, False, waiter
        waiter.behind, waiter.cause = reason, reason.code
        waiter.wide = waiter.wide or reason.code in WIDE

    def let_go(self, waiter: Waiter) -> Lane | None:
        if lane := waiter.hold:
            waiter.hold = None
            del self._of_lanes[lane]
        return lane

    def take_key(self, waiter: Waiter) -> None:
        """It holds its key's next stream, or other replicas would take each one."""
        key = waiter.demand.key
        if waiter.order <= self._of_keys.get(key, waiter).order:
            self._of_keys[key] = waiter

    def let_key_go(self, waiter: Waiter) -> bool:
        return self._of_keys.get(waiter.demand.key) is waiter and bool(self._of_keys.pop(waiter.demand.key))

    def held_here(self, lane: Lane, waiter: Waiter) -> bool:
        """Whether an earlier waiter of this replica's keeps this one off the lane."""
        for each in lane.around if self._of_lanes else ():
            holder = self._of_lanes.get(each)
            covers = holder and holder is not waiter and (holder.wide or each is lane)
            if covers and holder and holder.order < waiter.order:
                return True
        return False

    def held_elsewhere(self, lane: Lane, waiter: Waiter) -> bool:
        if not self._book.holds:
            return False
        covering = (hold for each in lane.around for hold in each.holds if hold.wide or each is lane)
        return any(_is_earlier(hold, waiter) for hold in covering)

    def streams_promised_elsewhere(self, waiter: Waiter) -> int:
        """Of its key's."""
        return sum(_is_earlier(hold, waiter) for hold in self._book.holds.get(Hold.KEY + waiter.demand.key, ()))


def _is_earlier(hold: Hold, waiter: Waiter) -> bool:
    priority, since = _place(waiter)
    return (-hold.priority, hold.since) < (-priority, since)


def _place(waiter: Waiter) -> tuple[int, float]:
    """Its order as replicas compare it: a priority, and the arrival that a request with no target would need."""
    priority, above = divmod(waiter.rank, 1)  # a rank between two priorities counts as a long wait in the lower
    return int(priority), waiter.due - ASSUMED_START - above * LONGER_THAN_ANY_WAIT
