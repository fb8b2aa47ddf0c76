"""Drives the real scheduler through some traffic, jumping from each event to the next. It stands in for `runtime/`."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gateway.core.agenda import Agenda
from gateway.core.fleet.lane import Lane
from gateway.core.messages import (
    Ask,
    Command,
    Finished,
    FloorLost,
    Grant,
    Limitation,
    Outcome,
    Pause,
    Paused,
    Probe,
    Refuse,
    Start,
    Wait,
)
from gateway.core.model.prefill import resume_after
from gateway.core.model.speed.profile import Profile
from gateway.core.scheduler import Scheduler
from gateway.domain import Code, Demand, RouteId, Usage, Way
from gateway.plan.engine import Engine, Job
from gateway.plan.fleets import PaperFleet
from gateway.plan.speeds import Speeds
from gateway.plan.traffic import Arrival
from gateway.plan.visit import LEFT, Visit
from gateway.relay.pause import way_now, why_it_runs_on

START = 1000.0  # the replay's clock when the traffic begins

# The scheduler asks to be woken ten times a second while any floor is promised, which would be most of a replay's
# cost. So its timer rings no more often than this, in seconds, by how much could depend on it.
RING_IN_PREFILL, RING_WHILE_WAITING, RING_IN_DECODE = 0.1, 0.25, 2.5
WELL_MEASURED = 200  # tokens timed at a batch size, after which the scheduler has no more to learn from a replay


@dataclass(frozen=True, slots=True)
class Replayed:
    visits: list[Visit]
    doubts: dict[str, list[str]]  # by lane name


@dataclass(slots=True)
class _Request:
    """Its parts are its asides and then its answer, each of which is a visit."""

    name: str
    arrival: Arrival
    came_at: float
    asides: list[Visit] = field(default_factory=list)  # those that have been asked


class Replay:
    """Good for one `run`."""

    def __init__(self, fleet: PaperFleet) -> None:
        self._now = self._rang_at = START
        self._scheduler = Scheduler(fleet.config, lambda lane_id, identity: Profile(identity))
        self._scheduler.configured(fleet.config, fleet.reports(), {}, START)
        self.fleet = self._scheduler.fleet
        self.engines: dict[Lane, Engine] = {}  # of the lanes whose speed is known
        self._assumptions: dict[Lane, tuple[str, ...]] = {}
        self._build_engines(fleet)
        self._busy: dict[Engine, None] = {}
        self._changed: dict[Engine, None] = {}  # since their rates were set
        self._commands: deque[Command] = deque()
        self._jobs: dict[Grant, Job] = {}
        self._open: dict[Demand, Visit] = {}  # the requests that wait or run
        self._impatient: Agenda[Demand] = Agenda()
        self._waiting_for: dict[Visit, _Request] = {}  # by the aside that waits or runs
        self._answers: list[Visit] = []  # one for each request
        self._last_rule: dict[RouteId, Code] = {}

    def _build_engines(self, fleet: PaperFleet) -> None:
        for lane in self.fleet.lanes.values():
            for model in fleet.servers[lane.spec.entry].models:
                if model.facts is not lane.facts:
                    continue
                if model.saved:
                    profile = model.saved.profile()
                    profile.identity = lane.identity
                    self._scheduler.profile_found(lane, profile)
                loss = model.saved.about.pause_loss if model.saved else None
                capacity = model.saved.about.cache_tokens if model.saved else None
                speeds = Speeds(model.saved, lane.settings.speed)
                self.engines[lane] = Engine(lane, speeds, lane.cache.loss if loss is None else loss, capacity)
                self._assumptions[lane] = model.assumptions
        for lane, engine in self.engines.items():
            engine.neighbours = [self.engines[other] for other in lane.neighbours if other in self.engines]

    def run(self, arrivals: Sequence[Arrival], began: float, tell: Callable[[float], None]) -> Replayed:
        """Replays arrivals on the fleet's routes to their end. `tell` is given the share that have come."""
        for number, arrival in enumerate(arrivals):
            at = START + arrival.at - began
            while (next_event := self._next_event()) < at:
                self._go_to(next_event)
            self._go_to(at)
            self._ask_next_part(_Request(str(number), arrival, self._now))
            self._settle()
            tell((number + 1) / len(arrivals))
        while self._open:
            self._go_to(self._next_event())
        routes = {self.fleet.names[name] for arrival in arrivals for name in arrival.routes}
        used = {lane for name in routes for lane in self._lanes_of(name)}
        doubts = {
            lane.name: [*engine.speeds.doubts(), *self._assumptions[lane]]
            for lane, engine in self.engines.items()
            if lane in used
        }
        return Replayed(self._answers, {name: each for name, each in doubts.items() if each})

    def _lanes_of(self, name: RouteId) -> tuple[Lane, ...]:
        return route.all_lanes if (route := self.fleet.route(name)) else ()

    # Time

    def _next_event(self) -> float:
        soonest = self._impatient.next_time
        interval = RING_WHILE_WAITING if self._scheduler.queue.waiters else RING_IN_DECODE
        for engine in self._busy:
            soonest = min(soonest, engine.next_event)
            if engine.chunk:
                interval = RING_IN_PREFILL
        return max(min(soonest, max(self._scheduler.next_wake, self._rang_at + interval)), self._now)

    def _go_to(self, when: float) -> None:
        """Advances the clock, and handles what is then due. No event may lie before `when`."""
        seconds, self._now = when - self._now, when
        if not any(map(self._has_something_to_teach, self._busy)):
            self._scheduler.stalled(when)  # so that nothing is timed, which is slow
        for engine in self._busy:
            engine.work(seconds)
            self._report_tokens(engine)
        for engine in [engine for engine in self._busy if engine.next_event <= when]:
            self._reach_event(engine)
        for demand in self._impatient.pop_due(when):
            self._leave(demand)
        self._settle()

    def _has_something_to_teach(self, engine: Engine) -> bool:
        profile, decoding = engine.lane.profile, engine.decoding
        if any(job.grant.demand.synthetic for job in decoding):
            return True
        if any(neighbour.busy for neighbour in engine.neighbours) and not profile.sharing:
            return True
        return bool(decoding) and profile.curve.evidence(len(decoding)) < WELL_MEASURED

    def _settle(self) -> None:
        """Carries out commands until there are no more, and sets the engines going again."""
        while self._commands or self._scheduler.next_wake <= self._now:
            if self._commands:
                self._carry_out(self._commands.popleft())
            else:
                self._rang_at = self._now
                self._commands += self._scheduler.time_passed(self._now)
        if not self._changed:
            return
        for engine in self._changed:
            engine.plan_round(self._now)
        affected = dict.fromkeys(each for changed in self._changed for each in (changed, *changed.neighbours))
        for engine in affected:
            engine.set_rates(self._now)
        self._busy = {engine: None for engine in self._busy | self._changed if engine.busy}
        self._changed.clear()

    # What engines do

    def _report_tokens(self, engine: Engine) -> None:
        for job in engine.decoding:
            tokens = job.whole_tokens
            if tokens > job.grant.progress.events:
                # At the time of the last whole one, or the part of a token since would be timed as slowness.
                self._progress(job, tokens, self._now - max(job.decoded - tokens, 0) / engine.decode_rate)

    def _progress(self, job: Job, tokens: int, at: float) -> None:
        self._commands += self._scheduler.progressed(job.grant, tokens - job.grant.progress.events, tokens, at) or ()

    def _reach_event(self, engine: Engine) -> None:
        self._changed[engine] = None
        if chunk := engine.finish_chunk():
            job = chunk.job
            if job.decoded:
                self._progress(job, 1, self._now)
                if (visit := self._open.get(job.grant.demand)) and visit.first_at is None:
                    visit.first_at = self._now
            elif chunk.is_slice:
                seconds = self._now - chunk.began
                self._commands += self._scheduler.sliced(
                    job.grant, job.prefilled, job.prompt, chunk.tokens, seconds, self._now
                )
        for job in [job for job in engine.decoding if job.whole_tokens == job.reply]:
            self._end(job, Finished(Usage(job.prompt, job.reply, job.cached)))
            if visit := self._open.pop(job.grant.demand, None):
                visit.written, visit.ended_at = visit.written + job.reply, self._now
                self._go_on_after(visit)

    def _begin(self, job: Job, cached_at_pause: int = 0) -> None:
        engine = self.engines[job.grant.lane]
        engine.begin(job, cached_at_pause)
        self._jobs[job.grant], self._changed[engine] = job, None

    def _end(self, job: Job, outcome: Outcome) -> None:
        engine = self.engines[job.grant.lane]
        engine.end(job)
        del self._jobs[job.grant]
        self._changed[engine] = None
        self._commands += self._scheduler.ended(job.grant, outcome, self._now)

    # What clients do

    def _ask_next_part(self, request: _Request) -> None:
        asked = len(request.asides)
        if asked < len(request.arrival.asides):
            visit = self._visit(f"{request.name}.{asked}", request.arrival.asides[asked])
            request.asides.append(visit)
            self._waiting_for[visit] = request
        else:
            visit = self._answer_of(request)
        if visit.arrival.patience < math.inf:
            self._impatient.add(visit.demand, self._now + visit.arrival.patience)
        self._ask(visit)

    def _go_on_after(self, ended: Visit) -> None:
        if (request := self._waiting_for.pop(ended, None)) is None:
            return
        if ended.error and not ended.arrival.optional:
            answer = self._answer_of(request)
            answer.error, answer.ended_at = ended.error, self._now
        else:
            self._ask_next_part(request)

    def _answer_of(self, request: _Request) -> Visit:
        """The visit by which the request is judged, which so takes on its asides' waits and pauses."""
        answer = self._visit(request.name, request.arrival)
        answer.came_at = request.came_at
        for aside in request.asides:
            answer.pauses += aside.pauses
            for rule, seconds in aside.waits.items():
                answer.waits[rule] = answer.waits.get(rule, 0) + seconds
        self._answers.append(answer)
        return answer

    def _visit(self, name: str, arrival: Arrival) -> Visit:
        route = self.fleet.routes[self.fleet.names[arrival.route]]
        return Visit.of(name, arrival, route, self.fleet.config.keys.get(arrival.key), self._now)

    def _ask(self, visit: Visit) -> None:
        self._open[visit.demand] = visit
        self._commands += self._scheduler.arrived(visit.demand, self._now)

    def _leave(self, demand: Demand) -> None:
        if waiter := self._scheduler.queue.waiters.get(demand):
            self._fail(demand, LEFT, waiter.account())
            self._commands += self._scheduler.left(demand, self._now)

    # What the scheduler commands

    def _carry_out(self, command: Command) -> None:
        match command:
            case Start(grant, wait):
                self._start(grant, wait)
            case Refuse(demand, refusal, wait):
                self._fail(demand, refusal.code, wait)
            case Pause(grant) if grant in self._jobs:
                self._pause(self._jobs[grant])
            case FloorLost(grant) if grant.demand in self._open:
                self._open[grant.demand].floor_lost = True
            case Probe(grants):
                self._probe(grants)
            case Ask(lane):
                self._commands += self._scheduler.answered(lane, self._now)

    def _start(self, grant: Grant, wait: Wait) -> None:
        visit, demand, lane = self._open[grant.demand], grant.demand, grant.lane
        self._note_wait(visit, wait)
        visit.retries.waited(wait)
        prompt, reply = demand.prompt.fixed, visit.reply - visit.written
        if lane.context:
            reply = max(min(reply, lane.context - prompt), 1)
        is_back = demand.resume is not None and demand.resume.lane == lane.id
        self._begin(Job(grant, prompt, reply), visit.cached_at_pause if is_back else 0)

    def _probe(self, grants: Iterable[Grant]) -> None:
        for grant in grants:
            self._begin(Job(grant, max(grant.demand.prompt.fixed, 1), grant.demand.max_tokens or 1))

    def _fail(self, demand: Demand, error: str, wait: Wait) -> None:
        visit = self._open.pop(demand)
        self._note_wait(visit, wait)
        visit.error, visit.ended_at = error, self._now
        self._go_on_after(visit)

    def _pause(self, job: Job) -> None:
        grant, lease = job.grant, job.grant.lease
        way = way_now(lease, bool(job.decoded), self._now)
        if way is Way.RUN_ON:
            self._commands += self._scheduler.limited(grant, Limitation.NO_PAUSE, why_it_runs_on(lease), self._now)
            return
        visit = self._open.pop(grant.demand)
        visit.cached_at_pause = job.prefilled + job.whole_tokens
        visit.paused(resume_after(grant, self._now, restarts=way is Way.RESTART), job.whole_tokens, grant.lane)
        self._end(job, Paused(Usage(job.prompt, None, job.cached) if job.decoded else Usage()))
        self._ask(visit)

    def _note_wait(self, visit: Visit, wait: Wait) -> None:
        """Adds a wait to the visit. One behind other requests is put down to the rule that last held one of them."""
        route, seconds = visit.demand.route, self._now - visit.asked_at
        if wait.cause is None or seconds <= 0:
            return
        if wait.cause not in (Code.HELD, Code.PAUSING):
            self._last_rule[route] = wait.cause
        rule = self._last_rule.get(route, Code.HELD) if wait.cause is Code.HELD else wait.cause
        visit.waits[rule] = visit.waits.get(rule, 0) + seconds
