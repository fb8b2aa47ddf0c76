"""When a request that could start now waits for a better lane instead, and for how long."""

import math
from collections.abc import Iterable, Mapping

from gateway.core.fleet.lane import Lane
from gateway.core.model.loading import is_resident
from gateway.core.model.prefill import cached_tokens
from gateway.core.policy.pausing import cause_of
from gateway.core.policy.ranking import crowding, finish, finish_after_waiting, time_to_room
from gateway.core.policy.rules import LEAST_RETRY, LONGEST_RETRY, Offer
from gateway.core.policy.waiter import Waiter
from gateway.domain import Code, Demand, PauseCause, Priority, Reason

START_MARGIN = 1  # seconds
WORTH_WAITING = 0.1  # seconds of prefill that a cache must save
LONGEST_SPARING = 1  # seconds for which a request waits rather than pause its equals


def worth_waiting_for(
    offer: Offer, awaited: Mapping[Lane, Reason], waiter: Waiter, now: float
) -> tuple[Lane, Reason | None] | None:
    """A lane to wait for instead of taking the offer, and perhaps the reason to give for the offer's lane."""
    advantages = (
        (Code.CACHE, "this prompt cached", _cache_patience),
        (Code.CACHE, "more room for this conversation", _crowding_patience),
        (Code.RESIDENCY, "the model loaded", _load_patience),
    )
    for code, advantage, patience in advantages:
        for lane, reason in awaited.items():
            if left := _left_of(patience(offer, lane, reason, waiter.demand, now), offer, waiter, now):
                message = f"free, but {lane.name} has {advantage} and is waited for, {left:.1f} s at most"
                return lane, Reason(code, offer.lane.name, message, left)
    for lane, reason in awaited.items():
        # An idle neighbour gets its first probe now. Under steady load it would never be idle again.
        never_measured = reason.code is Code.UNMEASURED and not lane.profile.count
        if never_measured and lane.probeable and lane.idle and lane in offer.lane.neighbours:
            return lane, None
    return None


def spare_equals(offer: Offer, nearly_open: Iterable[tuple[Lane, Reason]], waiter: Waiter, now: float) -> Reason | None:
    """Why not to pause equals yet: a lane that is as quick lacks only a little of a reserve.

    That lane may need pauses too. The two are compared, with their prices, once its reserve is enough.
    Only a reserve is waited for, since it grows at a known rate, and when a slot will be free is a guess.
    A pause for priority or for a start target is never put off.
    """
    demand = waiter.demand
    if demand.resume or waiter.claim:  # it may be spending its own reserve, or has begun to pause them
        return None
    if any(cause_of(victim, demand, now) is not PauseCause.FLOOR for victim in offer.victims):
        return None
    if left := _left_of(LONGEST_SPARING, offer, waiter, now):
        for lane, reason in nearly_open:
            if finish_after_waiting(lane, reason, demand, now) < finish(offer, demand) + offer.price:
                message = f"it would pause streams here, so a reserve on {lane.name} is waited for"
                return Reason(Code.STALL, offer.lane.name, f"{message}, {left:.1f} s at most", left)
    return None


def is_reserve_near(reason: Reason) -> bool:
    """Rule 5 looks again sooner than usual only at a reserve that will be enough within a second."""
    return reason.code is Code.STALL and (reason.retry_in or math.inf) < LONGEST_RETRY


def _left_of(patience: float, offer: Offer, waiter: Waiter, now: float) -> float:
    """The seconds that it may still wait, or 0."""
    demand = waiter.demand
    left = patience - (now - (demand.resume.paused_at if demand.resume else demand.arrived))
    if (spare := waiter.start_by - now - offer.first_token_in) >= 0:  # waiting must not cost a target that can be met
        left = min(left, spare - START_MARGIN)
    if demand.max_wait < math.inf and not demand.resume:  # nor get it refused, which a paused request never is
        left = min(left, demand.deadline - demand.max_wait / 2 - now)
    return left if left >= LEAST_RETRY else 0  # a rounding error would wake it at this same instant, for ever


def _crowding_patience(offer: Offer, lane: Lane, reason: Reason, demand: Demand, now: float) -> float:
    """How long a busy lane is worth waiting for instead of settling a conversation on a more crowded one.

    At most the read's seconds: crowding may cost a second read, and when the busy lane will have room is a guess.
    """
    reading_here = offer.read.seconds or 0
    if not (price_here := crowding(offer.lane, reading_here, now)):
        return 0
    prompt = lane.prompt_tokens(demand)
    reading = offer.lane.profile.prefill_seconds(prompt - cached_tokens(lane, demand, prompt)) or 0
    there = finish_after_waiting(lane, reason, demand, now) + crowding(lane, reading, now)
    return min(finish(offer, demand) + price_here - there, reading_here)


def _load_patience(offer: Offer, lane: Lane, reason: Reason, demand: Demand, now: float) -> float:
    """How long a busy lane that has the model is worth waiting for instead of loading it: what the load would cost."""
    if not (offer.loading.begins and is_resident(lane, now)):
        return 0
    cost = offer.loading.seconds + offer.price
    return cost if time_to_room(lane, reason, now) < cost else 0


def _cache_patience(offer: Offer, lane: Lane, reason: Reason, demand: Demand, now: float) -> float:
    """How long a busy lane's cache is worth waiting for instead of taking the offer: the prefill that it saves."""
    prompt, read = lane.prompt_tokens(demand), offer.read
    gained = cached_tokens(lane, demand, prompt) / max(prompt, 1) - (1 - read.uncached / max(read.tokens, 1))
    if gained <= 0 or read.seconds is None:
        return 0
    saved = min(read.seconds, lane.profile.prefill_seconds(prompt * gained) or 0)
    if saved < WORTH_WAITING:
        return 0
    # Work that gives way to others is judged by the hardware's time, and not by its own.
    is_batch = demand.resume is not None or demand.priority is Priority.LOW
    return saved if is_batch or finish_after_waiting(lane, reason, demand, now) < finish(offer, demand) else 0
