"""A request on a route of lanes: admit, forward, relay, settle, and again on another lane if one fails."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from gateway.core.lane import Route
from gateway.core.queue import Waiter
from gateway.core.ranking import describe
from gateway.core.speed.sampler import was_cut
from gateway.domain import Code, Demand, Kind, Reason, Refusal, State
from gateway.engines.faults import Fault, LaneRefusal
from gateway.protocols.adapter import Adapter
from gateway.protocols.chat import Chat
from gateway.protocols.fields import Text
from gateway.relay.attempt import Attempt
from gateway.relay.call import Call, Outlet
from gateway.relay.demand import prompt_of
from gateway.relay.errors import without_frames
from gateway.runtime.desk import Admission
from gateway.runtime.driver import Driver
from gateway.runtime.lane import LiveLane
from gateway.telemetry import record

HOPELESS = 8  # a prompt estimated at this many contexts is not worth an exact count


class Life:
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
        self._waiter = Waiter(self._demand, time.monotonic())
        self._faults: list[Fault] = []
        self._max_wait = route.settings.max_wait
        if part is None:
            call.record.floor = self._demand.floor

    async def run(self) -> bytes:
        """Returns the last bytes for the client, with no lease held, or raises a Refusal."""
        while True:
            await self._count_near_limit()
            admission, entry = await self._admit()
            try:
                attempt = Attempt(self._driver, admission, self._adapter, self._outlet)
                last = await attempt.run(self._call.trace.start_attempt(self._call.headers))
            except Fault as fault:
                entry.outcome = fault.summary
                self._faults.append(without_frames(fault))
                # Before the release, so that no waiter is handed the lane that has just failed.
                self._driver.outcomes.failed(admission.lane, self._waiter, fault, admission.meter.tokens)
            else:
                entry.outcome = record.OK
                if attempt.sent:
                    self._driver.outcomes.answered(admission.lane, whole=True)
            finally:
                self._settle(admission, entry)
            if entry.outcome == record.OK:
                await self._driver.ledger.flush()
                return last
            if self._adapter.committed:
                if end := self._prepare_to_continue(admission, entry):
                    return end
            elif self._faults[-1].kind is Kind.REFUSED:
                raise LaneRefusal(self._faults[-1])
            await self._back_off(admission.lane)

    async def _back_off(self, lane: LiveLane) -> None:
        """A lane that is loading is tried again. Behind a proxy, its health probes may not show that it is."""
        if self._faults[-1].kind in (Kind.BUSY, Kind.LOCAL, Kind.UNREACHABLE) and lane.name not in self._demand.failed:
            await self._wait_to_retry(lane)
            return
        loading = sum(fault.kind is Kind.LOADING for fault in self._faults)
        if self._faults[-1].kind is not Kind.LOADING or loading < 2:
            return
        left = self._waiter.arrived + self._route.settings.max_wait - time.monotonic()
        others = (each for each in self._live_lanes() if each is not lane and each.name not in self._demand.failed)
        if left <= 0 or any(each.state is State.UP for each in others):
            self._demand.failed[lane.name] = Reason(Code.DOWN, lane.name, "is still loading its model")
        else:
            await asyncio.sleep(min(0.1 * 2 ** min(loading, 6), left))

    async def _wait_to_retry(self, lane: LiveLane) -> None:
        """Such tries share one `max_wait`, or they could go on for ever."""
        fault, limit = self._faults[-1], self._route.settings.max_wait
        self._max_wait = self._waiter.arrived + limit - time.monotonic()
        if self._max_wait <= 0:
            message = f"No lane had room within {limit:g} s. {lane.name}: {fault.summary}."
            raise self._explained(Refusal(429, "queue_timeout", message, retry_after=limit / 4))
        if fault.kind is Kind.LOCAL:
            await asyncio.sleep(min(0.05 * 2 ** min(len(self._faults), 6), self._max_wait))

    async def _admit(self) -> tuple[Admission, record.Attempt]:
        began, log = time.monotonic(), self._call.record
        try:
            admission = await self._driver.desk.admit(self._waiter, self._max_wait)
        except Refusal as refusal:
            raise self._explained(refusal) from None
        finally:
            waited = time.monotonic() - began
            log.note_wait(waited, self._waiter.cause, self._waiter.account())
        lane, speed = admission.lane, admission.offer.speed
        entry = record.Attempt(lane.name, lane.server.engine.name, lane.model, self._route.name, wait=waited)
        entry.step, entry.aside, entry.continues = (
            self._part or self._call.last_step,
            bool(self._part),
            self._adapter.committed,
        )
        entry.floor, entry.below_floor, entry.predicted_speed = admission.lease.floor, admission.below_floor, speed
        log.attempts.append(entry)
        headers = self._outlet.headers
        headers["x-pacelane-lane"], headers["x-pacelane-wait-ms"] = lane.name, str(round(log.wait * 1000))
        headers["x-pacelane-predicted-speed"] = f"{speed:.1f}" if speed else ""
        headers["x-pacelane-below-floor"] = "true" if admission.below_floor else ""
        self._outlet.admitted(lane.timeouts.heartbeat)
        return admission, entry

    def _settle(self, admission: Admission, entry: record.Attempt) -> None:
        usage, meter, lease = self._adapter.usage, admission.meter, admission.lease
        if entry.outcome != record.OK:
            usage = usage._replace(completion=None)  # a running count may be ahead of the events
        elif usage.completion and lease.slots > 1 and admission.lane.server.engine.counts_each_choice:
            usage = usage._replace(completion=meter.events or usage.completion * lease.slots)
        self._driver.desk.release(admission, usage, again=entry.outcome not in (record.OK, record.CANCELLED))
        entry.seconds = time.monotonic() - lease.admitted_at
        entry.prompt_tokens, entry.tokens = usage.prompt, usage.completion or max(round(meter.tokens), meter.events)
        entry.prompt_cut = bool(usage.prompt and was_cut(admission.lane, lease.prompt_tokens, usage.prompt))
        if meter.events:
            entry.first_token = meter.first_at - lease.admitted_at
            # An end-of-text token is counted and has no event, so it has no time either.
            timed = meter.events if entry.tokens == meter.events + 1 else entry.tokens / lease.slots
            visible = lease.watched or entry.tokens <= 2 * meter.events
            if visible and meter.last_at > meter.first_at:
                entry.speed = (timed - 1) / (meter.last_at - meter.first_at)
            self._call.record.note_tokens(entry, meter.first_at, meter.last_at)
        self._call.trace.end_attempt(entry)

    def _prepare_to_continue(self, admission: Admission, entry: record.Attempt) -> bytes | None:
        """Returns the stream's end if no token is left to write."""
        adapter, demand, policy = self._adapter, self._demand, self._route.settings.continuation
        if not isinstance(adapter, Chat):
            raise self._broken("only chat is continued")
        if obstacle := "`continuation` is never" if policy == "never" else adapter.why_not_continued():
            raise self._broken(obstacle)
        adapter.break_off(entry.tokens, admission.meter.exact)
        assert adapter.seam
        if end := adapter.end_if_spent(admission.lease.prompt_tokens + entry.tokens):
            return end
        if demand.only is None:
            model = admission.lane.model_name
            lanes = [lane for lane in self._live_lanes() if lane in self._current_route().members]
            lanes = [lane for lane in lanes if lane.may_continue]
            demand.only = frozenset(lane.name for lane in lanes if policy == "any" or lane.model_name == model)
        text = Text([*adapter.text.pieces], adapter.text.messages + 1, adapter.text.media)
        text.add([adapter.seam.message.get("reasoning"), adapter.seam.message["content"]])
        demand.prompt, demand.max_tokens, demand.counted = prompt_of(text), adapter.tokens_left, {}
        return None

    async def _count_near_limit(self) -> None:
        """Where the estimate cannot tell whether the request fits, the engine's own count decides."""
        demand, prompt, adapter = self._demand, self._demand.prompt, self._adapter
        near = prompt.length + prompt.fixed + (demand.max_tokens or 0) >= self._route.least_context
        if not near or demand.counted or adapter.text.media or adapter.text.batch:
            return
        alike: defaultdict[object, list[LiveLane]] = defaultdict(list)
        for lane in self._live_lanes():
            if lane.context and lane.state is State.UP and lane.loaded and lane.counts:
                most = lane.profile.tokenizer.at_most(prompt)
                output = demand.max_tokens or 0 if lane.server.engine.limit_must_fit else 0
                if most + output >= 0.8 * lane.context and most < HOPELESS * lane.context:
                    alike[lane.server.engine.name, lane.model, lane.facts and lane.facts.build].append(lane)

        async def count(lanes: list[LiveLane]) -> None:
            with suppress(Fault):  # the lane will say so itself, if the prompt is too long
                engine = lanes[0].server.engine
                if tokens := await engine.count(adapter.prepare(engine, lanes[0].model), adapter.api):
                    demand.counted |= dict.fromkeys((lane.name for lane in lanes), tokens)

        await asyncio.gather(*map(count, alike.values()))

    def _current_route(self) -> Route:
        return self._driver.fleet.routes.get(self._route.name, self._route)

    def _live_lanes(self) -> list[LiveLane]:
        return [lane for lane in self._current_route().all_lanes if isinstance(lane, LiveLane)]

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
        reasons: dict[str, Reason] = self._waiter.reasons if self._demand.only is not None else {}
        reasons = reasons | self._demand.failed
        message = f"The answer broke off and was not continued, as {why}. {describe(reasons.values())}{self._remedy()}"
        silent = next(f for f in reversed(self._faults) if f.kind is not Kind.UNSUPPORTED or f is self._faults[0])
        return (
            Refusal(504, "lane_timeout", message)
            if silent.kind is Kind.TIMEOUT
            else Refusal(502, "lane_failed", message)
        )
