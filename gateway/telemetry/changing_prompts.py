"""Finds the clients that keep spoiling their own cache by changing how their prompts begin. It keeps only counts."""

import heapq
import time
from dataclasses import dataclass

from cachetools import TTLCache

from gateway.domain import MissCause
from gateway.hardware.findings import Finding
from gateway.telemetry.record import Record, changed_part

LEAST_MISSES = 3  # one or two may be a compaction, or a tool that was added
QUIET_SECONDS = 600  # with no such miss, after which a client is forgotten; a slow lane takes minutes for a turn
QUIET_REQUESTS = 20  # in a row with no such miss, likewise
MOST_CLIENTS = 1024
MOST_FINDINGS = 20

Client = tuple[str | None, str]  # a key's name and a route


@dataclass(slots=True)
class _Losses:
    misses: int = 0
    tokens: int = 0
    seconds: float = 0
    message: int | None = None  # the index of the one that was changed last
    quiet_requests: int = 0


class ChangingPrompts:
    def __init__(self) -> None:
        # The clock is looked up late, for the sake of a virtual one.
        self._clients: TTLCache[Client, _Losses] = TTLCache(MOST_CLIENTS, QUIET_SECONDS, lambda: time.monotonic())

    def add(self, record: Record) -> None:
        if record.error or record.trimmed or not record.route:  # a trim is the gateway's own change
            return
        client, miss = (record.key, record.route), record.cache_miss
        if miss and miss.cause == MissCause.CHANGED:
            self._clients[client] = losses = self._clients.get(client) or _Losses()  # storing it renews its life
            losses.misses += 1
            losses.tokens += miss.tokens
            losses.seconds += miss.seconds
            losses.message, losses.quiet_requests = miss.message, 0
        elif known := self._clients.get(client):
            known.quiet_requests += 1
            if known.quiet_requests >= QUIET_REQUESTS:
                self._clients.pop(client, None)

    def findings(self) -> list[Finding]:
        """The costliest first."""
        clients = ((client, self._clients.get(client)) for client in list(self._clients))  # any may expire meanwhile
        repeated = [(client, losses) for client, losses in clients if losses and losses.misses >= LEAST_MISSES]
        worst = heapq.nlargest(MOST_FINDINGS, repeated, lambda each: (each[1].seconds, each[1].tokens))
        return [_finding(*each) for each in worst]


def _finding(client: Client, losses: _Losses) -> Finding:
    key, route = client
    message = (
        f"{f'key {key}' if key else 'a client with no key'} keeps changing {changed_part(losses.message)}, so "
        f"{losses.misses:,} requests had {losses.tokens:,} tokens read again, in about {losses.seconds:,.1f} s; move "
        "whatever varies, such as a time or a counter, to the end of the prompt. For agents' settings, see "
        "docs/clients.md#keeping-the-prefix-stable"
    )
    return Finding("prompt_changes", f"route {route}", message, True)
