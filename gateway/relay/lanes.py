"""The one loop of attempts: take a lease, let its lane answer, and again until the answer is whole."""

import time
from dataclasses import dataclass

from gateway.core.fleet.route import Route
from gateway.core.messages import Dropped, Failed, Finished, Paused, Wait
from gateway.domain import Api, Kind, ModelTie, Refusal, Usage
from gateway.engines.faults import Fault, LaneRefusal
from gateway.protocols.request import Request
from gateway.relay import counting
from gateway.relay.answer import Answer
from gateway.relay.attempt import Attempt
from gateway.relay.call import Call, Sink
from gateway.relay.demand import demand_of, prompt_of
from gateway.relay.offload import next_stage, off_loop_if_large
from gateway.relay.report import Report
from gateway.relay.retries import Retries
from gateway.runtime.driver import Driver
from gateway.runtime.lease import HeldLease
from gateway.telemetry import record


async def serve_on_lanes(
    driver: Driver, call: Call, request: Request, route: Route, sink: Sink, part: str | None
) -> str:
    """Writes the whole answer to `sink` and returns its text, or raises a Refusal.

    `part` names a step or a question whose answer the client does not get directly.
    """
    await next_stage()
    size = sum(map(len, request.text.pieces))
    demand = await off_loop_if_large(size, lambda: demand_of(call, request, route, final=part is None))
    if part is None:
        call.record.floor, call.record.start_within = demand.floor, demand.start_within
        call.record.priority, call.record.max_tokens = demand.priority.name.lower(), demand.max_tokens or None
    answer = Answer(request)
    attempts = _Attempts(driver, call, route, sink, answer, size, Retries(demand), Report(call, route.name, sink, part))
    while True:
        held = await attempts.attempt()
        match held.outcome:
            case Paused() if attempts.retries.restarted:
                answer.start_afresh()
            case Paused():
                await attempts.go_on_from(held)
            case Failed():
                await attempts.recover_from(held)
            case _:
                break
        if answer.spent:
            break
    await driver.ledger.flush()  # or the client's next request could find its own lease still there
    sink.end_with(answer.end())
    return answer.text


@dataclass(slots=True)
class _Attempts:
    """The steps of that loop."""

    driver: Driver
    call: Call
    first_route: Route
    sink: Sink
    answer: Answer
    size: int  # of the prompt, in characters
    retries: Retries
    report: Report
    asked_at: float = 0  # for the lease that it is waiting for

    @property
    def route(self) -> Route:
        """The route as it is now, since a reload may have changed its lanes."""
        return self.driver.fleet.routes.get(self.first_route.name, self.first_route)

    async def attempt(self) -> HeldLease:
        """Waits for a lease and runs one attempt on it. Returns the lease, released and with its outcome."""
        while True:
            await self._count_if_near_limit()
            self._tie_embeddings()
            self.asked_at = time.monotonic()
            try:
                async with self.driver.lease(self.retries.next_demand(self.asked_at), self._note_wait) as held:
                    self._check_quota(held)
                    await self._use(held)
                return held
            except Refusal as refusal:
                if self._tie_embeddings() or (refusal.code == "lane_failed" and await self.retries.outlast_restart()):
                    continue
                if self.answer.committed or not self.answer.continuation:
                    raise self._explained(refusal) from None
                self.start_afresh()  # no lane can go on with it, but one may be able to write all of it

    def _tie_embeddings(self) -> bool:
        """Keeps embeddings to their route's model. Returns whether that has changed, as when a lane tells its own."""
        if self.answer.request.api is not Api.EMBEDDINGS:
            return False
        before = self.retries.demand.model
        self.retries.tie_to(self.route.embedding_model(besides=self.retries.not_serving))
        return self.retries.demand.model != before

    def start_afresh(self) -> None:
        if self.answer.continuation:
            self.retries.ask_for_all()
        self.answer.start_afresh()

    async def _count_if_near_limit(self) -> None:
        demand = self.retries.demand
        if counting.worth_counting(self.answer.request, demand, self.first_route):
            request = self.answer.next_request()
            self.retries.counted(await counting.count_prompt(request, demand, self.route, self.driver.discovery))

    def _note_wait(self, wait: Wait) -> None:
        now = time.monotonic()
        self.report.waited(now - self.asked_at, wait)
        self.retries.waited(wait)
        self.asked_at = now

    def _check_quota(self, held: HeldLease) -> None:
        """Refuses the request if its key's quota was spent during the wait, here or on another replica."""
        try:
            if self.call.meter:
                self.call.meter.refuse_if_spent()
        except Refusal:
            held.outcome = Dropped(sent=False)
            raise

    async def _use(self, held: HeldLease) -> None:
        entry = self.report.attempt_began(held, continues=self.answer.continuation is not None)
        self.sink.admitted(held.lane.timeouts.heartbeat)
        attempt, on_trial = Attempt(held, self.answer, self.sink), held.lane.breaker.on_trial
        try:
            await next_stage()
            resume = await attempt.run(self.call.trace.start_attempt(self.call.headers))
        except Fault as fault:
            entry.outcome = fault.summary
            self.call.record.broke_a_lane |= _may_be_its_doing(fault, on_trial)
            held.outcome = Failed(fault.kind, fault.summary, _prompt_only(attempt.usage))
            self.retries.failed(held.lane, fault, held.resume() if held.progress.events else None)
        except BaseException:
            held.outcome = Dropped(_prompt_only(attempt.usage), sent=attempt.sent)
            raise
        else:
            entry.outcome = record.PAUSED if resume else record.OK
            if resume:
                self.call.record.note_pause(resume.paused_at)
                held.outcome = Paused(_prompt_only(attempt.usage))
                self.retries.paused(resume, floor_lost=held.floor_lost)
                entry.restarted = self.retries.restarted
            elif attempt.sent:
                held.outcome = Finished(_of_all_choices(attempt.usage, held))
            else:
                held.outcome = Dropped(sent=False)
        finally:
            self.report.attempt_ended(held, entry)
        if self.call.meter and entry.outcome == record.OK and not entry.aside:
            self.call.meter.lane_finished()

    async def recover_from(self, held: HeldLease) -> None:
        """Gets ready for another attempt, or raises the Refusal that ends the request."""
        only_turned_away = not held.progress.events and self.retries.will_try_again(held.lane)
        if self.answer.committed or (self.answer.continuation and only_turned_away):
            if obstacle := await self._why_not_continued():
                raise self.retries.broken(obstacle)
            await self.go_on_from(held)
            if self.answer.spent:
                return
        elif self.retries.last_fault.kind is Kind.REFUSED and not self.answer.continuation:
            raise LaneRefusal(self.retries.last_fault)
        else:
            self.start_afresh()
        try:
            await self.retries.back_off(held.lane, self.route)
        except Refusal as refusal:
            raise self._explained(refusal) from None

    async def _why_not_continued(self) -> str | None:
        if self.first_route.settings.continuation == "never":
            return "`continuation` is never"
        return await off_loop_if_large(self.size, self.answer.why_not_continued)

    async def go_on_from(self, held: HeldLease) -> None:
        """Keeps what the attempt wrote, and asks for the rest."""
        answer, progress = self.answer, held.progress
        answer.break_off(progress.tokens / progress.events if progress.events else 1)
        if answer.spent:
            answer.cut(Usage(held.lease.prompt_tokens + round(progress.tokens), 0))
        elif answer.continuation:
            api, prompt = await off_loop_if_large(
                self.size, lambda: (answer.next_request().api, prompt_of(answer.next_prompt()))
            )
            self.retries.ask_for_rest(api, prompt, answer.tokens_left, self._model_to_continue(held))
            if progress.events:
                self.retries.keep_written(round(progress.tokens), progress.first_at)
            if held.watcher.engine.truncates:  # it has no tokenizer, and its own tokens beat an estimate of their text
                self.retries.counted({held.lane.name: held.lease.prompt_tokens + round(progress.tokens)})

    def _model_to_continue(self, held: HeldLease) -> ModelTie:
        """Which model may go on with the answer. Only a failure may bring another one, and only if allowed."""
        before = self.retries.demand.model
        writer = before.name if before and not held.progress.events else held.lane.model_name
        broke = isinstance(held.outcome, Failed) and bool(held.progress.events)
        may_change = broke or bool(before and before.or_any_member and not held.progress.events)
        return ModelTie(writer, or_any_member=may_change and self.first_route.settings.continuation == "any")

    def _explained(self, refusal: Refusal) -> Refusal:
        if refusal.code in ("client_too_slow", "quota_exceeded"):
            return refusal
        if self.answer.committed:
            return self.retries.broken("no other lane could take it over")
        return self.retries.explained(refusal)


def _may_be_its_doing(fault: Fault, on_trial: bool) -> bool:
    if fault.kind is Kind.ERROR:
        return not on_trial  # a lane on trial has given the same to a request that is known to be good
    died_at_once = fault.kind is Kind.UNREACHABLE and fault.hung_up_first
    return died_at_once or fault.kind in (Kind.BROKEN, Kind.TIMEOUT, Kind.UNREADABLE, Kind.POOL)


def _prompt_only(usage: Usage) -> Usage:
    return usage._replace(completion=None)  # a running count may be ahead of the events


def _of_all_choices(usage: Usage, held: HeldLease) -> Usage:
    choices = held.lease.slots
    if usage.completion and choices > 1 and held.watcher.engine.counts_each_choice:
        return usage._replace(completion=held.progress.events or usage.completion * choices)
    return usage
