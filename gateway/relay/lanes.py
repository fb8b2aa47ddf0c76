"""A request on a route of lanes: admit, forward, relay, settle, and again on another lane if one fails."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from gateway.core.commands import Dropped, Failed, Finished, Wait
from gateway.core.lane import Lane
from gateway.core.ranking import describe
from gateway.core.route import Route
from gateway.core.speed.sampler import was_cut
from gateway.domain import POOL_OUTPUT, Code, Demand, Kind, Reason, Refusal, State, Usage
from gateway.engines.faults import Fault, LaneRefusal
from gateway.protocols.adapter import Adapter
from gateway.protocols.chat import Chat
from gateway.protocols.fields import Text
from gateway.relay.attempt import Attempt
from gateway.relay.call import Call, Outlet
from gateway.relay.demand import prompt_of
from gateway.relay.errors import without_frames
from gateway.runtime.driver import Driver
from gateway.runtime.lease import HeldLease
from gateway.telemetry import record

EXCLUSION_CODES = {Kind.CONTEXT: Code.CONTEXT, Kind.UNSUPPORTED: Code.UNSUPPORTED}
HOPELESS = 8  # a prompt estimated at this many contexts is not worth an exact count


class LaneRequest:
    def __init__(
        self,
        driver: Driver,
        call: Call,
        adapter: Adapter,
        demand: Demand,
        route: Route,
        outlet: Outlet,
        part: str | None,
    ) -> None:
        """`part` names a step or a question whose answer the client does not get directly."""
        self._driver = driver
        self._call = call
        self._adapter = adapter
        self._route = route
        self._outlet = outlet
        self._part = part
        self._demand = demand
        self._wait, self._asked_at, self._waited = Wait(), 0.0, 0.0
        self._faults: list[Fault] = []
        self._max_wait = route.settings.max_wait
        if part is None:
            call.record.floor = self._demand.floor

    async def run(self) -> bytes:
        """Returns the last bytes for the client, with no lease held, or raises a Refusal."""
        while True:
            await self._count_near_limit()
            self._asked_at = time.monotonic()
            demand = replace(self._demand, deadline=self._asked_at + self._max_wait)
            try:
                async with self._driver.lease(demand, self._note_wait) as held:
                    entry = self._begin_attempt(held)
                    last = await self._attempt(held, entry)
            except Refusal as refusal:
                raise refusal if refusal.code == "client_too_slow" else self._explained(refusal) from None
            match held.outcome:
                case Failed():
                    self._exclude(held.lane, self._faults[-1])
                case _:
                    await self._driver.ledger.flush()
                    return last
            if self._adapter.committed:
                if end := self._prepare_to_continue(held, entry):
                    return end
            elif self._faults[-1].kind is Kind.REFUSED:
                raise LaneRefusal(self._faults[-1])
            await self._back_off(held.lane)

    async def _attempt(self, held: HeldLease, entry: record.Attempt) -> bytes:
        attempt = Attempt(held, self._adapter, self._outlet)
        try:
            last = await attempt.run(self._call.trace.start_attempt(self._call.headers))
            entry.outcome = record.OK
            held.outcome = Finished(self._whole_usage(held)) if attempt.sent else Dropped(sent=False)
            return last
        except Fault as fault:
            entry.outcome = fault.summary
            self._faults.append(without_frames(fault))
            held.outcome = Failed(fault.kind, fault.summary, self._partial_usage())
            return b""
        except BaseException:
            held.outcome = Dropped(self._partial_usage())
            raise
        finally:
            self._end_attempt(held, entry)

    def _whole_usage(self, held: HeldLease) -> Usage:
        usage, choices = self._adapter.usage, held.lease.slots
        if usage.completion and choices > 1 and held.watcher.engine.counts_each_choice:
            return usage._replace(completion=held.progress.events or usage.completion * choices)
        return usage

    def _partial_usage(self) -> Usage:
        return self._adapter.usage._replace(completion=None)  # a running count may be ahead of the events

    def _exclude(self, lane: Lane, fault: Fault) -> None:
        """Keeps the request off the lane that has failed it, unless that is worth trying again."""
        demand = self._demand = self._demand.again()
        restarting = fault.kind is Kind.UNREACHABLE and demand.has_queued
        if fault.kind is Kind.POOL and lane.context and demand.set_aside == POOL_OUTPUT:
            self._demand = replace(demand, set_aside=max(lane.context, POOL_OUTPUT + 1))
        elif fault.kind not in (Kind.BUSY, Kind.LOCAL, Kind.LOADING) and not restarting:
            self._give_up_on(Reason(EXCLUSION_CODES.get(fault.kind, Code.FAILED), lane.name, fault.summary))

    def _give_up_on(self, reason: Reason) -> None:
        self._demand = replace(self._demand, failed={**self._demand.failed, reason.lane: reason})

    async def _back_off(self, lane: Lane) -> None:
        """A lane that is loading is tried again. Behind a proxy, its health checks may not show that it is."""
        if self._faults[-1].kind in (Kind.BUSY, Kind.LOCAL, Kind.UNREACHABLE) and lane.name not in self._demand.failed:
            await self._wait_to_retry(lane)
            return
        loading = sum(fault.kind is Kind.LOADING for fault in self._faults)
        if self._faults[-1].kind is not Kind.LOADING or loading < 2:
            return
        left = self._demand.arrived + self._demand.max_wait - time.monotonic()
        others = (each for each in self._live_lanes() if each is not lane and each.name not in self._demand.failed)
        if left <= 0 or any(each.state is State.UP for each in others):
            self._give_up_on(Reason(Code.DOWN, lane.name, "is still loading its model"))
        else:
            await asyncio.sleep(min(0.1 * 2 ** min(loading, 6), left))

    async def _wait_to_retry(self, lane: Lane) -> None:
        """Such tries share one `max_wait`, or they could go on for ever."""
        fault, limit = self._faults[-1], self._demand.max_wait
        self._max_wait = self._demand.arrived + limit - time.monotonic()
        if self._max_wait <= 0:
            message = f"No lane had room within {limit:g} s. {lane.name}: {fault.summary}."
            raise self._explained(Refusal(429, "queue_timeout", message, retry_after=limit / 4))
        if fault.kind is Kind.LOCAL:
            await asyncio.sleep(min(0.05 * 2 ** min(len(self._faults), 6), self._max_wait))

    def _note_wait(self, wait: Wait) -> None:
        now = time.monotonic()
        self._wait, self._waited = wait, self._waited + now - self._asked_at
        self._call.record.note_wait(now - self._asked_at, wait.cause, wait.reasons)
        self._asked_at = now
        if wait.cause:
            self._demand = replace(self._demand, has_queued=True)

    def _begin_attempt(self, held: HeldLease) -> record.Attempt:
        lane, speed, log = held.lane, held.predicted_speed, self._call.record
        entry = record.Attempt(lane.name, lane.server.engine.name, lane.model, self._route.name, wait=self._waited)
        entry.step, entry.aside = self._part or self._call.last_step, bool(self._part)
        entry.continues, self._waited = self._adapter.committed, 0
        entry.floor, entry.below_floor, entry.predicted_speed = held.lease.floor, held.below_floor, speed
        log.attempts.append(entry)
        headers = self._outlet.headers
        headers["x-pacelane-lane"], headers["x-pacelane-wait-ms"] = lane.name, str(round(log.wait * 1000))
        headers["x-pacelane-predicted-speed"] = f"{speed:.1f}" if speed else ""
        headers["x-pacelane-below-floor"] = "true" if held.below_floor else ""
        self._outlet.admitted(lane.timeouts.heartbeat)
        return entry

    def _end_attempt(self, held: HeldLease, entry: record.Attempt) -> None:
        usage, stream, lease = held.outcome.usage, held.progress, held.lease
        entry.seconds = time.monotonic() - lease.admitted_at
        entry.prompt_tokens, entry.tokens = usage.prompt, usage.completion or max(round(stream.tokens), stream.events)
        entry.prompt_cut = bool(usage.prompt and was_cut(held.lane, lease.prompt_tokens, usage.prompt))
        if stream.events:
            entry.first_token = stream.first_at - lease.admitted_at
            # An end-of-text token is counted and has no event, so it has no time either.
            timed = stream.events if entry.tokens == stream.events + 1 else entry.tokens / lease.slots
            visible = lease.watched or entry.tokens <= 2 * stream.events
            if visible and stream.last_at > stream.first_at:
                entry.speed = (timed - 1) / (stream.last_at - stream.first_at)
            self._call.record.note_tokens(entry, stream.first_at, stream.last_at)
        self._call.trace.end_attempt(entry)

    def _prepare_to_continue(self, held: HeldLease, entry: record.Attempt) -> bytes | None:
        """Returns the stream's end if no token is left to write."""
        adapter, demand, policy = self._adapter, self._demand, self._route.settings.continuation
        if not isinstance(adapter, Chat):
            raise self._broken("only chat is continued")
        if obstacle := "`continuation` is never" if policy == "never" else adapter.why_not_continued():
            raise self._broken(obstacle)
        adapter.break_off(entry.tokens, held.progress.exact)
        assert adapter.seam
        if end := adapter.end_if_spent(held.lease.prompt_tokens + entry.tokens):
            return end
        if demand.only is None:
            model = held.lane.model_name
            lanes = [lane for lane in self._live_lanes() if lane in self._current_route().members]
            lanes = [lane for lane in lanes if lane.may_continue]
            only = frozenset(lane.name for lane in lanes if policy == "any" or lane.model_name == model)
            demand = replace(demand, only=only)
        text = Text([*adapter.text.pieces], adapter.text.messages + 1, adapter.text.media)
        text.add([adapter.seam.message.get("reasoning"), adapter.seam.message["content"]])
        self._demand = replace(demand, prompt=prompt_of(text), max_tokens=adapter.tokens_left, counted={})
        return None

    async def _count_near_limit(self) -> None:
        """Where the estimate cannot tell whether the request fits, the engine's own count decides."""
        demand, prompt, adapter = self._demand, self._demand.prompt, self._adapter
        near = prompt.length + prompt.fixed + (demand.max_tokens or 0) >= self._route.least_context
        if not near or demand.counted or adapter.text.media or adapter.text.batch:
            return
        alike: defaultdict[object, list[Lane]] = defaultdict(list)
        for lane in self._live_lanes():
            if lane.context and lane.state is State.UP and lane.loaded and lane.server.engine.counts:
                most = lane.profile.tokenizer.at_most(prompt)
                output = demand.max_tokens or 0 if self._driver.discovery.watcher_of(lane).engine.limit_must_fit else 0
                if most + output >= 0.8 * lane.context and most < HOPELESS * lane.context:
                    alike[lane.server.engine.name, lane.model, lane.facts and lane.facts.build].append(lane)

        counted: dict[str, int] = {}

        async def count(lanes: list[Lane]) -> None:
            with suppress(Fault):  # the lane will say so itself, if the prompt is too long
                engine = self._driver.discovery.watcher_of(lanes[0]).engine
                if tokens := await engine.count(adapter.prepare(engine, lanes[0].model), adapter.api):
                    counted.update(dict.fromkeys((lane.name for lane in lanes), tokens))

        await asyncio.gather(*map(count, alike.values()))
        self._demand = replace(self._demand, counted=counted)

    def _current_route(self) -> Route:
        return self._driver.fleet.routes.get(self._route.name, self._route)

    def _live_lanes(self) -> list[Lane]:
        return list(self._current_route().all_lanes)

    def _explained(self, refusal: Refusal) -> Refusal:
        if self._adapter.committed:
            return self._broken("no other lane could take it over")
        if refusal.code == "lane_failed" and all(fault.kind is Kind.TIMEOUT for fault in self._faults):
            return Refusal(504, "lane_timeout", refusal.message)
        refusal.message += self._remedy()
        return refusal

    def _remedy(self) -> str:
        """An engine's own words often say how to mend it."""
        words = next((fault.text for fault in reversed(self._faults) if fault.text), None)
        return f" The last said: {words[:500]}" if words else ""

    def _broken(self, why: str) -> Refusal:
        reasons = {reason.lane: reason for reason in self._wait.reasons} if self._demand.only is not None else {}
        reasons |= self._demand.failed
        message = f"The answer broke off and was not continued, as {why}. {describe(reasons.values())}{self._remedy()}"
        silent = next(f for f in reversed(self._faults) if f.kind is not Kind.UNSUPPORTED or f is self._faults[0])
        return (
            Refusal(504, "lane_timeout", message)
            if silent.kind is Kind.TIMEOUT
            else Refusal(502, "lane_failed", message)
        )
