"""A request that shares a prefix with a running one, its leader, has the option to wait for that prefix.

On an engine that shares its cache, it waits for the leader's first token. On others it takes the leader's slot.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gateway.core.fleet.lease import Lease
from gateway.core.model import prefixes, reuse
from gateway.core.model.cache import LEAST_MISS, Match
from gateway.core.model.prefill import can_checkpoint, plan_prefill
from gateway.core.model.timeline import Timeline
from gateway.core.policy import tuning
from gateway.core.policy.options import Option, cost, earliest, missed_promises, reference_lane
from gateway.domain import Code, Priority, Reason

Followers = Callable[[bytes], int]  # how many wait for a topic, where nobody else wants a free slot


class Following(NamedTuple):
    option: Option
    leader: Lease
    length: int  # bytes that they share

    @property
    def topic(self) -> bytes:
        """The same for all that wait for this prefix."""
        return prefixes.within(self.option.newcomer.waiter.demand.prompt.blocks, self.length)[-prefixes.SIZE :]


def better_than(best: Option, options: Sequence[Option], followers: Followers, now: float) -> Following | None:
    """The wait that costs less than its best other option, and no promise."""
    waiter = best.newcomer.waiter
    demand = waiter.demand
    if demand.synthetic or not demand.reuses_prefixes:
        return None
    if waiter.displaced is not None:  # its victims would come back, to be preempted again when it gave up
        return None
    waits = [wait for option in options if (wait := _on_lane_of(option, followers, now))]
    if not waits:
        return None
    most_cached = max(each.newcomer.prefill.cached for each in (*options, *(wait.option for wait in waits)))
    measured = reference_lane(options)
    wait = min(waits, key=lambda wait: cost(wait.option, now, most_cached, measured))
    lead = cost(best, now, most_cached, measured) - cost(wait.option, now, most_cached, measured)
    impatience = tuning.BATCH_IMPATIENCE if demand.priority is Priority.LOW else 1 + tuning.HARDWARE_WEIGHT
    seconds = min(lead / impatience - waiter.waited_by_choice(now), slack := _slack(best, wait.option, now))
    if seconds <= 0 or slack < wait.option.start or _risks_promise(wait, best, now):
        return None
    message = f"a running request has its prefix, and is waited for, {seconds:.1f} s at most"
    return wait._replace(
        option=wait.option._replace(obstacle=Reason(Code.CACHE, wait.option.lane.name, message, seconds))
    )


def _risks_promise(wait: Following, otherwise: Option, now: float) -> bool:
    """A follower reserves nothing, so it may lose its other option. Then its leader's longest answer must do."""
    newcomer = wait.option.newcomer
    if missed_promises(otherwise, now) >= 1 or newcomer.waiter.promised_by == math.inf:
        return False
    at_worst = earliest(newcomer, Timeline(newcomer.lane, now, ending=lambda lease, expected, latest: latest))
    return missed_promises(at_worst, now) >= 1


def _slack(otherwise: Option, wait: Option, now: float) -> float:
    """Seconds for which it can wait and still fall back on its other option, should the leader run long."""
    waiter = otherwise.newcomer.waiter
    demand = waiter.demand
    due_in = waiter.promised_by - now
    slack = due_in - (1 + tuning.PREDICTION_ERROR) * otherwise.first_token - tuning.WAIT_ERROR
    if due_in < otherwise.first_token and wait.first_token < otherwise.first_token:  # it is the only hope
        slack = otherwise.first_token
    return min(slack, demand.deadline - now - min(demand.max_wait * (1 - tuning.SPELL_PATIENCE), tuning.SPELL))


def _on_lane_of(option: Option, followers: Followers, now: float) -> Following | None:
    newcomer, lane = option.newcomer, option.lane
    demand, prefill = newcomer.waiter.demand, newcomer.prefill
    if prefill.uncached < LEAST_MISS or not lane.leases or not lane.cache.would_keep(prefill.tokens):
        return None
    longer_than = max(demand.prompt.length * (prefill.cached + LEAST_MISS) // prefill.tokens, 1)
    longer_than = max(longer_than, reuse.foreign_bytes(lane, demand))
    leader, match = None, Match()
    for name, each in lane.cache.running_with(demand.prompt.blocks, longer_than):
        if each.length > match.length and each.entry and _can_lead(each, demand.cache_group, demand.priority):
            leader, match = next((lease for lease in lane.leases if lease.name == name), None), each
    if leader is None or not lane.cache.would_lend(match):
        return None
    length = round(match.length * (1 if can_checkpoint(lane, demand) or not match.is_fork else lane.cache.rewind))
    prefill, seconds = plan_prefill(lane, demand, length)
    warm = earliest(newcomer._replace(prefill=prefill, prefill_seconds=seconds, leader=leader), Timeline(lane, now))
    saved = (newcomer.prefill_seconds or 0) - (seconds or 0)
    wait = Following(warm, leader, match.length)
    # A second copy of the prefix would let half of the followers decode beside the others, and all of its own.
    own_followers = demand.run.followers if demand.run else 0
    lost = _lost_batching(option, hopeful=own_followers > 0) if saved else 0
    is_dearer = lost and saved < lost * (math.ceil(followers(wait.topic) / 2) + own_followers)
    return wait if warm.obstacle and not is_dearer else None


def _can_lead(match: Match, group: str, priority: Priority) -> bool:
    """Less urgent work is preempted instead, and what it has read is then there for the taking."""
    return match.entry is not None and match.entry.prompt.group == group and match.entry.prompt.priority >= priority


def _lost_batching(option: Option, hopeful: bool) -> float:
    """The hardware's seconds by which its decoding is dearer after the leader than in a free slot beside it.

    To the `hopeful`, a batch that has not been measured costs nothing more. A job would otherwise never try it.
    """
    lane, batch = option.lane, len(option.lane.leases)
    if option.obstacle or lane.server.engine.shares_cache:
        return 0
    before, after = (lane.profile.curve.predict(streams, 0) for streams in (batch, batch + 1))
    if not (before and after):
        return 0
    added = 0 if hopeful and not lane.profile.curve.is_measured(batch + 1) else after.likely - before.likely
    return option.newcomer.waiter.expected_tokens * max(before.likely / batch - added, 0)
