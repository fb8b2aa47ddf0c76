"""The pure admission core in a steady state, with no sockets and a clock of its own."""

import random
import time

from bench.load import prose
from tests.core.world import World, lane, text

FLOOR = 40
SPEEDS = {1: 80, 2: 65, 3: 55, 4: 45, 5: 35}  # by batch: the floor, not the slots, is what fills a lane
FULL = 4  # streams
GAP = 0.001  # seconds between admissions


class Fleet:
    """With waiters, every lane is full. With none, lanes are half full and each request starts as it arrives."""

    def __init__(self, lanes, lanes_per_route, waiters):
        self._dice, self._waiters = random.Random(1), waiters
        self._prompt = text(prose(self._dice, 300))
        plans = [lane(f"n{number}", SPEEDS, prefill=5000, context=32768, gpus=[number]) for number in range(lanes)]
        groups = [plans[first : first + lanes_per_route] for first in range(0, lanes, lanes_per_route)]
        routes = {f"r{number}": {"lanes": [each.name for each in group]} for number, group in enumerate(groups)}
        self._world = World(*plans, routes=routes)
        self._world.on_start = self._run_ahead
        for name in routes:
            for _ in range(lanes_per_route * (FULL if waiters else FULL // 2) + waiters // len(routes)):
                self._world.ask(name, self._prompt, floor=FLOOR)

    def seconds_per_admission(self, rounds):
        """In each round a stream ends, and a request arrives for its route."""
        world = self._world
        streams, began = len(world.running), time.process_time()
        for _ in range(rounds):
            world.now += GAP
            ended = world.running.pop(self._dice.randrange(streams))
            world.end(ended)
            world.ask(ended.demand.route, self._prompt, floor=FLOOR)
        used = time.process_time() - began
        assert (len(world.running), len(world.queue.waiters)) == (streams, self._waiters), "a round admits one request"
        return used / rounds

    def _run_ahead(self, request, grant):
        """Far enough ahead of its floor that its reserve outlasts the run."""
        grant.lease.state.first_at, grant.lease.state.tokens = self._world.now, 500
