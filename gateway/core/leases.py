"""The lease book: who is on which lane, on this replica and on the others. It alone changes a lease's state."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import count

from gateway.core.caches import Caches
from gateway.core.fleet import outside, silence
from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease, Prefill
from gateway.core.fleet.outside import Census
from gateway.core.messages import Dropped, Finished, Grant, Limitation, Outcome, Paused, Replicas
from gateway.core.model import prefill
from gateway.core.model.speed.profile import Profile
from gateway.core.model.speed.sampler import SpeedSampler
from gateway.core.model.timeline import Timeline
from gateway.core.policy.options import Option, lease_for
from gateway.core.policy.repair import can_preempt
from gateway.core.policy.shares import Group
from gateway.domain import NO_USAGE, SOUND, CacheChange, KeyReservation, PauseRequest, Reservation, Way

ANSWER_WITHIN = 3  # seconds after which another replica is taken to have declined a preemption
LONGEST_DOUBT = 10  # seconds of a profile's lessons that are unlearned, at most, when outside work is found


class Leaving:
    """The leases that have been asked to give way. Another replica's are known by name: each report replaces them."""

    def __init__(self) -> None:
        self._own: set[str] = set()
        self._elsewhere: dict[str, tuple[PauseRequest, float]] = {}  # with when it was asked

    def __contains__(self, lease: object) -> bool:
        if not (self._own or self._elsewhere) or not isinstance(lease, Lease):
            return False
        return lease.name in self._own or lease.name in self._elsewhere

    @property
    def requests(self) -> list[PauseRequest]:
        """To the other replicas."""
        return [request for request, _ in self._elsewhere.values()]

    def add(self, lease: Lease) -> None:
        self._own.add(lease.name)

    def ask_elsewhere(self, request: PauseRequest, now: float) -> None:
        self._elsewhere[request.lease] = request, now

    def discard(self, lease: Lease) -> None:
        if self._own:
            self._own.discard(lease.name)

    def keep_unanswered(self, others: Iterable[Lease], now: float) -> None:
        """`others` are the other replicas' leases that can still be preempted."""
        if self._elsewhere:
            standing = {lease.name for lease in others}
            asked = self._elsewhere.items()
            self._elsewhere = {name: ask for name, ask in asked if name in standing and now <= ask[1] + ANSWER_WITHIN}


class LeaseBook:
    def __init__(self, fleet: Fleet) -> None:
        self.own: dict[Lease, Grant] = {}
        self.streams: Counter[str] = Counter()  # by key name, on all replicas
        self.key_reservations: dict[str, list[KeyReservation]] = {}  # the other replicas', by key name
        self.sampler = SpeedSampler()
        self.leaving = Leaving()
        self.caches = Caches()
        self._fleet = fleet
        self._groups: dict[str, Group] = {}
        self._group_of: dict[Lease, tuple[Group, str]] = {}  # with the user whose share it draws on
        self._others: Mapping[str, Lease] = {}
        self._reservations: dict[str, list[Reservation]] = {}  # the other replicas', by lane id
        self._numbers = count()

    @property
    def others_wait(self) -> bool:
        return bool(self._reservations)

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

    # This replica's leases

    def grant(self, option: Option, others: Iterable[Lane], now: float) -> tuple[Grant, CacheChange]:
        """`others` are the lanes that it might have had."""
        lane, waiter = option.lane, option.newcomer.waiter
        demand, lease = waiter.demand, lease_for(option, str(next(self._numbers)), now)
        reuse = self.caches.expect(lane, demand, lease, others)
        waiter.group.count(now)
        waiter.group.begin_running(demand.priority, demand.key, waiter.user, lane.id, lease.slots)
        self._group_of[lease] = waiter.group, waiter.user
        lane.leases.append(lease)
        self.streams[lease.key] += 1
        _charge_stall(lane, lease, now)
        progress = self.sampler.start(lane, lease, demand.prompt, now, trusted=demand.synthetic)
        if demand.resume or lane.settling(now):  # the time to its first token is not that of a known number of tokens
            self.sampler.disturb(lane, now, prefill=True)
        first_at = lease.state.prefill.begins_at + (option.newcomer.prefill_seconds or 0)
        load = option.loading.seconds if option.loading.begins else None
        if option.loading.begins:
            lane.server.residency.note_load_begun(lane.model, lane.context_for(demand), now)
        self.own[lease] = grant = Grant(demand, lane, lease, progress, reuse, option.speed, first_at, load)
        return grant, self.caches.begin(grant, now)

    def release(self, grant: Grant, outcome: Outcome, now: float) -> CacheChange:
        lane, lease, usage = grant.lane, grant.lease, outcome.usage
        try:
            if is_sound := grant.demand.api in SOUND:
                _learn_sound(grant, outcome, now)
            self.sampler.finish(grant.progress, NO_USAGE if is_sound else usage, now)
        finally:
            del self.own[lease]
            lane.leases.remove(lease)
            lane.idle_since = now
            if not isinstance(outcome, Dropped) or outcome.sent:
                lane.lead.outside.note_end(lease, isinstance(outcome, Finished), now)
            self.streams[lease.key] -= 1
            self.leaving.discard(lease)
            group, user = self._group_of.pop(lease)
            group.count(now)
            group.end_running(grant.demand.priority, lease.key, user, lane.id, lease.slots)
            change = self.caches.end(grant, outcome, now)
        if isinstance(outcome, Paused) and lease.in_prefill(now):
            lane.stopped_prefill = now, now + lease.unstoppable_stall(now)
            _refund_stall(lane, lease, now)
            silence.excuse_preempted(lane, lease, now)
        if isinstance(outcome, Finished) and not lease.decodes:
            _note_answer(grant, now)
        elif isinstance(outcome, Finished):
            lane.server.residency.note_answer(lane.model, now)
        return change

    def note_tokens(self, grant: Grant, events: int, count: int | None, now: float) -> bool:
        """Token events have come, with the engine's running count if any. True if admission has news."""
        progress, state = grant.progress, grant.lease.state
        if first := not progress.events:
            _note_answer(grant, now)
        progress.add(events, count, now)
        if state.watched:
            state.tokens, state.counted_at = progress.tokens / grant.lease.slots, now
            if first:
                state.first_at = now
        return self.sampler.advance(progress, first, now)

    def note_count(self, grant: Grant, prompt_tokens: int) -> None:
        state = grant.lease.state
        uncached = min(state.prefill.uncached, prompt_tokens)
        state.prefill = state.prefill._replace(tokens=prompt_tokens, uncached=uncached)

    def note_slice(self, grant: Grant, done: int, total: int, read: int, seconds: float, now: float) -> None:
        """`done` of the prompt's `total` tokens are now cached. The last slice had to `read` so many, in `seconds`."""
        lane, lease, state = grant.lane, grant.lease, grant.lease.state
        self.sampler.disturb(lane, now, prefill=True)
        self.caches.note_slice(grant, done, total, read)
        others = (each for near in (lane, *lane.neighbours) for each in near.leases if each is not lease)
        alone = not any(each.in_prefill(now) or each.is_outside for each in others)
        alone = alone and lane.stopped_prefill[1] < now - seconds
        size = state.prefill.slice_tokens
        if size and alone and read >= prefill.TILE and seconds > 0:
            size = prefill.slice_at(read / seconds)
            if done < 2 * read:  # a deeper slice says nothing of a prompt of its size
                lane.profile.add_prefill(read, seconds)
        per_token = max((lane.profile.prefill_seconds(total) or 0) / total, prefill.SLICE_SECONDS / size if size else 0)
        per_token *= lane.profile.stall_factor
        uncached = max(total - done, 1)
        state.prefill = Prefill(total, uncached, uncached * per_token, total * per_token, state.prefill.step, size, now)

    def note_limitation(self, grant: Grant, limitation: Limitation, why: str) -> None:
        lease, state = grant.lease, grant.lease.state
        if limitation is Limitation.NO_SLICES:
            share = min(grant.lane.server.engine.read_step / max(lease.prompt_tokens, 1), 1)
            state.prefill = state.prefill._replace(slice_tokens=0, step=state.prefill.whole_stall * share)
            return
        self.leaving.discard(lease)  # each of the others also answers a `Pause`
        if limitation in (Limitation.NO_STOP_IN_PREFILL, Limitation.NO_PAUSE):
            state.stoppable = False
        if limitation is Limitation.NO_STOP_IN_PREFILL:
            return
        if state.way is not Way.RUN_ON:  # or the first reason stands
            restarts = lease.restartable and limitation is not Limitation.NO_PAUSE
            state.way, state.why_not_resumed = Way.RESTART if restarts else Way.RUN_ON, why
        if limitation is Limitation.UNSEEN:
            state.watched = False
            if lease.decodes:  # its tokens are credited from its predicted first one
                state.first_at, state.counted_at, state.tokens = grant.predicted_first_at, grant.predicted_first_at, 1

    def give_up_floor(self, lease: Lease) -> None:
        lease.state.floor = 0

    # Outside work

    def take_census(self, lane: Lane, census: Census | None, now: float) -> bool:
        """None if the engine no longer tells. Returns whether the lane's outside streams have changed."""
        before, batch, state = lane.outside.streams or 0, (lane, *lane.counted_with), lane.outside
        if census is None:
            state.streams = None
            state.clean_profiles.clear()  # or all that is learned until it tells again could be unlearned
        else:
            ours = [lease for each in batch for lease in each.gateway_leases]
            is_sure = state.take(census, ours, sum(bool(each.silence.asked) for each in batch), lane.slots, now)
            if not state.streams and (is_sure or now - state.clean_at > LONGEST_DOUBT):
                state.clean_profiles, state.clean_at = {each.id: each.profile.snapshot() for each in batch}, now
        streams = state.streams or 0
        if streams == before:
            return False
        lane.leases[:] = lane.gateway_leases + [outside.stand_in(lane.id, now) for _ in range(min(streams, lane.slots))]
        if streams:
            self.sampler.note_outside(lane)
            self._unlearn(lane)
        return True

    def _unlearn(self, lane: Lane) -> None:
        """Outside work is found only after it has begun, so what was timed since the last clean census is suspect."""
        for each in (lane, *lane.counted_with):
            if snapshot := lane.outside.clean_profiles.pop(each.id, None):
                profile = Profile.restored(snapshot)
                if profile.identity == each.profile.identity:
                    profile.tokenizer = each.profile.tokenizer
                    profile.count = profile.count and each.profile.count + 1  # so that it is saved again
                    each.profile = profile
                    self._fleet.update(each, each.facts)

    # The other replicas'

    def hear(self, news: Replicas, now: float) -> tuple[list[Lane], set[str]]:
        """Returns the lanes that have changed, and the keys that may have a stream to spare now."""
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
                _charge_stall(lane, lease, now)
        self.leaving.keep_unanswered((lease for lease in news.leases.values() if can_preempt(lease, now)), now)
        for change in news.cache_changes:
            self._replay(change, now)
        changed |= dict.fromkeys(self._take_reservations(news.wants.lanes))
        keys.update(self._take_key_reservations(news.wants.keys))
        return [lane for lane_id in changed if (lane := self._fleet.by_id.get(lane_id))], keys

    def attach(self) -> None:
        """Gives lanes that are new to the fleet what the other replicas already have there."""
        for lease in self._others.values():
            if (lane := self._fleet.by_id.get(lease.lane)) and lease not in lane.leases:
                lane.leases.append(lease)
        for lane in self._fleet.by_id.values():
            lane.reservations = self._reservations.get(lane.id, [])

    def _replace(self, old: Lease | None, new: Lease | None, now: float) -> str:
        """Returns the id of their lane."""
        either = new or old
        assert either
        self.streams[either.key] += bool(new) - bool(old)
        if lane := self._fleet.by_id.get(either.lane):
            if old and not new and old.in_prefill(now):
                lane.stopped_prefill = now, now + old.unstoppable_stall(now) * (old in self.leaving)
                if old in self.leaving:
                    silence.excuse_preempted(lane, old, now)
            if old:
                lane.leases.remove(old)
            if not new:
                lane.cache.end(either.name)
                lane.lead.outside.note_end(either, False, now)
                lane.idle_since = now
            if new:
                lane.leases.append(new)
            if not (old and new) or (old.state.first_at is None) != (new.state.first_at is None):
                self.sampler.disturb(lane, now, prefill=True)
        return either.lane

    def _take_reservations(self, reservations: Iterable[Reservation]) -> list[str]:
        """Returns the ids of the lanes on which one has ended or changed."""
        before, by_lane = self._reservations, defaultdict(list)
        for reservation in reservations:
            by_lane[reservation.lane].append(reservation)
        self._reservations = dict(by_lane)
        for lane_id in {**before, **by_lane}:
            if lane := self._fleet.by_id.get(lane_id):
                lane.reservations = self._reservations.get(lane_id, [])
        return [lane_id for lane_id, old in before.items() if old != self._reservations.get(lane_id)]

    def _take_key_reservations(self, reservations: Iterable[KeyReservation]) -> list[str]:
        """Returns the keys for which one has ended or changed."""
        before, self.key_reservations = self.key_reservations, {}
        for reservation in reservations:
            self.key_reservations.setdefault(reservation.key, []).append(reservation)
        return [key for key, old in before.items() if old != self.key_reservations.get(key)]

    def _replay(self, change: CacheChange, now: float) -> None:
        if lane := self._fleet.by_id.get(change.lane):
            self.caches.apply(lane, change, now)
            if not any(
                lease.name == change.lease for lease in lane.leases
            ):  # it has ended since, or was never confirmed
                lane.cache.end(change.lease)
            for name in lane.routes:
                self._fleet.routes[name].note_home(change.prompt.blocks, lane)


def _charge_stall(lane: Lane, newcomer: Lease, now: float) -> None:
    """Applies an admission, already among the lane's leases, to the streams whose progress is only credited."""
    for each in (lane, *lane.neighbours):
        if unseen := [lease for lease in each.leases if not lease.state.watched and lease is not newcomer]:
            step = Timeline(each, now).first_phase().step(each)
            for lease in unseen:
                state = lease.state
                state.tokens = lease.tokens_at(now)
                state.counted_at = max(state.counted_at, now) + newcomer.state.prefill.stall
                state.step = step.planned if step else 0


def _refund_stall(lane: Lane, preempted: Lease, now: float) -> None:
    """Takes back what `_charge_stall` charged for the part of a prefill that a preemption has stopped."""
    stopped = preempted.stall_left(now) - preempted.unstoppable_stall(now)
    for each in (lane, *lane.neighbours) if stopped else ():
        for lease in each.leases:
            state = lease.state
            if not state.watched and lease.admitted_at < preempted.admitted_at:
                state.counted_at = max(state.counted_at - stopped, min(state.counted_at, now))


def _learn_sound(grant: Grant, outcome: Outcome, now: float) -> None:
    """A time that other work or a load has lengthened is still better than none, as it errs on the safe side."""
    cost, api, tokens = grant.lane.profile.sound, grant.demand.api, grant.lease.prompt_tokens
    is_useful = grant.progress.clean or cost.seconds(api, tokens) is None
    if isinstance(outcome, Finished) and is_useful and not grant.demand.synthetic:
        cost.add(api, tokens, now - grant.progress.sent_at)


def _note_answer(grant: Grant, now: float) -> None:
    """Its first token has come, or all of a reply that has none. A load took what the rest does not explain."""
    lane = grant.lane
    lane.server.residency.note_answer(lane.model, now)
    if grant.predicted_load is not None:
        lane.server.residency.note_load(lane.model, grant.predicted_load + now - grant.predicted_first_at)
