"""Builds lanes and routes from the config and from what the servers list, and keeps them current."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, NamedTuple

from gateway.config import models
from gateway.core import server as core
from gateway.core.lane import Route
from gateway.domain import Facts, State
from gateway.engines.watcher import Address, Server
from gateway.hardware.placement import place
from gateway.runtime.hosts import Hosts
from gateway.runtime.lane import LiveLane, digest
from gateway.runtime.ledger.local import Ledger
from gateway.runtime.profiles import Store

FIRST_ROUND = 5  # seconds after which the gateway is ready, whatever servers have not answered
DEFAULT_ROUTE = models.Route()

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Found(NamedTuple):
    name: str
    entry: str  # its key under `lanes`, which several lanes share if the server has several models
    facts: Facts | None


class Fleet:
    def __init__(self, config: models.Config, ledger: Ledger, store: Store, spawn: Spawn) -> None:
        self.config = config
        self.lanes: dict[str, LiveLane] = {}  # by name
        self.by_id: dict[str, LiveLane] = {}  # these, and removed lanes that still have leases
        self.routes: dict[str, Route] = {}  # changed in place, since the queue reads it
        self.names: dict[str, str] = {}  # what a client may ask for -> its route
        self.hosts = Hosts(self.rebuild, self._share_energy)
        self.on_change: Callable[[Iterable[LiveLane]], None] = lambda lanes: None
        self._ledger = ledger
        self._store = store
        self._spawn = spawn
        self._servers: dict[Address, Server] = {}
        self._watchers: dict[Server, asyncio.Task[None]] = {}
        self._entries: dict[str, Server] = {}
        self._served: dict[Server, list[LiveLane]] = {}
        self._listed: dict[Server, list[str]] = {}  # the models that the lanes were built from
        self._rebuilding: asyncio.TimerHandle | None = None

    def configure(self, config: models.Config) -> None:
        self.config = config
        self._entries = {name: self._server(Address.of(lane, config)) for name, lane in config.lanes.items()}
        self.hosts.configure(config)
        self.rebuild()

    async def first_round(self) -> None:
        events = [*(server.probed for server in self._servers.values()), *self.hosts.polled()]
        waits = [asyncio.ensure_future(event.wait()) for event in events]
        try:
            await asyncio.wait(waits, timeout=FIRST_ROUND)
        finally:
            for wait in waits:
                wait.cancel()
        self.rebuild()

    async def close(self) -> None:
        if self._rebuilding:
            self._rebuilding.cancel()
        await self.hosts.close()
        for server in self._servers.values():
            await server.connection.close()

    @property
    def rebuilding(self) -> bool:
        return self._rebuilding is not None

    def named(self, name: str) -> list[LiveLane]:
        """A lane, or all the lanes of a server with several models."""
        if name in self.lanes:
            return [self.lanes[name]]
        return [lane for lane in self.lanes.values() if lane.entry == name]

    async def drain(self, lanes: list[LiveLane], drained: bool) -> None:
        """Draining all of a server's lanes covers the models that it lists later, too."""
        rest = [lane for lane in self.named(lanes[0].entry) if lane not in lanes]
        names = {name for lane in lanes for name in lane.spellings}
        if rest and drained:
            names.discard(lanes[0].entry)
        elif rest and lanes[0].entry in self._ledger.drained:
            await self._ledger.drain({lane.name for lane in rest}, True)
        await self._ledger.drain(names, drained)

    def undiscovered(self) -> list[LiveLane]:
        """Lanes whose server may yet list models that become routes."""
        return [] if self.config.routes else [lane for lane in self.lanes.values() if not lane.model]

    def refresh(self, *lanes: LiveLane) -> None:
        now = time.monotonic()
        for lane in lanes:
            share, was_down = self._ledger.share(lane.most_streams), lane.state is State.DOWN
            lane.take_state(
                now, not self._ledger.drained.isdisjoint(lane.spellings), self.hosts.fault(lane.placement), share
            )
            if lane.state is State.DOWN and not was_down:
                lane.down_at = now
        self.on_change(lanes)

    def refresh_all(self) -> None:
        self.refresh(*self.lanes.values())

    def snapshot(self, lane: LiveLane) -> None:
        """Hands the lane's profile to the store."""
        if self._store.is_behind(lane):
            host = self.config.hosts.get(lane.placement.host, models.Host())
            self._store.put(lane, host.inventory | self.hosts.cards().get(lane.placement.host, {}))

    def tidy(self) -> None:
        """Forgets the removed lanes whose last stream has ended."""
        if len(self.by_id) > len(self.lanes) and any(not (n.routes or n.leases) for n in self.by_id.values()):
            self.rebuild()

    def rebuild(self) -> None:
        if self._rebuilding:
            self._rebuilding.cancel()
            self._rebuilding = None
        previous, self.by_id, self.lanes, config = self.by_id, {}, {}, self.hosts.with_links(self.config)
        members: defaultdict[str, list[LiveLane]] = defaultdict(list)  # a name under a route's `lanes` -> lanes
        for found in self._find_lanes():
            lane = self._adopt(found, previous, config)
            self.lanes[lane.name] = self.by_id[lane.id] = lane
            for name in lane.spellings:
                members[name].append(lane)
        for lane in previous.values():
            if lane.leases:  # it still loads its neighbours
                self.by_id.setdefault(lane.id, lane)
            elif lane.id not in self.by_id:
                self.snapshot(lane)
                self._ledger.forget(lane.id)
        self._served = defaultdict(list)
        for lane in self.by_id.values():
            self._served[lane.server].append(lane)
        self._listed = {server: [facts.model for facts in server.models] for server in self._served}
        self._drop_unused_servers()
        _link(list(self.by_id.values()))
        self._build_routes(members)
        self.refresh_all()

    def _server(self, address: Address) -> Server:
        if address not in self._servers:
            server = Server(address, self._server_changed)
            # A new key or timeout for the same process must not make its lanes vanish until the next probe.
            if twin := next((old for key, old in self._servers.items() if key[:2] == address[:2]), None):
                server.inherit(twin)
            self._servers[address], self._watchers[server] = server, self._spawn(server.watch())
        return self._servers[address]

    def _drop_unused_servers(self) -> None:
        for address, server in list(self._servers.items()):
            if server not in self._served:
                del self._servers[address]
                self._watchers.pop(server).cancel()
                self._spawn(server.close_when_idle())

    def _server_changed(self, server: Server) -> None:
        lanes = [lane for lane in self._served.get(server, ()) if lane.routes]
        if self._listed.get(server) != [facts.model for facts in server.models] or not all(n.facts for n in lanes):
            if not self._rebuilding:  # a large fleet reports all at once, and one rebuild will do
                self._rebuilding = asyncio.get_running_loop().call_later(len(self._servers) / 2000, self.rebuild)
            return
        for lane in lanes:
            lane.facts = _find(server, lane.model)
            self._update(lane)
        for route in {name for lane in lanes for name in lane.routes}:
            self.routes[route].measure()
        self.refresh(*lanes)

    def _find_lanes(self) -> Iterator[Found]:
        for entry, settings in self.config.lanes.items():
            server = self._entries[entry]
            if settings.model:
                known = server.models or server.state is State.UP
                yield Found(entry, entry, _find(server, settings.model) if known else None)
            elif len(server.models) > 1:
                named = ((f"{entry}/{facts.model}", facts) for facts in server.models)
                yield from (Found(name, entry, facts) for name, facts in named if name not in self.config.lanes)
            else:
                yield Found(entry, entry, next(iter(server.models), None))

    def _adopt(self, found: Found, previous: dict[str, LiveLane], config: models.Config) -> LiveLane:
        """A lane is its server and model, so streams, counts and profile follow it through a change of name."""
        settings, server = self.config.lanes[found.entry], self._entries[found.entry]
        lane_id = digest(settings.url, found.facts.model if found.facts else settings.model)
        if lane_id in self.by_id:
            lane_id = digest(lane_id, found.name)
        timeouts, placement = config.timeouts_of(settings), place(settings, config)
        lane = previous.get(lane_id) or LiveLane(
            lane_id, found.name, leases=self._ledger.leases[lane_id], holds=self._ledger.holds[lane_id],
            server=server, settings=settings, timeouts=timeouts, placement=placement,
        )  # fmt: skip
        lane.name, lane.entry, lane.facts, lane.server = *found, server
        lane.settings, lane.timeouts, lane.placement = settings, timeouts, placement
        self._update(lane)
        return lane

    def _update(self, lane: LiveLane) -> None:
        if (identity := lane.identity) and identity != lane.profile.identity:
            lane.profile, lane.overflowed, lane.next_pair = self._store.get(lane.id, identity), False, 0
        lane.take_facts()

    def _build_routes(self, members: dict[str, list[LiveLane]]) -> None:
        def lanes_of(names: list[str]) -> tuple[LiveLane, ...]:
            # While a server has listed nothing, its one nameless lane stands in for each LANE/MODEL.
            waiting = [n for n in self.lanes.values() if not n.model] if any(m not in members for m in names) else []
            found = (members.get(name) or [n for n in waiting if name.startswith(f"{n.name}/")] for name in names)
            return tuple(dict.fromkeys(lane for lanes in found for lane in lanes))

        configured = self.config.routes
        routes = [Route(name, r, lanes_of(r.lanes), lanes_of(r.fallback)) for name, r in configured.items()]
        routes = routes or list(_routes_by_model(self.lanes.values()))
        self.names = {alias: route.name for route in routes for alias in route.settings.aliases}
        self.names |= {route.name: route.name for route in routes}
        routes += [Route(lane.own_route, DEFAULT_ROUTE, (lane,)) for lane in self.lanes.values()]
        self.routes.clear()
        self.routes.update((route.name, route) for route in routes)
        listed: defaultdict[str, list[str]] = defaultdict(list)
        for route in routes:
            for lane in route.all_lanes:
                listed[lane.id].append(route.name)
        for lane in self.by_id.values():
            lane.routes = tuple(listed[lane.id])

    def _share_energy(self, host: str, joules: dict[int, float]) -> None:
        """Gives each GPU's energy to the lanes on it, by the tokens that they wrote meanwhile."""
        wrote: dict[LiveLane, float] = {}
        for lane in self.lanes.values():
            if lane.placement.host == host and lane.placement.gpus:
                written = lane.gauge.written
                if joules and lane.metered is not None and (tokens := written - lane.metered) > 0:
                    wrote[lane] = tokens
                lane.metered = written
        for lane, tokens in wrote.items():
            gpus = lane.placement.gpus or frozenset()
            totals = {gpu: sum(n for each, n in wrote.items() if gpu in (each.placement.gpus or ())) for gpu in gpus}
            if gpus <= joules.keys() and not self._ledger.shared:
                lane.profile.add_energy(sum(joules[gpu] * tokens / totals[gpu] for gpu in gpus), tokens)


def _find(server: Server, name: str) -> Facts | None:
    report = core.ServerReport(0, server.state, engine=server.engine.traits, models=tuple(server.models))
    return core.Server(report).find(name)


def _routes_by_model(lanes: Iterable[LiveLane]) -> Iterator[Route]:
    """With no `routes`, the lanes of one model are one route, under every spelling that the servers use."""
    groups: defaultdict[str, list[LiveLane]] = defaultdict(list)
    for lane in lanes:
        if lane.model:
            groups[lane.model_name].append(lane)
    for group in groups.values():
        names = [name for lane in group for name in (lane.settings.model or lane.model, lane.model)]
        aliases = dict.fromkeys([*names, *(name.removesuffix(":latest") for name in names)])
        yield Route(names[0], DEFAULT_ROUTE.model_copy(update={"aliases": list(aliases)[1:]}), tuple(group))


def _link(lanes: list[LiveLane]) -> None:
    hosts: defaultdict[str, list[LiveLane]] = defaultdict(list)
    groups: defaultdict[str | None, list[LiveLane]] = defaultdict(list)
    for lane in lanes:
        hosts[lane.placement.host].append(lane)
        if lane.settings.exclusive:
            groups[lane.settings.exclusive].append(lane)
    for lane in lanes:
        near = [n for n in hosts[lane.placement.host] if n is not lane and lane.placement.shares_with(n.placement)]
        lane.neighbours, lane.gauge.neighbours = tuple(near), tuple(other.gauge for other in near)
        lane.partners = tuple(other for other in groups[lane.settings.exclusive] if other is not lane)
