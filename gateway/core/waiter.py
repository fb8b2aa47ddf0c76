"""A request in the queue."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from gateway.core.commands import Wait
from gateway.core.lane import Lane
from gateway.domain import Code, Demand, Priority, Reason

AGEING = 60  # seconds of waiting that raise priority one level


@dataclass(slots=True, eq=False)
class Waiter:
    demand: Demand
    turn: float = 0  # its place in the rotation between keys
    line: Hashable = None
    reasons: dict[str, Reason] = field(default_factory=dict)  # the latest for each lane, by its name
    key_limit: Reason | None = None  # while its key is at its limit
    cause: Code | None = None  # the rule that it last waited on
    behind: Reason | None = None  # the same in words, if it held something then
    hold: Lane | None = None
    wide: bool = False  # whether the hold covers that lane's neighbours and partners too

    def priority(self, now: float) -> int:
        return min(self.demand.priority + int((now - self.demand.arrived) / AGEING), Priority.HIGH)

    def order(self, now: float) -> tuple[int, float, float]:
        return -self.priority(now), self.turn, self.demand.arrived

    @property
    def obstacles(self) -> list[Reason]:
        return [*self.reasons.values(), self.key_limit] if self.key_limit else list(self.reasons.values())

    def account(self) -> Wait:
        """Why it waited, and then why other lanes were not taken."""
        reasons = dict.fromkeys([self.behind, *self.obstacles]) if self.behind else self.obstacles
        return Wait(self.cause, tuple(reasons))
