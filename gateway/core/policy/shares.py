"""Shares of lane time: equal ones for the keys of one priority, and a tenth for a priority that others crowd out.

Routes that contend for the same hardware, directly or through others, form a group. Each group has its own accounts.
"""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from gateway.core.policy.tuning import (
    DEEPEST_DEBT,
    FREE_TIME,
    KEY_QUANTUM,
    LEAST_SHARE,
    LONGEST_LEAD,
    LONGEST_TURN,
    TURN,
)
from gateway.domain import Priority

Lanes = frozenset[str]  # the ids of those that a route has


@dataclass(slots=True)
class _Credit:
    """The time that a priority is owed on one route's lanes."""

    busy: int  # how many of them have work of this priority, from any route
    earners: int = 0  # its waiters that only other work keeps from starting
    owed: float = 0  # seconds


@dataclass(slots=True)
class _Class:
    """The requests of one priority in one group."""

    served: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # slot-seconds, by key
    waiting: Counter[str] = field(default_factory=Counter)  # requests, by key
    running: Counter[str] = field(default_factory=Counter)  # slots, by key
    lanes: Counter[str] = field(default_factory=Counter)  # leases, by lane id
    credits: dict[Lanes, _Credit] = field(default_factory=dict)

    def credit(self, lanes: Lanes) -> _Credit:
        if lanes not in self.credits:
            self.credits[lanes] = _Credit(busy=len(lanes.intersection(self.lanes)))
        return self.credits[lanes]

    def note_busy(self, lane_id: str, change: int) -> None:
        for lanes, credit in self.credits.items():
            credit.busy += change * (lane_id in lanes)


class Group:
    def __init__(self) -> None:
        self._classes = {priority: _Class() for priority in reversed(Priority)}  # highest first
        self._counted_at = 0.0

    def count(self, now: float) -> None:
        """Brings the accounts up to date. It must come before each change, and before they are read."""
        seconds, self._counted_at = now - self._counted_at, now
        higher_waits = higher_runs = False
        for each in self._classes.values() if seconds > 0 else ():
            if not (each.running or each.waiting or each.credits):
                continue
            for key, slots in each.running.items():
                each.served[key] += slots * seconds
            for lanes, credit in each.credits.items():
                earned = LEAST_SHARE * len(lanes) if credit.earners and (higher_waits or higher_runs) else 0
                # Time that nobody more urgent was waiting for pays what is owed, and leaves only a little debt.
                free_debt = max(min(credit.owed, 0) - FREE_TIME * credit.busy * seconds, -LONGEST_TURN)
                least = -DEEPEST_DEBT if higher_waits else min(credit.owed, free_debt)
                most = LONGEST_TURN if credit.earners or credit.busy else 0
                credit.owed = min(max(credit.owed + (earned - credit.busy) * seconds, least), most)
            higher_waits, higher_runs = higher_waits or bool(each.waiting), higher_runs or bool(each.lanes)

    def begin_waiting(self, priority: Priority, key: str) -> None:
        self.level(priority, key)
        self._classes[priority].waiting[key] += 1

    def note_earner(self, priority: Priority, lanes: Lanes, change: int) -> None:
        """A waiter has begun (1) or ceased (-1) to earn time for its priority."""
        self._classes[priority].credit(lanes).earners += change

    def keep_only(self, in_use: Container[Lanes]) -> None:
        """Closes the accounts of lanes that are no longer a route's, unless a waiter still earns in them."""
        for each in self._classes.values():
            each.credits = {lanes: c for lanes, c in each.credits.items() if lanes in in_use or c.earners}

    def level(self, priority: Priority, key: str) -> None:
        """A key that was not waiting has saved up nothing, and is not made to pay for a long past."""
        each = self._classes[priority]
        if each.waiting and key not in each.waiting:
            least = min(each.served[other] for other in each.waiting)
            each.served[key] = min(max(each.served[key], least), least + LONGEST_LEAD)

    def end_waiting(self, priority: Priority, key: str) -> None:
        _take(self._classes[priority].waiting, key, 1)

    def begin_running(self, priority: Priority, key: str, lane_id: str, slots: int) -> None:
        each = self._classes[priority]
        each.running[key] += slots
        if lane_id not in each.lanes:
            each.note_busy(lane_id, 1)
        each.lanes[lane_id] += 1

    def end_running(self, priority: Priority, key: str, lane_id: str, slots: int) -> None:
        each = self._classes[priority]
        _take(each.running, key, slots)
        _take(each.lanes, lane_id, 1)
        if lane_id not in each.lanes:
            each.note_busy(lane_id, -1)

    def standing(self, priority: Priority, key: str) -> int:
        """Lower goes first. The deposit keeps one key from taking every slot that comes free at once."""
        each = self._classes[priority]
        return int(each.served[key] / KEY_QUANTUM) + each.running[key]

    def turn(self, priority: Priority, lanes: Lanes) -> float:
        """The seconds for which a request of this priority now goes first, and is not paused. Usually none."""
        credit = self._classes[priority].credits.get(lanes)
        return credit.owed if credit and credit.owed >= TURN and not credit.busy else 0


def _take(counter: Counter[str], name: str, count: int) -> None:
    counter[name] -= count
    if not counter[name]:
        del counter[name]
