"""Whether a request would have its model loaded, what that costs, and whether it may happen now.

Where a server's room is unknown, no load is held back.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.domain import Code, Demand, Reason

LeasesOf = Callable[[Lane], Sequence[Lease]]


class Loading(NamedTuple):
    seconds: float = 0  # until the model is ready
    begins: bool = False  # this request would begin the load, and not only wait for it
    eviction: float | None = None  # seconds that it would take to load again what this load evicts


READY = Loading()


def room_of(lane: Lane) -> int | None:
    """How many models its server keeps loaded."""
    stated = (each.settings.max_loaded for each in (lane, *lane.siblings))
    reported = lane.facts.max_loaded if lane.facts else None
    return min(filter(None, stated), default=reported or lane.server.residency.room_seen)


def is_resident(lane: Lane, now: float) -> bool:
    """Whether its model is loaded or being loaded, and is not making room for another."""
    residency = lane.server.residency
    if lane.leases or residency.has_just_answered(lane.model, now):
        return True
    incoming = _incoming(lane, now)
    if residency.runner_of(lane.model) in map(residency.runner_of, incoming):  # under another of its names
        return True
    if not (lane.loaded or lane.model in residency.loaded):
        return False
    return not (incoming and (room := room_of(lane)) and residency.room_taken_by(residency.loaded | incoming) > room)


def context_in_force(lane: Lane) -> int | None:
    """Of a resident model. None for a default that is not known."""
    if lane.leases:
        return lane.leases[-1].context or lane.context
    return lane.server.residency.contexts.get(lane.model) or lane.context


def would_reload(lane: Lane, demand: Demand, now: float) -> bool:
    """Whether its model is resident with another context than this request is to have."""
    if not (lane.server.engine.heeds_context and is_resident(lane, now)):
        return False
    wanted = lane.context_for(demand)
    if wanted is None:  # the default may well be what is in force, unless a request has just said otherwise
        return any(lease.context for lease in lane.leases)
    return wanted != context_in_force(lane)


def plan(lane: Lane, demand: Demand, leases_of: LeasesOf, victims: Container[Lease], now: float) -> Loading | Reason:
    """`leases_of` leaves out the `victims`, which would be preempted, and perhaps others that would have ended."""
    if not lane.facts or lane.facts.remote:
        return READY
    residency = lane.server.residency
    if would_reload(lane, demand, now):
        if leases_of(lane):
            return Reason(Code.RESIDENCY, lane.name, "is answering with another `num_ctx`, and would be loaded again")
        seconds = residency.load_seconds(lane.facts)
        return Loading(seconds, begins=True, eviction=seconds)
    if lane.loaded and not lane.siblings:
        return READY
    if is_resident(lane, now):
        rest = _rest_of_load(lane, now)
        # A server gives a load up once nobody waits for it, and the newcomer would then begin it again.
        if not rest.seconds or any(lease not in victims for lease in lane.leases):
            return rest
    seconds, room = residency.load_seconds(lane.facts), room_of(lane)
    others = (residency.loaded | _incoming(lane, now)) - {lane.model}
    if room is None or residency.room_taken_by(others) < room:
        return Loading(seconds, begins=True)
    running = list(dict.fromkeys(each.model for each in _local_siblings(lane) if leases_of(each)))
    if running and not (lane.server.engine.evicts_idle_first and residency.room_taken_by(running) < room):
        message = f"loading it could evict {' or '.join(running)}, which is answering; the server has room for {room}"
        return Reason(Code.RESIDENCY, lane.name, message)
    idle = (facts for facts in lane.server.report.models if facts.model in others and facts.model not in running)
    return Loading(seconds, begins=True, eviction=min(map(residency.load_seconds, idle), default=0))


def _incoming(lane: Lane, now: float) -> set[str]:
    """The server's other models that have been asked for, and are not reported as loaded yet."""
    answered = lane.server.residency.has_just_answered
    unloaded = (each for each in _local_siblings(lane) if not each.loaded)
    return {each.model for each in unloaded if each.leases or answered(each.model, now)}


def _local_siblings(lane: Lane) -> Iterator[Lane]:
    return (each for each in lane.siblings if not (each.facts and each.facts.remote))


def _rest_of_load(lane: Lane, now: float) -> Loading:
    if lane.loaded or not (lane.facts and lane.leases) or not all(lease.in_prefill(now) for lease in lane.leases):
        return READY
    began = min(lease.admitted_at for lease in lane.leases)
    return Loading(max(began + lane.server.residency.load_seconds(lane.facts) - now, 0))
