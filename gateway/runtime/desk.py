"""Hands out leases and takes them back. It gives the pure queue its clock, and wakes the requests that wait."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gateway.core import rules
from gateway.core.lane import Lane
from gateway.core.queue import KEY, Queue, Waiter
from gateway.core.ranking import choose_tier, describe
from gateway.core.rules import Offer
from gateway.core.speed.sampler import StreamProgress
from gateway.domain import NO_USAGE, Code, Demand, Lease, Refusal, Usage
from gateway.runtime.fleet import Fleet
from gateway.runtime.lane import LiveLane
from gateway.runtime.ledger.local import Ledger

LOOK_AGAIN = 1  # seconds between looks at every line, for what changes with time alone
PULSE = 0.1  # seconds between signs of life while streams run; one that is as late again shows a stall
PROBE_TIME = 3  # seconds that the gateway's own probe may add to a short `max_wait`


@dataclass(slots=True, eq=False)
class Admission:
    """A request that has its lease."""

    lane: LiveLane
    lease: Lease
    demand: Demand
    offer: Offer
    meter: StreamProgress
    released: bool = False

    @property
    def below_floor(self) -> bool:
        return self.lease.floor < self.demand.floor


class Desk:
    def __init__(self, fleet: Fleet, ledger: Ledger) -> None:
        self.queue = Queue(fleet.routes, ledger.streams, ledger.holds)
        self.on_probe: Callable[[LiveLane, bool], None] = lambda lane, awaited: None
        self._fleet = fleet
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._futures: dict[Waiter, asyncio.Future[Admission]] = {}
        self._retries: dict[Lane, asyncio.TimerHandle] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._numbers = itertools.count()
        self._driving = False
        self._running = 0  # this replica's leases
        self._stalled_after = math.inf

    async def admit(self, waiter: Waiter, max_wait: float) -> Admission:
        """Returns with a lease that the caller must release, or raises a Refusal with none."""
        deadline = time.monotonic() + max_wait
        while True:
            now, again = time.monotonic(), waiter.turn is not None
            outcome = self.queue.arrive(waiter, now)
            if outcome is None:
                admission = await self._wait(waiter, deadline, max_wait, again)
            elif isinstance(outcome, Refusal):
                self._follow_up()
                raise outcome
            else:
                admission = self._grant(outcome, waiter.demand, now)
                self._follow_up()
            if await self.confirm(admission):
                return admission

    def refuse_if_hopeless(self, demand: Demand) -> None:
        """Raises the Refusal that rule 1 would, and asks for the probes that might lift it."""
        now = time.monotonic()
        if isinstance(refusal := choose_tier(self._fleet.routes[demand.route], demand, now), Refusal):
            self.queue.decide(Waiter(demand, now), now)
            self._follow_up()
            raise refusal

    def any_able(self, demand: Demand) -> LiveLane:
        """A lane for work that needs no lease. Raises a Refusal if there is none."""
        now, route = time.monotonic(), self._fleet.routes.get(demand.route)
        tier = choose_tier(route, demand, now) if route else None
        if isinstance(tier, Refusal):
            raise tier
        able = [lane for lane in tier.lanes if not rules.unable(lane, demand, 0, now)] if tier else []
        if not able:
            raise Refusal(503, "no_lane_available", f"The lanes of `{demand.route}` are loading.", retry_after=2)
        return self._fleet.by_id[max(able, key=lambda lane: lane.loaded).id]

    def seize(self, lane: LiveLane, demand: Demand) -> Admission | None:
        """A lease for a speed probe, which goes before the requests that wait for its result. It needs `confirm`."""
        now = time.monotonic()
        offer = rules.consider(lane, demand, 0, now)
        return self._grant(offer, demand, now) if isinstance(offer, Offer) else None

    async def confirm(self, admission: Admission) -> bool:
        """Whether the other replicas agree. If not, or if cancelled, the lease has been released."""
        confirmed = False
        try:
            confirmed = await self._ledger.confirm(admission.lease)
        finally:
            if not confirmed:
                self.release(admission, sent=False)
        return confirmed

    def credit(self, admission: Admission) -> None:
        """The request's tokens will not be seen as they are written."""
        rules.credit(admission.lease, admission.offer)
        self._ledger.progressed()
        self.changed((admission.lane,))

    def progress(self, admission: Admission, events: int, count: int | None, now: float) -> None:
        lane = admission.lane
        if now > self._stalled_after:
            self._note_stall(now)
        if lane.gauge.advance(admission.meter, events, count, now):
            self._ledger.progressed()
            if self._futures:
                self.changed((lane,))

    def release(self, admission: Admission, usage: Usage = NO_USAGE, sent: bool = True, again: bool = False) -> None:
        """Never waits, so that no cancellation can come between a request's end and its release."""
        if admission.released:
            return
        admission.released = True
        self._running -= 1
        if (now := time.monotonic()) > self._stalled_after:
            self._note_stall(now)
        lane, lease, demand = admission.lane, admission.lease, admission.demand
        try:
            lane.gauge.finish(admission.meter, usage, now)
            if admission.meter.events or usage.prompt or (not sent and lease.uncached < lease.prompt_tokens):
                tokens = (usage.prompt or lease.prompt_tokens) + (usage.completion or 0)
                lane.cache.put(demand.prompt, tokens, lane.context_pool)
        finally:
            self._ledger.release(lease)
        if not self._futures:
            return
        if demand.max_streams:
            self.queue.touch_key(demand.key)
        self.queue.touch(lane)
        if sent and not again:
            self._drive()
        else:
            self._loop.call_soon(self._drive)  # after this request has asked again, and so kept its place

    def changed(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            self.queue.touch(lane)
        self._drive()

    async def _wait(self, waiter: Waiter, deadline: float, max_wait: float, again: bool) -> Admission:
        future: asyncio.Future[Admission] = self._loop.create_future()
        self._futures[waiter] = future
        timer = self._loop.call_at(deadline, self._give_up, waiter, future, max_wait)
        self._ticker = self._ticker or self._loop.call_later(LOOK_AGAIN, self._tick)
        try:
            limit = self._fleet.config.limits.max_queue
            if len(self.queue) > limit and not again and not self._evict_for(waiter, limit):
                raise self._full(waiter, limit)
            self._follow_up()
            return await future
        except BaseException:
            if self._futures.pop(waiter, None):
                self.queue.remove(waiter)
                self._drive()
            elif future.done() and not future.cancelled() and not future.exception():
                self.release(future.result(), sent=False)  # admitted in the moment that the client left
            raise
        finally:
            timer.cancel()

    def _evict_for(self, waiter: Waiter, limit: int) -> bool:
        """A key that has filled the queue gives up its last place to another key."""
        if victim := self.queue.last_of_largest_key(waiter.demand.key):
            self.queue.remove(victim)
            if not (future := self._futures.pop(victim)).done():
                future.set_exception(self._full(victim, limit))
        return victim is not None

    def _full(self, waiter: Waiter, limit: int) -> Refusal:
        message = f"The queue is full, with {limit} waiting. {describe(waiter.reasons.values())}"
        return Refusal(429, "queue_full", message, retry_after=self._retry_after(waiter))

    def _give_up(
        self, waiter: Waiter, future: asyncio.Future[Admission], max_wait: float, patient: bool = True
    ) -> None:
        if patient and waiter.cause is Code.UNMEASURED and max_wait < PROBE_TIME:
            self._loop.call_later(PROBE_TIME, self._give_up, waiter, future, max_wait, False)
        elif not future.done():
            self.queue.decide(waiter, time.monotonic(), dry=True)  # for the reasons as they are now
            message = f"No lane had room within {max_wait:g} s. {describe(waiter.reasons.values())}"
            future.set_exception(Refusal(429, "queue_timeout", message, retry_after=self._retry_after(waiter)))

    def _retry_after(self, waiter: Waiter) -> float:
        """A guess: longer waits and longer queues clear more slowly."""
        route = self._fleet.routes.get(waiter.demand.route)
        slots = sum(lane.slots for lane in route.lanes) if route else 0
        return max((time.monotonic() - waiter.arrived) / 4, len(self.queue) / max(slots, 1))

    def _grant(self, offer: Offer, demand: Demand, now: float) -> Admission:
        lane = self._fleet.by_id[offer.lane.id]
        lease = rules.grant(offer, demand, str(next(self._numbers)), now)
        self._ledger.claim(lease, (*lane.scopes, KEY + demand.key) if demand.max_streams else lane.scopes)
        rules.charge(lane, lease, now)
        self._running += 1
        if self._stalled_after == math.inf:
            self._pulse()
        lane.cache.take(demand.prompt, lane.slots - len(lane.leases))
        return Admission(lane, lease, demand, offer, lane.gauge.start(lease, demand.prompt, now))

    def _pulse(self) -> None:
        if (now := time.monotonic()) > self._stalled_after:
            self._note_stall(now)
        self._stalled_after = now + 2 * PULSE if self._running else math.inf
        if self._running:
            self._loop.call_later(PULSE, self._pulse)

    def _note_stall(self, now: float) -> None:
        """This process stood still, so the times at which it reads tokens say nothing of any lane."""
        self._stalled_after = now + 2 * PULSE
        for lane in self._fleet.by_id.values():
            lane.gauge.discard(until=now + PULSE)

    def _drive(self, everyone: bool = False) -> None:
        if self._driving:
            return
        self._driving = True
        try:
            now = time.monotonic()
            for waiter, outcome in self.queue.advance(now, everyone):
                future = self._futures.pop(waiter)
                if future.done():
                    continue  # it has left or timed out, and has not woken yet
                if isinstance(outcome, Refusal):
                    future.set_exception(outcome)
                else:
                    future.set_result(self._grant(outcome, waiter.demand, now))
        finally:
            self._driving = False
        self._follow_up()

    def _follow_up(self) -> None:
        queue = self.queue
        while queue.retries:
            lane, delay = queue.retries.popitem()
            timer, when = self._retries.get(lane), time.monotonic() + delay
            if timer is None or timer.when() > when:
                if timer:
                    timer.cancel()
                self._retries[lane] = self._loop.call_at(when, self._retry, lane)
        while queue.to_probe:
            lane, awaited = queue.to_probe.popitem()
            if live := self._fleet.by_id.get(lane.id):
                self.on_probe(live, awaited)
        self._ledger.publish(queue.holds)

    def _retry(self, lane: Lane) -> None:
        del self._retries[lane]
        self.changed((lane,))

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(LOOK_AGAIN, self._tick) if self._futures else None
        self._drive(everyone=True)
