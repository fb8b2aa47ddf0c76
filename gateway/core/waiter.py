"""A request in the queue."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gateway.core.commands import Wait
from gateway.core.lane import Lane
from gateway.core.shares import Group
from gateway.domain import Code, Demand, Lease, Priority, Reason

ASSUMED_START = 10  # seconds; the start target by which a request that has none is ordered
LATE_PATIENCE = 60  # seconds for which a request that will be late anyway lets those go first that need not be
FIRST = Priority.HIGH + 1  # the rank of a waiter that has been kept back for as long as any may be
FLOOR_RUNNING = Priority.HIGH + 0.5  # that of a paused answer whose reserve is being spent
JUST_ABOVE = 0.25


@dataclass(slots=True, eq=False)
class Waiter:
    demand: Demand
    group: Group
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
        return self.demand.arrived + (self.demand.start_within or ASSUMED_START) + LATE_PATIENCE * self.late

    @property
    def rank(self) -> float:
        """Its priority, or a place above or between the priorities."""
        demand, resume = self.demand, self.demand.resume
        if self.out_of_time or self.group.turn(demand.priority):
            return FIRST
        if resume and demand.floor and resume.first_at is not None:
            return FLOOR_RUNNING
        return max(demand.priority, self.claim)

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
