"""A real Driver in the test's own process. The test plays the relay: it takes leases and gives them back."""

import asyncio
import time
from contextlib import asynccontextmanager
from itertools import count

from gateway.cluster.local import Ledger
from gateway.config.models import Config
from gateway.core.messages import Finished
from gateway.core.model.speed.curve import Sample
from gateway.core.model.speed.profile import Solo
from gateway.domain import Demand, Prompt
from gateway.runtime.driver import Driver
from gateway.runtime.profiles import Store
from tests.harness import until

_numbers = count()


def config_of(**lanes):
    """Each lane has a route of its own name. Its `url` is an engine. The key `k` has a limit of streams."""
    entries = {name: lane | {"url": lane["url"].url} for name, lane in lanes.items()}
    routes, keys = {name: {"lanes": [name]} for name in lanes}, {"k": {"key": "secret", "max_streams": 1}}
    return Config.model_validate({"lanes": entries, "routes": routes, "keys": keys})


def demand_for(route, prompt=10, max_wait=30, **fields):
    now = time.monotonic()
    times = {"arrived": now, "deadline": now + max_wait, "max_wait": max_wait}
    return Demand(f"r{next(_numbers)}", route, prompt=Prompt(fixed=prompt), **times, **fields)


class Replica(Driver):
    @classmethod
    @asynccontextmanager
    async def open(cls, config, ledger=None, state_dir=None):
        async with cls(config, ledger or Ledger(), Store(state_dir)) as replica:
            await until(lambda: all(lane.facts for lane in replica.fleet.lanes.values()), every=0.005)
            yield replica

    def lane(self, name="a"):
        return self.fleet.lanes[name]

    def leases(self, name="a"):
        """How many it sees on a lane, its own and the other replicas'."""
        return len(self.lane(name).leases)

    def knows(self, name, speeds, prefill=1e6):
        """As if it had measured these speeds, by batch size."""
        profile = self.lane(name).profile
        for _ in range(3):
            for batch, speed in speeds.items():
                profile.add_step(Sample(batch, 0, 1 / speed, 64))
            profile.add_solo(Solo(time.monotonic(), 1 / speeds[1], 0))
        profile.declared_prefill = prefill

    @property
    def waiters(self):
        return self.scheduler.queue.waiters

    def take(self, demand):
        return self.acquire(demand, lambda wait: None)

    def ask(self, route="a", **fields):
        """A task that gives the HeldLease."""
        return asyncio.create_task(self.take(demand_for(route, **fields)))

    async def waits(self, cause, route="a", **fields):
        """Asks, and returns the task once it is queued for this cause."""
        demand = demand_for(route, **fields)
        task = asyncio.create_task(self.take(demand))

        def causes():
            return [waiter.cause for waiter in self.waiters.values() if waiter.demand.id == demand.id]

        await until(lambda: task.done() or causes() == [cause], every=0.005, describe=lambda: f"{cause}: {causes()}")
        assert not task.done(), task.result()
        return task

    def write(self, held, tokens=1):
        held.progressed(tokens)

    def release(self, held):
        held.outcome = Finished()
        held.release()

    async def set_drained(self, names, drained):
        self.ledger.drain(names, drained)
        self.hear_replicas()

    async def until_state(self, state, name="a"):
        await until(lambda: self.lane(name).state is state, every=0.005)
