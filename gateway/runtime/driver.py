"""Puts the driver's parts together, and owns their background tasks."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from gateway.config.models import Config
from gateway.core.lane import Lane, Route
from gateway.core.queue import KEY
from gateway.core.ranking import LARGE_ROUTE, note_home
from gateway.core.rules import charge
from gateway.domain import CacheChange, Demand, Lease, Prompt
from gateway.runtime.desk import Desk
from gateway.runtime.explain import explain
from gateway.runtime.fleet import Fleet
from gateway.runtime.lane import LiveLane
from gateway.runtime.ledger.local import Kept, Ledger
from gateway.runtime.outcomes import Outcomes
from gateway.runtime.probes import Prober
from gateway.runtime.profiles import Store, decode

log = logging.getLogger("pacelane")

SAVE_EVERY = 5  # seconds


class Driver:
    """Use it with `async with`."""

    def __init__(self, config: Config, ledger: Ledger, store: Store) -> None:
        self.ledger = ledger
        self.store = store
        self.ready = asyncio.Event()  # the first round of health probes has ended
        self.fleet = Fleet(config, ledger, store, self.spawn)
        self.desk = Desk(self.fleet, ledger)
        self.outcomes = Outcomes(self.fleet, self.desk, self.spawn)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False
        self.desk.on_probe = Prober(self.fleet, self.desk, self.spawn).ask
        self.fleet.on_change = self._lanes_changed
        ledger.on_state, ledger.on_leases = self.fleet.refresh_all, self._others_changed
        ledger.on_admission, ledger.on_keys = self._admitted_elsewhere, self._keys_changed
        ledger.on_cache, ledger.capacities = self._cached_elsewhere, self._capacities
        store.on_save = partial(ledger.keep, Kept.PROFILES)

    async def __aenter__(self) -> Self:
        self.fleet.configure(self.fleet.config)
        self.spawn(self.ledger.run())
        self.spawn(self._keep_house())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.save()
        self._closing = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.fleet.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        if self._closing:
            task.cancel()
        return task

    def configure(self, config: Config) -> None:
        self.fleet.configure(config)

    async def drain(self, lanes: list[LiveLane], drained: bool) -> None:
        await self.fleet.drain(lanes, drained)

    def explain(self, route: Route, demand: Demand) -> dict[str, Any]:
        return explain(self.desk.queue, route, demand)

    async def save(self) -> bool:
        for lane in self.fleet.by_id.values():
            self.fleet.snapshot(lane)
        return not self.store.unwritten or await asyncio.to_thread(self.store.write)

    async def _keep_house(self) -> None:
        await self.fleet.first_round()
        self.ready.set()
        while True:
            await self._borrow_profiles()
            await asyncio.sleep(SAVE_EVERY)
            self.fleet.tidy()
            await self.save()

    async def _borrow_profiles(self) -> None:
        """A lane that this replica has not measured starts from what another has."""
        for lane in [lane for lane in self.fleet.lanes.values() if not lane.profile.count]:
            if (data := await self.ledger.fetch(Kept.PROFILES, lane.id)) and not lane.profile.count:
                with suppress(ValueError):  # another release's format
                    if (saved := decode(data)).identity == lane.identity:
                        lane.profile = saved.profile()
                        lane.take_facts()

    def _capacities(self) -> dict[str, int]:
        return {lane.id: lane.most_streams for lane in self.fleet.by_id.values()}

    def _lanes_changed(self, lanes: Iterable[Lane]) -> None:
        lanes = list(lanes)
        if self.ledger.kind != "local":
            for lane in lanes:  # a new lane passes here before it serves
                lane.cache.report_to(self.ledger.cache_changed, lane.id)
        self.desk.changed(lanes)

    def _cached_elsewhere(self, change: CacheChange) -> None:
        if lane := self.fleet.by_id.get(change.lane):
            lane.cache.replay(change, lane.context_pool)
            for route in filter(None, map(self.fleet.routes.get, lane.routes)):
                if len(route.lanes) > LARGE_ROUTE:
                    note_home(route, Demand("", route.name, prompt=Prompt(prefixes=change.prefixes)), lane)

    def _admitted_elsewhere(self, lease: Lease) -> None:
        if lane := self.fleet.by_id.get(lease.lane):
            charge(lane, lease, time.monotonic())

    def _keys_changed(self, keys: set[str]) -> None:
        for name in keys:
            if (key := self.fleet.config.keys.get(name)) and key.max_streams:
                self.desk.queue.touch_key(name)

    def _others_changed(self, lane_ids: set[str], batches: set[str]) -> None:
        lanes = [lane for lane_id in lane_ids if (lane := self.fleet.by_id.get(lane_id))]
        for lane in lanes:
            if lane.id in batches:
                lane.gauge.disturb(time.monotonic(), prefill=True)
        self._keys_changed({name.removeprefix(KEY) for name in lane_ids if name.startswith(KEY)})
        self.desk.changed(lanes)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
