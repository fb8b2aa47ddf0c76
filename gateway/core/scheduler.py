"""The scheduler: facts in, commands out.

Each public method takes one fact, with the time at which it happened, and returns what must be done about it. Between
facts nothing changes, except that `time_passed` is due at `next_wake`. The same facts always give the same commands.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from gateway.config.models import Config
from gateway.core.agenda import Agenda
from gateway.core.fleet import health, silence
from gateway.core.fleet.device import GpuFaults, Setback
from gateway.core.fleet.energy import EnergyMeter
from gateway.core.fleet.inventory import Fleet, SavedProfiles
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.server import ServerReport
from gateway.core.leases import LeaseBook, Replicas
from gateway.core.messages import (
    Abandon,
    Ask,
    Command,
    Dropped,
    Failed,
    Finished,
    Grant,
    Outcome,
    Pause,
    Paused,
    Probe,
    Refuse,
    SaveProfile,
    ShareCache,
    Start,
    Warn,
)
from gateway.core.model.probing import Prober
from gateway.core.model.speed.profile import Profile
from gateway.core.policy import defence, pausing, rules
from gateway.core.policy.queue import Decision, Queue
from gateway.core.policy.rules import Offer
from gateway.core.policy.waiter import Waiter
from gateway.domain import Api, Code, Demand, Hold, Kind, Lease, PauseCause, Priority, Purpose, Refusal, shutting_down

LOOK_AGAIN = 1  # seconds between looks at every line, for what changes with time alone
PROBE_GRACE = 3  # seconds that the gateway's own probe may add to a short `max_wait`
ASKS_AGAIN_WITHIN = 10  # seconds after a pause; a request that has not is gone
STRANDED_FOR = 120  # seconds past its deadline that a paused request waits for a lane to come back
REPLIES = (Kind.REFUSED, Kind.CONTEXT, Kind.UNSUPPORTED, Kind.POOL)  # failures that show the engine to be running
CAUSES = {cause.value: cause for cause in PauseCause}
REBUILD_DELAY = 0.0005  # seconds for each server: a large fleet reports all at once, and one rebuild will do


class Look(NamedTuple):
    """At the waiters that want a lane, or with none, at all."""

    lane: Lane | None = None


class Refresh(NamedTuple):
    """A lane's rest is over, or with `probes`, the pause in its probes."""

    lane: Lane
    probes: bool = False


class Gone(NamedTuple):
    """A request that was paused on the lane no longer waits to resume there."""

    lane: Lane
    request: str


class Chore(Enum):
    REBUILD = auto()  # the fleet
    DEFEND = auto()  # the floors
    LISTEN = auto()  # for lanes that have hung


REBUILD, DEFEND, LISTEN = Chore
Task = Look | Refresh | Gone | Chore | Waiter  # a waiter is due at its deadline


class Scheduler:
    def __init__(self, config: Config, saved_profile: SavedProfiles) -> None:
        self.fleet = Fleet(config, saved_profile)
        self.book = LeaseBook(self.fleet)
        self.queue = Queue(self.fleet, self.book)
        self._prober = Prober()
        self._defence = defence.Defence()
        self._energy = EnergyMeter()
        self._agenda: Agenda[Task] = Agenda()
        self._canaries: set[str] = set()  # the ids of the lanes that have one, waiting or running
        self._listening: dict[Lane, Api] = {}  # those with work of ours or a question, and the API to ask them on
        self._commands: list[Command] = []
        self._stopping = False

    @property
    def next_wake(self) -> float:
        return self._agenda.next_time

    @property
    def rebuilding(self) -> bool:
        return REBUILD in self._agenda

    # Facts about requests

    def arrived(self, demand: Demand, now: float) -> list[Command]:
        """A `Start` or a `Refuse` for it follows, now or later, unless it has `left` before."""
        self._enqueue(demand, now)
        return self._advance(now)

    def left(self, demand: Demand, now: float) -> list[Command]:
        if waiter := self.queue.waiters.get(demand):
            self._dequeue(waiter, now)
        return self._advance(now)

    def crowded(self, priority: Priority, key: str, now: float) -> tuple[str | None, list[Command]]:
        """A request lacks memory or a connection. Also returns the id of the waiter that gives way, if one does."""
        if waiter := self.queue.to_shed(priority, key):
            self._refuse(waiter, self.queue.refusal_when_shed(waiter, now), now)
        return waiter.demand.id if waiter else None, self._advance(now)

    def stopping(self, now: float) -> list[Command]:
        """The gateway is to stop, and does not wait for a backlog to be worked off."""
        self._stopping = True
        for waiter in list(self.queue.waiters.values()):
            self._send_back_if_stopping(waiter, now)
        return self._advance(now)

    def turned_away(self, demand: Demand, now: float) -> list[Command]:
        """A request has been refused without queueing. Probes may yet show the refusal to be wrong."""
        waiter = self.queue.waiter_for(demand, now)
        self._follow_up(waiter, self.queue.decide(waiter, now), now)
        return self._advance(now)

    def progressed(self, grant: Grant, events: int, count: int | None, now: float) -> Sequence[Command] | None:
        """Token events have come, with the engine's running count if any. Usually there is no news, and then None."""
        if first := not grant.progress.events:
            self.book.note_answer(grant, now)
        if not self.book.sampler.advance(grant.progress, events, count, now):
            return None
        if first and grant.lane.breaker.on_trial and not grant.demand.synthetic:
            grant.lane.breaker.answered(now)
            self.fleet.refresh(grant.lane, now)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def unobserved(self, grant: Grant, now: float) -> list[Command]:
        """The request's tokens will not be seen as they are written."""
        rules.mark_unobserved(grant.lease, grant.predicted_first_at)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def sliced(self, grant: Grant, done: int, total: int, read: int, seconds: float, now: float) -> list[Command]:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        self._note_life(grant.lane, now, now)
        self.book.note_slice(grant, done, total, read, seconds, now)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def cannot_slice(self, grant: Grant, now: float) -> list[Command]:
        """The rest of its prompt will be read in the engine's own steps."""
        lease, step = grant.lease, grant.lane.server.engine.read_step
        lease.sliced, lease.read_step = False, lease.whole_stall * min(step / max(lease.prompt_tokens, 1), 1)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def cannot_stop_reading(self, grant: Grant, now: float) -> list[Command]:
        """It must not be paused before its first token. This also answers a `Pause`."""
        grant.lease.stoppable = False
        self.book.leaving.discard(grant.lease)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def cannot_pause(self, grant: Grant, now: float) -> list[Command]:
        """Its answer has begun, and could not be taken up again. This also answers a `Pause`."""
        grant.lease.pausable = False
        self.book.leaving.discard(grant.lease)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def ended(self, grant: Grant, outcome: Outcome, now: float) -> list[Command]:
        lane, demand = grant.lane, grant.demand
        has_replied = isinstance(outcome, Finished) or (isinstance(outcome, Failed) and outcome.kind in REPLIES)
        self._note_life(lane, now if has_replied else grant.progress.last_at, now)
        canary = self._judge_lane(grant, outcome, now)  # first, so that no waiter is handed a lane that has just failed
        if change := self.book.release(grant, outcome, now):
            self._commands.append(ShareCache(change))
        if isinstance(outcome, Dropped) and outcome.sent and silence.ask_before_reuse(lane):
            self._commands.append(Ask(lane, demand.api))
        if demand.max_streams:
            self.queue.touch_key(demand.key)
        self._defence.forget(grant.lease)
        if canary and lane.id not in self._canaries:  # after the release, or it might pause the lease that has ended
            self._canaries.add(lane.id)
            self._enqueue(canary, now)
        if isinstance(outcome, Paused):
            lane.paused.add(demand.id)
            self._agenda.add(Gone(lane, demand.id), now + ASKS_AGAIN_WITHIN)
        elif isinstance(outcome, Finished) and (route := self.fleet.route(demand.route)) and outcome.usage.completion:
            route.note_reply(outcome.usage.completion + (demand.resume.written if demand.resume else 0))
        if lane.removed and not lane.in_use:
            self._agenda.add(REBUILD, now)
        if isinstance(outcome, Finished):
            self.queue.touch(lane)
        else:  # the request may be about to ask again, and must not lose its place meanwhile
            self._agenda.add(Look(lane), now)
        return self._advance(now)

    # Facts about the fleet

    def configured(
        self, config: Config, servers: Mapping[str, ServerReport], gpu_faults: GpuFaults, now: float
    ) -> list[Command]:
        """`servers` are by `server_name`."""
        self.fleet.configure(config, servers, gpu_faults)
        self._rebuild(now)
        return self._advance(now, everyone=True)

    def server_reported(self, report: ServerReport, now: float) -> list[Command]:
        if (lanes := self.fleet.take_report(report)) is None:
            self._agenda.add(REBUILD, now + REBUILD_DELAY * len(self.fleet.servers))
        else:
            self._refresh(lanes, now)
        return self._advance(now)

    def replicas_reported(self, news: Replicas, now: float) -> list[Command]:
        lanes, keys = self.book.hear(news, now)
        for lane in lanes:
            self.queue.touch(lane)
        self._pause_as_asked(news.holds, now)
        for key in keys:
            self.queue.touch_key(key)
        fleet = self.fleet
        if (news.drained, news.sharers, news.allowances) != (fleet.drained, fleet.sharers, fleet.allowances):
            fleet.drained, fleet.sharers, fleet.allowances = news.drained, news.sharers, news.allowances
            self._refresh(self.fleet.lanes.values(), now)
        if self.fleet.has_finished_lanes:
            self._agenda.add(REBUILD, now)
        return self._advance(now)

    def disturbed(self, lane: Lane, now: float) -> list[Command]:
        """The lane has done work that no lease shows, such as loading a model, which spoils what is being timed."""
        self.book.sampler.disturb(lane, now, prefill=True)
        self.queue.touch(lane)
        return self._advance(now)

    def answered(self, lane: Lane, now: float) -> list[Command]:
        """The lane has answered what it was asked by an `Ask`."""
        self._note_life(lane, now, now)
        return self.disturbed(lane, now)

    def profile_found(self, lane: Lane, profile: Profile) -> None:
        """The lane has not been measured here, but it has by another replica, or another pod has been."""
        if not lane.profile.count and profile.identity == lane.identity:
            self.fleet.give_profile(lane, profile)
            self.fleet.update(lane, lane.facts)

    def gpu_set_back(self, setback: Setback, now: float) -> list[Command]:
        for lane in self.fleet.lanes.values():
            if setback.hits(lane.placement):
                lane.breaker.suspect(f"is on GPU {setback.gpu}, which raised Xid {setback.xid}")
                self._rest(lane, now)
                self.queue.touch(lane)
        return self._advance(now)

    def energy_used(self, host: str, joules: Mapping[int, float]) -> None:
        """By GPU, since the last such fact. It is empty where that cannot be told."""
        lanes = (lane for lane in self.fleet.lanes.values() if lane.placement.host == host)
        self._energy.read({lane: self.book.sampler.written(lane) for lane in lanes}, joules)

    # Facts about time

    def stalled(self, now: float) -> None:
        """This process has stood still, so the times at which it now reads tokens say nothing of any lane."""
        self.book.sampler.discard(now)

    def time_passed(self, now: float) -> list[Command]:
        everyone = False
        for task in self._agenda.pop_due(now):
            match task:
                case Look(None):
                    everyone = True
                case Look(Lane() as lane):
                    self.queue.touch(lane)
                case Refresh(lane, probes):
                    if probes:
                        self._prober.resume(lane)
                    self._refresh([lane], now)
                case Waiter():
                    self._expire(task, now)
                case Gone():
                    self._forget_pause(task, now)
                case Chore.DEFEND:
                    self._defend(now)
                case Chore.LISTEN:
                    self._listen(now)
                case Chore.REBUILD:
                    self._rebuild(now)
                    everyone = True
        return self._advance(now, everyone)

    # The steps that those share

    def _advance(self, now: float, everyone: bool = False) -> list[Command]:
        """Looks at the waiters for whom something has changed, and hands over the commands gathered so far."""
        for waiter, decision in self.queue.advance(now, everyone):
            self._act(waiter, decision, now)
        if self.queue.waiters:
            self._agenda.add(Look(), now + LOOK_AGAIN)
        commands, self._commands = self._commands, []
        return commands

    def _enqueue(self, demand: Demand, now: float) -> None:
        waiter = self.queue.waiter_for(demand, now)
        if demand.resume and (home := self.fleet.by_id.get(demand.resume.lane)):
            self._agenda.cancel(Gone(home, demand.id))
        decision = self.queue.arrive(waiter, now)
        if decision.verdict is None:
            self._agenda.add(waiter, demand.deadline)
        self._act(waiter, decision, now)
        if crowded_out := self.queue.crowded_out_by(waiter):
            self._refuse(crowded_out, self.queue.refusal_when_full(crowded_out, now), now)
        if demand in self.queue.waiters:
            self._send_back_if_stopping(waiter, now)

    def _send_back_if_stopping(self, waiter: Waiter, now: float) -> None:
        if self._stopping and waiter.demand.priority is Priority.LOW and not waiter.demand.continues:
            self._refuse(waiter, shutting_down(), now)

    def _dequeue(self, waiter: Waiter, now: float) -> None:
        self.queue.remove(waiter, now)
        if (resume := waiter.demand.resume) and (home := self.fleet.by_id.get(resume.lane)):
            self._forget_pause(Gone(home, waiter.demand.id), now)
        self._agenda.cancel(waiter)

    def _act(self, waiter: Waiter, decision: Decision, now: float) -> None:
        if isinstance(decision.verdict, Refusal):
            self._refuse(waiter, decision.verdict, now)
        elif decision.verdict:
            grant = self._grant(decision.verdict, waiter, now)
            self._dequeue(waiter, now)
            is_canary = waiter.demand.purpose is Purpose.CANARY
            self._commands.append(Probe((grant,)) if is_canary else Start(grant, waiter.account()))
        else:
            self._make_way(waiter, decision, now)
        self._follow_up(waiter, decision, now)

    def _make_way(self, waiter: Waiter, decision: Decision, now: float) -> None:
        if decision.after_pauses:
            victims = list(decision.after_pauses.victims)
            waiter.claim_place_of(victims)
        elif waiter.hold and waiter.cause is Code.STALL:
            victims = pausing.reads_in_the_way(waiter.hold, waiter, now)
        else:
            return
        for victim in victims:
            self._pause(victim, pausing.cause_of(victim, waiter.demand, now), now)

    def _pause(self, lease: Lease, cause: PauseCause, now: float) -> None:
        if lease not in self.book.leaving:
            grant = self.book.own.get(lease)
            self.book.leaving.add(lease, cause, now, elsewhere=grant is None)
            if grant:
                self._commands.append(Pause(grant, cause))

    def _pause_as_asked(self, holds: Iterable[Hold], now: float) -> None:
        asked = {hold.pause: hold.cause for hold in holds if hold.pause}
        for lease in self.book.own if asked else ():
            if lease.name in asked and pausing.can_pause(lease, now):
                self._pause(lease, CAUSES.get(asked[lease.name], PauseCause.PRIORITY), now)

    def _forget_pause(self, gone: Gone, now: float) -> None:
        self._agenda.cancel(gone)
        gone.lane.paused.discard(gone.request)
        if gone.lane.removed and not gone.lane.in_use:
            self._agenda.add(REBUILD, now)

    def _defend(self, now: float) -> None:
        streams: dict[Lane, list[Lease]] = {}
        if any(lease.floor for lease in self.book.own):
            self._agenda.add(DEFEND, now + defence.LOOK_EVERY)
        for lease, grant in self.book.own.items():
            if lease.floor and (lease.carried is not None or not lease.reading(now)):
                streams.setdefault(grant.lane, []).append(lease)
        for lane, floored in streams.items():
            for lease in self._defence.lost(lane, floored, now):
                floored.remove(lease)
                lease.floor = 0
                self.queue.touch(lane)
            for victim in self._defence.victims(lane, floored, now, self.book.leaving) if floored else ():
                self._pause(victim, PauseCause.FLOOR, now)

    def _listen(self, now: float) -> None:
        grants: dict[Lane, list[Grant]] = {lane: [] for lane in self._listening}
        for grant in self.book.own.values():
            grants[grant.lane].append(grant)
        for lane, its_grants in grants.items():
            was_asked = lane.silence.asked
            verdict = silence.look(lane, its_grants, now)
            if verdict is silence.Verdict.ASK:
                self._commands.append(Ask(lane, self._listening[lane]))
            elif verdict is silence.Verdict.HUNG:
                self._commands.append(Warn(f"{lane.name} has hung, and is out until it answers"))
            if verdict or was_asked != lane.silence.asked:
                self._refresh([lane], now)
            if lane.silence.hung:
                self._commands += [Abandon(grant) for grant in its_grants if self._should_abandon(grant, now)]
            if not (its_grants or (lane.silence.asked and not lane.removed)):
                del self._listening[lane]
        if self._listening:
            self._agenda.add(LISTEN, now + silence.LOOK_EVERY)

    def _should_abandon(self, grant: Grant, now: float) -> bool:
        """With nowhere else to go, a request waits out its own timeout, since direct clients may have the slots."""
        demand, lane = grant.demand, grant.lane
        if demand.synthetic or self.queue.able_lanes(demand, now):
            return True
        return bool(grant.progress.events) and lane.silence.heard_at < now - lane.timeouts.idle

    def _note_life(self, lane: Lane, at: float, now: float) -> None:
        was_asked = lane.silence.asked
        lane.silence.note_life(at)
        if was_asked:
            self._refresh([lane], now)

    def _follow_up(self, waiter: Waiter, decision: Decision, now: float) -> None:
        """Sees to it that what kept a request off a lane is looked into, or looked at again."""
        for lane, reason in decision.obstacles.items():
            if reason.retry_in:
                self._agenda.add(Look(lane), now + reason.retry_in)
            self._probe(lane, self._prober.blocked(lane, waiter.demand, reason, now), now)
        for offer in decision.offers:
            self._probe(offer.lane, self._prober.offered(offer.lane, now), now)

    def _grant(self, offer: Offer, waiter: Waiter, now: float) -> Grant:
        grant, change = self.book.grant(offer, waiter, now)
        if grant.lease.floor:
            self._agenda.add(DEFEND, now + defence.LOOK_EVERY)
        self._listening[grant.lane] = grant.demand.api
        self._agenda.add(LISTEN, now + silence.LOOK_EVERY)
        self._commands.append(ShareCache(change))
        return grant

    def _refuse(self, waiter: Waiter, refusal: Refusal, now: float) -> None:
        self._dequeue(waiter, now)
        if waiter.demand.purpose is Purpose.CANARY:  # its lane is out already, or too busy to ask
            self._canaries.discard(waiter.demand.own_lane)
        else:
            self._commands.append(Refuse(waiter.demand, refusal, waiter.account()))

    def _expire(self, waiter: Waiter, now: float) -> None:
        with_grace = waiter.demand.deadline + PROBE_GRACE
        stranded = waiter.out_of_time and not self.queue.able_lanes(waiter.demand, now)
        if waiter.demand.resume and not stranded:  # a pause never fails a request, but the loss of its lanes does
            waiter.out_of_time = True
            self._agenda.add(waiter, now + STRANDED_FOR)
            self._agenda.add(Look(), now)
        elif waiter.cause is Code.UNMEASURED and waiter.demand.max_wait < PROBE_GRACE and now < with_grace:
            self._agenda.add(waiter, with_grace)
        else:
            self._refuse(waiter, self.queue.refusal_when_late(waiter, now), now)

    def _probe(self, lane: Lane, demands: list[Demand], now: float) -> None:
        """A speed probe goes before the requests that wait for its result."""
        grants = []
        for demand in demands:
            if isinstance(offer := rules.consider(lane, demand, 0, now), Offer):
                grants.append(self._grant(offer, self.queue.waiter_for(demand, now), now))
        if grants:
            self._prober.started(lane, len(grants))
            self._commands.append(Probe(tuple(grants)))

    def _judge_lane(self, grant: Grant, outcome: Outcome, now: float) -> Demand | None:
        """Returns a canary, if the lane is to be tried with one."""
        lane, purpose = grant.lane, grant.demand.purpose
        if purpose is Purpose.SPEED_PROBE:
            sent, failed = not isinstance(outcome, Dropped), isinstance(outcome, Failed)
            if resume_at := self._prober.ended(lane, now, sent, failed):
                self._agenda.add(Refresh(lane, probes=True), resume_at)
        elif purpose is Purpose.CANARY:
            self._canaries.discard(lane.id)
            if isinstance(outcome, Failed) and outcome.kind in health.CANARY_FAULTS:
                self._rest(lane, now)
        elif isinstance(outcome, Failed):
            return self._note_failure(grant, outcome, now)
        if isinstance(outcome, Finished) and lane.breaker.failures and purpose is not Purpose.SPEED_PROBE:
            lane.breaker.succeeded(now)
            self.fleet.refresh(lane, now)
        return None

    def _note_failure(self, grant: Grant, failure: Failed, now: float) -> Demand | None:
        lane, canary = grant.lane, health.note_failure(grant, failure, now)
        if failure.kind is Kind.POOL:
            self.fleet.update(lane, lane.facts)
        return canary

    def _rest(self, lane: Lane, now: float) -> None:
        if not lane.breaker.resting(now):
            seconds = lane.breaker.rest(now)
            self._commands.append(Warn(f"{lane.name} rests for {seconds:g} s: it {lane.breaker.cause}"))
            self._agenda.add(Refresh(lane), now + seconds)
            self.fleet.refresh(lane, now)

    def _refresh(self, lanes: Iterable[Lane], now: float) -> None:
        for lane in lanes:
            self.fleet.refresh(lane, now)
            self.queue.touch(lane)

    def _rebuild(self, now: float) -> None:
        self._agenda.cancel(REBUILD)
        for lane in self.fleet.rebuild(now):
            self._commands.append(SaveProfile(lane))
            self._prober.forget(lane)
            self._energy.forget(lane)
            self.book.sampler.forget(lane)
        self.book.attach()
        self.book.forget_old_shares()
