"""Which lanes are out of service, and whether for long enough to be news."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from gateway.alerts.news import Facts, Sight
from gateway.core.fleet.inventory import NO_SLOTS_HERE, Fleet
from gateway.core.fleet.lane import Lane
from gateway.domain import State

PATIENCE = 15  # seconds out of service
# A lane that has not served yet may be starting with the gateway, or after a reload or a drain.
PATIENCE_AT_FIRST, PATIENCE_FOR_FIRST_LOAD = 60, 900
FORGIVEN_IN = 120  # seconds in service; until then, short outages add up


@dataclass
class _Past:
    has_served: bool = False
    patience_used: float = 0  # at 1, it is news


class LaneWatch:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._past: dict[str, _Past] = {}  # by lane id

    def look(self, elapsed: float, told: Collection[str]) -> dict[str, Sight]:
        """By name. `elapsed` is the seconds since the last look, and `told` the names that are said to be down.

        A lane's name changes as its server lists its models, so an outage goes on under the name that it was told by.
        """
        lanes = self._fleet.lanes.values()
        self._past = {lane.id: self._past.get(lane.id) or _Past() for lane in lanes}
        due_in = {lane: self._due_in(lane, elapsed) for lane in lanes}
        going_on = {name: lane for name in told for lane in self.meant_by(name) if _is_out(lane)}
        known = set(going_on.values())
        new = {lane.name: lane for lane in lanes if _is_out(lane) and lane not in known}
        return {name: Sight(_facts(lane), due_in[lane]) for name, lane in (new | going_on).items()}

    def meant_by(self, name: str) -> list[Lane]:
        """While a server has listed nothing, its one nameless lane stands for each of its models."""
        lanes = self._fleet.lanes.values()
        return self._fleet.named(name) or [n for n in lanes if not n.model and name.startswith(f"{n.name}/")]

    def _due_in(self, lane: Lane, elapsed: float) -> float:
        past, is_loading = self._past[lane.id], lane.health.state is State.LOADING
        if lane.state is State.DRAINED:  # it begins no outage, and ends none
            self._past[lane.id] = _Past()
            return math.inf
        if not _is_out(lane):
            forgiven = elapsed / FORGIVEN_IN if past.has_served else 1
            self._past[lane.id] = _Past(True, max(min(past.patience_used, 1) - forgiven, 0))
            return math.inf
        patience = PATIENCE if past.has_served else PATIENCE_FOR_FIRST_LOAD if is_loading else PATIENCE_AT_FIRST
        past.patience_used += elapsed / patience
        return (1 - past.patience_used) * patience


def _facts(lane: Lane) -> Facts:
    return {"lane": lane.name, "host": lane.placement.host, "state": lane.health.state, "detail": lane.health.detail}


def _is_out(lane: Lane) -> bool:
    """A lane whose slots are all with other replicas serves there."""
    return lane.health.state is not State.UP and lane.health.detail != NO_SLOTS_HERE
