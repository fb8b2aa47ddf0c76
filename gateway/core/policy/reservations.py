"""The first waiter's option on a lane is a reservation. Later requests may fill round it, if they do not move it.

A waiter may yet take another of its lanes, so it has a claim on those, which only lower priorities must heed.
"""

import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.model.timeline import Timeline
from gateway.core.policy import repair, tuning
from gateway.core.policy.options import Newcomer, Option, earliest, lease_for
from gateway.core.policy.order import Waiter
from gateway.domain import Code, KeyReservation, Place, Priority, Reason, Reservation

OWN_ROOM = frozenset({Code.SLOTS, Code.POOL, Code.SPARSITY, Code.HELD})  # to wait for these is no claim on other lanes


class Claim(NamedTuple):
    lane: Lane
    priority: Priority
    is_free: bool  # if not, it is for other replicas alone: here, the waiter is asked first when the lane changes


class Reservations:
    def __init__(self) -> None:
        self._options: dict[Lane, Option] = {}
        self._wide: set[Lane] = set()  # those whose reservation covers the lanes around them too
        self._of_keys: dict[str, Waiter] = {}  # key name -> its first waiter at the key's limit
        self._claims: dict[Waiter, list[Claim]] = {}
        self._claimants: Counter[Claim] = Counter()

    def of_lanes(self) -> list[Reservation]:
        """For the other replicas, as is `of_keys`."""
        places = {lane: option.newcomer.waiter.place for lane, option in self._options.items()}
        held = [Reservation(lane.id, lane in self._wide, place) for lane, place in places.items()]
        for lane, priority, _ in self._claimants:
            place = Place(1 - priority, False, 0)  # before all of the next lower priority
            if place <= places.get(lane, place):
                held.append(Reservation(lane.id, False, place))
        return sorted(set(held))

    def of_keys(self) -> list[KeyReservation]:
        return [KeyReservation(key, waiter.place) for key, waiter in self._of_keys.items()]

    def reserve(self, option: Option, reason: Reason) -> None:
        """Its waiter has no other, and comes before whoever has this lane's."""
        lane, waiter = option.lane, option.newcomer.waiter
        if (later := self._options.get(lane)) and later.newcomer.waiter is not waiter:
            self.cancel(later.newcomer.waiter)
        self._options[lane], waiter.reserved = option, lane
        has_target = waiter.start_by < math.inf and not waiter.late  # which a new stream next door could cost it
        if reason.code not in OWN_ROOM or has_target:
            self._wide.add(lane)

    def cancel(self, waiter: Waiter) -> Lane | None:
        if lane := waiter.reserved:
            waiter.reserved = None
            del self._options[lane]
            self._wide.discard(lane)
        return lane

    def claim(self, waiter: Waiter, claims: list[Claim]) -> list[Lane]:
        """Replaces its claims, and returns the free lanes that it has let go."""
        before = self._claims.pop(waiter, [])
        if claims:
            self._claims[waiter] = claims
            self._claimants.update(claims)
        for each in before:
            self._claimants[each] -= 1
            if not self._claimants[each]:
                del self._claimants[each]
        return [each.lane for each in before if each.is_free and each not in self._claimants]

    def is_claimed(self, lane: Lane, waiter: Waiter) -> bool:
        """Whether a more urgent waiter of this replica's keeps this one off the lane."""
        claimed = (each for each in Priority if (lane, each, True) in self._claimants)
        return bool(self._claimants) and any(each > waiter.rank[0] for each in claimed)

    def reserve_key(self, waiter: Waiter) -> None:
        """It reserves its key's next stream, or other replicas would take each one."""
        key = waiter.demand.key
        if waiter.order <= self._of_keys.get(key, waiter).order:
            self._of_keys[key] = waiter

    def cancel_key(self, waiter: Waiter) -> bool:
        return self._of_keys.get(waiter.demand.key) is waiter and bool(self._of_keys.pop(waiter.demand.key))

    def holders(self, lanes: Collection[Lane] | None) -> list[Waiter]:
        """The waiters that have reserved these lanes, or with None, any."""
        reserved = self._options if lanes is None else (lane for lane in lanes if lane in self._options)
        return [self._options[lane].newcomer.waiter for lane in reserved]

    def ahead_of(self, waiter: Waiter, lane: Lane) -> list[Option]:
        """This replica's reservations that cover the lane, and come before the waiter."""
        return [option for option in self._covering(lane) if option.newcomer.waiter.order < waiter.order]

    def _covering(self, lane: Lane) -> Iterator[Option]:
        for each in lane.around if self._options else ():
            if (option := self._options.get(each)) and (each is lane or each in self._wide or each in lane.mates):
                yield option


def claims_of(best: Option, options: Sequence[Option], obstacles: Mapping[Lane, Reason]) -> list[Claim]:
    """On the lanes that its waiter may yet take. A free one is let go if it will surely not be wanted."""
    if not best.obstacle or (priority := best.newcomer.waiter.demand.priority) is Priority.LOW:
        return []

    def may_take(option: Option) -> bool:
        if option.obstacle:
            return option.start < math.inf
        if option.victims:  # their price can vanish at any moment, and more of their kind would only raise it
            return True
        if not option.lane.idle and _end_alone(option) < best.end:  # those that slow it may end at any moment
            return True
        patience = obstacles[option.lane].retry_in or 0
        return patience < (tuning.KEPT_IDLE if option.lane.idle else best.start + tuning.WAIT_ERROR)

    return [Claim(option.lane, priority, not option.obstacle) for option in options if may_take(option)]


def _end_alone(option: Option) -> float:
    """Seconds until its answer would end, if it had the hardware to itself."""
    step = option.lane.profile.curve.predict(1, option.newcomer.prefill.tokens)
    return option.first_token + option.newcomer.waiter.expected_tokens * step.likely if step else option.end


def behind(newcomer: Newcomer, reserved: list[Option], now: float, only_now: bool, leaving: Container[Lease]) -> Option:
    """The newcomer's option on a lane that earlier waiters have reserved: to fill in now, or to go after them."""
    lane = newcomer.lane
    alongside = earliest(newcomer, Timeline(lane, now), only_now=True)
    if alongside.is_ready and not any(_would_move(each, alongside, now) for each in reserved):
        return alongside
    held = Reason(Code.HELD, lane.name, "held for an earlier request")
    if only_now:
        return Option(newcomer, held, math.inf, math.inf)
    victims = {lease for each in reserved for lease in each.victims}.union(repair.lesser_work(newcomer, now, leaving))
    after = earliest(newcomer, Timeline(lane, now, victims, [lease_for(each, "", now) for each in reserved]))
    wait = max(max(each.start for each in reserved) - after.start, 0) if after.start < math.inf else 0
    return after._replace(obstacle=held, start=after.start + wait, first_token=after.first_token + wait)


def _would_move(reserved: Option, filler: Option, now: float) -> bool:
    """The filler's length is unknown, so it is taken not to end."""
    lease = lease_for(filler, "", now)
    if reserved.victims or repair.is_less_important(lease, reserved.newcomer, now):  # it would preempt the filler
        return True

    def ending(each: Lease, expected: float, latest: float) -> float:
        return math.inf if each is lease else expected

    before = earliest(reserved.newcomer, Timeline(reserved.lane, now))
    after = earliest(reserved.newcomer, Timeline(reserved.lane, now, added=[lease], ending=ending))
    return not (before.obstacle and after.start < before.start * (1 + tuning.BACKFILL_DELAY))


def is_reserved_elsewhere(lane: Lane, waiter: Waiter) -> bool:
    """Whether an earlier waiter of another replica's keeps this one off the lane."""
    covering = (other for each in lane.around for other in each.reservations if other.wide or each is lane)
    return any(other.place < waiter.place for other in covering)
