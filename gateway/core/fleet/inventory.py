"""The servers, lanes and routes, built from the config and from what the servers list."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from gateway.config import models
from gateway.core.fleet.device import GpuFaults, hosts_of
from gateway.core.fleet.lane import Allowances, Condition, Health, Lane, Silence, Spec, digest, limits_of
from gateway.core.fleet.route import DEFAULT_SETTINGS, Route
from gateway.core.fleet.server import Server, ServerReport, server_name
from gateway.core.model.speed.profile import Profile
from gateway.domain import OWN_ROUTE, Facts, OwnRoute, RouteId, State, same_model
from gateway.hardware.placement import place

NO_SLOTS_HERE = "Redis cannot be reached, and this replica has none of the lane's slots until it can"

SavedProfiles = Callable[[str, str], Profile]  # (profile id, identity) -> what was saved for it, or a new profile


class _Place(NamedTuple):
    """A server, under one of the entries that name it."""

    entry: str  # the key under `lanes`
    settings: models.Lane
    server: Server


class Fleet:
    def __init__(self, config: models.Config, saved_profile: SavedProfiles) -> None:
        self.config = config
        self.servers: dict[int, Server] = {}
        self.lanes: dict[str, Lane] = {}  # by name
        self.by_id: dict[str, Lane] = {}  # these, and removed lanes that still have leases
        self.routes: dict[str, Route] = {}
        self.names: dict[str, str] = {}  # what a client may ask for -> its route
        self.drained: frozenset[str] = frozenset()  # lane names
        self.sharers: int | None = None  # see `Replicas`
        self.allowances: Allowances | None = None
        self.departures = 0  # lanes that have left, in all
        self._saved_profile = saved_profile
        self._places: dict[str, _Place] = {}  # by `server_name`
        self._gpu_faults: GpuFaults = {}
        self._own_routes: dict[str, Route] = {}  # by lane id
        self._served: dict[Server, list[Lane]] = {}

    def route(self, name: RouteId) -> Route | None:
        return self._own_routes.get(name.lane_id) if isinstance(name, OwnRoute) else self.routes.get(name)

    def named(self, name: str) -> list[Lane]:
        """A lane, or all the lanes of a server with several models."""
        if name in self.lanes:
            return [self.lanes[name]]
        return [lane for lane in self.lanes.values() if name in lane.spellings]

    def finishing(self, name: str) -> list[Lane]:
        """The lanes of that name which have been removed, and are kept until their streams end."""
        return [lane for lane in self.by_id.values() if lane.removed and name in lane.spellings]

    def names_to_drain(self, asked: str, drained: bool) -> Iterator[tuple[set[str], bool]]:
        """Names, and whether to drain or resume them. Draining all of a server's lanes covers those it lists later."""
        lanes = self.named(asked)
        names = {name for lane in lanes for name in lane.spellings}
        others = {name: [lane for lane in self.named(name) if lane not in lanes] for name in names}
        entry, pod = lanes[0].spec.entry, lanes[0].spec.pod
        by_address = {name for name in names | self.drained if self._names_a_pod_of(entry, name)}
        if drained:
            # A drain of one pod must not hold later pods, nor a drain of all leave its mark on an address.
            meant = by_address & names if pod and asked in by_address else names - by_address
            marks = set() if pod and asked in by_address else {lane.drain_mark for lane in lanes}
            yield {name for name in meant if not others[name]} | marks, True
            return
        marks = {lane.drain_mark for lane in lanes}
        other_pods = (lane for lane in self.lanes.values() if lane not in lanes and lane.drain_mark in marks)
        rest = {lane.name for name in names & self.drained for lane in others[name]}
        if rest := rest | {lane.name for lane in other_pods if lane.drain_mark in self.drained}:
            yield rest, True
        yield marks | (names | by_address if asked == entry else names), False  # even pods that have gone

    def _names_a_pod_of(self, entry: str, name: str) -> bool:
        return name.startswith(f"{entry}@") and name.partition("/")[0] not in self.config.lanes

    def undiscovered(self) -> list[Lane]:
        """Lanes whose server may yet list models that become routes."""
        return [lane for lane in self.lanes.values() if not (lane.model or lane.routes)] if self._offers_models else []

    @property
    def _offers_models(self) -> bool:
        """Under their own names."""
        return self.config.other_models is not None or not self.config.routes

    @property
    def has_finished_lanes(self) -> bool:
        """Whether the last stream of a removed lane has ended."""
        return len(self.by_id) > len(self.lanes) and any(n.removed and not n.in_use for n in self.by_id.values())

    def configure(self, config: models.Config, servers: Mapping[str, ServerReport], gpu_faults: GpuFaults) -> None:
        """`servers` are by `server_name`. It takes effect at the next `rebuild`."""
        self.config, self._gpu_faults = config, gpu_faults
        self._places = {}
        for name, report in servers.items():
            entry = name.removesuffix(server_name("", report.pod))
            settings = config.lanes[entry]
            if report.pod and not settings.host:  # a pod has its hardware to itself
                settings = settings.model_copy(update={"host": report.pod})
            self._places[name] = _Place(entry, settings, self.servers.setdefault(report.id, Server(report)))

    def take_report(self, report: ServerReport) -> list[Lane] | None:
        """Returns the lanes that it has changed, or None if the fleet must be rebuilt for it."""
        if (server := self.servers.get(report.id)) is None:
            return []
        listed, restarted = server.listing, server.report.starts != report.starts
        server.report = report
        lanes = [lane for lane in self._served.get(server, ()) if not lane.removed]
        if report.models:
            server.residency.take_report(report.models, {lane.model for lane in lanes if lane.leases})
        for lane in lanes if restarted else ():
            lane.cache.clear()
            lane.silence = Silence()
        if listed != server.listing or not all(lane.facts for lane in lanes):
            return None
        for lane in lanes:
            self.update(lane, server.find(lane.settings.model or lane.model))
        for name in {name for lane in lanes for name in lane.routes}:
            self.routes[name].measure()
        return self._served.get(server, [])  # a paused answer must not go back to a removed lane that has died

    def update(self, lane: Lane, facts: Facts | None) -> None:
        lane.facts = facts
        if (identity := lane.identity) and identity != lane.profile.identity:
            self.give_profile(lane, self._saved_profile(lane.spec.profile_id, identity))
            lane.overflowed = False
        lane.limits = limits_of(lane)
        if not lane.loaded:
            lane.cache.clear()
        lane.cache.engine, lane.cache.pool = lane.server.engine, lane.limits.context_pool
        lane.profile.curve.expects_losses = lane.limits.sparsity is not None
        declared = lane.settings.speed
        lane.profile.curve.declared = 1 / declared.decode if declared.decode else None
        lane.profile.declared_prefill = declared.prefill

    def give_profile(self, lane: Lane, profile: Profile) -> None:
        """Pods can be on unlike cards, so another's profile is checked before a floor rests on it."""
        lane.profile = profile
        profile.suspect = bool(lane.spec.pod and profile.count)

    def refresh(self, lane: Lane, now: float) -> None:
        """Works out the lane's condition from all that bears on it."""
        state, detail = self._health_of(lane, now)
        unchanged = state is lane.health.state and lane.health.since
        lane.health = Health(state, detail, lane.health.since if unchanged else now)
        if not self.drained or self.drained.isdisjoint({*lane.spellings, lane.drain_mark}):
            lane.drained_since = None
        elif lane.drained_since is None:
            lane.drained_since = now
        state, detail, since = _with_drain(lane, now)
        share = max(lane.most_streams // self.sharers, 1) if self.sharers and not self.allowances else None
        allowance = self.allowances.slots.get(lane.id, 0) if self.allowances else None
        lane.condition = Condition(state, detail, since, 1 if lane.breaker.on_trial else share, allowance)

    def _health_of(self, lane: Lane, now: float) -> tuple[State, str]:
        if lane.gpu_fault:
            return State.DOWN, lane.gpu_fault
        if lane.server.state is not State.UP:
            return lane.server.state, lane.server.report.detail
        if lane.facts is None:
            return State.DOWN, f"the server does not list {lane.settings.model or 'any model'}"
        if self.sharers == 0:
            return State.DOWN, "Redis cannot be reached, and --redis-outage is refuse"
        if lane.silence.hung:
            return State.DOWN, "has hung: it does not answer a request for one token"
        if self.allowances and self.allowances.lasting and self.allowances.slots.get(lane.id) == 0:
            return State.DOWN, NO_SLOTS_HERE
        if lane.breaker.resting(now):
            return State.RESTING, lane.breaker.detail
        return State.UP, ""

    def rebuild(self, now: float) -> list[Lane]:
        """Returns the lanes that have left."""
        previous, self.by_id, self.lanes = self.by_id, {}, {}
        for name, where, facts in self._find_lanes():
            lane = self._adopt(name, where, facts, previous)
            self.lanes[name] = self.by_id[lane.id] = lane
        for lane in previous.values():
            lane.removed = lane.id not in self.by_id
            if lane.removed and lane.in_use:  # it still loads its neighbours, and its answers must end
                self.by_id[lane.id] = lane
        self._served = defaultdict(list)
        for lane in self.by_id.values():
            self._served[lane.server].append(lane)
        self.servers = {server.id: server for server in self._served}
        self._link_lanes()
        self._build_routes()
        for lane in self.by_id.values():
            self.refresh(lane, now)
        left = [lane for lane in previous.values() if lane.id not in self.by_id]
        self.departures += len(left)
        return left

    def _find_lanes(self) -> Iterator[tuple[str, _Place, Facts | None]]:
        """(name, where it is, facts)"""
        for name, where in self._places.items():
            listed = where.server.report.models
            if where.settings.model:
                yield name, where, where.server.find(where.settings.model)
            elif len(listed) > 1:
                named = ((f"{name}/{facts.model}", facts) for facts in listed)
                yield from ((each, where, facts) for each, facts in named if each not in self.config.lanes)
            else:
                yield name, where, next(iter(listed), None)

    def _adopt(self, name: str, where: _Place, facts: Facts | None, previous: dict[str, Lane]) -> Lane:
        """A lane is its server and model, so streams, counts and profile follow it through a change of name."""
        entry, settings, server = where
        pod, common_id = server.report.pod, digest(settings.url, facts.model if facts else settings.model)
        lane_id = digest(common_id, pod) if pod else common_id
        if lane_id in self.by_id:
            lane_id = digest(lane_id, name)
        timeouts, placement = self.config.timeouts_of(settings), place(settings, self.config)
        spec = Spec(name, entry, settings, timeouts, placement, common_id if pod else lane_id, pod)
        lane = previous.get(lane_id) or Lane(lane_id, spec, server)
        lane.spec, lane.server = spec, server
        self.update(lane, facts)
        return lane

    def _link_lanes(self) -> None:
        lanes = self.by_id.values()
        hosts = hosts_of((lane.placement for lane in lanes), self._gpu_faults)
        devices = {lane: hosts[lane.placement.host].devices_under(lane.placement) for lane in lanes}
        groups: defaultdict[str | None, list[Lane]] = defaultdict(list)
        batches: defaultdict[tuple[str, ...], list[Lane]] = defaultdict(list)
        for lane in lanes:
            batches[_batch_of(lane)].append(lane)
            for device in devices[lane]:
                device.lane_ids.append(lane.id)
            if lane.settings.exclusive:
                groups[lane.settings.exclusive].append(lane)
        for lane in lanes:
            near = dict.fromkeys(lane_id for device in devices[lane] for lane_id in device.lane_ids)
            lane.mates = tuple(other for other in self._served[lane.server] if _run_in_one_batch(lane, other))
            lane.counted_with = tuple(other for other in batches[_batch_of(lane)] if other is not lane)
            near |= dict.fromkeys(mate.id for mate in lane.mates)
            lane.neighbours = tuple(self.by_id[lane_id] for lane_id in near if lane_id != lane.id)
            lane.partners = tuple(other for other in groups[lane.settings.exclusive] if other is not lane)
            lane.siblings = tuple(other for other in self._served[lane.server] if other.model != lane.model)
            lane.around = tuple(dict.fromkeys((lane, *lane.neighbours, *lane.partners, *lane.siblings)))
            lane.gpu_fault = hosts[lane.placement.host].fault_under(lane.placement)

    def _build_routes(self) -> None:
        spelt: defaultdict[str, list[Lane]] = defaultdict(list)
        for lane in self.lanes.values():
            for name in lane.spellings:
                spelt[name].append(lane)
        nameless = [lane for lane in self.lanes.values() if not lane.model]

        def lanes_of(names: list[str]) -> tuple[Lane, ...]:
            # While a server has listed nothing, its one nameless lane stands in for each LANE/MODEL.
            found = (spelt.get(name) or [n for n in nameless if name.startswith(f"{n.spec.entry}/")] for name in names)
            return tuple(dict.fromkeys(lane for lanes in found for lane in lanes))

        routes = [Route(name, r, lanes_of(r.lanes), lanes_of(r.fallback)) for name, r in self.config.routes.items()]
        if self._offers_models:
            named = {lane.model_name for route in routes for lane in route.all_lanes}
            taken = {name for route in routes for name in (route.name, *route.settings.aliases)}
            others = (lane for lane in self.lanes.values() if lane.model_name not in named)
            routes += _routes_by_model(others, self.config.other_models or models.Terms(), taken)
        self.routes = {route.name: route for route in routes}
        self.names = {alias: route.name for route in routes for alias in route.settings.aliases}
        self.names |= {name: name for name in self.routes}
        self._own_routes = {lane.id: Route(OWN_ROUTE, DEFAULT_SETTINGS, (lane,)) for lane in self.lanes.values()}
        listed: defaultdict[Lane, list[str]] = defaultdict(list)
        for route in routes:
            for lane in route.all_lanes:
                listed[lane].append(route.name)
        for lane in self.by_id.values():
            lane.routes = tuple(listed[lane])
            lane.member_of = frozenset(name for name in lane.routes if lane in self.routes[name].members)
            lane.urgent = any(self.routes[name].is_urgent for name in lane.routes)
        _name_groups(self.routes)


def _with_drain(lane: Lane, now: float) -> tuple[State, str, float]:
    """Its state, why, and since when. Neither draining nor resuming restarts the clock of an outage."""
    health = lane.health
    if lane.drained_since is None and health.state is State.UP:
        return State.UP, "", lane.condition.since if lane.state is State.UP and lane.condition.since else now
    if lane.drained_since is None:
        return health
    if health.state is State.UP:
        return State.DRAINED, "", lane.drained_since
    detail = f"also {health.state}: {health.detail}" if health.detail else f"also {health.state}"
    return State.DRAINED, detail, min(health.since, lane.drained_since)


def _batch_of(lane: Lane) -> tuple[str, ...]:
    """Equal for lanes whose requests their engine counts together, however the config divides its slots."""
    if not lane.facts:
        return (lane.id,)
    return lane.settings.url, lane.spec.pod or "", lane.facts.runner or lane.facts.model


def _run_in_one_batch(one: Lane, other: Lane) -> bool:
    """Of two lanes on one server. Two that ask for the same name are the admin's way to divide its slots."""
    if not (one.facts and other.facts and one.facts.runner):
        return False
    return one.facts.runner == other.facts.runner and one.model_name != other.model_name


def _name_groups(routes: dict[str, Route]) -> None:
    """Routes that contend for hardware, directly or through others, get the name of the first of them."""
    for first in routes.values():
        found = [] if first.group else [first]
        while found:
            route = found.pop()
            route.group = first.name
            found += [routes[name] for name in route.rivals if not routes[name].group and routes[name] not in found]


def _routes_by_model(lanes: Iterable[Lane], terms: models.Terms, taken: Container[str]) -> Iterator[Route]:
    """The lanes of one model are one route, under every spelling that the servers use and no route has `taken`."""
    groups: defaultdict[str, dict[Lane, list[str]]] = defaultdict(dict)  # model -> lane -> its names for it
    for lane in lanes:
        if lane.model:
            groups[lane.model_name][lane] = [lane.settings.model or lane.model, lane.model]
        for alias in () if lane.settings.model else lane.aliases:  # another server may have a model of that name
            groups[same_model(alias)].setdefault(lane, [alias])
    for group in groups.values():
        names = [name for each in group.values() for name in each]
        spellings = dict.fromkeys([*names, *(name.removesuffix(":latest") for name in names)])
        if free := [name for name in spellings if name not in taken]:
            yield Route(free[0], DEFAULT_SETTINGS.model_copy(update=dict(terms) | {"aliases": free[1:]}), tuple(group))
