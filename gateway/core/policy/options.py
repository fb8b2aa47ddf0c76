"""What a request could do on a lane, read off that lane's timeline, and what each such option costs.

The best option misses the fewest promises, and then costs least. To wait for a cache, a model, a slot or a reserve is
to take an option that starts later.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease, LeaseState, Prefill
from gateway.core.model.cache import LEAST_MISS
from gateway.core.model.loading import READY, Loading
from gateway.core.model.prefill import SHORT_PROMPT, plan_prefill, work_lost
from gateway.core.model.reserves import first_reserve
from gateway.core.model.speed.curve import Step
from gateway.core.model.timeline import SHORTEST_PHASE, UNKNOWN_STEP, Phase, Timeline
from gateway.core.policy import limits, tuning
from gateway.core.policy.limits import Room
from gateway.core.policy.order import Waiter
from gateway.domain import OWN_ROUTE, Code, Demand, Priority, Reason, Way


class Newcomer(NamedTuple):
    """A waiter, as the work that it would be on one lane."""

    waiter: Waiter
    lane: Lane
    floor: float  # the one that it will protect: 0 when served below the floor
    prefill: Prefill
    prefill_seconds: float | None  # to its first token on idle hardware; None if the lane's speed is unknown
    waiting: int  # requests in the queue
    leader: Lease | None = None  # whose prefix it would wait for

    @classmethod
    def of(cls, waiter: Waiter, lane: Lane, floor: float, waiting: int = 0) -> "Newcomer":
        return cls(waiter, lane, floor, *plan_prefill(lane, waiter.demand), waiting)


class Option(NamedTuple):
    """Times are seconds from now."""

    newcomer: Newcomer
    obstacle: Reason | None  # what keeps it from starting as soon as its victims have gone
    start: float  # when it would be admitted
    first_token: float
    step: Step | None = None  # its own, then
    loading: Loading = READY
    ahead: float = 0  # the prefill that the hardware has to finish first
    victims: tuple[Lease, ...] = ()
    price: float = 0  # of preempting them
    settling: float = 0  # of `first_token`, for the last steps of preempted prefills, which may as well end at once

    @property
    def lane(self) -> Lane:
        return self.newcomer.lane

    @property
    def is_ready(self) -> bool:
        return not (self.obstacle or self.victims)

    @property
    def to_preempt(self) -> tuple[Lease, ...]:
        """Its victims, unless it waits for a stream to end as well. They may as well work until then."""
        return self.victims if not self.obstacle or self.obstacle.code is Code.STALL else ()

    @property
    def speed(self) -> float | None:
        return 1 / self.step.likely if self.step and self.step.likely else None

    @property
    def decode_seconds(self) -> float:
        step = self.step.likely if self.step else UNKNOWN_STEP * len(self.lane.leases)
        return self.newcomer.waiter.expected_tokens * step

    @property
    def end(self) -> float:
        return self.first_token + self.decode_seconds


def earliest(newcomer: Newcomer, timeline: Timeline, only_now: bool = False) -> Option:
    """Walks the timeline to the first moment at which the hard limits hold and no reserve would run out."""
    demand, lane, now = newcomer.waiter.demand, newcomer.lane, timeline.now
    whole, at_once = newcomer.prefill.stall, _unbroken_stall(newcomer, now)
    obstacle, start = None, math.inf
    for phase in timeline.phases():
        room = _leader_in(phase, newcomer) or limits.room_in(
            phase, demand, newcomer.floor, newcomer.prefill.tokens, newcomer.waiting
        )
        if isinstance(room, Reason):
            obstacle = obstacle if phase.start else room
            if only_now:
                break
            continue
        fits_at, why = _when_reserves_allow(newcomer, phase, room, whole)
        if start == math.inf:
            starts_at, why = _when_reserves_allow(newcomer, phase, room, at_once) if why else (fits_at, why)
            obstacle = obstacle if phase.start else why
            start = starts_at if not why or starts_at < phase.end else math.inf
        if only_now and obstacle:
            break
        if fits_at == phase.start or fits_at < phase.end:
            stall = timeline.stall(lane)
            first_token = max(fits_at, stall) + room.loading.seconds + (newcomer.prefill_seconds or 0)
            step, settling = room.steps.get(lane), min(timeline.settling(lane), max(stall - fits_at, 0))
            return Option(newcomer, obstacle, start, first_token, step, room.loading, stall, settling=settling)
    # A prefill that can begin, and never end, would only be preempted again.
    obstacle = obstacle or Reason(Code.STALL, lane.name, "its prefill would take a running stream under its floor")
    return Option(newcomer, obstacle, math.inf, math.inf)


def _leader_in(phase: Phase, newcomer: Newcomer) -> Reason | None:
    lane = newcomer.lane
    if newcomer.leader and not lane.server.engine.shares_cache and newcomer.leader in phase.leases(lane):
        return Reason(Code.CACHE, lane.name, "its prefix is in a busy slot")
    return None


def _unbroken_stall(newcomer: Newcomer, now: float) -> float:
    """The part of its prefill that reserves must cover before it starts. One that is cheap to preempt is stopped in
    time, and two of its steps make starting it worth while."""
    demand, prefill = newcomer.waiter.demand, newcomer.prefill
    cheap = demand.writes and not demand.synthetic and newcomer.lane.cache.loss < tuning.CHEAP_LOSS
    if cheap and not preemption_budget_spent(demand, now):
        return min(prefill.stall, 2 * prefill.step + tuning.DEFENCE_MARGIN)
    return prefill.stall


def _when_reserves_allow(newcomer: Newcomer, phase: Phase, room: Room, stall: float) -> tuple[float, Reason | None]:
    """When every stream could sit out a stall, if this phase went on, and why that is not at its start."""
    demand, name = newcomer.waiter.demand, newcomer.lane.name
    when, reason = _after_other_prefill(newcomer, phase, room)
    is_returning = demand.resume is not None and not newcomer.floor
    for lane, step in room.steps.items():
        if not (step and phase.load(lane).floor):
            continue
        if newcomer.prefill_seconds is None and newcomer.prefill.uncached > SHORT_PROMPT and lane is not newcomer.lane:
            message = f"its prefill could freeze {lane.name}, and is not measured yet"
            return math.inf, Reason(Code.UNMEASURED, name, message)
        for lease, left in phase.reserves(lane, step.likely):
            spare = tuning.SPARE if is_returning or demand.priority < lease.priority else 0
            spare += kept_for_urgent_work(lane) if demand.priority < lease.priority and not newcomer.waiter.turn else 0
            if left < stall + spare and (then := phase.time_to_gain(lane, lease, stall + spare - left)) > when:
                message = f"prefill would freeze a stream on {lane.name} for {stall:.2f} s"
                message += f"; it can spare {left:.2f} s" if left >= 0.01 else "; it has no time to spare"
                message += f", and {spare:.1f} s must be kept for more urgent work" if spare else ""
                when, reason = then, Reason(Code.STALL, name, message, then)
    return when, reason


def kept_for_urgent_work(lane: Lane) -> float:
    """The seconds of a stream's reserve that less urgent work leaves, for the prefill of its next equal."""
    return lane.profile.prefill_seconds(tuning.NEXT_PROMPT) or 0


def _after_other_prefill(newcomer: Newcomer, phase: Phase, room: Room) -> tuple[float, Reason | None]:
    """When it may join the prefills that are under way, which an engine need not finish in order."""
    timeline, lane, demand = phase.timeline, newcomer.lane, newcomer.waiter.demand
    ends = timeline.stall(lane)
    if not phase.start and newcomer.leader and newcomer.leader.in_prefill(timeline.now):
        return max(ends, SHORTEST_PHASE), Reason(Code.CACHE, lane.name, "its prefix is being read")
    if (
        not phase.start
        and demand.run
        and demand.run.followers
        and any(_is_reading(each, timeline.now) for each in phase.leases(lane))
    ):
        # Slots go to the followers of what has been read, or every slot would open a document and overfill the cache.
        return max(ends, SHORTEST_PHASE), Reason(Code.STALL, lane.name, "another document is being read")
    if phase.start or not (others := ends - timeline.settling(lane)):
        return phase.start, None
    if newcomer.floor and (step := room.steps.get(lane)):
        resume_by = newcomer.waiter.resume_by
        own = first_reserve(demand, newcomer.floor, step.likely) if resume_by is None else resume_by - timeline.now
        waits = own < others  # its stream could be frozen for them
    else:  # the engine would take two slices in one step, and twice as long to stop
        waits = bool(newcomer.prefill.slice_tokens) and not demand.start_within and others > newcomer.prefill.step
    if waits:
        return ends, Reason(Code.STALL, lane.name, f"{others:.2f} s of prefill is in progress", ends)
    return 0, None


def _is_reading(lease: Lease, now: float) -> bool:
    return lease.in_prefill(now) and lease.state.prefill.uncached >= LEAST_MISS


def price(victim: Lease, now: float) -> float:
    """The seconds that preempting it would cost."""
    return tuning.BASE_PRICE + work_lost(victim, now)


def missed_promises(option: Option, now: float, later_by: float = 0) -> float:
    """Its own and its victims'. A promise that is only at risk counts for less."""
    waiter, delay = option.newcomer.waiter, option.first_token + later_by
    error = tuning.PREDICTION_ERROR * delay + (tuning.WAIT_ERROR if option.start else 0)
    due_in = waiter.promised_by - now
    missed = 1 if delay > due_in else tuning.AT_RISK if delay + error > due_in else 0
    demand = waiter.demand
    has_work_cached = demand.resume and demand.resume.read  # which is worth a longer wait
    if option.start and not has_work_cached and demand.deadline - now - option.start < demand.max_wait / 2 < math.inf:
        missed += tuning.AT_RISK  # of being refused
    for victim in option.victims:
        slack = victim.start_by - now - victim.stall_left(now)
        # Once the newcomer has its first token, it must earn the reserve for the rest of the victim's prefill.
        missed += (
            victim.priority >= demand.priority and victim.in_prefill(now) and 0 <= slack < 2 * delay + tuning.SPARE
        )
    return missed


def cost(option: Option, now: float, most_cached: int, measured: Lane | None) -> float:
    """Seconds until it would end, and the hardware's seconds that it would take or waste, which delay others.

    `most_cached` is in tokens, on any of its lanes. A lane that has not been measured is taken to be a little quicker
    than its `measured` rival.
    """
    newcomer, waiter = option.newcomer, option.newcomer.waiter
    end, prefill = option.end, newcomer.prefill_seconds or 0
    if measured and not option.step and (alone := measured.profile.curve.predict(1, 0)):
        prefill = tuning.UNMEASURED_BONUS * (measured.profile.prefill_seconds(newcomer.prefill.uncached) or 0)
        end += prefill + tuning.UNMEASURED_BONUS * alone.likely * waiter.expected_tokens
    loads = option.loading.seconds * option.loading.begins + (option.loading.eviction or 0)
    weight = _hardware_weight(waiter.demand)
    lost = max(option.price - tuning.BASE_PRICE * len(option.victims), 0)
    seconds = end + weight * (prefill + loads) + (1 + weight) * option.price + tuning.LOSS_WEIGHT * lost
    if waiter.demand.priority is Priority.LOW:
        per_token = prefill / newcomer.prefill.uncached or 1 / tuning.ASSUMED_PREFILL
        seconds += tuning.REREAD_WEIGHT * per_token * (most_cached - newcomer.prefill.cached)
    seconds += tuning.LOST_FLOOR * _risk_from_outside(option, now)
    # At one lane's speed for all, since a faster lane's pool fills no more slowly.
    settling = (measured or option.lane).profile.prefill_seconds(newcomer.prefill.uncached) or 0
    return seconds + tuning.CROWDING_WEIGHT * settling * _crowding(option.lane, now)


def _risk_from_outside(option: Option, now: float) -> float:
    """The chance that outside work will come during its answer, where one more stream would break its floor."""
    lane, floor = option.lane, option.newcomer.floor
    if not (floor and (chance := lane.lead.outside.chance_within(option.decode_seconds, now))):
        return 0
    curve, batch = lane.profile.curve, 1 + max(len(lane.leases) + (not option.start), 1)
    step = curve.predict(batch, batch * option.newcomer.prefill.tokens)
    doubt = 1 if curve.is_measured(batch) else tuning.UNMEASURED_BATCH
    return chance if step is None or doubt * step.planned * floor > 1 else 0


def _crowding(lane: Lane, now: float) -> float:
    """The share of its context pool that the next turns of its conversations will want."""
    pool = lane.limits.context_pool
    return min(sum(entry.prompt.size[1] for entry in lane.cache.conversations(now)) / pool, 1) if pool else 0


def reference_lane(options: Sequence[Option]) -> Lane | None:
    """One whose speed is known."""
    return next((option.lane for option in options if option.step), None)


def _hardware_weight(demand: Demand) -> float:
    return tuning.BATCH_HARDWARE_WEIGHT if demand.priority is Priority.LOW else tuning.HARDWARE_WEIGHT


def choose(options: Sequence[Option], now: float) -> tuple[Option, float]:
    """The best, and the seconds for which it stays better than the best that need not wait, if there is one.

    Whoever waits by choice is charged the time that it has waited already. So a wrong guess at when a lane will have
    room costs no more than the waiting could have saved.
    """
    if len(options) == 1:
        return options[0], math.inf
    waiter = options[0].newcomer.waiter
    measured = reference_lane(options)
    most_cached = max(option.newcomer.prefill.cached for option in options)
    has_choice = not all(option.obstacle for option in options)
    impatience = 1 + tuning.HARDWARE_WEIGHT  # so that a second of prefill that is saved buys one of waiting

    def rank(option: Option) -> tuple[float, float, bool, int]:
        seconds = cost(option, now, most_cached, measured)
        if option.obstacle and (has_choice or option.obstacle.code is Code.HELD):
            seconds += impatience * (now - max(waiter.waiting_since, waiter.aside_until))
        elif option.obstacle and option.lane is waiter.reserved:
            seconds *= tuning.KEEP_RESERVATION
        missed = missed_promises(option, now) + (option.newcomer.floor < waiter.demand.floor)
        return missed, seconds, option.lane.placement.spans_boards, len(option.lane.leases)

    ranks = [rank(option) for option in options]
    best = min(range(len(options)), key=ranks.__getitem__)
    at_once = [each for each, option in zip(ranks, options, strict=True) if not option.obstacle]
    lead = (min(at_once)[1] - ranks[best][1]) / impatience if at_once else math.inf
    return options[best], lead if lead > 0 else options[best].start


def preemption_budget_spent(demand: Demand, now: float) -> bool:
    """Whether it has been preempted for as long, or at as high a price, as any request may be."""
    resume = demand.resume
    return resume is not None and (now >= demand.deadline or resume.wasted >= tuning.MOST_WASTE)


def lease_for(option: Option, lease_id: str, now: float) -> Lease:
    """The lease that the option would be, were it taken now."""
    waiter, lane, floor, prefill, *_ = option.newcomer
    demand, turn = waiter.demand, waiter.turn
    restartable = demand.restartable and not (demand.resume and demand.resume.restarts >= tuning.MOST_RESTARTS)
    why_not_resumed = _why_not_resumed(lane, demand)
    state = LeaseState(
        prefill._replace(begins_at=now + option.ahead + option.loading.seconds),
        floor,
        step=option.step.planned if option.step else 0,
        stoppable=not demand.synthetic,
        way=Way.RESUME if not why_not_resumed else Way.RESTART if restartable else Way.RUN_ON,
        why_not_resumed=why_not_resumed,
    )
    protected_for = math.inf if preemption_budget_spent(demand, now) else turn and turn + option.loading.seconds
    return Lease(
        lease_id,
        lane.id,
        now,
        state,
        request=demand.id,
        key=demand.key,
        route=demand.route if isinstance(demand.route, str) else OWN_ROUTE,
        priority=demand.priority,
        slots=demand.choices,
        max_tokens=demand.max_tokens,
        expected_tokens=waiter.expected_tokens,
        set_aside=demand.set_aside,
        context=lane.context_asked(demand),
        start_by=waiter.start_by,
        resume_by=waiter.resume_by,
        protected_until=now + protected_for,
        restartable=restartable,
        loss=lane.cache.loss if demand.writes else 1,
        asked_floor=demand.asked_floor,
        written_before=demand.written_before,
        answer_began=demand.answer_began,
    )


def _why_not_resumed(lane: Lane, demand: Demand) -> str:
    if not demand.pausable:
        return "it may not be paused"
    if not lane.may_continue:
        return "its lane cannot continue an answer"
    return demand.why_not_resumed.get(lane.server.engine.name, "")
