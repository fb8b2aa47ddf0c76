"""Replays the same traffic on today's fleet and on a changed one."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gateway.config.mistakes import suggest
from gateway.config.models import Config
from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.domain import Priority
from gateway.plan import search, wording
from gateway.plan.errors import CannotPlan
from gateway.plan.fleets import PaperFleet
from gateway.plan.replay import Replay
from gateway.plan.results import Figures, Plan, Search, Sought, Trial, figures_of, recorded_figures
from gateway.plan.traffic import MOST_REQUESTS, Arrival, Traffic, scaled
from gateway.relay.demand import floor_of, priority_of
from gateway.runtime.profiles import Saved

SELDOM = 0.05  # of the requests; so many may be left out for want of a speed, as they hardly move the answer

Tell = Callable[[str, float], None]  # what is being replayed, and the share of it that is done


@dataclass(frozen=True, slots=True)
class Change:
    config: Config | None = None
    config_name: str = ""
    add_lanes: Sequence[str] = ()
    remove_lanes: Sequence[str] = ()
    load: float = 1
    floor: float | None = None
    floor_route: str | None = None  # the one route that `floor` is for

    def describe(self) -> list[str]:
        words = [f"with {self.config_name}"] if self.config else []
        words += [f"{count} more like {name}" for name, count in Counter(self.add_lanes).items()]
        words += [f"without {name}" for name in self.remove_lanes]
        words += [f"{self.load:g} times the load"] if self.load != 1 else []
        if self.floor is not None:
            words.append(f"a floor of {self.floor:g}" + (f" on {self.floor_route}" if self.floor_route else ""))
        return words

    def to(self, sought: Sought, value: float) -> "Change":
        return replace(self, floor=value) if sought == "floor" else replace(self, load=value)


class Planner:
    def __init__(
        self, config: Config, profiles: Mapping[str, Saved], traffic: Traffic, tell: Tell = lambda what, share: None
    ) -> None:
        """`profiles` are by lane id."""
        self._profiles, self._tell = profiles, tell
        self._today = PaperFleet.of(config, profiles)
        today = Replay(self._today)
        self._unused = _unused_entries(traffic, today)
        self._traffic = self._with_known_speeds(_on_known_routes(traffic, today), today)

    def compare(self, change: Change) -> Plan:
        """Replays both fleets, the changed one first, so that a mistake in the change is reported at once."""
        changed = self._replay(change, "the changed fleet") if change.describe() else None
        return self._plan(change, changed, None)

    def search(self, change: Change, sought: Sought, target: float) -> Plan:
        """Finds the best value that passes. If none does, the changed fleet is shown at the lowest that was tried."""
        tried: dict[float, Figures] = {}

        def passes(value: float) -> bool:
            figures = tried[value] = self._replay(change.to(sought, value), f"{sought} {value:g}")
            if figures.good is None and len(tried) == 1:
                raise CannotPlan("No request has a floor or a start target, so none can be good. Add --floor N.")
            return figures.good is not None and figures.good >= target

        if sought == "floor":
            engines = Replay(self._fleet(change)).engines.values()
            best = search.highest_floor(passes, max((1 / each.speeds.step(1, 0) for each in engines), default=1))
        else:
            arrivals = self._traffic.arrivals
            least = max(search.LEAST_LOAD, search.LEAST_SESSIONS / len({arrival.session for arrival in arrivals}))
            best = search.highest_load(passes, least, min(search.MOST_LOAD, MOST_REQUESTS / len(arrivals)))
        trials = [Trial(value, tried[value].good) for value in sorted(tried)]
        shown = best or min(tried)
        result = Search(sought, target, best, best == max(tried), trials)
        return self._plan(change.to(sought, shown), tried[shown], result)

    def _plan(self, change: Change, changed: Figures | None, result: Search | None) -> Plan:
        traffic, today = self._traffic, self._replay(Change(), "today's fleet")
        notes, recorded = list(traffic.notes), recorded_figures(traffic)
        plan = Plan(traffic.source, traffic.seconds, change.describe(), today, changed, result, notes, recorded)
        if doubt := wording.doubt(plan):
            notes.insert(0, doubt)
        return plan

    def _with_known_speeds(self, traffic: Traffic, today: Replay) -> Traffic:
        """A lane or a route that hardly figures in the history must not stop a plan about others."""
        asked = Counter(name for arrival in traffic.arrivals for name in arrival.routes)
        unknown = {name: count for name, count in asked.items() if _why_no_speed(name, today, self._unused)}
        if sum(unknown.values()) <= SELDOM * len(traffic.arrivals):
            traffic = _without_routes(traffic, unknown, "has a lane of unknown speed")
        lanes = (lane for name in asked for lane in today.fleet.routes[today.fleet.names[name]].lanes)
        idle = dict.fromkeys(lane.name for lane in lanes if lane.spec.entry in self._unused)
        notes = [f"The lane `{name}` served nothing and has no known speed, so it is left out." for name in idle]
        return replace(traffic, notes=[*traffic.notes, *notes])

    def _fleet(self, change: Change) -> PaperFleet:
        fleet = PaperFleet.of(change.config, self._profiles) if change.config else self._today
        for name in change.add_lanes:
            fleet = fleet.with_lane_like(name)
            if name in fleet.servers and not fleet.servers[name].models:
                raise _no_speed(name)
        for name in change.remove_lanes:
            fleet = fleet.without_lane(name)
        return fleet

    def _replay(self, change: Change, what: str) -> Figures:
        traffic, replay = self._traffic, Replay(self._fleet(change))
        for name in dict.fromkeys(name for arrival in traffic.arrivals for name in arrival.routes):
            if mistake := _why_no_speed(name, replay, self._unused):
                raise mistake
        arrivals = scaled(traffic, change.load).arrivals
        if change.floor is not None:
            arrivals = _with_floor(arrivals, change.floor, change.floor_route, replay.fleet)
        replayed = replay.run(arrivals, traffic.began, partial(self._tell, what))
        return figures_of(replayed, list(replay.fleet.lanes), traffic)


def _on_known_routes(traffic: Traffic, today: Replay) -> Traffic:
    """A history may be older than the file, and hold routes that it no longer has."""
    fleet = today.fleet
    known = [name for name, route in fleet.names.items() if fleet.routes[route].settings.kind == "lanes"]
    strays = Counter(name for arrival in traffic.arrivals for name in arrival.routes if name not in known)
    traffic = _without_routes(traffic, strays, "is no route with lanes")
    if not traffic.arrivals:
        name = next(iter(strays))
        if not known and (unknown := [lane.name for lane in fleet.lanes.values() if lane not in today.engines]):
            raise _no_speed(unknown[0])
        raise CannotPlan(f"There is no route `{name}` with lanes of its own; {suggest(name, known)}")
    return traffic


def _without_routes(traffic: Traffic, requests: Mapping[str, int], why: str) -> Traffic:
    """`requests` has the number that each of the routes had."""
    notes = [f"Requests left out, as `{name}` {why}: {count:,}." for name, count in requests.items()]
    return replace(
        traffic,
        arrivals=[arrival for arrival in traffic.arrivals if requests.keys().isdisjoint(arrival.routes)],
        recording=[each for each in traffic.recording if each.route not in requests],
        notes=[*traffic.notes, *notes],
    )


def _unused_entries(traffic: Traffic, today: Replay) -> set[str]:
    """Of the keys under `lanes`, those with no known speed that the history shows to have served nothing."""
    if (used := traffic.lanes_used) is None:
        return set()
    unknown = {lane.spec.entry for lane in today.fleet.lanes.values() if lane not in today.engines}
    return {each for each in unknown - used if not any(name.startswith((f"{each}/", f"{each}@")) for name in used)}


def _why_no_speed(name: str, replay: Replay, unused: Container[str]) -> CannotPlan | None:
    """Why a route cannot be replayed. A fallback or an `unused` lane needs no speed: with none, it stays down."""
    route = replay.fleet.routes.get(replay.fleet.names.get(name, ""))
    if name not in replay.fleet.names and replay.fleet.config.routes:
        return CannotPlan(
            f"The changed fleet has no route `{name}`, which the traffic asks for. "
            "If it has a new name, list the old one under its `aliases`."
        )
    if route is None or not route.all_lanes:
        return CannotPlan(f"The traffic asks for the route `{name}`, which would have no lane with a known speed.")
    needed: Sequence[Lane] = route.lanes or route.fallback
    if any(lane in replay.engines for lane in route.all_lanes):
        needed = [lane for lane in needed if lane.spec.entry not in unused]
    return next((_no_speed(lane.name) for lane in needed if lane not in replay.engines), None)


def _no_speed(lane: str) -> CannotPlan:
    return CannotPlan(
        f"The lane `{lane}` has no saved profile and no declared speed. Check --state-dir, run `pacelane calibrate`, "
        "or give it `speed: {decode: N, prefill: N}`."
    )


def _with_floor(arrivals: Sequence[Arrival], floor: float, only: str | None, fleet: Fleet) -> list[Arrival]:
    """It goes to the requests of one route, or else to those that have a floor, or else to all but batch work."""

    def has_floor(arrival: Arrival) -> bool:
        terms, key = fleet.routes[fleet.names[arrival.route]].settings, fleet.config.keys.get(arrival.key)
        return bool(floor_of(terms, key) if arrival.floor is None else arrival.floor)

    def is_not_batch(arrival: Arrival) -> bool:
        terms, key = fleet.routes[fleet.names[arrival.route]].settings, fleet.config.keys.get(arrival.key)
        return (priority_of(terms, key) if arrival.priority is None else arrival.priority) is not Priority.LOW

    def is_on_the_route(arrival: Arrival) -> bool:
        return fleet.names[arrival.route] == fleet.names.get(only or "")

    for chosen in (is_on_the_route,) if only else (has_floor, is_not_batch):
        if any(map(chosen, arrivals)):
            return [replace(each, floor=floor) if chosen(each) else each for each in arrivals]
    routes = {arrival.route for arrival in arrivals}
    if only:
        raise CannotPlan(f"The traffic has no request for the route `{only}`; {suggest(only, routes)}")
    raise CannotPlan("All of the traffic is batch work. Say with --route which route is to have the floor.")
