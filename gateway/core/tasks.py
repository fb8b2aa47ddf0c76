"""What the scheduler puts on its agenda."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.policy.order import Waiter


class Look(NamedTuple):
    """At the waiters that want a lane, or with none, at all."""

    lane: Lane | None = None


@dataclass(frozen=True, slots=True)
class Defend:
    """The floors of a lane's streams."""

    lane: Lane


class Refresh(NamedTuple):
    """A lane's rest is over, or with `probes`, the pause in its probes."""

    lane: Lane
    probes: bool = False


class Gone(NamedTuple):
    """A request that was paused on the lane no longer waits to resume there."""

    lane: Lane
    request: str


@dataclass(frozen=True, slots=True)
class Rejoin:
    """A waiter has stood aside for as long as it meant to."""

    waiter: Waiter


class Chore(Enum):
    REBUILD = auto()  # the fleet
    LISTEN = auto()  # for lanes that have hung


REBUILD, LISTEN = Chore
Task = Look | Defend | Refresh | Gone | Rejoin | Chore | Waiter  # a waiter is due at its deadline
