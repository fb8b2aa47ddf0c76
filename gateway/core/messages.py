"""What the scheduler asks its driver to do, and the facts that need a type of their own."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gateway.core.fleet.lane import Allowances, Lane
from gateway.core.fleet.lease import Lease
from gateway.core.model.reuse import Reuse
from gateway.core.model.speed.sampler import StreamProgress
from gateway.domain import NO_USAGE, Api, CacheChange, Code, Demand, Kind, PauseCause, Reason, Refusal, Usage, Wants


class Grant(Struct, frozen=True, eq=False):
    """A lease of this replica's, with the request that has it. Only the scheduler changes what it refers to."""

    demand: Demand
    lane: Lane
    lease: Lease
    progress: StreamProgress
    reuse: Reuse
    predicted_speed: float | None
    predicted_first_at: float  # when its first token is due
    predicted_load: float | None = None  # seconds of that, if it has its model loaded


class Wait(NamedTuple):
    """Why a request waited, if it did, and why other lanes were not taken."""

    cause: Code | None = None
    reasons: tuple[Reason, ...] = ()


class Start(NamedTuple):
    grant: Grant
    wait: Wait


class Refuse(NamedTuple):
    demand: Demand
    refusal: Refusal
    wait: Wait


class Pause(NamedTuple):
    """End this attempt as `Paused`, or report that it cannot be."""

    grant: Grant
    cause: PauseCause
    for_request: str  # the id of the request that needs its place, or whose floor it endangers


class FloorLost(NamedTuple):
    """The attempt's floor is lost for good, and so is no longer defended."""

    grant: Grant


class Probe(NamedTuple):
    """Send these requests of the gateway's own, all at once. They have their leases, on one lane."""

    grants: tuple[Grant, ...]


class Ask(NamedTuple):
    """Ask the lane for one token, with no lease, for as long as `lane.silence.asked`. Report if it has `answered`."""

    lane: Lane
    api: Api


class Abandon(NamedTuple):
    """End this attempt as `Failed`, since its lane has hung."""

    grant: Grant


class ShareCache(NamedTuple):
    """Tell the other replicas."""

    change: CacheChange


class SaveProfile(NamedTuple):
    """The lane is leaving the fleet."""

    lane: Lane


class Warn(NamedTuple):
    message: str


Command = Start | Refuse | Pause | FloorLost | Probe | Ask | Abandon | ShareCache | SaveProfile | Warn


class Limitation(Enum):
    """What an attempt turns out not to allow, once it has met its lane."""

    NO_SLICES = auto()  # the rest of its prompt is prefilled in the engine's own steps
    NO_STOP_IN_PREFILL = auto()
    NO_RESUME = auto()  # it may still give way by a restart
    NO_PAUSE = auto()  # it runs on, whatever it is doing
    UNSEEN = auto()  # its tokens cannot be seen as they are decoded, and so cannot be resumed from


class Replicas(NamedTuple):
    """What this replica has heard of the others."""

    leases: Mapping[str, Lease] = {}  # all of theirs, by a name that stays as a lease progresses
    wants: Wants = Wants()  # all of theirs
    admitted: Sequence[Lease] = ()  # those of `leases` that have begun since the last news
    cache_changes: Sequence[CacheChange] = ()  # since the last news
    drained: frozenset[str] = frozenset()  # lane names
    sharers: int | None = None  # while they cannot be heard, how many share each lane; 0 if none may then serve
    allowances: Allowances | None = None  # during an outage, in place of equal shares


class Finished(NamedTuple):
    usage: Usage = NO_USAGE


class Paused(NamedTuple):
    """It was ended on purpose, and its request will ask again."""

    usage: Usage = NO_USAGE


class Failed(NamedTuple):
    kind: Kind
    summary: str  # safe to log
    usage: Usage = NO_USAGE


class Dropped(NamedTuple):
    """The lease was given back with no verdict on the lane: its client left, or it was never used."""

    usage: Usage = NO_USAGE
    sent: bool = True


Outcome = Finished | Paused | Failed | Dropped
