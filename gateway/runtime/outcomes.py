"""What a request's success or failure means for its lane."""

import asyncio
import logging
import time

from gateway.core.queue import Waiter
from gateway.domain import POOL_OUTPUT, Api, Code, Kind, Priority, Reason, Refusal
from gateway.engines.faults import Fault
from gateway.runtime.desk import Desk
from gateway.runtime.fleet import Fleet, Spawn
from gateway.runtime.lane import LiveLane
from gateway.runtime.synthetic import Synthetic

log = logging.getLogger("pacelane")

CANARY_TIMEOUT = 30  # seconds of silence
CANARY_TOKENS, LONGEST_CANARY = 16, 512
CANARIES: dict[Api, dict[str, object]] = {
    Api.COMPLETIONS: {"prompt": "river", "max_tokens": CANARY_TOKENS},
    Api.EMBEDDINGS: {"input": "river"},
    Api.RERANK: {"query": "river", "documents": ["stone"]},
}
NOT_THE_LANES_FAULT = {Kind.CONTEXT: Code.CONTEXT, Kind.UNSUPPORTED: Code.UNSUPPORTED, Kind.REFUSED: Code.FAILED}


class Unreadable(Fault):
    """Reading a reply raised an exception. The bug may be the gateway's, so it does not count against the lane."""


class Outcomes:
    def __init__(self, fleet: Fleet, desk: Desk, spawn: Spawn) -> None:
        self._fleet = fleet
        self._desk = desk
        self._spawn = spawn
        self._checking: set[LiveLane] = set()

    def answered(self, lane: LiveLane, whole: bool) -> None:
        """A first token came, or a whole reply."""
        breaker = lane.breaker
        if breaker.failures:
            on_trial = breaker.on_trial
            (breaker.succeeded if whole else breaker.answered)(time.monotonic())
            if on_trial:
                self._fleet.refresh(lane)
        if not lane.loaded and not whole:
            lane.server.probe_soon()

    def failed(self, lane: LiveLane, waiter: Waiter, fault: Fault, tokens: float) -> None:
        """It came after so many tokens. Also marks the lane in the demand, unless it is worth trying again."""
        demand = waiter.demand
        if fault.kind is Kind.BUSY:
            lane.note_busy(time.monotonic())
        if fault.kind in (Kind.BUSY, Kind.LOCAL):
            return
        if fault.kind is Kind.POOL and lane.context and demand.set_aside == POOL_OUTPUT:
            lane.overflowed, demand.set_aside = True, max(lane.context, POOL_OUTPUT + 1)
            lane.take_facts()
            return
        restarting = fault.kind is Kind.UNREACHABLE and waiter.cause is not None  # it has queued, so it waits on
        if fault.kind is not Kind.LOADING and not restarting:
            demand.failed[lane.name] = Reason(
                NOT_THE_LANES_FAULT.get(fault.kind, Code.FAILED), lane.name, fault.summary
            )
        if fault.kind in NOT_THE_LANES_FAULT or fault.kind is Kind.POOL or isinstance(fault, Unreadable):
            return
        lane.server.report(fault)
        if fault.kind in (Kind.LOADING, Kind.UNREACHABLE) or not lane.breaker.failed(fault.summary):
            return
        if lane not in self._checking:
            self._checking.add(lane)
            self._spawn(self._try_canary(lane, demand.api, min(int(tokens) + CANARY_TOKENS, LONGEST_CANARY)))

    async def _try_canary(self, lane: LiveLane, api: Api, tokens: int) -> None:
        """Engines fail on some bad requests, so a lane rests only if it fails a good one that goes as far."""
        timeout = min(CANARY_TIMEOUT, lane.timeouts.first_token) if lane.loaded else lane.timeouts.first_token
        canary = Synthetic(lane, 0, tokens, Priority.HIGH)
        canary.demand.api = api if api in CANARIES else Api.CHAT
        try:
            admission = await self._desk.admit(Waiter(canary.demand, time.monotonic()), lane.timeouts.first_token)
            if api in CANARIES:
                try:
                    await lane.server.connection.json(f"/v1/{api}", {"model": lane.model, **CANARIES[api]}, timeout)
                finally:
                    self._desk.release(admission)
            else:
                await canary.run(self._desk, admission, timeout)
        except Fault as fault:
            if fault.kind not in (*NOT_THE_LANES_FAULT, Kind.BUSY, Kind.LOCAL):
                self._rest(lane)
        except Refusal:
            pass  # it is out already, or too busy to ask
        else:
            self.answered(lane, whole=True)
        finally:
            self._checking.discard(lane)

    def _rest(self, lane: LiveLane) -> None:
        now = time.monotonic()
        if not lane.breaker.resting(now):
            seconds = lane.breaker.rest(now)
            log.warning("%s rests for %g s: it %s", lane.name, seconds, lane.breaker.cause)
            asyncio.get_running_loop().call_later(seconds + 0.01, self._fleet.refresh, lane)
            self._fleet.refresh(lane)
