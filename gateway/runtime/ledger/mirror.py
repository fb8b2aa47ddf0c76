"""This replica's copy of what the others have in Redis, kept in the lists that admission reads."""

import logging
from collections.abc import Iterable

from gateway.domain import Hold, Lease
from gateway.runtime.ledger import wire
from gateway.runtime.ledger.local import Ledger
from gateway.runtime.ledger.secret import Keyring

log = logging.getLogger("pacelane")


class Mirror:
    def __init__(self, ledger: Ledger, replica: str, keyring: Keyring) -> None:
        self.epoch = ""  # changes when Redis loses its data
        self.seen = 0  # the sequence number of the last change applied
        self.offset = 0.0  # Redis's clock less this process's
        self.replicas: set[str] = set()  # the others
        self.leases: dict[str, Lease] = {}  # by field
        self.holds: dict[str, list[Hold]] = {}  # by field
        self._ledger = ledger
        self._replica = replica
        self._keyring = keyring
        self._lanes: set[str] = set()  # changed since the ledger's listeners were last told
        self._batches: set[str] = set()  # of those, where a stream began, ended or had its first token
        self._keys: set[str] = set()  # those that have had a stream end
        self._drains = False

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
                if lease.first_at is None:  # else it is an old one, registered again
                    self._ledger.on_admission(lease)
            self._replay_caches(zip(pairs[::2], pairs[1::2], strict=False))
        return True

    def replace(self, epoch: str, number: int, state: dict[str, str], keep_absent: bool) -> None:
        """With `keep_absent`, replicas that Redis does not list are taken to be about to register again."""
        self.epoch, self.seen = epoch, number
        fields = [*self.leases, *self.holds, *(f"{replica} here" for replica in self.replicas)]
        if keep_absent:
            fields = [field for field in fields if f"{field.partition(' ')[0]} here" in state]
        else:
            fields += wire.write_drains(self._ledger.drained, True)
        self._apply([*((field, "") for field in fields if field not in state), *state.items()])

    def clear(self) -> None:
        self._apply((field, "") for field in [*self.leases, *self.holds])

    def announce(self) -> None:
        lanes, batches, keys, drains = self._lanes, self._batches, self._keys, self._drains
        self._lanes, self._batches, self._keys, self._drains = set(), set(), set(), False
        if keys:
            self._ledger.on_keys(keys)
        if drains:
            self._ledger.on_state()
        if lanes:
            self._ledger.on_leases(lanes, batches)

    def _apply(self, changes: Iterable[tuple[str, str]]) -> None:
        for field, value in changes:
            owner, kind, name = [*field.split(" ", 2), "", ""][:3]
            try:
                if owner == self._replica:
                    continue
                if kind == "lease":
                    self._set_lease(field, value)
                elif kind == "holds":
                    self._set_holds(field, value)
                elif kind == "here":
                    (self.replicas.add if value else self.replicas.discard)(owner)
                    if not value:
                        self._keyring.hear(owner, "")
                elif kind == "secret":
                    self._keyring.hear(owner, value)
                elif kind == "drain" and bool(value) != (name in self._ledger.drained):
                    self._ledger.drained ^= {name}
                    self._drains = True
            except ValueError:
                log.warning("ignoring a value in Redis that cannot be read: %s", field)

    def _replay_caches(self, changes: Iterable[tuple[str, str]]) -> None:
        """These are events, and not state: each counts once, when it is announced."""
        for field, value in changes:
            owner, _, kind = field.partition(" ")
            if kind == "caches" and value and owner != self._replica:
                try:
                    for change in self._keyring.open(value):
                        self._ledger.on_cache(change)
                except ValueError:
                    log.warning("ignoring a value in Redis that cannot be read: %s", field)

    def _set_lease(self, field: str, value: str) -> None:
        old, new = self.leases.get(field), wire.read_lease(value, self.offset) if value else None
        if old:
            self._ledger.remove(self.leases.pop(field))
        if new:
            self.leases[field] = new
            self._ledger.add(new)
        elif old:
            self._keys.add(old.key)
        if lease := new or old:
            self._lanes.add(lease.lane)
            if not (old and new) or (old.first_at is None) != (new.first_at is None):
                self._batches.add(lease.lane)

    def _set_holds(self, field: str, value: str) -> None:
        new = wire.read_holds(value, self.offset)
        for hold in self.holds.pop(field, ()):
            self._ledger.holds[hold.lane].remove(hold)
            self._lanes.add(hold.lane)
        for hold in new:
            self._ledger.holds[hold.lane].append(hold)
        if new:
            self.holds[field] = new
