"""Asks engines how many requests they are running, so that the scheduler sees outside work.

To ask llama.cpp keeps its model awake. So a lane is asked only while it has work, or when the answer matters.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gateway.cluster.local import Ledger
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.outside import CENSUS_EVERY, Census
from gateway.domain import Kind, State
from gateway.engines.faults import Fault
from gateway.runtime.discovery import Discovery
from gateway.runtime.tasks import Tasks

LONGEST_WAIT = 0.5  # seconds for a first answer. A slow one means a long step, which a request would sit out too.
REPLICA_LAG = 0.05  # seconds in which another replica's request can reach an engine before its lease reaches us
NEW_VIEWER_AFTER = 600  # seconds


@dataclass(slots=True)
class _Watch:
    """The censuses of one lane, from the first until it is quiet."""

    first: asyncio.Future[None]
    began: float
    wanted: bool = False  # a lease has begun since the last
    unsent: set[Lease] = field(default_factory=set)


class CensusTaker:
    def __init__(
        self, tasks: Tasks, discovery: Discovery, ledger: Ledger, on_census: Callable[[Lane, Census | None], None]
    ) -> None:
        self._tasks, self._discovery, self._ledger, self._on_census = tasks, discovery, ledger, on_census
        self._watches: dict[Lane, _Watch] = {}
        self._viewed_at = -math.inf
        self._next_views: dict[str, tuple[float, float]] = {}  # by lane id: when a viewer may ask, and the gap after

    async def confirm(self, lane: Lane, lease: Lease) -> bool | None:
        """Whether the lane has no more outside work than when the lease was granted. None if that took no asking."""
        lane, now = lane.lead, time.monotonic()
        if not self._tells(lane):
            return None
        watch = self._watch(lane)
        watch.wanted = True
        if watch.first.done() or now > watch.began + LONGEST_WAIT:
            return None
        before = lane.outside.streams or 0
        watch.unsent.add(lease)
        try:
            await asyncio.wait([watch.first], timeout=watch.began + LONGEST_WAIT - now)
        finally:
            watch.unsent.discard(lease)
        return (lane.outside.streams or 0) <= before

    async def refresh(self, lanes: Iterable[Lane]) -> None:
        """For someone who looks at the status. One who keeps looking asks an idle llama.cpp ever more rarely."""
        now = time.monotonic()
        if now - self._viewed_at > NEW_VIEWER_AFTER:
            self._next_views.clear()
        self._viewed_at, firsts = now, []
        for lane in lanes:
            due, gap = self._next_views.get(lane.id, (now, CENSUS_EVERY))
            if lane is lane.lead and lane not in self._watches and now >= due and self._tells(lane):
                if self._discovery.watcher_of(lane).engine.census_keeps_awake:
                    self._next_views[lane.id] = now + gap, 2 * gap
                firsts.append(self._watch(lane).first)
        if firsts:
            await asyncio.wait(firsts, timeout=LONGEST_WAIT)

    def _tells(self, lane: Lane) -> bool:
        """Without Redis, the other replicas' streams could not be told from outside work."""
        is_running = lane.facts is not None and lane.loaded and lane.server.state is State.UP
        if lane.removed or not (is_running and self._ledger.connected):
            return False
        return self._discovery.watcher_of(lane).engine.has_census(lane.model)

    def _watch(self, lane: Lane) -> _Watch:
        if lane not in self._watches:
            self._watches[lane] = _Watch(asyncio.get_running_loop().create_future(), time.monotonic())
            self._tasks.spawn(self._count_until_quiet(lane, self._watches[lane]))
        return self._watches[lane]

    async def _count_until_quiet(self, lane: Lane, watch: _Watch) -> None:
        try:
            while lane is lane.lead and self._tells(lane):
                watch.wanted = any(each.leases for each in (lane, *lane.counted_with))
                await self._count(lane, watch)
                if not watch.first.done():
                    watch.first.set_result(None)
                await asyncio.sleep(CENSUS_EVERY)
                if not (watch.wanted or lane.outside.streams or lane.outside.recurs(time.monotonic())):
                    return
                self._next_views.pop(lane.id, None)
            self._on_census(lane, None)
        finally:
            del self._watches[lane]
            watch.first.cancel()

    async def _count(self, lane: Lane, watch: _Watch) -> None:
        asked_at, engine = time.monotonic(), self._discovery.watcher_of(lane).engine
        try:
            running = await engine.census(lane.model, may_be_asleep=not watch.wanted)
        except Fault as fault:
            if fault.kind not in (Kind.TIMEOUT, Kind.LOCAL):  # in a long step, what it had is still there
                self._on_census(lane, None)
            return
        if running and self._ledger.shared:
            await asyncio.sleep(REPLICA_LAG)
        census = Census(running, asked_at, watch.unsent, engine.counts_aborted_for)
        self._on_census(lane, census if self._ledger.connected else None)
