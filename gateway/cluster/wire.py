"""What replicas store in Redis.

A replica's fields of the shared hash end with it: `REPLICA here`, `REPLICA lease ID`, `REPLICA holds`, `REPLICA secret`
(an Offer), `REPLICA caches` (its latest changes to prompt caches, encrypted) and `REPLICA spent KEY` (a Spent).
`all drain LANE` outlasts the replicas, so later releases must read it. Usage and answers have keys of their own.
Times are on Redis's clock, which is a replica's own plus its `offset`.
"""

import dataclasses
from collections.abc import Iterable

import msgspec

from gateway.cluster.spending import Spent
from gateway.domain import CacheChange, Hold, Lease

EVERYONE = "all"


class Offer(msgspec.Struct):
    """A replica's part in agreeing on a secret."""

    public_key: bytes
    made_at: float  # of the secret that it has
    sealed: dict[str, bytes]  # that secret, by the replica that can open it


read_offer = msgspec.json.Decoder(Offer).decode
read_spent = msgspec.json.Decoder(Spent).decode
read_cache_changes = msgspec.msgpack.Decoder(list[CacheChange]).decode
write_cache_changes = msgspec.msgpack.Encoder().encode
_lease = msgspec.json.Decoder(Lease).decode
_holds = msgspec.json.Decoder(list[Hold]).decode
read_message = msgspec.json.Decoder(tuple[str, int, list[str]]).decode  # epoch, sequence number, fields and values


def write_lease(lease: Lease, offset: float) -> str:
    return msgspec.json.encode(_shifted(dataclasses.replace(lease), offset)).decode()


def read_lease(value: str, offset: float) -> Lease:
    return _shifted(_lease(value), -offset)


def write_holds(holds: list[Hold], offset: float) -> str:
    entries = [dataclasses.replace(hold, since=hold.since + offset) for hold in holds]
    return msgspec.json.encode(entries).decode() if entries else ""


def read_holds(value: str, offset: float) -> list[Hold]:
    return [dataclasses.replace(hold, since=hold.since - offset) for hold in _holds(value or "[]")]


def write_offer(offer: Offer) -> str:
    return msgspec.json.encode(offer).decode()


def write_spent(spent: Spent) -> str:
    return msgspec.json.encode(spent).decode()


def write_drains(lanes: Iterable[str], drained: bool) -> dict[str, str]:
    return {f"{EVERYONE} drain {lane}": "1" * drained for lane in lanes}


def _shifted(lease: Lease, seconds: float) -> Lease:
    lease.admitted_at += seconds
    lease.counted_at += seconds
    if lease.first_at is not None:
        lease.first_at += seconds
    return lease
