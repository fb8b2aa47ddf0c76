"""The lease book: who is on which lane, on this replica and on the others."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from gateway.core import rules
from gateway.core.commands import Dropped, Grant, Outcome
from gateway.core.fleet import Fleet
from gateway.core.lane import Lane
from gateway.core.ranking import note_home
from gateway.core.rules import Offer
from gateway.core.speed.sampler import SpeedSampler
from gateway.domain import CacheChange, Demand, Hold, Lease, Prompt


class Replicas(NamedTuple):
    """What this replica has heard of the others."""

    leases: Mapping[str, Lease] = {}  # all of theirs, by a name that stays as a lease progresses
    holds: Sequence[Hold] = ()  # all of theirs
    admitted: Sequence[Lease] = ()  # those of `leases` that have begun since the last news
    cache_changes: Sequence[CacheChange] = ()  # since the last news
    drained: frozenset[str] = frozenset()  # lane names
    sharers: int | None = None  # while they cannot be heard, how many share each lane; 0 if none may then serve


class LeaseBook:
    def __init__(self, fleet: Fleet) -> None:
        self.own: dict[Lease, Grant] = {}
        self.streams: Counter[str] = Counter()  # by key name, on all replicas
        self.holds: dict[str, list[Hold]] = {}  # the others', by what they hold: a lane's id, or a key
        self.sampler = SpeedSampler()
        self._fleet = fleet
        self._others: Mapping[str, Lease] = {}
        self._numbers = count()

    def grant(self, offer: Offer, demand: Demand, now: float) -> tuple[Grant, CacheChange]:
        lane, lease = offer.lane, rules.lease_for(offer, demand, str(next(self._numbers)), now)
        lane.leases.append(lease)
        self.streams[lease.key] += 1
        rules.apply_stall(lane, lease, now)
        change = CacheChange(lane.id, demand.prompt.prefixes, demand.prompt.length, lane.slots - len(lane.leases))
        lane.cache.apply(change, lane.limits.context_pool)
        progress = self.sampler.start(lane, lease, demand.prompt, now, trusted=demand.synthetic)
        first_at = now + offer.ahead + (offer.prefill or 0)
        self.own[lease] = grant = Grant(demand, lane, lease, progress, offer.speed, first_at)
        return grant, change

    def release(self, grant: Grant, outcome: Outcome, now: float) -> CacheChange | None:
        lane, lease, usage = grant.lane, grant.lease, outcome.usage
        try:
            self.sampler.finish(grant.progress, usage, now)
        finally:
            del self.own[lease]
            lane.leases.remove(lease)
            self.streams[lease.key] -= 1
        was_cached = isinstance(outcome, Dropped) and not outcome.sent and lease.uncached < lease.prompt_tokens
        if not (grant.progress.events or usage.prompt or was_cached):
            return None
        prompt, tokens = grant.demand.prompt, (usage.prompt or lease.prompt_tokens) + (usage.completion or 0)
        change = CacheChange(lane.id, prompt.prefixes, prompt.length, tokens=tokens)
        lane.cache.apply(change, lane.limits.context_pool)
        return change

    def hear(self, news: Replicas, now: float) -> tuple[list[Lane], set[str]]:
        """Returns the lanes that have changed, and the keys that have had a stream end."""
        before, self._others = self._others, news.leases
        changed: dict[str, None] = {}
        keys = set()
        for name in {**before, **news.leases}:
            old, new = before.get(name), news.leases.get(name)
            if old is not new:
                changed[self._replace(old, new, now)] = None
            if old and not new:
                keys.add(old.key)
        for lease in news.admitted:
            if lane := self._fleet.by_id.get(lease.lane):
                rules.apply_stall(lane, lease, now)
        for change in news.cache_changes:
            self._replay(change)
        for held in self._take_holds(news.holds):
            changed[held] = None
            if held.startswith(Hold.KEY):
                keys.add(held.removeprefix(Hold.KEY))
        return [lane for lane_id in changed if (lane := self._fleet.by_id.get(lane_id))], keys

    def attach(self) -> None:
        """Gives lanes that are new to the fleet what the other replicas already have there."""
        for lease in self._others.values():
            if (lane := self._fleet.by_id.get(lease.lane)) and lease not in lane.leases:
                lane.leases.append(lease)
        for lane in self._fleet.by_id.values():
            lane.holds = self.holds.get(lane.id, [])

    def _replace(self, old: Lease | None, new: Lease | None, now: float) -> str:
        """Returns the id of their lane."""
        either = new or old
        assert either
        self.streams[either.key] += bool(new) - bool(old)
        if lane := self._fleet.by_id.get(either.lane):
            if old:
                lane.leases.remove(old)
            if new:
                lane.leases.append(new)
            if not (old and new) or (old.first_at is None) != (new.first_at is None):
                self.sampler.disturb(lane, now, prefill=True)
        return either.lane

    def _take_holds(self, holds: Sequence[Hold]) -> list[str]:
        """Returns what has been let go."""
        before, by_held = self.holds, defaultdict(list)
        for hold in holds:
            by_held[hold.lane].append(hold)
        self.holds = dict(by_held)
        for lane_id in {**before, **self.holds}:
            if lane := self._fleet.by_id.get(lane_id):
                lane.holds = self.holds.get(lane_id, [])
        return [held for held, old in before.items() if old != self.holds.get(held)]

    def _replay(self, change: CacheChange) -> None:
        if lane := self._fleet.by_id.get(change.lane):
            lane.cache.apply(change, lane.limits.context_pool)
            for name in lane.routes:
                note_home(self._fleet.routes[name], Prompt(prefixes=change.prefixes), lane)
