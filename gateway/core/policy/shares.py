"""Shares of lane time: equal ones for the keys of one priority, and a tenth for a priority that others crowd out.

A key's users divide that key's share equally, so naming more of them gains it nothing.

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
    MOST_SHARERS,
    TURN,
)
from gateway.domain import Priority

Lanes = frozenset[str]  # the ids of those that a route has
CROWD = " "  # stands for a key's waiting users beyond `MOST_SHARERS`; no user's name is blank


@dataclass(slots=True)
class _Credit:
    """The time that a priority is owed on one route's lanes."""

    busy: int  # how many of them have work of this priority, from any route
    earners: int = 0  # its waiters that only other work keeps from starting
    owed: float = 0  # seconds


class _Users:
    """The users of one key who wait or run. One who does neither is forgotten, since names are the client's to make.

    Any number may run, so nothing here goes through more than those who wait.
    """

    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()  # requests
        self._running: Counter[str] = Counter()  # slots
        self._base: dict[str, float] = {}  # see `_served`
        self._clock = 0.0  # seconds for which the key has run anything
        self._least = 0.0  # what the least served waiter has had, or had when there last was one

    def __len__(self) -> int:
        return len(self._base)

    def count(self, seconds: float) -> None:
        self._clock += seconds
        self._find_least()

    def standing(self, user: str) -> int:
        """It counts from the least served waiter, so that a key's long past does not come into it."""
        if user not in self._base or len(self) == 1:
            return 0
        return int(self._lead(user) / KEY_QUANTUM) + self._running[user]

    def change(self, user: str, waiting: int = 0, running: int = 0) -> None:
        """So many more of its requests wait, and so many more slots run. Either may be negative."""
        lead = self._lead(user)
        _take(self.waiting, user, -waiting)
        _take(self._running, user, -running)
        self._base[user] = self._least + lead - self._running[user] * self._clock
        if user not in self.waiting and user not in self._running:
            del self._base[user]
            # The others are let off their part of its lead, or a stream of new names would keep them waiting for ever.
            for other in self.waiting:
                self._base[other] -= min(lead / len(self), self._lead(other))
        self._find_least()

    def _served(self, user: str) -> float:
        """Slot-seconds."""
        return self._base[user] + self._running[user] * self._clock

    def _lead(self, user: str) -> float:
        """As for keys, one who was not waiting has saved up nothing, and is not made to pay for a long past."""
        lead = max(self._served(user) - self._least, 0) if user in self._base else 0
        return lead if user in self.waiting else min(lead, LONGEST_LEAD)

    def _find_least(self) -> None:
        if self.waiting:
            self._least = min(map(self._served, self.waiting))


@dataclass(slots=True)
class _Class:
    """The requests of one priority in one group."""

    served: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # slot-seconds, by key
    waiting: Counter[str] = field(default_factory=Counter)  # requests, by key
    running: Counter[str] = field(default_factory=Counter)  # slots, by key
    lanes: Counter[str] = field(default_factory=Counter)  # leases, by lane id
    users: defaultdict[str, _Users] = field(default_factory=lambda: defaultdict(_Users))  # by key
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
                each.users[key].count(seconds)
            for lanes, credit in each.credits.items():
                earned = LEAST_SHARE * len(lanes) if credit.earners and (higher_waits or higher_runs) else 0
                # Time that nobody more urgent was waiting for pays what is owed, and leaves only a little debt.
                free_debt = max(min(credit.owed, 0) - FREE_TIME * credit.busy * seconds, -LONGEST_TURN)
                least = -DEEPEST_DEBT if higher_waits else min(credit.owed, free_debt)
                most = LONGEST_TURN if credit.earners or credit.busy else 0
                credit.owed = min(max(credit.owed + (earned - credit.busy) * seconds, least), most)
            higher_waits, higher_runs = higher_waits or bool(each.waiting), higher_runs or bool(each.lanes)

    def sharer(self, priority: Priority, key: str, user: str) -> str:
        """Whose share a new request of this user draws on: the `user` of the methods below."""
        waiting = self._classes[priority].users[key].waiting
        return user if user in waiting or len(waiting) < MOST_SHARERS else CROWD

    def begin_waiting(self, priority: Priority, key: str, user: str) -> None:
        self.level(priority, key)
        each = self._classes[priority]
        each.waiting[key] += 1
        each.users[key].change(user, waiting=1)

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

    def end_waiting(self, priority: Priority, key: str, user: str) -> None:
        each = self._classes[priority]
        _take(each.waiting, key, 1)
        each.users[key].change(user, waiting=-1)

    def begin_running(self, priority: Priority, key: str, user: str, lane_id: str, slots: int) -> None:
        each = self._classes[priority]
        each.running[key] += slots
        each.users[key].change(user, running=slots)
        if lane_id not in each.lanes:
            each.note_busy(lane_id, 1)
        each.lanes[lane_id] += 1

    def end_running(self, priority: Priority, key: str, user: str, lane_id: str, slots: int) -> None:
        each = self._classes[priority]
        _take(each.running, key, slots)
        each.users[key].change(user, running=-slots)
        _take(each.lanes, lane_id, 1)
        if lane_id not in each.lanes:
            each.note_busy(lane_id, -1)

    def standing(self, priority: Priority, key: str, user: str) -> tuple[int, int]:
        """The key's, then its user's. Lower goes first. The deposit keeps one from taking every free slot at once."""
        each = self._classes[priority]
        return int(each.served[key] / KEY_QUANTUM) + each.running[key], each.users[key].standing(user)

    def turn(self, priority: Priority, lanes: Lanes) -> float:
        """The seconds for which a request of this priority now goes first, and is not paused. Usually none."""
        credit = self._classes[priority].credits.get(lanes)
        return credit.owed if credit and credit.owed >= TURN and not credit.busy else 0


def _take(counter: Counter[str], name: str, count: int) -> None:
    counter[name] -= count
    if not counter[name]:
        del counter[name]
