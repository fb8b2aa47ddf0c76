"""What has been decided for a waiter, and when it is then predicted to start."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.model.timeline import UNKNOWN_STEP
from gateway.core.policy.following import Following
from gateway.core.policy.options import Option
from gateway.core.policy.order import Waiter
from gateway.core.policy.tiers import describe
from gateway.domain import Code, Priority, Reason, Refusal, Way


class Decision(NamedTuple):
    refusal: Refusal | None = None
    best: Option | None = None  # None if it has no option now
    options: Sequence[Option] = ()  # one for each able lane that was looked at
    obstacles: Mapping[Lane, Reason] = {}  # why it does not start on each lane that was looked at
    deferred: Sequence[Option] = ()  # options that are put off, for requests whose model or prompt is loaded
    following: Following | None = None  # the one of those that waits for a leader

    @property
    def starts(self) -> bool:
        return self.best is not None and self.best.is_ready and not self.refusal

    @property
    def aside(self) -> Hashable:
        """What it waits for by choice, if it does. Those behind it in line need not wait with it."""
        if self.following:
            return self.following.topic
        is_for_cache = self.best is None and any(self.obstacles[each.lane].code is Code.CACHE for each in self.deferred)
        return Code.CACHE if is_for_cache else None


def predicted_start(decision: Decision, ahead: Iterable[tuple[Waiter, int]]) -> float | None:
    """Seconds from now to its first token: its best option's, and the work of the waiters `ahead` that it lacks."""
    best = decision.best or min(decision.deferred, key=lambda option: option.first_token, default=None)
    if not best or best.first_token == math.inf:
        return None
    if not (best.obstacle and best.obstacle.code is Code.HELD):
        return best.first_token
    lane, options, priority = best.lane, decision.options or decision.deferred, best.newcomer.waiter.demand.priority
    step = (best.step.likely if best.step else UNKNOWN_STEP) / max(len(lane.leases), 1)
    prefill, decode, count = 0.0, 0.0, 0
    for other, number in ahead:
        prefill += number * (lane.profile.prefill_seconds(lane.prompt_tokens(other.demand)) or 0)
        decode, count = decode + number * other.expected_tokens * step, count + number
    # The first on each lane is in the timeline. Of the rest, one that has a slot of its own need not end first.
    unreserved = max(count - len(options), 0)
    slots = sum(option.lane.slots - _slots_kept(option.lane, priority) for option in options)
    slotless = min(max(count + 1 - slots, 0), unreserved)
    return best.first_token + (prefill * unreserved + decode * slotless) / max(count, 1) / len(options)


def refusal_as_late(waiter: Waiter, decision: Decision, starts_in: float, now: float) -> Refusal | None:
    """Only before its first attempt: a request that has been preempted or has failed is never refused for it."""
    demand, start = waiter.demand, now + starts_in
    if demand.retry or demand.start_within is None:
        return None
    if decision.best and not decision.best.obstacle and decision.best.loading.begins:
        return None  # refused for the load's time, no request would ever load it
    if start - _benefit_of_doubt(decision.best) <= waiter.start_by:
        return None
    message = f"Its first token is predicted after {start - demand.arrived:.1f} s, over {demand.start_within:g} s."
    return Refusal(429, "start_unreachable", f"{message} {describe(waiter.obstacles)}", retry_after=starts_in)


def _slots_kept(lane: Lane, priority: Priority) -> int:
    return sum(lease.slots for lease in lane.leases if lease.priority >= priority or lease.state.way is Way.RUN_ON)


def _benefit_of_doubt(option: Option | None) -> float:
    """The seconds of its prediction that no refusal may rest on. A refused prompt is never timed, to correct it."""
    if option is None:
        return 0
    least = option.lane.profile.least_prefill_seconds(option.newcomer.prefill.uncached)
    return option.settling + max((option.newcomer.prefill_seconds or 0) - least, 0)
