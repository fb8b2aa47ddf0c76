"""Random fleets under random traffic, checked against the rules as the manual states them."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gateway.core.fleet.lane import Sparsity
from gateway.domain import Priority, State
from tests.core.world import World, lane

NAMES = "abcd"
ROUNDING = 1e-9

lane_specs = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 6),
        "solo": st.sampled_from([30, 100, 300]),
        "slope": st.sampled_from([0, 0.2, 1]),
        "prefill": st.sampled_from([500, 20_000]),
        "gpus": st.sets(st.integers(0, 3), min_size=1, max_size=2),
        "exclusive": st.sampled_from([None, None, "card"]),
        "pool": st.sampled_from([None, 4000]),
        "experts": st.sampled_from([None, (8, 2, 0.5), (64, 8, 0.4)]),
    }
)
demands = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from([10, 10, 300, 2500]),
        "max_tokens": st.sampled_from([None, 20, 2000]),
        "choices": st.sampled_from([1, 1, 1, 2]),
        "floor": st.sampled_from([0, 10, 25, 60]),
        "own_floor": st.booleans(),
        "priority": st.sampled_from(Priority),
        "key": st.sampled_from(["", "open", "limited"]),
    }
)
index = st.integers(0, 11)
asking = st.tuples(st.just("ask"), index, demands)
events = st.one_of(
    asking,
    st.tuples(st.just("flood"), index, demands, st.sampled_from([3, 20])),
    st.tuples(st.sampled_from(["finish", "retry", "leave"]), index),
    st.tuples(st.just("write"), st.sampled_from([0.05, 1, 70])),
    st.tuples(st.just("turn"), index, st.sampled_from([State.UP, State.DOWN, State.LOADING])),
)
scenarios = given(st.lists(lane_specs, min_size=1, max_size=4), st.lists(events, min_size=10, max_size=40))


class Oracle:
    """Knows each lane's true speeds, and shares no code with the rules."""

    def __init__(self, specs):
        self.specs = specs

    def neighbours(self, name):
        return [
            other for other, spec in self.specs.items() if other != name and spec["gpus"] & self.specs[name]["gpus"]
        ]

    def partners(self, name):
        group = self.specs[name]["exclusive"]
        return [other for other, spec in self.specs.items() if other != name and group and spec["exclusive"] == group]

    def step(self, name, batch):
        return (1 + self.specs[name]["slope"] * (batch - 1)) / self.specs[name]["solo"] if batch else 0

    def check(self, world, demand, name, floor):
        spec, here = self.specs[name], [request for request in world.running if request.lane == name]
        batches = Counter({name: demand.choices})
        for request in world.running:
            batches[request.lane] += request.demand.choices
        assert world.lanes[name].state is State.UP
        assert floor == demand.floor or not (floor or demand.own_floor)
        assert batches[name] <= spec["slots"]
        assert not any(batches[partner] for partner in self.partners(name))
        assert demand.key != "limited" or sum(request.demand.key == "limited" for request in world.running) < 2
        if spec["pool"] and here:
            sizes = [(demand, 0), *((request.demand, request.lease.state.tokens) for request in here)]
            needs = [(d.prompt.fixed + max(min(d.max_tokens or 1024, 1024), n)) * d.choices for d, n in sizes]
            assert sum(needs) <= spec["pool"]
        if spec["experts"] and batches[name] > 1:
            total, active, limit = spec["experts"]
            assert 1 - (1 - active / total) ** batches[name] <= limit
        steps = {each: sum(self.step(n, batches[n]) for n in (each, *self.neighbours(each))) for each in self.specs}

        assert floor * steps[name] <= 1 + ROUNDING
        for request in world.running:
            if request.lease.state.floor and request.lane in (name, *self.neighbours(name)):
                assert request.lease.state.floor * steps[request.lane] <= 1 + ROUNDING
                stall = demand.prompt.fixed / spec["prefill"] + self._admitted_stall(world, request)
                assert stall <= self._reserve(request.lease, steps[request.lane], world.now) + ROUNDING

    def _admitted_stall(self, world, stream):
        near = (stream.lane, *self.neighbours(stream.lane))
        reading = [r for r in world.running if r is not stream and r.lane in near and r.lease.state.first_at is None]
        return sum(request.demand.prompt.fixed / self.specs[request.lane]["prefill"] for request in reading)

    @staticmethod
    def _reserve(lease, step, now):
        tokens, elapsed = (1, 0) if lease.state.first_at is None else (lease.state.tokens, now - lease.state.first_at)
        return (tokens - 1) / lease.state.floor - elapsed + max(16 - tokens, 0) * (1 / lease.state.floor - step)


class Scenario:
    def __init__(self, specs):
        self.oracle = oracle = Oracle(dict(zip(NAMES, specs, strict=False)))
        lanes = {}
        for name, spec in oracle.specs.items():
            speeds = {batch: 1 / oracle.step(name, batch) for batch in range(1, 7)}
            sparsity = spec["experts"] and Sparsity(*spec["experts"])
            placed = {"gpus": spec["gpus"], "exclusive": spec["exclusive"], "context_pool": spec["pool"]}
            lanes[name] = lane(name, speeds, spec["prefill"], spec["slots"], sparsity=sparsity, **placed)
        self.world = World(*lanes.values())
        self.waiting = []

    def play(self, events):
        for name, *arguments in events:
            getattr(self, name)(*arguments)
            self.waiting = [request for request in self.waiting if not (request.grant or request.refusal)]
            assert set(self.world.queue.waiters) == {request.demand for request in self.waiting}

    def ask(self, number, fields):
        route = pick(["all", *self.world.scheduler.fleet.routes], number)
        self.waiting.append(self.world.ask(route, max_streams=2 if fields["key"] == "limited" else None, **fields))

    def flood(self, number, fields, times):
        for _ in range(times):
            self.ask(number, fields)

    def finish(self, number):
        if self.world.running:
            self.world.finish(pick(self.world.running, number))

    def retry(self, number):
        if self.world.running:
            self.waiting.append(request := pick(self.world.running, number))
            self.world.retry(request)

    def leave(self, number):
        if self.waiting:
            self.world.leave(self.waiting.pop(number % len(self.waiting)))

    def write(self, seconds):
        world = self.world
        for lease in (request.lease for request in world.running):
            lease.state.first_at = lease.state.first_at or world.now
            lease.state.tokens = min(
                max(lease.state.tokens, 1) + int(min(seconds, 2) / lease.state.step), lease.max_tokens or 10**6
            )
        # A long wait ages the waiters and leaves the reserves as they were.
        for request in world.running:
            request.lease.state.first_at += max(seconds - 2, 0)
        for each in world.lanes.values():
            each.profile.solos.extend([run._replace(at=world.now) for run in each.profile.solos])
        world.wait(seconds)

    def turn(self, number, state):
        self.world.turn(pick(list(self.world.lanes.values()), number), state)


def pick(items, number):
    return items[number % len(items)]


@scenarios
def test_no_admission_breaks_a_rule(specs, events):
    scenario = Scenario(specs)
    world = scenario.world
    world.on_start = lambda request, grant: scenario.oracle.check(
        world, request.demand, grant.lane.name, grant.lease.state.floor
    )
    scenario.play(events)
    world.serve_all()


@scenarios
def test_every_waiter_ends_with_no_help_from_a_timer(specs, events):
    scenario = Scenario(specs)
    world = scenario.world
    scenario.play(events)
    loading = [number for number, each in enumerate(world.lanes.values()) if each.state is not State.UP]
    scenario.play(("turn", number, State.UP) for number in loading)
    world.serve_all()
    assert all(request.grant or request.refusal for request in scenario.waiting)
    assert not world.queue.waiters
    assert world.queue.reservations.of_lanes() == []
    assert not any(each.leases for each in world.lanes.values())
