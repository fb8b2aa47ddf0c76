"""This replica's copy of what the others have in Redis."""

import logging
from collections.abc import Iterable
from itertools import chain

from gateway.cluster import wire
from gateway.cluster.secret import Keyring
from gateway.cluster.spending import Spending
from gateway.core.fleet.lease import Lease
from gateway.domain import CacheChange, Wants

log = logging.getLogger("pacelane")


class Mirror:
    def __init__(self, drained: set[str], spending: Spending, replica: str, keyring: Keyring) -> None:
        self.epoch = ""  # changes when Redis loses its data
        self.seen = 0  # the sequence number of the last change applied
        self.offset = 0.0  # Redis's clock less this process's
        self.replicas: set[str] = set()  # the others
        self.leases: dict[str, Lease] = {}  # by field
        self.wants: dict[str, Wants] = {}  # by field
        self._drained = drained  # the ledger's own set
        self._spending = spending  # the ledger's own too
        self._replica = replica
        self._keyring = keyring
        self.changed = False  # since `take_events`
        self._admitted: list[Lease] = []
        self._cache_changes: list[CacheChange] = []

    def follow(self, message: str) -> bool:
        """Applies the next change. False if some have been missed, or it cannot be read."""
        try:
            epoch, number, pairs = wire.read_message(message)
        except ValueError:
            return False
        if epoch != self.epoch or number > self.seen + 1:
            return False
        if number > self.seen:
            self.seen = number
            fresh = [field for field in pairs[::2] if field not in self.leases]
            self._apply(zip(pairs[::2], pairs[1::2], strict=False))
            for lease in filter(None, map(self.leases.get, fresh)):
                if lease.state.first_at is None:  # else it is an old one, registered again
                    self._admitted.append(lease)
            self._replay_caches(zip(pairs[::2], pairs[1::2], strict=False))
        return True

    def replace(self, epoch: str, number: int, state: dict[str, str], keep_absent: bool) -> None:
        """With `keep_absent`, replicas that Redis does not list are taken to be about to register again."""
        self.epoch, self.seen = epoch, number
        fields = [*self.leases, *self.wants, *(f"{replica} here" for replica in self.replicas)]
        if keep_absent:
            fields = [field for field in fields if f"{field.partition(' ')[0]} here" in state]
        else:
            fields += wire.write_drains(self._drained, True)
        self._apply([*((field, "") for field in fields if field not in state), *state.items()])

    def clear(self) -> None:
        self._apply((field, "") for field in [*self.leases, *self.wants])

    def all_wants(self) -> Wants:
        return Wants(*(list(chain(*parts)) for parts in zip(*self.wants.values(), strict=True)))

    def take_events(self) -> tuple[list[Lease], list[CacheChange]]:
        """The leases that have begun and the caches that have changed since it was last asked."""
        events = self._admitted, self._cache_changes
        self._admitted, self._cache_changes, self.changed = [], [], False
        return events

    def _apply(self, changes: Iterable[tuple[str, str]]) -> None:
        for field, value in changes:
            owner, kind, name = [*field.split(" ", 2), "", ""][:3]
            try:
                if owner == self._replica:
                    continue
                self.changed = True
                if kind == wire.STREAM:
                    self._set_lease(field, value)
                elif kind == wire.WANTS:
                    self._set_wants(field, value)
                elif kind == "here":
                    (self.replicas.add if value else self.replicas.discard)(owner)
                    if not value:
                        self._keyring.hear(owner, "")
                elif kind == "secret":
                    self._keyring.hear(owner, value)
                elif kind == "spent" and value:
                    self._spending.hear(wire.read_spent(value))
                elif kind == "drain" and bool(value) != (name in self._drained):
                    self._drained ^= {name}
            except ValueError:
                log.warning("ignoring a value in Redis that cannot be read: %s", field)

    def _replay_caches(self, changes: Iterable[tuple[str, str]]) -> None:
        """These are events, and not state: each counts once, when it is announced."""
        for field, value in changes:
            owner, _, kind = field.partition(" ")
            if kind == "caches" and value and owner != self._replica:
                try:
                    self._cache_changes += self._keyring.open(value)
                except ValueError:
                    log.warning("ignoring a value in Redis that cannot be read: %s", field)

    def _set_lease(self, field: str, value: str) -> None:
        if value:
            self.leases[field] = wire.read_lease(value, self.offset)
        else:
            self.leases.pop(field, None)

    def _set_wants(self, field: str, value: str) -> None:
        if value:
            self.wants[field] = wire.read_wants(value, self.offset)
        else:
            self.wants.pop(field, None)
