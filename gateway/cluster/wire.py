"""What replicas store in Redis.

A replica's fields of the shared hash end with it: `REPLICA here`, `REPLICA stream ID` (a Stream), `REPLICA wants`
(Asks), `REPLICA secret` (an Offer), `REPLICA caches` (its latest changes to prompt caches, encrypted) and
`REPLICA spent KEY` (a Spent). A replica ignores kinds of field that it does not know, so a message that changes
gets a new kind.

`all drain LANE` outlasts the replicas, so later releases must read it. Usage and answers have keys of their own.
Times are on Redis's clock, which is a replica's own plus its `offset`.
"""

import math
from collections.abc import Iterable

import msgspec

from gateway.cluster.spending import Spent
from gateway.core.fleet.lease import Lease, LeaseState, Prefill
from gateway.domain import CacheChange, KeyReservation, PauseCause, PauseRequest, Place, Reservation, Wants, Way

EVERYONE = "all"
STREAM, WANTS = "stream", "wants"  # kinds of field
# Seconds. Times are rounded on their way through Redis's clock, by up to a quarter of this. Another replica's waiter
# counts as so much later, or two that are due together could each seem the earlier, and wait for each other.
ROUNDING = 1e-6

_Place = tuple[int, bool, float]


class Stream(msgspec.Struct):
    """A lease, as other replicas are told of it. `Lease`, `LeaseState` and `Prefill` say what the fields mean."""

    id: str
    lane: str
    request: str
    key: str
    route: str
    priority: int
    slots: int
    max_tokens: int | None
    expected_tokens: float
    set_aside: int
    context: int | None
    loss: float
    floor: float
    step: float
    stoppable: bool
    way: Way
    why_not_resumed: str
    watched: bool
    tokens: float
    prefill: tuple[int, int, float, float, float]  # tokens, uncached, stall, whole_stall, step
    slice_tokens: int
    times: list[float | None]  # admitted_at, start_by, protected_until, begins_at, counted_at; None is never
    first_at: float | None
    resume_by: float | None
    asked_floor: float = 0
    written_before: int = 0
    answer_began: float | None = None


# Those of its fields that are copied as they are.
_TERMS = (
    "id",
    "lane",
    "request",
    "key",
    "route",
    "priority",
    "slots",
    "max_tokens",
    "expected_tokens",
    "set_aside",
    "context",
    "loss",
    "asked_floor",
    "written_before",
)
_STATE = ("floor", "step", "stoppable", "way", "why_not_resumed", "watched", "tokens")


class Asks(msgspec.Struct):
    """What a replica wants of the others."""

    lanes: list[tuple[str, bool, _Place]]  # reservations
    keys: list[tuple[str, _Place]]
    pauses: list[tuple[str, PauseCause, str]]


class Offer(msgspec.Struct):
    """A replica's part in agreeing on a secret."""

    public_key: bytes
    made_at: float  # of the secret that it has
    sealed: dict[str, bytes]  # that secret, by the replica that can open it


read_offer = msgspec.json.Decoder(Offer).decode
read_spent = msgspec.json.Decoder(Spent).decode
read_cache_changes = msgspec.msgpack.Decoder(list[CacheChange]).decode
write_cache_changes = msgspec.msgpack.Encoder().encode
_stream = msgspec.json.Decoder(Stream).decode
_asks = msgspec.json.Decoder(Asks).decode
read_message = msgspec.json.Decoder(tuple[str, int, list[str]]).decode  # epoch, sequence number, fields and values


def write_lease(lease: Lease, offset: float) -> str:
    state, prefill = lease.state, lease.state.prefill
    times = lease.admitted_at, lease.start_by, lease.protected_until, prefill.begins_at, state.counted_at
    stream = Stream(
        **{name: getattr(lease, name) for name in _TERMS},
        **{name: getattr(state, name) for name in _STATE},
        prefill=(prefill.tokens, prefill.uncached, prefill.stall, prefill.whole_stall, prefill.step),
        slice_tokens=prefill.slice_tokens,
        times=[None if time == math.inf else time + offset for time in times],
        first_at=_shifted(state.first_at, offset),
        resume_by=_shifted(lease.resume_by, offset),
        answer_began=_shifted(lease.answer_began, offset),
    )
    return msgspec.json.encode(stream).decode()


def read_lease(value: str, offset: float) -> Lease:
    stream = _stream(value)
    times = (math.inf if time is None else time - offset for time in stream.times)
    admitted_at, start_by, protected_until, begins_at, counted_at = times
    state = LeaseState(
        Prefill(*stream.prefill, stream.slice_tokens, begins_at),
        first_at=_shifted(stream.first_at, -offset),
        counted_at=counted_at,
        **{name: getattr(stream, name) for name in _STATE},
    )
    return Lease(
        state=state,
        admitted_at=admitted_at,
        start_by=start_by,
        protected_until=protected_until,
        resume_by=_shifted(stream.resume_by, -offset),
        answer_began=_shifted(stream.answer_began, -offset),
        **{name: getattr(stream, name) for name in _TERMS},
    )


def write_wants(wants: Wants, offset: float) -> str:
    """Empty if there are none."""
    if not any(wants):
        return ""

    def written(place: Place) -> _Place:
        return place.rank, place.has_not_preempted, place.due + offset

    lanes = [(each.lane, each.wide, written(each.place)) for each in wants.lanes]
    keys = [(each.key, written(each.place)) for each in wants.keys]
    return msgspec.json.encode(Asks(lanes, keys, list(wants.pauses))).decode()


def read_wants(value: str, offset: float) -> Wants:
    def read(place: _Place) -> Place:
        rank, has_not_preempted, due = place
        return Place(rank, has_not_preempted, due - offset + ROUNDING)

    asks = _asks(value)
    return Wants(
        [Reservation(lane, wide, read(place)) for lane, wide, place in asks.lanes],
        [KeyReservation(key, read(place)) for key, place in asks.keys],
        [PauseRequest(*each) for each in asks.pauses],
    )


def write_offer(offer: Offer) -> str:
    return msgspec.json.encode(offer).decode()


def write_spent(spent: Spent) -> str:
    return msgspec.json.encode(spent).decode()


def write_drains(lanes: Iterable[str], drained: bool) -> dict[str, str]:
    return {f"{EVERYONE} drain {lane}": "1" * drained for lane in lanes}


def _shifted(time: float | None, seconds: float) -> float | None:
    return None if time is None else time + seconds
