"""Drives the scheduler: gives it facts and the time, and carries out its commands. It decides nothing."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Self

from gateway.cluster.local import Capacities, Ledger
from gateway.cluster.names import Kept
from gateway.config.models import Config
from gateway.core.explain import explain
from gateway.core.fleet.device import Setback
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.outside import Census
from gateway.core.fleet.route import Route
from gateway.core.fleet.server import ServerReport
from gateway.core.messages import (
    Abandon,
    Ask,
    Command,
    Dropped,
    Failed,
    FloorLost,
    Grant,
    Limitation,
    Outcome,
    Pause,
    Probe,
    Refuse,
    SaveProfile,
    ShareCache,
    Start,
    Wait,
    Warn,
)
from gateway.core.policy import tiers
from gateway.core.scheduler import Scheduler
from gateway.domain import Api, Demand, Priority, Purpose, Wants
from gateway.runtime import synthetic
from gateway.runtime.census import CensusTaker
from gateway.runtime.discovery import Discovery
from gateway.runtime.hosts import Hosts
from gateway.runtime.lease import HeldLease
from gateway.runtime.profiles import Store
from gateway.runtime.rooms import Rooms
from gateway.runtime.tasks import Tasks

log = logging.getLogger("pacelane")

FIRST_ROUND = 5  # seconds after which the gateway is ready, whatever servers have not answered
SAVE_EVERY = 5  # seconds
PULSE = 0.1  # seconds between wakes while streams run; one that is as late again shows that this process has stalled


class Driver:
    """Use it with `async with`."""

    def __init__(self, config: Config, ledger: Ledger, store: Store) -> None:
        self.scheduler = Scheduler(config, store.get)
        self.fleet = self.scheduler.fleet
        self.ledger = ledger
        self.store = store
        self._rooms = Rooms(store.folder)
        self.ready = asyncio.Event()  # the first round of health checks has ended
        self._tasks = Tasks()
        self.discovery = Discovery(self._tasks, self._server_reported, self._reconfigure)
        self.census = CensusTaker(self._tasks, self.discovery, ledger, self._census_taken)
        self.hosts = Hosts(self._reconfigure, self._energy_used, self._gpu_set_back)
        self._config = config
        self._waiting: dict[Demand, asyncio.Future[Start | Refuse]] = {}
        self._held: dict[Grant, HeldLease] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    async def __aenter__(self) -> Self:
        self.configure(self._config)
        self.spawn(self.ledger.run(self))
        self.spawn(self._keep_house())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.save()
        await self._tasks.close()
        if self._timer:
            self._timer.cancel()
        await self.hosts.close()
        await self.discovery.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.spawn(work)

    # Commands and the clock

    def _carry_out(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case ShareCache(change):
                    self.ledger.cache_changed(change)
                case Start(grant):
                    self._hold(grant)
                    self._answer(grant.demand, command)
                case Refuse(demand):
                    self._answer(demand, command)
                case Probe(grants):
                    self.spawn(synthetic.probe([self._hold(grant) for grant in grants]))
                case Pause(grant):
                    self._held[grant].ask_to_pause(command)
                case FloorLost(grant):
                    self._held[grant].floor_lost = True
                case Ask(lane, api):
                    self.spawn(self._ask_silent_lane(lane, api))
                case Abandon(grant):
                    self._held[grant].abandon()
                case SaveProfile(lane):
                    self._snapshot(lane)
                case Warn(message):
                    log.warning("%s", message)
        self.ledger.wants_changed()
        self._set_timer()

    def _hold(self, grant: Grant) -> HeldLease:
        self.ledger.claim(grant.lease, _scopes(grant))
        self._held[grant] = held = HeldLease(self, grant, self.discovery.watcher_of(grant.lane))
        return held

    async def _ask_silent_lane(self, lane: Lane, api: Api) -> None:
        if await synthetic.ask_until_answered(lane, self.discovery.watcher_of(lane), api):
            self._carry_out(self.scheduler.answered(lane, self._now()))

    def _answer(self, demand: Demand, command: Start | Refuse) -> None:
        self._waiting[demand].set_result(command)

    def _set_timer(self) -> None:
        when = self.scheduler.next_wake
        if self.scheduler.book.own:
            when = min(when, time.monotonic() + PULSE)
        if when < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(when, self._wake), when

    def _wake(self) -> None:
        now = self._now()
        self._timer_at = math.inf
        self._carry_out(self.scheduler.time_passed(now))

    def _now(self) -> float:
        """The time of a fact. After a stall, sockets are read before timers ring, so each fact must look for one."""
        now = time.monotonic()
        if now > self._timer_at + PULSE:
            self.scheduler.stalled(now)
        return now

    # Requests

    def lease(self, demand: Demand, on_wait: Callable[[Wait], None] = lambda wait: None) -> "_Leasing":
        """`async with` it. Entering waits for a lane, or raises a Refusal; either way `on_wait` is told why."""
        return _Leasing(self, demand, on_wait)

    async def acquire(self, demand: Demand, on_wait: Callable[[Wait], None]) -> HeldLease:
        """What entering `lease` does. The caller must release the result."""
        while True:
            answer = await self._ask(demand, on_wait)
            on_wait(answer.wait)
            if isinstance(answer, Refuse):
                raise answer.refusal
            if await (held := self._held[answer.grant]).confirm():
                return held
            demand = demand.again()  # another replica was first, or outside work

    async def _ask(self, demand: Demand, on_wait: Callable[[Wait], None]) -> Start | Refuse:
        answer: asyncio.Future[Start | Refuse] = self._loop.create_future()
        self._waiting[demand] = answer
        try:
            self._carry_out(self.scheduler.arrived(demand, self._now()))
            # Shielded, so that an answer can always be set, and is never lost to a cancellation.
            return answer.result() if answer.done() else await asyncio.shield(answer)
        except asyncio.CancelledError:
            if not answer.done():
                on_wait(self.scheduler.queue.waiters[demand].account())
                self._carry_out(self.scheduler.left(demand, self._now()))
            elif isinstance(start := answer.result(), Start):
                self.ended(start.grant, Dropped(sent=False))
            raise
        finally:
            del self._waiting[demand]

    def progressed(self, grant: Grant, events: int, count: int | None) -> None:
        if not (grant.progress.events or grant.lane.is_loaded_with(grant.lease.context)):
            self.discovery.watcher_of(grant.lane).check_soon()
        if (commands := self.scheduler.progressed(grant, events, count, self._now())) is not None:
            self.ledger.progressed()
            self._carry_out(commands)

    def counted(self, grant: Grant, prompt_tokens: int) -> None:
        self.scheduler.counted(grant, prompt_tokens)

    def sent(self, grant: Grant) -> None:
        self.scheduler.sent(grant, self._now())

    async def confirm(self, grant: Grant) -> bool:
        if not await self.ledger.confirm(grant.lease):
            return False
        if (is_clear := await self.census.confirm(grant.lane, grant.lease)) is not None:
            self.sent(grant)
        return is_clear is not False

    def limited(self, grant: Grant, limitation: Limitation, why: str) -> None:
        self.ledger.progressed()
        self._carry_out(self.scheduler.limited(grant, limitation, why, self._now()))

    def sliced(self, grant: Grant, done: int, total: int, read: int, seconds: float) -> None:
        self.ledger.progressed()
        self._carry_out(self.scheduler.sliced(grant, done, total, read, seconds, self._now()))

    def disturbed(self, lane: Lane) -> None:
        self._carry_out(self.scheduler.disturbed(lane, self._now()))

    def ended(self, grant: Grant, outcome: Outcome) -> None:
        if isinstance(outcome, Failed) and grant.demand.purpose is not Purpose.CANARY:
            self.discovery.watcher_of(grant.lane).note_failure(outcome.kind, outcome.summary)
        if not grant.lane.is_loaded_with(grant.lease.context):
            self.discovery.watcher_of(grant.lane).check_soon()
        del self._held[grant]
        self.ledger.release(grant.lease)
        self._carry_out(self.scheduler.ended(grant, outcome, self._now()))

    def shed(self, below: Priority, key: str) -> str | None:
        """Refuses the least important waiter, if it is less so than a newcomer on these terms. Returns its id."""
        request, commands = self.scheduler.crowded(below, key, self._now())
        self._carry_out(commands)
        return request

    def stop_waiting_work(self) -> None:
        """From now on, work of low priority that has not begun is sent back instead of waiting."""
        self._carry_out(self.scheduler.stopping(self._now()))

    def refuse_if_hopeless(self, demand: Demand) -> None:
        """Raises the Refusal that the request would get at once."""
        route, now = self.fleet.route(demand.route), self._now()
        if route and (refusal := tiers.hopeless(route, demand, now)):
            self._carry_out(self.scheduler.turned_away(demand, now))
            raise refusal

    def any_able(self, demand: Demand) -> Lane:
        """A lane for work that needs no lease. Raises a Refusal if there is none."""
        return tiers.any_able(self.fleet.route(demand.route), demand, self._now())

    def explain(self, route: Route, demand: Demand) -> dict[str, Any]:
        return explain(self.scheduler.queue, route, demand, self._now())

    # The fleet

    def configure(self, config: Config) -> None:
        self._config = config
        self.discovery.configure(config)
        self.hosts.configure(config)
        self._reconfigure()

    async def drain(self, name: str, drained: bool) -> None:
        for names, drain in self.fleet.names_to_drain(name, drained):
            self.ledger.drain(names, drain)
        self.hear_replicas()

    def _reconfigure(self) -> None:
        config, servers = self.hosts.with_links(self._config), self.discovery.reports()
        self._carry_out(self.scheduler.configured(config, servers, self.hosts.gpu_faults(), self._now()))
        self._rooms.recall(self.fleet.lanes.values())
        self.discovery.keep_only(self.fleet.servers)

    def _server_reported(self, report: ServerReport) -> None:
        self._carry_out(self.scheduler.server_reported(report, self._now()))

    def _census_taken(self, lane: Lane, census: Census | None) -> None:
        self._carry_out(self.scheduler.census_taken(lane, census, self._now()))

    def _gpu_set_back(self, setback: Setback) -> None:
        self._carry_out(self.scheduler.gpu_set_back(setback, self._now()))

    def _energy_used(self, host: str, joules: dict[int, float]) -> None:
        # Other replicas' tokens are not counted here, so the energy cannot be shared out.
        self.scheduler.energy_used(host, {} if self.ledger.shared else joules)

    # What the ledger asks of its replica

    def hear_replicas(self) -> None:
        self._carry_out(self.scheduler.replicas_reported(self.ledger.news(), self._now()))

    def wants(self) -> Wants:
        return self.scheduler.wants

    def capacities(self) -> Capacities:
        batches = ((lane, *lane.mates) for lane in self.fleet.by_id.values())
        return {tuple(sorted(each.id for each in batch)): min(each.most_streams for each in batch) for batch in batches}

    # Housekeeping

    async def save(self) -> bool:
        for lane in self.fleet.by_id.values():
            self._snapshot(lane)
        self._rooms.recall(self.fleet.lanes.values())  # for servers that have listed their models since
        await self._rooms.save(self.fleet.lanes.values())
        return not self.store.unwritten or await asyncio.to_thread(self.store.write)

    def _snapshot(self, lane: Lane) -> None:
        if self.store.is_behind(lane):
            profile_id = lane.spec.profile_id
            pods = sum(each.spec.profile_id == profile_id for each in self.fleet.lanes.values()) if lane.spec.pod else 1
            snapshot = self.store.put(lane, self.hosts.inventory(lane.placement.host), max(pods, 1))
            self.ledger.keep(Kept.PROFILES, profile_id, snapshot)

    async def _keep_house(self) -> None:
        await self._first_round()
        while True:
            await self._borrow_profiles()
            await asyncio.sleep(SAVE_EVERY)
            self.discovery.keep_only(self.fleet.servers)
            await self.save()

    async def _first_round(self) -> None:
        try:
            async with asyncio.timeout(FIRST_ROUND):
                for looked_up in list(self.discovery.names.tried.values()):
                    await looked_up.wait()
                for event in (*self.discovery.checked(), *self.hosts.polled()):
                    await event.wait()
        except TimeoutError:
            pass  # their lanes stay `loading`
        self._reconfigure()
        self.ready.set()

    async def _borrow_profiles(self) -> None:
        """A lane that this replica has not measured starts from what another has, and a pod from its siblings."""
        for lane in [lane for lane in self.fleet.lanes.values() if not lane.profile.count]:
            profile_id = lane.spec.profile_id
            if lane.spec.pod and (siblings := self.store.get(profile_id, lane.identity)).count:
                self.scheduler.profile_found(lane, siblings)
            elif (data := await self.ledger.fetch(Kept.PROFILES, profile_id)) and (profile := self.store.read(data)):
                self.scheduler.profile_found(lane, profile)


class _Leasing:
    def __init__(self, driver: Driver, demand: Demand, on_wait: Callable[[Wait], None]) -> None:
        self._driver, self._demand, self._on_wait = driver, demand, on_wait

    async def __aenter__(self) -> HeldLease:
        self._held = await self._driver.acquire(self._demand, self._on_wait)
        return self._held

    async def __aexit__(self, *_: object) -> None:
        self._held.release()


def _scopes(grant: Grant) -> tuple[str, ...]:
    """What an admission depended on, for replicas to agree about."""
    lane, demand = grant.lane, grant.demand
    scopes = [f"host {lane.placement.host}"]
    if lane.settings.exclusive:
        scopes.append(f"exclusive {lane.settings.exclusive}")
    if demand.max_streams:
        scopes.append(f"key {demand.key}")
    return tuple(scopes)
