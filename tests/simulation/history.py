"""What happened in a scenario, as its clients and engines saw it."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import inf

from tests.simulation.clients import Exchange
from tests.simulation.engines import Stay
from tests.simulation.scenario import Layout, Mishap, Scenario


@dataclass(frozen=True)
class Trouble:
    """A mishap, as it was played."""

    mishap: Mishap
    began: float
    ended: float


@dataclass(frozen=True)
class Spell:
    """A time in which nothing began or ended."""

    began: float
    ended: float
    running: list[Stay]
    waiting: list[Exchange]  # sent, not answered, and in no engine
    perhaps_waiting: list[Exchange]  # with those that a slice or a load may be for, since it need not show


@dataclass
class History:
    scenario: Scenario
    start: float = 0
    exchanges: list[Exchange] = field(default_factory=list)
    stays: list[Stay] = field(default_factory=list)
    layouts: list[tuple[float, Layout]] = field(default_factory=list)  # each from when it was written
    troubles: list[Trouble] = field(default_factory=list)
    # The gateway's own account. It is checked, and never taken as an excuse.
    looks: list[tuple[float, dict]] = field(default_factory=list)  # at /admin/status
    last_looks: list[dict] = field(default_factory=list)  # of each replica, once all is quiet
    records: dict[int, dict] = field(default_factory=dict)  # by number
    log: str = ""

    @cached_property
    def in_transit(self):
        """Seconds for which one side may not yet know what another has done."""
        return 0.003 + (4 * self.scenario.redis_delay if self.scenario.replicas > 1 else 0)

    @cached_property
    def exchanges_by_number(self):
        return {each.request.number: each for each in self.exchanges}

    @cached_property
    def stays_by_number(self):
        stays = defaultdict(list)
        for stay in self.stays:
            stays[stay.number].append(stay)
        return stays

    @cached_property
    def spells(self):
        times = sorted({at for each in (*self.exchanges, *self.stays) for at in (each.began, each.ended) if at})
        spells = []
        for began, ended in pairwise(at for at in times if at < inf):
            running = [stay for stay in self.stays if stay.began <= began < stay.ended]
            present = (each for each in self.exchanges if each.began <= began < (each.ended or inf))
            perhaps = [each for each in present if all(stay.number != each.request.number for stay in running)]
            waiting = [each for each in perhaps if not any(self.may_serve(stay, each) for stay in running)]
            spells.append(Spell(began, ended, running, waiting, perhaps))
        return spells

    def may_serve(self, stay, exchange):
        """A slice of a shared prefix shows only its topic, and a load may show nothing of whom it is for."""
        if stay.number is not None:
            return stay.number == exchange.request.number
        if not exchange.began < stay.began < (exchange.ended or inf):
            return False
        if stay.topic is not None:
            return stay.topic == exchange.request.topic
        routes = self.routes_of(exchange, stay.began)
        return not stay.job and any(stay.lane.name in route["lanes"] + route["fallback"] for route in routes)

    def stays_of(self, exchange):
        return self.stays_by_number[exchange.request.number]

    def token_times(self, exchange):
        """When the tokens of its answer were written, without those of tries that were thrown away."""
        tries = [stay.token_times for stay in self.stays_of(exchange)]
        while sum(map(len, tries[1:])) >= exchange.request.tokens:
            del tries[0]
        return [at for times in tries for at in times]

    def routes_of(self, exchange, until=None):
        """Its route's settings in each layout that may have been in force between its arrival and then."""
        since, until = exchange.began - 0.05, (until or exchange.began) + self.in_transit
        spans = pairwise([*self.layouts, (inf, None)])
        layouts = (layout for (began, layout), (ended, _) in spans if began <= until and ended >= since)
        return [layout.routes[exchange.request.route] for layout in layouts]

    def at(self, moment):
        return f"at {moment - self.start:.3f} s"

    def decisions(self):
        """Everything that the gateway decided, and when, as lines that two runs of a seed must share."""
        events = []
        for each in self.troubles:
            events += [(each.began, str(each.mishap)), (each.ended, f"{each.mishap.kind} of {each.mishap.lane} ends")]
        for each in self.exchanges:
            events.append((each.began, f"request {each.request.number} arrives: {each.request}"))
            if each.ended:
                events.append((each.ended, f"request {each.request.number} ends: {each.outcome}{self._account(each)}"))
        for stay in self.stays:
            prompt = f", with {stay.job.cached} of {stay.job.prompt_tokens} tokens cached" if stay.job else ""
            events.append((stay.began, f"{stay} enters {stay.lane.name}{prompt}"))
            events += [(at, f"{stay} has a first token") for at in stay.token_times[:1]]
            how = "is taken off" if stay.abandoned else "leaves"
            events.append((stay.ended, f"{stay} {how} {stay.lane.name} with {len(stay.token_times)} tokens"))
        return [f"{at - self.start:10.5f} {what}" for at, what in sorted(events)]

    def _account(self, exchange):
        """What the gateway says of it, for whoever reads a replay."""
        record = self.records.get(exchange.request.number, {})
        causes = [each["pause_cause"] for each in record.get("attempts", ()) if each.get("pause_cause")]
        told = {"waited on": record.get("wait_cause"), "paused for": causes, "below floor": record.get("below_floor")}
        return "".join(f"; {name}: {value}" for name, value in told.items() if value)
