"""A request in the queue."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Wait
from gateway.core.model.reserves import carried_reserve
from gateway.core.policy.shares import Group, Lanes
from gateway.domain import Code, Demand, Lease, Priority, Reason

ASSUMED_START = 10  # seconds; the start target by which a request that has none is ordered
LATE_PATIENCE = 60  # seconds for which a request that will be late anyway lets those go first that need not be
FIRST = Priority.HIGH + 1  # the rank of a waiter that has been kept back for as long as any may be
FLOOR_RUNNING = Priority.HIGH + 0.5  # that of a paused answer whose reserve is being spent
JUST_ABOVE = 0.25
AMPLE_RESERVE = 120  # seconds; a paused answer that has more waits like any request of its priority


@dataclass(slots=True, eq=False)
class Waiter:
    demand: Demand
    group: Group
    lanes: Lanes
    earns: bool = False  # time for its priority; see `shares`
    floor_presses: bool = False  # it is a paused answer whose reserve is within sight of its end
    line: Hashable = None
    late: bool = False  # it can no longer meet its start target
    out_of_time: bool = False  # it has been paused for all of its `max_wait`
    claim: float = 0  # the rank that it has from pausing other work
    reasons: dict[str, Reason] = field(default_factory=dict)  # the latest for each lane, by its name
    key_limit: Reason | None = None  # while its key is at its limit
    cause: Code | None = None  # the rule that it last waited on
    behind: Reason | None = None  # the same in words, if it held something then
    hold: Lane | None = None
    wide: bool = False  # whether the hold covers that lane's neighbours and partners too

    @property
    def start_by(self) -> float:
        """When its first token is due, if it has a target and has had none."""
        demand = self.demand
        has_begun = demand.resume is not None and demand.resume.first_at is not None
        return math.inf if demand.start_within is None or has_begun else demand.arrived + demand.start_within

    @property
    def due(self) -> float:
        """What orders it among its key's waiters."""
        demand = self.demand
        patience = min(LATE_PATIENCE, demand.max_wait / 4) if self.late else 0
        return demand.arrived + (demand.start_within or ASSUMED_START) + patience

    @property
    def turn(self) -> float:
        return self.group.turn(self.demand.priority, self.lanes)

    @property
    def rank(self) -> float:
        """Its priority, or a place above or between the priorities."""
        if self.out_of_time or self.turn:
            return FIRST
        return FLOOR_RUNNING if self.floor_presses else max(self.demand.priority, self.claim)

    def look_at_reserve(self, now: float) -> None:
        carried = carried_reserve(self.demand, now)
        self.floor_presses = carried is not None and carried < AMPLE_RESERVE

    def earn(self, earns: bool, now: float) -> None:
        if earns != self.earns:
            self.earns = earns
            self.group.count(now)
            self.group.note_earner(self.demand.priority, self.lanes, 1 if earns else -1)

    def claim_place_of(self, victims: Iterable[Lease]) -> None:
        """It goes before those that it pauses, or they would take their places back."""
        has_floor = any(victim.floor and (victim.first_at or victim.carried) is not None for victim in victims)
        self.claim = max(self.claim, (FLOOR_RUNNING if has_floor else self.demand.priority) + JUST_ABOVE)

    @property
    def order(self) -> tuple[float, int, float]:
        """Lower goes first."""
        return -self.rank, self.group.standing(self.demand.priority, self.demand.key), self.due

    @property
    def obstacles(self) -> list[Reason]:
        return [*self.reasons.values(), self.key_limit] if self.key_limit else list(self.reasons.values())

    def account(self) -> Wait:
        """Why it waited, and then why other lanes were not taken."""
        reasons = dict.fromkeys([self.behind, *self.obstacles]) if self.behind else self.obstacles
        return Wait(self.cause, tuple(reasons))
