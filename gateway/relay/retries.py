"""What a request asks for next, after the attempts that it has had, and how it explains giving up."""

import asyncio
import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.core.messages import Wait
from gateway.core.policy.tiers import describe
from gateway.domain import (
    POOL_OUTPUT,
    Api,
    Code,
    Demand,
    Kind,
    ModelTie,
    Priority,
    Prompt,
    Reason,
    Refusal,
    Resume,
    State,
    without_frames,
)
from gateway.engines.faults import Fault
from gateway.engines.resuming import RESUMING

EXCLUSION_CODES = {Kind.CONTEXT: Code.CONTEXT, Kind.UNSUPPORTED: Code.UNSUPPORTED}
NO_ROOM_YET = (Kind.BUSY, Kind.LOCAL, Kind.UNREACHABLE)
REFUSES_THE_REST = (Kind.UNSUPPORTED, Kind.REFUSED, Kind.CONTEXT)  # of a continuation; it may take the request itself
NO_SUCH_API = ("does not serve /", "does not serve this API")
NO_ENGINE_BEHIND_PROXY = (502, 503, 504)
AFTER_DEATH = 1  # seconds, for a health check to tell whether the lane is back
MOST_DEATHS = 3  # of one lane under one request, which may be what kills it
RESUME_PATIENCE = 60  # seconds, at least, for which lanes may turn a paused request away before that is their failure
STARTED_AGAIN = dict.fromkeys(RESUMING, "an earlier resume of it came to nothing")
QUOTED = 500  # characters of an engine's own words


class _Death(NamedTuple):
    number: int
    starts: int  # how often its server had come up by then
    at: float


class Retries:
    """Owns the request's demand, with its deadline and the lanes that it has given up on."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.restarted = False  # its last pause has dropped the answer so far
        self._first = demand
        self._max_wait = demand.max_wait  # for the next lease
        self._wait = Wait()  # why it last waited
        self._faults: list[Fault] = []
        self.not_serving: set[str] = set()  # the names of lanes that have turned out to lack its API
        self._refused_rest: set[str] = set()  # the names of lanes
        self._deaths: dict[str, _Death] = {}  # by lane name, while that lane's last fault was one
        self._turned_away_at: float | None = None  # first, since it last paused or wrote

    @property
    def last_fault(self) -> Fault:
        return self._faults[-1]

    def next_demand(self, now: float) -> Demand:
        """The demand with its deadline. A paused request has one `max_wait` for all of its waits."""
        if self.demand is self._first:
            return self.demand
        resume = self.demand.resume
        seconds = self.demand.max_wait - resume.waited if resume else self._max_wait
        return replace(self.demand, deadline=now + seconds)

    def paused(self, resume: Resume, floor_lost: bool) -> None:
        """Takes the end of a preempted attempt. A floor that is lost for good is dropped, or it would close lanes."""
        self.restarted = resume.restarts > (self.demand.resume.restarts if self.demand.resume else 0)
        if self.restarted and self.demand.continues:
            self.ask_for_all()
        self.demand = replace(self.demand.again(), resume=resume, floor=0 if floor_lost else self.demand.floor)
        self._turned_away_at = None

    def waited(self, wait: Wait) -> None:
        self._wait = wait
        if wait.cause:
            self.demand = replace(self.demand, has_queued=True)

    def counted(self, tokens: Mapping[str, int]) -> None:
        self.demand = replace(self.demand, counted=tokens)

    def failed(self, lane: Lane, fault: Fault, got_to: Resume | None) -> None:
        """Keeps the request off the lane that has failed it, unless that is worth trying again.

        `got_to` is how far the attempt came, if it wrote anything. A request that has been paused stays one.
        """
        self._faults.append(without_frames(fault))
        if got_to or self._turned_away_at is None:
            self._turned_away_at = time.monotonic()
        resume = self.demand.resume and (got_to or self.demand.resume)._replace(checked="")
        demand = self.demand = replace(self.demand.again(), resume=resume)
        if demand.continues and fault.kind in REFUSES_THE_REST:
            self._refused_rest.add(lane.name)
        if fault.kind is Kind.UNSUPPORTED and fault.summary.startswith(NO_SUCH_API):
            self.not_serving.add(lane.name)
        self._note_death(lane, fault, wrote=got_to is not None)
        restarting = fault.kind is Kind.UNREACHABLE and demand.has_queued and not demand.run
        if fault.kind is Kind.POOL and lane.context and demand.set_aside == POOL_OUTPUT:
            self.demand = replace(demand, set_aside=max(lane.context, POOL_OUTPUT + 1))
        elif fault.kind not in (Kind.BUSY, Kind.LOCAL, Kind.LOADING) and not restarting:
            self._give_up_on(Reason(EXCLUSION_CODES.get(fault.kind, Code.FAILED), lane.name, fault.summary))

    def ask_for_rest(self, api: Api, prompt: Prompt, max_tokens: int | None, model: ModelTie) -> None:
        rest = replace(self.demand.again(), api=api, prompt=prompt, max_tokens=max_tokens, counted={})
        self.demand = replace(rest, continues=True, model=model)

    def keep_written(self, tokens: int, first_at: float) -> None:
        """The next attempt goes on from what the last one wrote."""
        demand = self.demand
        began = first_at if demand.answer_began is None else demand.answer_began
        self.demand = replace(demand, written_before=demand.written_before + tokens, answer_began=began)

    def tie_to(self, model: ModelTie) -> None:
        self.demand = replace(self.demand, model=model)

    def ask_for_all(self) -> None:
        """Undoes `ask_for_rest`. The answer is not resumed again, or this could go on for ever."""
        now = self.demand
        failed = {name: reason for name, reason in now.failed.items() if name not in self._refused_rest}
        resume = now.resume and now.resume._replace(read=0, first_at=None, was_decoding=False, written=0, checked="")
        kept = replace(self._first, failed=failed, set_aside=now.set_aside, has_queued=now.has_queued)
        self.demand = replace(kept.again(), resume=resume, floor=now.floor, why_not_resumed=STARTED_AGAIN)
        self._refused_rest.clear()

    def _note_death(self, lane: Lane, fault: Fault, wrote: bool) -> None:
        """Counts a lane's death if it has shown life since the last, as one outage can fail many tries."""
        if fault.kind not in (Kind.BROKEN, Kind.UNREACHABLE) and fault.status not in NO_ENGINE_BEHIND_PROXY:
            self._deaths.pop(lane.name, None)
            return
        last, starts = self._deaths.get(lane.name), lane.server.report.starts
        if last is None or wrote or (fault.kind is Kind.BROKEN and starts != last.starts):
            self._deaths[lane.name] = _Death(last.number + 1 if last else 1, starts, time.monotonic())

    async def outlast_restart(self) -> bool:
        """Lets work of low priority go back to lanes that died under it. False if there is none to go back to.

        A job tries its lines again itself, one at a time, to find the one that kills engines.
        """
        since = time.monotonic() - self.demand.max_wait
        died = {name for name, death in self._deaths.items() if death.number < MOST_DEATHS and death.at > since}
        if self.demand.priority is not Priority.LOW or self.demand.run or died.isdisjoint(self.demand.failed):
            return False
        await asyncio.sleep(AFTER_DEATH)
        failed = {name: reason for name, reason in self.demand.failed.items() if name not in died}
        self.demand = replace(self.demand, failed=failed)
        return True

    def will_try_again(self, lane: Lane) -> bool:
        return lane.name not in self.demand.failed

    def _give_up_on(self, reason: Reason) -> None:
        self.demand = replace(self.demand, failed={**self.demand.failed, reason.lane: reason})

    async def back_off(self, lane: Lane, route: Route) -> None:
        """Waits as long as the last fault calls for, if its lane is to be tried again."""
        kind = self.last_fault.kind
        if kind in NO_ROOM_YET and self.will_try_again(lane):
            await self._wait_for_room(lane)
        elif kind is Kind.LOADING:
            await self._wait_for_load(lane, route)

    @property
    def _seconds_left(self) -> float:
        if self.demand.resume and self._turned_away_at is not None:
            return self._turned_away_at + max(self.demand.max_wait, RESUME_PATIENCE) - time.monotonic()
        return self.demand.arrived + self.demand.max_wait - time.monotonic()

    async def _wait_for_room(self, lane: Lane) -> None:
        """Gives the next try what is left of `max_wait`, and refuses the request if nothing is."""
        fault, limit = self.last_fault, self.demand.max_wait
        self._max_wait = self._seconds_left
        if self._max_wait <= 0:
            message = f"No lane had room within {limit:g} s. {lane.name}: {fault.summary}."
            raise Refusal(429, "queue_timeout", message, retry_after=limit / 4)
        if fault.kind is Kind.LOCAL:
            await asyncio.sleep(min(0.05 * 2 ** min(len(self._faults), 6), self._max_wait))

    async def _wait_for_load(self, lane: Lane, route: Route) -> None:
        """Waits for a lane to load its model, or gives up on it. Behind a proxy, health checks may not show a load."""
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
        reasons = {reason.lane: reason for reason in self._wait.reasons} if self.demand.continues else {}
        reasons |= self.demand.failed
        message = f"The answer broke off and was not continued, as {why}. {describe(reasons.values())}{self._remedy()}"
        # A lane that was only unable to continue is not what broke the answer.
        causes = self._faults[:1] + [fault for fault in self._faults if fault.kind is not Kind.UNSUPPORTED]
        if causes and causes[-1].kind is Kind.TIMEOUT:
            return Refusal(504, "lane_timeout", message)
        return Refusal(502, "lane_failed", message)

    def _remedy(self) -> str:
        """Quotes the last engine's own words, which often say how to mend the request."""
        words = next((fault.text for fault in reversed(self._faults) if fault.text), None)
        return f" The last said: {words[:QUOTED]}" if words else ""
