"""Shares of lane time: equal ones for the keys of one priority, and a tenth for a priority that others crowd out.

Routes that contend for the same hardware, directly or through others, form a group. Each group has its own accounts.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gateway.domain import Priority

KEY_QUANTUM = 1.0  # slot-seconds by which a key must be ahead to go after the others; also each lease's deposit
LONGEST_LEAD = 30  # slot-seconds that a key can be ahead by when it starts to wait
LEAST_SHARE = 0.11  # of a contended lane's time, for a lower priority: a tenth, and some for turns that come late
TURN = 1.0  # seconds that a priority must be owed before it goes first
DEEPEST_DEBT = 30  # seconds


@dataclass(slots=True)
class _Class:
    """The requests of one priority in one group."""

    served: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # slot-seconds, by key
    waiting: Counter[str] = field(default_factory=Counter)  # requests, by key
    running: Counter[str] = field(default_factory=Counter)  # slots, by key
    lanes: Counter[str] = field(default_factory=Counter)  # leases, by lane id
    width: int = 1  # the lanes that its last waiter could use
    owed: float = 0  # seconds


class Group:
    def __init__(self) -> None:
        self._classes = {priority: _Class() for priority in reversed(Priority)}  # highest first
        self._counted_at = 0.0

    def count(self, now: float) -> None:
        """Brings the accounts up to date. It must come before each change, and before they are read."""
        seconds, self._counted_at = now - self._counted_at, now
        higher_waits = higher_runs = False
        for each in self._classes.values() if seconds > 0 else ():
            if not (each.waiting or each.lanes or each.owed > 0):
                continue
            for key, slots in each.running.items():
                each.served[key] += slots * seconds
            earned = LEAST_SHARE * each.width if each.waiting and (higher_waits or higher_runs) else 0
            # Time that nobody more urgent was waiting for is free, and leaves no debt.
            least = -DEEPEST_DEBT if higher_waits else min(each.owed, 0)
            each.owed = max(each.owed + (earned - len(each.lanes)) * seconds, least)
            if not (each.waiting or each.lanes):
                each.owed = min(each.owed, 0)
            higher_waits, higher_runs = higher_waits or bool(each.waiting), higher_runs or bool(each.lanes)

    def begin_waiting(self, priority: Priority, key: str, lanes: int) -> None:
        self.level(priority, key)
        each = self._classes[priority]
        each.waiting[key] += 1
        each.width = lanes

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
        each.lanes[lane_id] += 1

    def end_running(self, priority: Priority, key: str, lane_id: str, slots: int) -> None:
        each = self._classes[priority]
        _take(each.running, key, slots)
        _take(each.lanes, lane_id, 1)

    def standing(self, priority: Priority, key: str) -> int:
        """Lower goes first. The deposit keeps one key from taking every slot that comes free at once."""
        each = self._classes[priority]
        return int(each.served[key] / KEY_QUANTUM) + each.running[key]

    def turn(self, priority: Priority) -> float:
        """The seconds for which a request of this priority now goes first, and is not paused. Usually none."""
        each = self._classes[priority]
        return each.owed if each.owed >= TURN and not each.lanes else 0


def _take(counter: Counter[str], name: str, count: int) -> None:
    counter[name] -= count
    if not counter[name]:
        del counter[name]
