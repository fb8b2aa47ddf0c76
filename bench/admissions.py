"""The pure admission core in a steady state, with no sockets and a clock of its own."""

import random
import time

from bench.load import prose
from gateway.config import models
from gateway.core import prompts, rules
from gateway.core.lane import Lane, Route
from gateway.core.queue import Queue, Waiter
from gateway.core.speed.curve import Sample
from gateway.core.speed.profile import Solo
from gateway.domain import Demand
from gateway.runtime.ledger.local import Ledger

FLOOR = 40
SPEEDS = {1: 80, 2: 65, 3: 55, 4: 45, 5: 35}  # by batch: the floor, not the slots, is what fills a lane
FULL = 4  # streams
GAP = 0.001  # seconds between admissions


def measured_lane(name, route, ledger):
    lane = Lane(name, name, slots=8, context=32768, routes=(route,), leases=ledger.leases[name])
    for batch, speed in SPEEDS.items():
        lane.profile.add_step(Sample(batch, 500 * batch, 1 / speed, 200))
    lane.profile.add_solo(Solo(0, 1 / SPEEDS[1], 500))
    lane.profile.add_prefill(500, 0.1)
    return lane


class Fleet:
    """With waiters, every lane is full. With none, lanes are half full and each request starts as it arrives."""

    def __init__(self, lanes, lanes_per_route, waiters):
        self._dice, self._ledger, self._now = random.Random(1), Ledger(), 0.0
        self._prompt = prompts.measure([prose(self._dice, 300)], 1, 0, b"key")
        self._running, self._waiters = [], waiters
        routes = {}
        for name in map(str, range(lanes // lanes_per_route)):
            members = tuple(measured_lane(f"{name}-{n}", name, self._ledger) for n in range(lanes_per_route))
            routes[name] = Route(name, models.Route(floor=FLOOR), members)
        self._queue = Queue(routes, self._ledger.streams)
        for name in routes:
            for _ in range(lanes_per_route * (FULL if waiters else FULL // 2) + waiters // len(routes)):
                self._arrive(name)

    def seconds_per_admission(self, rounds):
        """In each round a stream ends, and a request arrives for its route."""
        streams, began = len(self._running), time.process_time()
        for _ in range(rounds):
            self._now += GAP
            self._arrive(self._end_one())
        used = time.process_time() - began
        assert (len(self._running), len(self._queue)) == (streams, self._waiters), "each round must admit one request"
        return used / rounds

    def _end_one(self):
        running, place = self._running, self._dice.randrange(len(self._running))
        running[place], running[-1] = running[-1], running[place]
        lane, lease = running.pop()
        self._ledger.release(lease)
        self._queue.touch(lane)
        for waiter, offer in self._queue.advance(self._now):
            self._start(offer, waiter.demand)
        return lease.route

    def _arrive(self, route):
        demand = Demand("request", route, prompt=self._prompt, floor=FLOOR)
        if offer := self._queue.arrive(Waiter(demand, self._now), self._now):
            self._start(offer, demand)

    def _start(self, offer, demand):
        lease = rules.grant(offer, demand, "lease", self._now)
        self._ledger.claim(lease, ())
        rules.charge(offer.lane, lease, self._now)
        # Far enough ahead of its floor that its reserve outlasts the run.
        lease.first_at, lease.tokens = self._now, 500
        self._running.append((offer.lane, lease))
