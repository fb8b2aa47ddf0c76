"""Whom a waiter may pause, what that costs, and what a paused request takes with it."""

import math
from collections.abc import Callable, Container

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Grant
from gateway.core.model import prefill
from gateway.core.model.reserves import DEFENCE_MARGIN, SPARE, carried_reserve, reserve
from gateway.core.policy import rules
from gateway.core.policy.rules import Offer
from gateway.core.policy.waiter import Waiter
from gateway.domain import Code, Demand, Lease, PauseCause, Reason, Resume

BASE_PRICE = 0.1  # seconds: even where nothing is read again, a pause costs a request and a step
LONG_READ = 1.5  # a read gives way to an equal only if it has this many times the equal's own left to do


def can_pause(lease: Lease, now: float) -> bool:
    return lease.stoppable if lease.reading(now) and lease.carried is None else lease.pausable


def price(lease: Lease, now: float) -> float:
    """The seconds of work that would have to be done again."""
    if lease.reading(now):
        done = max(lease.whole_stall - lease.stall_left(now), 0)
    else:
        done = lease.whole_stall * (1 + lease.tokens / max(lease.prompt_tokens, 1))
    return BASE_PRICE + done * lease.loss


def cause_of(victim: Lease, demand: Demand, now: float) -> PauseCause:
    if victim.priority < demand.priority:
        return PauseCause.PRIORITY
    return PauseCause.START if victim.reading(now) and demand.start_within else PauseCause.FLOOR


def consider(lane: Lane, waiter: Waiter, floor: float, now: float, leaving: Container[Lease]) -> Offer | Reason:
    """Like `rules.consider`, but the offer may have victims. Those that are `leaving` have been asked already."""
    demand = waiter.demand
    plain = rules.consider(lane, demand, floor, now)
    if demand.synthetic or (isinstance(plain, Offer) and not _could_start_sooner(plain)):
        return plain
    nearby = [lease for each in lane.around for lease in each.leases]
    may_go = _who_gives_way(lane, waiter, floor, plain, now)
    candidates = [lease for lease in nearby if lease in leaving or (_is_free_game(lease, now) and may_go(lease))]
    if not candidates:
        return plain

    def without(victims: list[Lease]) -> Offer | Reason:
        return rules.consider(lane, demand, floor, now, victims)

    candidates.sort(key=lambda lease: (lease not in leaving, lease.priority, bool(lease.floor), price(lease, now)))
    reads = [lease for lease in candidates if lease.reading(now) and _is_worth_stopping(lease, waiter, now)]
    if isinstance(at_best := without(candidates), Reason):
        return plain if isinstance(plain, Offer) else at_best
    victims = _fewest(reads, candidates, lambda some: isinstance(without(some), Offer))
    if not victims or isinstance(offer := without(victims), Reason):
        return plain
    stopping = max((min(lease.read_step, lease.stall_left(now)) for lease in victims), default=0)
    cost = sum(price(lease, now) for lease in victims if lease not in leaving)
    return offer._replace(victims=tuple(victims), price=offer.price + cost, ahead=offer.ahead + stopping)


def _could_start_sooner(offer: Offer) -> bool:
    """By stopping a read. Where a lane's speed is unknown, no read counts in `ahead`."""
    if offer.ahead > BASE_PRICE:
        return True
    for lane in offer.lane.around:
        for lease in lane.leases:
            if lease.first_at is None and not lease.whole_stall:
                return True
    return False


def reads_in_the_way(lane: Lane, waiter: Waiter, now: float) -> list[Lease]:
    """Less urgent reads, which spend the reserves that a waiter needs to grow."""
    leases = (lease for each in (lane, *lane.neighbours) for lease in each.leases)
    lower = (lease for lease in leases if lease.priority < waiter.demand.priority and _is_free_game(lease, now))
    return [lease for lease in lower if lease.reading(now) and _is_worth_stopping(lease, waiter, now)]


def _is_free_game(lease: Lease, now: float) -> bool:
    return can_pause(lease, now) and now >= lease.admitted_at + lease.protected_for


def _is_worth_stopping(read: Lease, waiter: Waiter, now: float) -> bool:
    """A read that would only delay the waiter is stopped if that saves more than it costs, or keeps a start target."""
    if not read.whole_stall:  # the lane's speed is not known yet
        return read.uncached > rules.SHORT_PROMPT
    left = read.stall_left(now)
    saved = left - read.read_step
    return saved > price(read, now) or (saved > 0 and now + left > waiter.start_by)


def _fewest(needed: list[Lease], candidates: list[Lease], enough: Callable[[list[Lease]], bool]) -> list[Lease]:
    """Adds candidates in order until there are enough, and then spares those that turn out to make no difference."""
    victims = list(needed)
    for lease in candidates:
        if enough(victims):
            break
        if lease not in victims:
            victims.append(lease)
    for lease in victims[len(needed) : -1]:
        if enough(fewer := [other for other in victims if other is not lease]):
            victims = fewer
    return victims


def _who_gives_way(
    lane: Lane, waiter: Waiter, floor: float, plain: Offer | Reason, now: float
) -> Callable[[Lease], bool]:
    demand = waiter.demand
    own_read = lane.profile.prefill_seconds(_uncached(lane, demand)) or 0
    carried = carried_reserve(demand, now)
    must_resume = carried is not None and -SPARE < carried < own_read + SPARE
    needs_speed = bool(floor) and isinstance(plain, Reason) and plain.code is Code.SPEED

    def gives_way(lease: Lease) -> bool:
        if lease.floor and (lease.carried is not None or not lease.reading(now)):
            return lease.priority < demand.priority and _can_sit_out(lease, lane, demand, own_read, now)
        if lease.priority < demand.priority or must_resume:
            return True
        if lease.priority > demand.priority:
            return False
        if lease.reading(now) and demand.start_within and _read_gives_way(lease, waiter, own_read, now):
            return True
        return needs_speed and not lease.floor

    return gives_way


def _uncached(lane: Lane, demand: Demand) -> int:
    tokens = lane.prompt_tokens(demand)
    return tokens - prefill.cached_tokens(lane, demand, tokens)


def _read_gives_way(read: Lease, waiter: Waiter, own_read: float, now: float) -> bool:
    """To an equal that can meet its start target only so, unless the read would then miss its own."""
    left = read.stall_left(now)
    can_meet = now + read.read_step + own_read <= waiter.start_by
    # Once that read has ended, its stream must earn the reserve for this one.
    would_miss = now + left + 2 * own_read + SPARE > waiter.start_by
    slack = math.inf if read.start_by is None else read.admitted_at + read.start_by - now - left
    spoils = 0 <= slack < 2 * (own_read + read.read_step) + SPARE
    return can_meet and would_miss and not spoils and left > LONG_READ * (own_read + read.read_step)


def _can_sit_out(stream: Lease, lane: Lane, demand: Demand, own_read: float, now: float) -> bool:
    """Whether a stream's reserve outlasts the longest answer that the waiter could get."""
    alone = lane.profile.curve.predict(1, lane.prompt_tokens(demand))
    most_tokens = lane.context_for(demand) if demand.max_tokens is None else demand.max_tokens
    if alone is None or most_tokens is None:
        return False
    writing = most_tokens * max(alone.planned, 1 / demand.floor if demand.floor else 0)
    return reserve(stream, stream.step, now) > own_read + writing + price(stream, now) + SPARE + DEFENCE_MARGIN


def share_read(grant: Grant, now: float) -> float:
    """How much of its prompt the lane has: by its last slice, or else by the time that it has had."""
    lease, resume = grant.lease, grant.demand.resume
    planned = 1 - lease.uncached / max(lease.prompt_tokens, 1)
    if lease.sliced or not lease.whole_stall:
        return planned
    by_time = max(1 - lease.stall_left(now) / lease.whole_stall, 0)
    # An overdue read has probably missed the cache. One that has only just written there is more likely slow, and a
    # slice from further back would cut its cache short.
    return max(by_time, planned) if resume and resume.was_writing else by_time


def resume_after(grant: Grant, now: float) -> Resume:
    """What the request of a lease that is being paused takes to its next attempt."""
    lease, progress = grant.lease, grant.progress
    before = grant.demand.resume or Resume(lease.lane, now)
    written = round(progress.tokens)
    read = lease.prompt_tokens + written if progress.events else round(lease.prompt_tokens * share_read(grant, now))
    waited = lease.admitted_at - (before.paused_at if grant.demand.resume else grant.demand.arrived)
    return Resume(
        lane=lease.lane,
        paused_at=now,
        read=read,
        was_writing=bool(progress.events),
        slice_tokens=lease.slice_tokens,
        first_at=progress.first_at if before.first_at is None and progress.events else before.first_at,
        written=before.written + written,
        checked=lease.lane if progress.events else before.checked,
        waited=before.waited + waited,
        wasted=before.wasted + lease.loss * read / max(lease.prompt_tokens, 1),
    )


def learn_price(grant: Grant, cached: int | None) -> None:
    """From a resumed attempt on the lane that paused it: by the engine's count of cached tokens, else by the time."""
    resume, lease, progress = grant.demand.resume, grant.lease, grant.progress
    if not resume or resume.lane != lease.lane or resume.read < prefill.FIRST_SLICE or lease.sliced:
        return
    if cached is None and progress.events and lease.whole_stall:
        seconds = progress.first_at - lease.admitted_at
        cached = round(lease.prompt_tokens * max(1 - seconds / lease.whole_stall, 0))
    if cached is not None:
        grant.lane.cache.note_resume(lost=max(1 - cached / min(resume.read, lease.prompt_tokens), 0))
