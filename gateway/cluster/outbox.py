"""What this replica has yet to tell Redis, and the claims that wait for its answer."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.cluster import wire
from gateway.cluster.names import Kept
from gateway.cluster.secret import Keyring
from gateway.cluster.spending import Spent
from gateway.core.fleet.lease import Lease
from gateway.domain import CacheChange, Wants

BACKLOG, PER_EXCHANGE = 2000, 500  # records and profiles; the second keeps an exchange quick

Progress = tuple[float | None, float]  # a lease's `first_at` and `counted_at`


class Claim(NamedTuple):
    scopes: Sequence[str]
    seen: int  # the last change that its decision knew of
    granted: asyncio.Future[bool]


class Outbox:
    def __init__(self, replica: str) -> None:
        self.changes: dict[str, str] = {}  # field -> value, or "" to delete it
        self.own: dict[Lease, Progress | None] = {}  # the leases that stand -> their progress as Redis has it
        self.claims: dict[Lease, Claim] = {}  # until `confirm` has its answer
        self.cache_changes: deque[CacheChange] = deque(maxlen=PER_EXCHANGE)
        self._replica = replica
        self._wants = self._offer = ""  # as Redis has them
        self._unheard: dict[str, str] = {}  # drains and resumes made during an outage
        self._kept: deque[tuple[int, str, str]] = deque(maxlen=BACKLOG)

    @property
    def drains(self) -> dict[str, str]:
        return {field: value for field, value in self.changes.items() if field.startswith(wire.EVERYONE)}

    @property
    def full(self) -> bool:
        return len(self._kept) >= PER_EXCHANGE

    def leases(self) -> list[Lease]:
        """Those that stand, and those that still may."""
        return [*self.own, *(lease for lease, claim in self.claims.items() if not claim.granted.done())]

    def start_again(self) -> None:
        """Redis is about to forget what it has of this replica."""
        self.own, self._wants, self._offer = dict.fromkeys(self.own), "", ""
        self.changes = self.drains | {f"{self._replica} here": "1"}

    def drain(self, lanes: set[str], drained: bool, heard: bool) -> None:
        self.changes |= (fields := wire.write_drains(lanes, drained))
        self._unheard = {
            field: value for field, value in (self._unheard | fields).items() if not heard or field not in fields
        }

    def repeat_unheard(self) -> None:
        """The others have now registered, perhaps with drains that were resumed here meanwhile."""
        self.changes, self._unheard = self._unheard | self.changes, {}

    def release(self, lease: Lease) -> bool:
        """Whether Redis has the lease, or may be about to."""
        claim, stood = self.claims.pop(lease, None), self.own.pop(lease, False) is not False
        unanswered = claim is not None and (claim.granted.cancelled() or not claim.granted.done())
        if stood or unanswered:
            self.changes[self._field(lease)] = ""
        return stood or unanswered

    def note_spent(self, spent: Spent) -> None:
        self.changes[f"{self._replica} spent {spent.key}"] = wire.write_spent(spent)

    def note_wants(self, wants: Wants, offset: float) -> None:
        if (value := wire.write_wants(wants, offset)) != self._wants:
            self.changes[f"{self._replica} {wire.WANTS}"] = self._wants = value

    def note_caches(self, keyring: Keyring) -> None:
        if (offer := keyring.offer()) != self._offer:
            self.changes[f"{self._replica} secret"] = self._offer = offer
        if self.cache_changes:
            self.changes[f"{self._replica} caches"] = keyring.seal(list(self.cache_changes))
            self.cache_changes.clear()

    def owes_offer(self, keyring: Keyring) -> bool:
        return keyring.offer() != self._offer

    def note_progress(self, offset: float, *, reserves: bool = False, everything: bool = False) -> None:
        """First tokens are always noted. `reserves` adds the later tokens of streams that have a floor."""
        for lease, published in self.own.items():
            progress = lease.state.first_at, lease.state.counted_at
            if progress != published and (
                everything or not published or published[0] != lease.state.first_at or (reserves and lease.state.floor)
            ):
                self.own[lease] = progress
                self.changes[self._field(lease)] = wire.write_lease(lease, offset)

    def keep(self, kind: Kept, name: str, value: bytes) -> None:
        self._kept.append((kind, name, value.decode()))

    def take_kept(self) -> list[tuple[int, str, str]]:
        return [self._kept.popleft() for _ in range(min(len(self._kept), PER_EXCHANGE))]

    def open_claims(self, offset: float) -> dict[Lease, dict[str, Any]]:
        return {
            lease: {
                "field": self._field(lease),
                "value": wire.write_lease(lease, offset),
                "scopes": scopes,
                "seen": seen,
            }
            for lease, (scopes, seen, granted) in self.claims.items()
            if not granted.done()
        }

    def answer(self, lease: Lease, stands: bool) -> None:
        if (claim := self.claims.get(lease)) and not claim.granted.done():
            claim.granted.set_result(stands)
            if stands:
                self.own[lease] = lease.state.first_at, lease.state.counted_at

    def refuse_claims(self) -> None:
        for lease in self.claims:
            self.answer(lease, False)

    def _field(self, lease: Lease) -> str:
        return f"{self._replica} {wire.STREAM} {lease.id}"
