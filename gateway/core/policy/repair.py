"""Who gives way. A timeline that is not good enough is repaired by preempting the least important work on it.

For a waiter, that is so that it can start, or start sooner. With no newcomer, it is the defence of a floor.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.model.prefill import SHORT_PROMPT
from gateway.core.model.reserves import reserve
from gateway.core.model.timeline import Timeline
from gateway.core.policy import tuning
from gateway.core.policy.limits import room_in, unable
from gateway.core.policy.options import Newcomer, Option, earliest, kept_for_urgent_work, missed_promises, price
from gateway.domain import Code, Demand, PauseCause, Reason, Way


def can_preempt(lease: Lease, now: float) -> bool:
    if lease.in_prefill(now) and lease.resume_by is None:
        return lease.state.stoppable
    return lease.state.way is not Way.RUN_ON


def cause_of(victim: Lease, demand: Demand, now: float) -> PauseCause:
    if victim.priority < demand.priority:
        return PauseCause.PRIORITY
    return PauseCause.START if victim.in_prefill(now) and demand.start_within else PauseCause.FLOOR


def best_option(newcomer: Newcomer, now: float, leaving: Container[Lease]) -> Option:
    """The newcomer's best option on its lane. Those that are `leaving` have been asked to give way already.

    Less important work gives way rather than be waited for. Equals do only to keep a promise, and never for a slot
    alone: a stream with no floor for a floor, and a prefill for a start target.
    """
    lane, waiter, demand = newcomer.lane, newcomer.waiter, newcomer.waiter.demand

    def ending(lease: Lease, expected: float, latest: float) -> float:
        if _gives_way(lease, newcomer, now, leaving):
            is_nearly_done = lease.state.way is Way.RESTART and lease.decodes and latest < tuning.NEARLY_DONE
            return latest if is_nearly_done and lease not in leaving else math.inf
        is_on_its_turn = now < lease.protected_until and is_less_important(lease, newcomer, now)
        return min(expected, lease.protected_until - now) if is_on_its_turn and can_preempt(lease, now) else expected

    def without(victims: Sequence[Lease]) -> Option:
        option = earliest(newcomer, Timeline(lane, now, victims, ending=ending))
        if not victims:
            return option
        total = sum(price(lease, now) for lease in victims if lease not in leaving)
        return option._replace(victims=tuple(victims), price=total)

    def badness(option: Option) -> tuple[float, float]:
        delay = option.first_token + _unknown_prefills(option, now)
        errors = (-option.settling, 0, _guessed_prefills(option, now))  # at best, as predicted and at worst
        missed = sum(missed_promises(option, now, error) for error in errors)
        return missed, delay + (option.price if delay < math.inf else 0)

    def repaired(candidates: list[Lease]) -> Option:
        candidates.sort(key=lambda lease: _importance(lease, now, leaving))
        at_best = without(candidates)
        if at_best.first_token == math.inf:
            return plain
        enough = _shortest_start(candidates, lambda some: _is_as_soon(without(some), at_best))
        return without(_pruned(enough, lambda some: badness(without(some))))

    plain = without(())
    if demand.synthetic or (plain.is_ready and not _is_behind_prefill(plain, now)):
        return plain
    nearby = [lease for each in lane.around for lease in each.leases]
    lesser = lesser_work(newcomer, now, leaving)
    best = min(plain, repaired(lesser), key=badness) if lesser else plain
    equals = [each for each in nearby if _is_equal(each, newcomer, now) and each not in lesser]
    for_floor = newcomer.floor and best.obstacle and best.obstacle.code is Code.SPEED
    floorless = [lease for lease in equals if for_floor and _yields_to_floor(lease, now)]
    if floorless and not (wider := repaired(lesser + floorless)).obstacle:
        best = min(best, wider, key=badness)
    for_start = waiter.start_by < math.inf and not waiter.late and missed_promises(best, now)
    prefills = [lease for lease in equals if for_start and _yields_to_start(lease, best, now)]
    if prefills and not (wider := repaired(lesser + floorless + prefills)).obstacle:
        best = min(best, wider, key=lambda option: missed_promises(option, now))
    return best


def is_full_for(newcomer: Newcomer, now: float) -> bool:
    """Whether its lane is able, has no room for it until a stream ends, and has nobody who might give way."""
    lane, demand = newcomer.lane, newcomer.waiter.demand
    nearby = (lease for each in lane.around for lease in each.leases)
    if any(_might_give_way(lease, newcomer, now) for lease in nearby) or unable(lane, demand, newcomer.floor, now):
        return False
    room = room_in(Timeline(lane, now).first_phase(), demand, newcomer.floor, newcomer.prefill.tokens, newcomer.waiting)
    return isinstance(room, Reason) and room.code in (Code.SLOTS, Code.POOL, Code.SPEED)


def _might_give_way(lease: Lease, newcomer: Newcomer, now: float) -> bool:
    for_floor, for_start = newcomer.floor and not lease.state.floor, newcomer.waiter.start_by < math.inf
    return bool(for_floor or (for_start and lease.in_prefill(now)) or is_less_important(lease, newcomer, now))


def lesser_work(newcomer: Newcomer, now: float, leaving: Container[Lease]) -> list[Lease]:
    """The leases on its hardware that would give way to it."""
    nearby = (lease for lane in newcomer.lane.around for lease in lane.leases)
    return [lease for lease in nearby if _gives_way(lease, newcomer, now, leaving)]


def _gives_way(lease: Lease, newcomer: Newcomer, now: float, leaving: Container[Lease]) -> bool:
    return lease in leaving or (is_less_important(lease, newcomer, now) and _may_give_way(lease, newcomer, now))


def _is_behind_prefill(option: Option, now: float) -> bool:
    return (
        option.first_token - (option.newcomer.prefill_seconds or 0) + _unknown_prefills(option, now) > tuning.BASE_PRICE
    )


def _unknown_prefills(option: Option, now: float) -> float:
    """Seconds to allow for the long prompts ahead of it on a lane that has not been timed, which no timeline shows."""
    if option.newcomer.prefill_seconds is not None:
        return 0
    ahead = (lease for lease in option.lane.leases if lease.in_prefill(now) and lease not in option.victims)
    return sum(tuning.SPARE for lease in ahead if lease.state.prefill.uncached > SHORT_PROMPT)


def _guessed_prefills(option: Option, now: float) -> float:
    """Seconds by which the prefills ahead of it may overrun: as long again, where no prompt that long was timed."""
    ahead = (
        (lane.profile, lease.state.prefill)
        for lane in (option.lane, *option.lane.neighbours)
        for lease in lane.leases
        if lease.in_prefill(now) and lease not in option.victims
    )
    return sum(prefill.stall for profile, prefill in ahead if not profile.knows_prefill(prefill.uncached))


def _is_as_soon(one: Option, other: Option) -> bool:
    """As predicted, and at best."""
    return one.first_token + max(other.settling - one.settling, 0) <= other.first_token


def is_less_important(lease: Lease, newcomer: Newcomer, now: float) -> bool:
    """A preempted answer whose reserve is about to run out comes before all that has no floor running."""
    waiter = newcomer.waiter
    if lease.priority < waiter.demand.priority:
        return True
    slack = math.inf if waiter.resume_by is None else waiter.resume_by - now
    return -tuning.SPARE < slack < newcomer.prefill.stall + tuning.SPARE and not lease.has_running_floor(now)


def _may_give_way(lease: Lease, newcomer: Newcomer, now: float) -> bool:
    """A stream with a floor may only if its reserve outlasts the longest answer that the newcomer could get."""
    if now < lease.protected_until or not can_preempt(lease, now):
        return False
    if not lease.has_running_floor(now):
        return True
    lane, demand = newcomer.lane, newcomer.waiter.demand
    alone = lane.profile.curve.predict(1, newcomer.prefill.tokens)
    most_tokens = lane.context_for(demand) if demand.max_tokens is None else demand.max_tokens
    if alone is None or most_tokens is None:
        return False
    away = newcomer.prefill.stall + most_tokens * max(alone.planned, 1 / demand.floor if demand.floor else 0)
    return reserve(lease, lease.state.step, now) > away + price(lease, now) + tuning.SPARE + tuning.DEFENCE_MARGIN


def _is_equal(lease: Lease, newcomer: Newcomer, now: float) -> bool:
    """And may give way."""
    is_equal = lease.priority == newcomer.waiter.demand.priority and not lease.has_running_floor(now)
    return is_equal and _may_give_way(lease, newcomer, now)


def _yields_to_floor(lease: Lease, now: float) -> bool:
    """A prefill that can still meet its start target gets its first token, or it would preempt the newcomer in turn."""
    return not lease.state.floor and not (lease.in_prefill(now) and now < lease.start_by < math.inf)


def _yields_to_start(lease: Lease, otherwise: Option, now: float) -> bool:
    """Of two prefills that have targets only the longer does, so they never preempt each other in turn.

    One that can still meet its own keeps its room, unless it could also sit out the newcomer's answer.
    """
    if not lease.in_prefill(now) or lease.start_by == math.inf:
        return lease.in_prefill(now)
    left, for_room = lease.stall_left(now), otherwise.obstacle and otherwise.obstacle.code is not Code.STALL
    stall = otherwise.newcomer.prefill.stall
    return left > stall and not (for_room and 0 <= lease.start_by - now - left < stall + otherwise.decode_seconds)


def _importance(lease: Lease, now: float, leaving: Container[Lease]) -> tuple[bool, int, bool, float]:
    return lease not in leaving, lease.priority, bool(lease.state.floor), price(lease, now)


def _shortest_start(candidates: list[Lease], enough: Callable[[list[Lease]], bool]) -> list[Lease]:
    """The fewest of the least important that are enough, or else all."""
    return candidates[: bisect_left(range(len(candidates)), True, key=lambda count: enough(candidates[:count]))]


def _pruned(victims: list[Lease], badness: Callable[[list[Lease]], tuple[float, float]]) -> list[Lease]:
    """Spares, from the most important down, those whose preemption is not worth its price."""
    least = badness(victims)
    for lease in victims[::-1] if len(victims) <= tuning.MOST_PRUNED else ():
        fewer = [other for other in victims if other is not lease]
        if (then := badness(fewer)) <= least:
            victims, least = fewer, then
    return victims


# With no newcomer


class Defence(NamedTuple):
    victims: list[Lease]
    endangered: Lease  # the stream with the least reserve
    safe_for: float = 0  # seconds in which nothing more can be needed


def is_lost(lane: Lane, stream: Lease, now: float) -> bool:
    """Whether a stream could not catch up with its floor even with the hardware to itself."""
    alone, pace = lane.profile.curve.predict(1, 0), 1 / stream.state.floor
    fastest = min(alone.likely if alone else 0, pace)
    left = (
        tuning.HORIZON if stream.max_tokens is None else min(stream.max_tokens - stream.tokens_at(now), tuning.HORIZON)
    )
    return reserve(stream, fastest, now) + max(left, 0) * (pace - fastest) < -tuning.SPARE


def defend(lane: Lane, streams: Sequence[Lease], now: float, leaving: Container[Lease]) -> Defence:
    """Whom to preempt so that these streams keep their floors."""
    hardware = [lease for each in (lane, *lane.neighbours) for lease in each.leases]
    gone = [lease for lease in hardware if lease in leaving]
    prefills = [lease for lease in hardware if lease.in_prefill(now) and lease not in leaving]
    notice = max((lease.unstoppable_stall(now) for lease in prefills), default=0) + tuning.DEFENCE_MARGIN
    step = Timeline(lane, now, gone).first_phase().step(lane)
    reserves = {stream: reserve(stream, step.likely if step else 0, now) for stream in streams}
    endangered = min(reserves, key=reserves.__getitem__)
    least = reserves[endangered]
    lesser = [lease for lease in prefills if lease.priority < endangered.priority and now >= lease.protected_until]
    kept = kept_for_urgent_work(lane) if lesser else 0
    if least > notice + kept:  # nothing spends a reserve faster than a second a second
        return Defence([], endangered, least - notice - kept)

    def are_safe(victims: list[Lease]) -> bool:
        timeline = Timeline(lane, now, gone + victims)
        step = timeline.first_phase().step(lane)
        likely, stall = step.likely if step else 0, timeline.stall(lane) - timeline.settling(lane)
        frozen = ((stream, stall - stream.stall_left(now)) for stream in streams)
        is_frozen = any(seconds > 0 and reserve(stream, likely, now) < seconds for stream, seconds in frozen)
        return not is_frozen and all(likely * stream.state.floor <= 1 for stream in streams)

    def helps(lease: Lease) -> bool:
        if lease in leaving or lease in streams or not can_preempt(lease, now):
            return False
        return lease.stall_left(now) > lease.state.prefill.step if lease.in_prefill(now) else not lease.state.floor

    if least > notice:
        return Defence(list(filter(helps, lesser)), endangered)
    candidates = sorted(filter(helps, hardware), key=lambda lease: _importance(lease, now, leaving))
    if not are_safe(candidates):  # the prefill that is left cannot be stopped, and no stream's going would shorten it
        candidates = candidates if not prefills else [lease for lease in candidates if lease.in_prefill(now)]
        return Defence(candidates, endangered)
    victims = _pruned(_shortest_start(candidates, are_safe), lambda some: (not are_safe(some), len(some)))
    return Defence(victims, endangered)
