"""The lease book: who is on which lane, on this replica and on the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Allowances, Lane
from gateway.core.messages import Dropped, Finished, Grant, Outcome, Paused
from gateway.core.model import prefill
from gateway.core.model.reserves import carried_reserve
from gateway.core.model.speed.sampler import SpeedSampler
from gateway.core.pauses import Leaving
from gateway.core.policy import pausing, rules
from gateway.core.policy.ranking import note_home
from gateway.core.policy.rules import Offer
from gateway.core.policy.shares import Group
from gateway.core.policy.waiter import Waiter
from gateway.domain import OWN_ROUTE, CacheChange, Hold, Lease, Prompt

FOR_GOOD = 1e9  # seconds; JSON has no infinity


class Replicas(NamedTuple):
    """What this replica has heard of the others."""

    leases: Mapping[str, Lease] = {}  # all of theirs, by a name that stays as a lease progresses
    holds: Sequence[Hold] = ()  # all of theirs
    admitted: Sequence[Lease] = ()  # those of `leases` that have begun since the last news
    cache_changes: Sequence[CacheChange] = ()  # since the last news
    drained: frozenset[str] = frozenset()  # lane names
    sharers: int | None = None  # while they cannot be heard, how many share each lane; 0 if none may then serve
    allowances: Allowances | None = None  # during an outage, in place of equal shares


class LeaseBook:
    def __init__(self, fleet: Fleet) -> None:
        self.own: dict[Lease, Grant] = {}
        self.streams: Counter[str] = Counter()  # by key name, on all replicas
        self.holds: dict[str, list[Hold]] = {}  # the others', by what they hold: a lane's id, or a key
        self.sampler = SpeedSampler()
        self.leaving = Leaving()
        self._fleet = fleet
        self._groups: dict[str, Group] = {}
        self._group_of: dict[Lease, Group] = {}
        self._others: Mapping[str, Lease] = {}
        self._numbers = count()

    def group(self, name: str, now: float) -> Group:
        if name not in self._groups:
            self._groups[name] = Group()
        self._groups[name].count(now)
        return self._groups[name]

    def count_shares(self, now: float) -> None:
        for group in self._groups.values():
            group.count(now)

    def forget_old_shares(self) -> None:
        in_use = {route.lane_ids for route in self._fleet.routes.values()}
        for group in self._groups.values():
            group.keep_only(in_use)

    def grant(self, offer: Offer, waiter: Waiter, now: float) -> tuple[Grant, CacheChange]:
        lane, demand = offer.lane, waiter.demand
        lease = _lease_for(offer, waiter, str(next(self._numbers)), now)
        waiter.group.count(now)
        waiter.group.begin_running(demand.priority, demand.key, lane.id, lease.slots)
        self._group_of[lease] = waiter.group
        lane.leases.append(lease)
        self.streams[lease.key] += 1
        rules.apply_stall(lane, lease, now)
        change = CacheChange(lane.id, demand.prompt.prefixes, demand.prompt.length, lane.slots - len(lane.leases))
        lane.cache.apply(change, lane.cache_capacity)
        if demand.prompt.prefixes and not demand.resume:
            lane.conversations.note_prompt(demand.prompt, lease.prompt_tokens, now)
        progress = self.sampler.start(lane, lease, demand.prompt, now, trusted=demand.synthetic)
        if demand.resume or lane.settling(now):  # the time to its first token is not that of a known number of tokens
            self.sampler.disturb(lane, now, prefill=True)
        first_at = now + offer.first_token_in
        load = offer.loading.seconds if offer.loading.begins else None
        if offer.loading.begins:
            lane.server.residency.note_load_begun(lane.model, lane.context_for(demand), now)
        self.own[lease] = grant = Grant(demand, lane, lease, progress, offer.speed, first_at, load)
        return grant, change

    def release(self, grant: Grant, outcome: Outcome, now: float) -> CacheChange | None:
        lane, lease, usage = grant.lane, grant.lease, outcome.usage
        try:
            self.sampler.finish(grant.progress, usage, now)
        finally:
            del self.own[lease]
            lane.leases.remove(lease)
            self.streams[lease.key] -= 1
            self.leaving.discard(lease)
            group = self._group_of.pop(lease)
            group.count(now)
            group.end_running(grant.demand.priority, lease.key, lane.id, lease.slots)
        if isinstance(outcome, Paused) and lease.reading(now):
            lane.paused_read = now, now + min(lease.read_step, lease.stall_left(now))
            rules.refund_stall(lane, lease, now)
        if isinstance(outcome, Finished) and not lease.writes:
            self.note_answer(grant, now)
        elif isinstance(outcome, Finished):
            lane.server.residency.note_answer(lane.model, now)
        _learn_about_cache(grant, usage.cached)
        if change := _left_in_cache(grant, outcome, now):
            lane.cache.apply(change, lane.cache_capacity)
        return change

    def note_answer(self, grant: Grant, now: float) -> None:
        """Its first token has come, or all of a reply that has none. A load took what the rest does not explain."""
        lane = grant.lane
        lane.server.residency.note_answer(lane.model, now)
        if grant.predicted_load is not None:
            lane.server.residency.note_load(lane.model, grant.predicted_load + now - grant.predicted_first_at)

    def note_count(self, grant: Grant, prompt_tokens: int) -> None:
        grant.lease.prompt_tokens, grant.lease.uncached = prompt_tokens, min(grant.lease.uncached, prompt_tokens)

    def note_slice(self, grant: Grant, done: int, total: int, read: int, seconds: float, now: float) -> None:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        lane, lease = grant.lane, grant.lease
        self.sampler.disturb(lane, now, prefill=True)
        others = (each for near in (lane, *lane.neighbours) for each in near.leases if each is not lease)
        alone = not any(each.reading(now) for each in others) and lane.paused_read[1] < now - seconds
        if alone and read >= prefill.TILE and seconds > 0:
            lease.slice_tokens = prefill.slice_at(read / seconds)
            if done < 2 * read:  # a deeper slice says nothing of a prompt of its size
                lane.profile.add_prefill(read, seconds)
        per_token = max((lane.profile.prefill_seconds(total) or 0) / total, prefill.SLICE_SECONDS / lease.slice_tokens)
        per_token *= lane.profile.stall_factor
        lease.prompt_tokens, lease.uncached = total, max(total - done, 1)
        lease.stall, lease.whole_stall = lease.uncached * per_token, total * per_token
        lease.read_from = now - lease.admitted_at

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
        self.leaving.keep_unanswered(news.leases.values(), now)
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
            if old and not new and old.reading(now):
                lane.paused_read = now, now + min(old.read_step, old.stall_left(now)) * (old in self.leaving)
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
            lane.cache.apply(change, lane.cache_capacity)
            for name in lane.routes:
                note_home(self._fleet.routes[name], Prompt(prefixes=change.prefixes), lane)


def _lease_for(offer: Offer, waiter: Waiter, lease_id: str, now: float) -> Lease:
    demand, lane, read, step = waiter.demand, offer.lane, offer.read, offer.steps[offer.lane]
    turn = waiter.turn and waiter.turn + offer.loading.seconds
    return Lease(
        id=lease_id,
        lane=lane.id,
        admitted_at=now,
        key=demand.key,
        route=demand.route if isinstance(demand.route, str) else OWN_ROUTE,
        floor=offer.floor,
        slots=demand.choices,
        prompt_tokens=read.tokens,
        max_tokens=demand.max_tokens,
        uncached=read.uncached,
        stall=read.stall,
        step=step.planned if step else 0,
        request=demand.id,
        set_aside=demand.set_aside,
        context=lane.context_asked(demand),
        priority=demand.priority,
        stoppable=not demand.synthetic,
        pausable=demand.pausable and lane.may_continue,
        protected_for=FOR_GOOD if prefill.is_left_alone(demand, now) else turn,
        start_by=waiter.start_by - now if waiter.start_by < math.inf else None,
        carried=carried_reserve(demand, now),
        read_from=offer.ahead,
        whole_stall=read.whole_stall,
        read_step=read.step,
        sliced=read.sliced,
        slice_tokens=prefill.first_slice(lane, demand, read.tokens) if read.sliced else 0,
        loss=lane.cache.loss if demand.writes else 1,
    )


def _left_in_cache(grant: Grant, outcome: Outcome, now: float) -> CacheChange | None:
    lease, usage, prompt = grant.lease, outcome.usage, grant.demand.prompt
    was_cached = isinstance(outcome, Dropped) and not outcome.sent and lease.uncached < lease.prompt_tokens
    if grant.progress.events or usage.prompt or was_cached:
        tokens = (usage.prompt or lease.prompt_tokens) + (usage.completion or 0)
        return CacheChange(lease.lane, prompt.prefixes, prompt.length, tokens=tokens)
    if not isinstance(outcome, Paused):
        return None
    share = pausing.share_read(grant, now)
    prefixes = tuple((end, digest) for end, digest in prompt.prefixes if end <= share * prompt.length)
    return CacheChange(lease.lane, prefixes, prompt.length, tokens=round(share * lease.prompt_tokens))


def _learn_about_cache(grant: Grant, cached: int | None) -> None:
    lease = grant.lease
    expected = lease.prompt_tokens - lease.uncached
    if grant.demand.resume:
        pausing.learn_price(grant, cached)
    elif cached is not None and expected > lease.prompt_tokens / 2 and not lease.sliced:
        grant.lane.cache.note_prediction(hit=cached > expected / 2)
