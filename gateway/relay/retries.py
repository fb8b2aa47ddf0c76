"""What a request asks for next, after the attempts that it has had, and how it explains giving up."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from gateway.core.commands import Wait
from gateway.core.lane import Lane
from gateway.core.ranking import describe
from gateway.core.route import Route
from gateway.domain import POOL_OUTPUT, Api, Code, Demand, Kind, Prompt, Reason, Refusal, Resume, State
from gateway.engines.faults import Fault
from gateway.relay.errors import without_frames

EXCLUSION_CODES = {Kind.CONTEXT: Code.CONTEXT, Kind.UNSUPPORTED: Code.UNSUPPORTED}
NO_ROOM_YET = (Kind.BUSY, Kind.LOCAL, Kind.UNREACHABLE)
QUOTED = 500  # characters of an engine's own words


class Retries:
    """Owns the request's demand, with its deadline and the lanes that it has given up on."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self._first = demand
        self._max_wait = demand.max_wait  # for the next lease
        self._wait = Wait()  # why it last waited
        self._faults: list[Fault] = []

    @property
    def last_fault(self) -> Fault:
        return self._faults[-1]

    def next_demand(self) -> Demand:
        """A paused request has one `max_wait` for all of its waits."""
        resume = self.demand.resume
        seconds = self.demand.max_wait - resume.waited if resume else self._max_wait
        return replace(self.demand, deadline=time.monotonic() + seconds)

    def paused(self, resume: Resume) -> None:
        self.demand = replace(self.demand.again(), resume=resume)

    def waited(self, wait: Wait) -> None:
        self._wait = wait
        if wait.cause:
            self.demand = replace(self.demand, has_queued=True)

    def counted(self, tokens: Mapping[str, int]) -> None:
        self.demand = replace(self.demand, counted=tokens)

    def failed(self, lane: Lane, fault: Fault) -> None:
        """Keeps the request off the lane that has failed it, unless that is worth trying again."""
        self._faults.append(without_frames(fault))
        demand = self.demand = replace(self.demand.again(), resume=None)
        restarting = fault.kind is Kind.UNREACHABLE and demand.has_queued
        if fault.kind is Kind.POOL and lane.context and demand.set_aside == POOL_OUTPUT:
            self.demand = replace(demand, set_aside=max(lane.context, POOL_OUTPUT + 1))
        elif fault.kind not in (Kind.BUSY, Kind.LOCAL, Kind.LOADING) and not restarting:
            self._give_up_on(Reason(EXCLUSION_CODES.get(fault.kind, Code.FAILED), lane.name, fault.summary))

    def ask_for_rest(self, api: Api, prompt: Prompt, max_tokens: int | None, lanes: frozenset[str]) -> None:
        """The `lanes` of the first join stand for all later ones."""
        only = lanes if self.demand.only is None else self.demand.only
        self.demand = replace(self.demand.again(), api=api, prompt=prompt, max_tokens=max_tokens, only=only, counted={})

    def ask_for_all(self) -> None:
        """Undoes `ask_for_rest`."""
        first, now = self._first.again(), self.demand
        self.demand = replace(first, failed=now.failed, set_aside=now.set_aside, has_queued=now.has_queued)

    def _give_up_on(self, reason: Reason) -> None:
        self.demand = replace(self.demand, failed={**self.demand.failed, reason.lane: reason})

    async def back_off(self, lane: Lane, route: Route) -> None:
        """Waits as long as the last fault calls for, if its lane is to be tried again."""
        kind = self.last_fault.kind
        if kind in NO_ROOM_YET and lane.name not in self.demand.failed:
            await self._wait_for_room(lane)
        elif kind is Kind.LOADING:
            await self._wait_for_load(lane, route)

    @property
    def _seconds_left(self) -> float:
        return self.demand.arrived + self.demand.max_wait - time.monotonic()

    async def _wait_for_room(self, lane: Lane) -> None:
        """Such tries share one `max_wait`, or they could go on for ever."""
        fault, limit = self.last_fault, self.demand.max_wait
        self._max_wait = self._seconds_left
        if self._max_wait <= 0:
            message = f"No lane had room within {limit:g} s. {lane.name}: {fault.summary}."
            raise Refusal(429, "queue_timeout", message, retry_after=limit / 4)
        if fault.kind is Kind.LOCAL:
            await asyncio.sleep(min(0.05 * 2 ** min(len(self._faults), 6), self._max_wait))

    async def _wait_for_load(self, lane: Lane, route: Route) -> None:
        """Behind a proxy, a lane's health checks may not show that it is loading, so the queue would not hold it."""
        tries = sum(fault.kind is Kind.LOADING for fault in self._faults)
        if tries < 2:
            return
        others = (each for each in route.all_lanes if each is not lane and each.name not in self.demand.failed)
        if self._seconds_left <= 0 or any(each.state is State.UP for each in others):
            self._give_up_on(Reason(Code.DOWN, lane.name, "is still loading its model"))
        else:
            await asyncio.sleep(min(0.1 * 2 ** min(tries, 6), self._seconds_left))

    def explained(self, refusal: Refusal) -> Refusal:
        """The error for a request that has found no lane, and whose client has had nothing."""
        if refusal.code == "lane_failed" and all(fault.kind is Kind.TIMEOUT for fault in self._faults):
            return Refusal(504, "lane_timeout", refusal.message)
        refusal.message += self._remedy()
        return refusal

    def broken(self, why: str) -> Refusal:
        """The error for an answer that the client has had part of."""
        reasons = {reason.lane: reason for reason in self._wait.reasons} if self.demand.only is not None else {}
        reasons |= self.demand.failed
        message = f"The answer broke off and was not continued, as {why}. {describe(reasons.values())}{self._remedy()}"
        # A lane that was only unable to continue is not what broke the answer.
        causes = self._faults[:1] + [fault for fault in self._faults if fault.kind is not Kind.UNSUPPORTED]
        if causes and causes[-1].kind is Kind.TIMEOUT:
            return Refusal(504, "lane_timeout", message)
        return Refusal(502, "lane_failed", message)

    def _remedy(self) -> str:
        """An engine's own words often say how to mend it."""
        words = next((fault.text for fault in reversed(self._faults) if fault.text), None)
        return f" The last said: {words[:QUOTED]}" if words else ""
