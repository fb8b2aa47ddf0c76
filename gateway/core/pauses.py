"""The pauses that have been asked for and have not happened yet, on this replica and on the others."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.domain import Hold, Lease, PauseCause

ANSWER_WITHIN = 3  # seconds after which another replica is taken to have declined
BINDS_NOBODY = -1  # a priority under all others


class _Ask(NamedTuple):
    lane_id: str
    cause: PauseCause
    at: float
    elsewhere: bool


class Leaving:
    """A container of leases. Another replica's are known by name, since each report replaces the object."""

    def __init__(self) -> None:
        self._asked: dict[str, _Ask] = {}

    def __contains__(self, lease: object) -> bool:
        return bool(self._asked) and isinstance(lease, Lease) and lease.name in self._asked

    def __len__(self) -> int:
        return len(self._asked)

    def add(self, lease: Lease, cause: PauseCause, now: float, elsewhere: bool) -> None:
        self._asked[lease.name] = _Ask(lease.lane, cause, now, elsewhere)

    def discard(self, lease: Lease) -> None:
        if self._asked:
            self._asked.pop(lease.name, None)

    def keep_unanswered(self, others: Iterable[Lease], now: float) -> None:
        """`others` are all the leases of the other replicas."""
        if any(ask.elsewhere for ask in self._asked.values()):
            standing = {lease.name for lease in others}
            for name, ask in list(self._asked.items()):
                if ask.elsewhere and (name not in standing or now > ask.at + ANSWER_WITHIN):
                    del self._asked[name]

    def as_holds(self) -> list[Hold]:
        """The asks to other replicas, in the form of holds, with which they travel through Redis."""
        elsewhere = ((name, ask) for name, ask in self._asked.items() if ask.elsewhere)
        return [Hold(ask.lane_id, False, BINDS_NOBODY, ask.at, name, ask.cause) for name, ask in elsewhere]
