"""Takes lanes out of service when they fail or hang, and puts them back when they answer."""

from collections.abc import Iterable

from gateway.core.agenda import Agenda
from gateway.core.fleet import health, silence
from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.leases import LeaseBook
from gateway.core.messages import Abandon, Ask, Command, Dropped, Failed, Finished, Grant, Outcome, Warn
from gateway.core.model.probing import Prober
from gateway.core.queue import Queue
from gateway.core.tasks import LISTEN, Refresh, Task
from gateway.domain import Api, Demand, Kind, Purpose


class Supervisor:
    """A part of the scheduler, which adds to its `agenda` and its `commands`."""

    def __init__(
        self, fleet: Fleet, book: LeaseBook, queue: Queue, prober: Prober, agenda: Agenda[Task], commands: list[Command]
    ) -> None:
        self.canaries: set[str] = set()  # the ids of the lanes that have one, waiting or running
        self._fleet, self._book, self._queue, self._prober = fleet, book, queue, prober
        self._agenda, self._commands = agenda, commands
        self._listening: dict[Lane, Api] = {}  # those with work of ours or a question, and the API to ask them on

    def watch(self, grant: Grant, now: float) -> None:
        self._listening[grant.lane] = grant.demand.api
        self._agenda.add(LISTEN, now + silence.LOOK_EVERY)

    def listen(self, now: float) -> None:
        grants: dict[Lane, list[Grant]] = {lane: [] for lane in self._listening}
        for grant in self._book.own.values():
            grants[grant.lane].append(grant)
        for lane, its_grants in grants.items():
            was_asked = lane.silence.asked
            verdict = silence.look(lane, its_grants, now)
            if verdict is silence.Verdict.ASK:
                self._commands.append(Ask(lane, self._listening[lane]))
            elif verdict is silence.Verdict.HUNG:
                self._commands.append(Warn(f"{lane.name} has hung, and is out until it answers"))
            if verdict or was_asked != lane.silence.asked:
                self.refresh([lane], now)
            if lane.silence.hung:
                self._commands.extend(Abandon(grant) for grant in its_grants if self._should_abandon(grant, now))
            if not (its_grants or (lane.silence.asked and not lane.removed)):
                del self._listening[lane]
        if self._listening:
            self._agenda.add(LISTEN, now + silence.LOOK_EVERY)

    def _should_abandon(self, grant: Grant, now: float) -> bool:
        """With nowhere else to go, a request waits out its own timeout, since direct clients may have the slots."""
        demand, lane = grant.demand, grant.lane
        if demand.synthetic or self._queue.has_able_lane(demand, now):
            return True
        return bool(grant.progress.events) and lane.silence.heard_at < now - lane.timeouts.idle

    def note_life(self, lane: Lane, at: float, now: float) -> None:
        was_asked = lane.silence.asked
        lane.silence.note_life(at)
        if was_asked:
            self.refresh([lane], now)

    def judge_lane(self, grant: Grant, outcome: Outcome, now: float) -> Demand | None:
        """Returns a canary, if the lane is to be tried with one."""
        lane, purpose = grant.lane, grant.demand.purpose
        if purpose is Purpose.SPEED_PROBE:
            sent, failed = not isinstance(outcome, Dropped), isinstance(outcome, Failed)
            if resume_at := self._prober.ended(lane, now, sent, failed):
                self._agenda.add(Refresh(lane, probes=True), resume_at)
        elif purpose is Purpose.CANARY:
            self.canaries.discard(lane.id)
            if isinstance(outcome, Failed) and outcome.kind in health.CANARY_FAULTS:
                self.rest(lane, now)
        elif isinstance(outcome, Failed):
            return self._note_failure(grant, outcome, now)
        if isinstance(outcome, Finished) and lane.breaker.failures and purpose is not Purpose.SPEED_PROBE:
            lane.breaker.succeeded(now)
            self._fleet.refresh(lane, now)
        return None

    def _note_failure(self, grant: Grant, failure: Failed, now: float) -> Demand | None:
        lane, canary = grant.lane, health.note_failure(grant, failure, now)
        if failure.kind is Kind.POOL:
            self._fleet.update(lane, lane.facts)
        return canary

    def rest(self, lane: Lane, now: float) -> None:
        if not lane.breaker.resting(now):
            seconds = lane.breaker.rest(now)
            self._commands.append(Warn(f"{lane.name} rests for {seconds:g} s: it {lane.breaker.cause}"))
            self._agenda.add(Refresh(lane), now + seconds)
            self._fleet.refresh(lane, now)

    def refresh(self, lanes: Iterable[Lane], now: float) -> None:
        for lane in lanes:
            self._fleet.refresh(lane, now)
            self._queue.touch(lane)
