"""Who owns files and jobs. A key's name does not say, as it may be given to someone else, nor does a secret, which may
be replaced. So each owner has an id, and the store remembers the secrets that it has had, and whether it was removed.
"""

import hmac
import time
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, insert, select, update

from gateway.jobs.nouns import NOBODY, Held, new_id
from gateway.jobs.store.tables import owners, secrets, version

Digests = Mapping[str, Sequence[bytes]]  # of each key's secrets, by its name

REPEAT_SECONDS = 10  # between a replica's calls of `agree`, so that the config which outlasts a rollout prevails
FORGOTTEN_SECONDS = 3 * REPEAT_SECONDS  # after which no replica can be lacking an owner any more


def agree(connection: Connection, keys: Digests, before: Held | None) -> Held:
    """Finds each key's owner, and marks all other owners as removed. `before` is what this gateway last got."""
    connection.execute(select(version).with_for_update())  # or two replicas could each make an owner for one key
    known = {(row.name, row.fingerprint): row.owner for row in connection.execute(select(secrets))}
    ever_used = {fingerprint for _, fingerprint in known}
    staying = {row.name: row.id for row in connection.execute(select(owners).where(owners.c.missed_at.is_(None)))}
    if before is not None:
        staying = dict(staying.items() & before.items())
    held = {}
    for name, digests in keys.items():
        fingerprints = list(dict.fromkeys(map(_fingerprint, digests)))
        owner = next(filter(None, (known.get((name, each)) for each in fingerprints)), None)
        if owner is None and ever_used.isdisjoint(fingerprints):  # or else another key has taken this name
            owner = staying.get(name)
        held[name] = owner or _create(connection, name)
        for fingerprint in fingerprints:
            if (name, fingerprint) not in known:
                connection.execute(insert(secrets).values(name=name, fingerprint=fingerprint, owner=held[name]))
    _mark(connection, set(held.values()), set((before or {}).values()))
    return held or {"": NOBODY}


def name_of(connection: Connection, owner: str) -> str:
    return connection.scalar(select(owners.c.name).where(owners.c.id == owner)) or ""


def _create(connection: Connection, name: str) -> str:
    owner = new_id("owner-")
    connection.execute(insert(owners).values(id=owner, name=name))
    return owner


def _mark(connection: Connection, held: set[str], held_before: set[str]) -> None:
    """A replica that has merely not reloaded yet does not undo a removal."""
    now = time.time()
    connection.execute(update(owners).where(owners.c.id.not_in(held)).values(missed_at=now))
    is_back = owners.c.id.in_(held - held_before) | (owners.c.missed_at < now - FORGOTTEN_SECONDS)
    connection.execute(update(owners).where(owners.c.missed_at.is_not(None), is_back).values(missed_at=None))


def _fingerprint(digest: bytes) -> bytes:
    """Hashed again, so that it is in no table of digests."""
    return hmac.digest(b"pacelane owner", digest, "sha256")
