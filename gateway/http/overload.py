"""Shares the memory for bodies and the connections among requests. When either runs out, the least important give way.

Which request gives way is the scheduler's choice, as it is for a full queue: see `Driver.shed`.

A request's priority may come from its route, which is known only once its body has been read. So some memory and some
connections are kept spare for requests that are still arriving, and a request is judged after it has been parsed.
"""

import asyncio
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass

from gateway.config.models import Limits
from gateway.domain import Priority, Refusal

WANTED_DESCRIPTORS = 65536  # a stream takes two sockets, and the usual limit is 1,024
OWN_DESCRIPTORS = 64  # kept for files, health probes, Redis and the like
SPARE_CONNECTIONS = 1 / 16  # of them all, for health checks and for requests that are still arriving
LOW_PRIORITY_SHARE = 7 / 8  # work that is running cannot be sent back, so batch work never gets the last of anything
BRIEF_SECONDS = 2  # while no admitted request is older, connections come free so fast that a crowd can wait for them
POLL_SECONDS = 0.01
LEAVING_SECONDS = 0.1  # for a request that has been sent back to end
RETRY_AFTER_SECONDS = 5


@dataclass(slots=True)
class Claim:
    """What one unfinished request holds."""

    id: str
    key: str = ""
    priority: Priority | None = None  # None while only its route could tell
    weight: int = 0  # bytes that count towards `limits.max_held_bytes`
    admitted_at: float = 0


class Capacity:
    """Owns the count of what unfinished requests hold. Every claim must be released."""

    def __init__(self, limits: Limits, shed: Callable[[Priority, str], str | None]) -> None:
        self.limits = limits
        self._shed = shed
        self.held = 0  # the weight of all claims, but for those that are leaving
        self._admitted: dict[str, Claim] = {}  # by id, the oldest first
        self._admitted_weight = 0
        self._leaving: dict[str, Claim] = {}  # sent back, and about to be released

    def grow(self, claim: Claim, weight: int) -> None:
        """Counts more of a request that is still arriving, or raises a Refusal."""
        claim.weight += weight
        self.held += weight
        if claim.priority is Priority.LOW:
            most = self._most_bytes * LOW_PRIORITY_SHARE
        else:
            most = self._most_bytes + self.limits.max_body_bytes
        while self.held > max(most, claim.weight):  # alone, any legal body is let in
            # What may yet turn out to be batch work displaces only batch work. Its id stands for a key with no waiters.
            rank = (Priority.LOW, claim.id) if claim.priority is None else (claim.priority, claim.key)
            if not self._send_one_back(*rank):
                raise self._no_memory()

    async def admit(self, claim: Claim, priority: Priority) -> None:
        """Lets a parsed request go on to wait for a lane, if need be in the place of others. Else raises a Refusal."""
        share = LOW_PRIORITY_SHARE if priority is Priority.LOW else 1
        while len(self._admitted) >= _most_requests() * share and not self._send_one_back(priority, claim.key):
            if time.monotonic() - next(iter(self._admitted.values())).admitted_at > BRIEF_SECONDS:
                raise _full("Unfinished requests already hold every connection that the limit on open files allows.")
            await asyncio.sleep(POLL_SECONDS)
        while self._admitted and self._admitted_weight + claim.weight > self._most_bytes * share:
            if not self._send_one_back(priority, claim.key):
                raise self._no_memory()
        self._count_as_admitted(claim)

    def release(self, claim: Claim) -> None:
        if not self._leaving.pop(claim.id, None):
            self._stop_counting(claim)

    @property
    def _most_bytes(self) -> int:
        return max(self.limits.max_held_bytes, self.limits.max_body_bytes)

    def _send_one_back(self, priority: Priority, key: str) -> bool:
        """Returns whether a less important request was waiting. What it held counts as free from now."""
        if (shed := self._shed(priority, key)) is None:
            return False
        if claim := self._admitted.get(shed):
            self._stop_counting(claim)
            self._leaving[shed] = claim
            asyncio.get_running_loop().call_later(LEAVING_SECONDS, self._count_again_if_it_stayed, shed)
        return True

    def _stop_counting(self, claim: Claim) -> None:
        self.held -= claim.weight
        if self._admitted.pop(claim.id, None):
            self._admitted_weight -= claim.weight

    def _count_again_if_it_stayed(self, request_id: str) -> None:
        """A dispatch route whose question is refused goes on to its default."""
        if claim := self._leaving.pop(request_id, None):
            self.held += claim.weight
            self._count_as_admitted(claim)

    def _count_as_admitted(self, claim: Claim) -> None:
        claim.admitted_at = time.monotonic()
        self._admitted[claim.id] = claim
        self._admitted_weight += claim.weight

    def _no_memory(self) -> Refusal:
        return _full(f"The bodies of unfinished requests leave no room within {self._most_bytes} bytes.")


def most_connections() -> int:
    """The clients that the limit on open files has room for. Each may need a second descriptor, for its lane."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        limit = WANTED_DESCRIPTORS
    return max((limit - OWN_DESCRIPTORS) // 2, 1)


def _most_requests() -> int:
    return max(int(most_connections() * (1 - SPARE_CONNECTIONS)), 1)


def _full(message: str) -> Refusal:
    return Refusal(429, "queue_full", message, retry_after=RETRY_AFTER_SECONDS)
