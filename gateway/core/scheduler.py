"""The scheduler: facts in, commands out.

Each public method takes one fact, with the time at which it happened, and returns what must be done about it. Between
facts nothing changes, except that `time_passed` is due at `next_wake`. The same facts always give the same commands.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from gateway.config.models import Config
from gateway.core.agenda import Agenda
from gateway.core.fleet import silence
from gateway.core.fleet.device import GpuFaults, Setback
from gateway.core.fleet.energy import EnergyMeter
from gateway.core.fleet.inventory import Fleet, SavedProfiles
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.outside import Census
from gateway.core.fleet.server import ServerReport
from gateway.core.leases import LeaseBook
from gateway.core.messages import (
    Ask,
    Command,
    Dropped,
    Failed,
    Finished,
    FloorLost,
    Grant,
    Limitation,
    Outcome,
    Pause,
    Paused,
    Probe,
    Refuse,
    Replicas,
    SaveProfile,
    ShareCache,
    Start,
)
from gateway.core.model.probing import Prober
from gateway.core.model.speed.profile import Profile
from gateway.core.model.timeline import Timeline
from gateway.core.policy import repair, tuning
from gateway.core.policy.decision import Decision
from gateway.core.policy.options import Newcomer, Option, earliest
from gateway.core.policy.order import Waiter
from gateway.core.queue import Queue
from gateway.core.supervisor import Supervisor
from gateway.core.tasks import REBUILD, Chore, Defend, Gone, Look, Refresh, Rejoin, Task
from gateway.domain import (
    Code,
    Demand,
    Kind,
    PauseCause,
    PauseRequest,
    Priority,
    Purpose,
    Refusal,
    Wants,
    shutting_down,
)

LOOK_AGAIN = 1  # seconds between looks at every line, for what changes with time alone
PROBE_GRACE = 3  # seconds that the gateway's own probe may add to a short `max_wait`
ASKS_AGAIN_WITHIN = 10  # seconds after a pause; a request that has not is gone
STRANDED_FOR = 120  # seconds past its deadline that a paused request waits for a lane to come back
REPLIES = (Kind.REFUSED, Kind.CONTEXT, Kind.UNSUPPORTED, Kind.POOL)  # failures that show the engine to be running
SOONEST_RETRY = 0.005  # seconds; a rounding error must not wake it at the same instant for ever
REBUILD_DELAY = 0.0005  # seconds for each server: a large fleet reports all at once, and one rebuild will do


class Scheduler:
    def __init__(self, config: Config, saved_profile: SavedProfiles) -> None:
        self.fleet = Fleet(config, saved_profile)
        self.book = LeaseBook(self.fleet)
        self.queue = Queue(self.fleet, self.book)
        self._prober = Prober()
        self._energy = EnergyMeter()
        self._agenda: Agenda[Task] = Agenda()
        self._commands: list[Command] = []
        self._supervisor = Supervisor(self.fleet, self.book, self.queue, self._prober, self._agenda, self._commands)
        self._stopping = False

    @property
    def next_wake(self) -> float:
        return self._agenda.next_time

    @property
    def rebuilding(self) -> bool:
        return REBUILD in self._agenda

    @property
    def wants(self) -> Wants:
        """What this replica asks of the others."""
        reservations = self.queue.reservations
        return Wants(reservations.of_lanes(), reservations.of_keys(), self.book.leaving.requests)

    # Facts about requests

    def arrived(self, demand: Demand, now: float) -> list[Command]:
        """A `Start` or a `Refuse` for it follows, now or later, unless it has `left` before."""
        self._enqueue(demand, now)
        return self._advance(now)

    def left(self, demand: Demand, now: float) -> list[Command]:
        """Those behind it are looked at with the next fact, since a whole backlog may be leaving at once."""
        if waiter := self.queue.waiters.get(demand):
            if waiter.reserved or waiter.key_limit:
                self._agenda.add(Look(waiter.reserved), now)
            self._dequeue(waiter, now)
        return []

    def crowded(self, priority: Priority, key: str, now: float) -> tuple[str | None, list[Command]]:
        """A request lacks memory or a connection. Also returns the id of the waiter that gives way, if one does."""
        if waiter := self.queue.to_shed(priority, key):
            message = "The gateway is full, and a more important request has taken this one's place."
            self._refuse(waiter, self.queue.refusal(waiter, "queue_full", message, now), now)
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
        first = not grant.progress.events
        if not self.book.note_tokens(grant, events, count, now):
            return None
        if first and grant.lease.state.floor:
            self._watch_floors(grant.lane, now)
        if first and grant.lane.breaker.on_trial and not grant.demand.synthetic:
            grant.lane.breaker.answered(now)
            self.fleet.refresh(grant.lane, now)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def sent(self, grant: Grant, now: float) -> None:
        """A request of the gateway's own goes to its lane only now, some time after its lease began."""
        grant.progress.sent_at = now

    def counted(self, grant: Grant, prompt_tokens: int) -> None:
        """The lane has given its own count of the prompt."""
        self.book.note_count(grant, prompt_tokens)

    def sliced(self, grant: Grant, done: int, total: int, read: int, seconds: float, now: float) -> list[Command]:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        self._supervisor.note_life(grant.lane, now, now)
        self.book.note_slice(grant, done, total, read, seconds, now)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def limited(self, grant: Grant, limitation: Limitation, why: str, now: float) -> list[Command]:
        """`why` is a clause for whoever waits behind it, and holds no text of the request's."""
        self.book.note_limitation(grant, limitation, why)
        self._watch_floors(grant.lane, now)
        self.queue.touch(grant.lane)
        return self._advance(now)

    def ended(self, grant: Grant, outcome: Outcome, now: float) -> list[Command]:
        lane, demand = grant.lane, grant.demand
        has_replied = isinstance(outcome, Finished) or (isinstance(outcome, Failed) and outcome.kind in REPLIES)
        self._supervisor.note_life(lane, now if has_replied else grant.progress.last_at, now)
        canary = self._supervisor.judge_lane(
            grant, outcome, now
        )  # first, so that no waiter is handed a lane that has just failed
        self._commands.append(ShareCache(self.book.release(grant, outcome, now)))
        if isinstance(outcome, Dropped) and outcome.sent and silence.ask_before_reuse(lane):
            self._commands.append(Ask(lane, demand.api))
        if demand.max_streams:
            self.queue.touch_key(demand.key)
        if (
            canary and lane.id not in self._supervisor.canaries
        ):  # after the release, or it might pause the lease that has ended
            self._supervisor.canaries.add(lane.id)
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
            self._supervisor.refresh(lanes, now)
        return self._advance(now)

    def replicas_reported(self, news: Replicas, now: float) -> list[Command]:
        lanes, keys = self.book.hear(news, now)
        for lane in lanes:
            self.queue.touch(lane)
            self._watch_floors(lane, now)
        self._preempt_as_asked(news.wants.pauses, now)
        for key in keys:
            self.queue.touch_key(key)
        fleet = self.fleet
        if (news.drained, news.sharers, news.allowances) != (fleet.drained, fleet.sharers, fleet.allowances):
            fleet.drained, fleet.sharers, fleet.allowances = news.drained, news.sharers, news.allowances
            self._supervisor.refresh(self.fleet.lanes.values(), now)
        if self.fleet.has_finished_lanes:
            self._agenda.add(REBUILD, now)
        return self._advance(now)

    def census_taken(self, lane: Lane, census: Census | None, now: float) -> list[Command]:
        """The lane's engine has counted its requests, or with None, no longer does."""
        if self.book.take_census(lane, census, now):
            self._watch_floors(lane, now)
            self.queue.touch(lane)
        return self._advance(now)

    def disturbed(self, lane: Lane, now: float) -> list[Command]:
        """The lane has done work that no lease shows, such as loading a model, which spoils what is being timed."""
        self.book.sampler.disturb(lane, now, prefill=True)
        self.queue.touch(lane)
        return self._advance(now)

    def answered(self, lane: Lane, now: float) -> list[Command]:
        """The lane has answered what it was asked by an `Ask`."""
        self._supervisor.note_life(lane, now, now)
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
                self._supervisor.rest(lane, now)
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
                    self._supervisor.refresh([lane], now)
                case Waiter():
                    self._expire(task, now)
                case Rejoin(waiter):
                    self.queue.rejoin(waiter, now)
                case Gone():
                    self._forget_pause(task, now)
                case Defend(lane):
                    self._defend(lane, now)
                case Chore.LISTEN:
                    self._supervisor.listen(now)
                case Chore.REBUILD:
                    self._rebuild(now)
                    everyone = True
        return self._advance(now, everyone)

    # The steps that those share

    def _advance(self, now: float, everyone: bool = False) -> list[Command]:
        """Looks at the waiters for whom something has changed, and hands over the commands gathered so far."""
        self.queue.advance(now, everyone, self._act)
        if self.queue.waiters:
            self._agenda.add(Look(), now + LOOK_AGAIN)
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def _enqueue(self, demand: Demand, now: float) -> None:
        waiter = self.queue.waiter_for(demand, now)
        if demand.resume and (home := self.fleet.by_id.get(demand.resume.lane)):
            self._agenda.cancel(Gone(home, demand.id))
        decision = self.queue.arrive(waiter, now)
        if demand in self.queue.waiters:
            self._agenda.add(waiter, demand.deadline)
        self._act(waiter, decision, now)
        if crowded_out := self.queue.crowded_out_by(waiter):
            message = f"The queue is full, with {self.fleet.config.limits.max_queue} waiting."
            self._refuse(crowded_out, self.queue.refusal(crowded_out, "queue_full", message, now), now)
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
        if waiter.moved_at > -math.inf:
            self._agenda.cancel(Rejoin(waiter))

    def _act(self, waiter: Waiter, decision: Decision, now: float) -> None:
        demand, best = waiter.demand, decision.best
        if decision.refusal:
            self._refuse(waiter, decision.refusal, now)
        elif best and decision.starts:
            grant = self._grant(best, [option.lane for option in decision.options], now)
            self._dequeue(waiter, now)
            is_canary = demand.purpose is Purpose.CANARY
            self._commands.append(Probe((grant,)) if is_canary else Start(grant, waiter.account()))
        if (following := decision.following) and (leader := self.book.own.get(following.leader)):
            self.book.caches.note_follower(leader, following.length)
        if decision.aside and demand in self.queue.waiters:  # where only the first of its line is looked at
            seconds = min(decision.obstacles[each.lane].retry_in or LOOK_AGAIN for each in decision.deferred)
            self._agenda.add(Rejoin(waiter), now + max(seconds, SOONEST_RETRY))
        for victim in best.to_preempt if best and not decision.refusal else ():
            self._preempt(victim, repair.cause_of(victim, demand, now), demand.id, now)
        self._follow_up(waiter, decision, now)

    def _preempt(self, lease: Lease, cause: PauseCause, for_request: str, now: float) -> None:
        if lease in self.book.leaving:
            return
        if grant := self.book.own.get(lease):
            self.book.leaving.add(lease)
            self._commands.append(Pause(grant, cause, for_request))
        else:
            self.book.leaving.ask_elsewhere(PauseRequest(lease.name, cause, for_request), now)

    def _preempt_as_asked(self, requests: Iterable[PauseRequest], now: float) -> None:
        asked = {request.lease: request for request in requests}
        for lease in self.book.own if asked else ():
            if (request := asked.get(lease.name)) and repair.can_preempt(lease, now):
                self._preempt(lease, request.cause, request.for_request, now)

    def _forget_pause(self, gone: Gone, now: float) -> None:
        self._agenda.cancel(gone)
        gone.lane.paused.discard(gone.request)
        if gone.lane.removed and not gone.lane.in_use:
            self._agenda.add(REBUILD, now)

    def _defend(self, lane: Lane, now: float) -> None:
        own = [lease for lease in lane.leases if lease.state.floor and lease in self.book.own]
        streams = []
        for lease in (each for each in own if each.has_running_floor(now)):
            if repair.is_lost(lane, lease, now):  # and so must no longer keep anyone out
                self.book.give_up_floor(lease)
                self._commands.append(FloorLost(self.book.own[lease]))
                self.queue.touch(lane)
            else:
                streams.append(lease)
        if streams:
            victims, endangered, seconds = repair.defend(lane, streams, now, self.book.leaving)
            for victim in victims:
                self._preempt(victim, PauseCause.FLOOR, endangered.request, now)
            self._agenda.add(Defend(lane), now + max(seconds, tuning.SOONEST_LOOK))

    def _watch_floors(self, lane: Lane, now: float) -> None:
        """A stream has begun on the lane, or a prefill that may freeze the streams there and next to it."""
        for each in (lane, *lane.neighbours):
            if each.leases:
                self._agenda.add(Defend(each), now + tuning.SOONEST_LOOK)

    def _follow_up(self, waiter: Waiter, decision: Decision, now: float) -> None:
        """Schedules a second look, or a probe, for each lane that did not take the request."""
        for lane, reason in decision.obstacles.items():
            if reason.retry_in and not decision.starts:
                self._agenda.add(Look(lane), now + max(reason.retry_in, SOONEST_RETRY))
            self._probe(lane, self._prober.blocked(lane, waiter.demand, reason, now), now)
        awaited_speed = decision.best.speed if decision.best and decision.best.obstacle else None
        for option in decision.options:
            if not option.obstacle:
                probes = self._prober.offered(option.lane, now)
                if not probes and awaited_speed and option.speed:
                    probes = self._prober.passed_over(option.lane, awaited_speed / option.speed, now)
                self._probe(option.lane, probes, now)

    def _grant(self, option: Option, others: Sequence[Lane], now: float) -> Grant:
        grant, change = self.book.grant(option, others, now)
        self._watch_floors(grant.lane, now)
        self._supervisor.watch(grant, now)
        self._commands.append(ShareCache(change))
        return grant

    def _refuse(self, waiter: Waiter, refusal: Refusal, now: float) -> None:
        self._dequeue(waiter, now)
        if waiter.demand.purpose is Purpose.CANARY:  # its lane is out already, or too busy to ask
            self._supervisor.canaries.discard(waiter.demand.own_lane)
        else:
            self._commands.append(Refuse(waiter.demand, refusal, waiter.account()))

    def _expire(self, waiter: Waiter, now: float) -> None:
        with_grace = waiter.demand.deadline + PROBE_GRACE
        stranded = waiter.out_of_time and not self.queue.has_able_lane(waiter.demand, now)
        if waiter.demand.resume and not stranded:  # a pause never fails a request, but the loss of its lanes does
            waiter.out_of_time = True
            self._agenda.add(waiter, now + STRANDED_FOR)
            self._agenda.add(Look(), now)
        elif waiter.cause is Code.UNMEASURED and waiter.demand.max_wait < PROBE_GRACE and now < with_grace:
            self._agenda.add(waiter, with_grace)
        else:
            message = f"No lane had room within {waiter.demand.max_wait:g} s."
            self._refuse(waiter, self.queue.refusal(waiter, "queue_timeout", message, now), now)

    def _probe(self, lane: Lane, demands: list[Demand], now: float) -> None:
        """A speed probe goes before the requests that wait for its result."""
        grants = []
        for demand in demands:
            newcomer = Newcomer.of(self.queue.waiter_for(demand, now), lane, floor=0)
            if (option := earliest(newcomer, Timeline(lane, now), only_now=True)).is_ready:
                grants.append(self._grant(option, (), now))
        if grants:
            self._prober.started(lane, len(grants))
            self._commands.append(Probe(tuple(grants)))

    def _rebuild(self, now: float) -> None:
        self._agenda.cancel(REBUILD)
        for lane in self.fleet.rebuild(now):
            self._commands.append(SaveProfile(lane))
            self._prober.forget(lane)
            self._energy.forget(lane)
            self.book.sampler.forget(lane)
        self.book.attach()
        self.book.forget_old_shares()
