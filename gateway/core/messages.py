"""What the scheduler asks its driver to do, and how the driver reports that an attempt has ended."""

from typing import NamedTuple

from msgspec import Struct

from gateway.core.fleet.lane import Lane
from gateway.core.model.speed.sampler import StreamProgress
from gateway.domain import NO_USAGE, Api, CacheChange, Code, Demand, Kind, Lease, PauseCause, Reason, Refusal, Usage


class Grant(Struct, frozen=True, eq=False):
    """A lease of this replica's, with the request that has it. Only the scheduler changes what it refers to."""

    demand: Demand
    lane: Lane
    lease: Lease
    progress: StreamProgress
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


Command = Start | Refuse | Pause | Probe | Ask | Abandon | ShareCache | SaveProfile | Warn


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
