"""What a seed stands for: a fleet, its routes and keys, the requests, and what goes wrong. Plain data."""

import random
from dataclasses import dataclass, replace

from tests.harness import DIALECTS
from tests.simulation.traffic import FLOORS, KINDS, ROUTES, Request, Traffic

SIZE = 50  # requests in a scenario
PACES = (1, 3, 6)  # a fleet that is so many times as fast gets its requests so much sooner, with floors to match
RENAMED = "2"  # ends the other name that a reload may give a lane
FAULTS = ("cut", "hang", "error", "vanish", "status", "stale", "busy", "loading")
ADMIN_ACTIONS = ("drain", "reload", "bad reload")
MISHAPS = (*FAULTS, "kill", "kill", "slow", "slow", "slow", "drain", "drain", "reload", "reload", "bad reload")

EXPERTS = {"total": 8, "active": 2, "max_touched": 0.5}
SPARSE_BATCH = 2  # two streams touch 44% of those experts, and three 58%
JITTER = 0.02  # the fraction by which an engine's steps vary
PREFILL_CHUNK = 512  # tokens that an engine prefills in one step


@dataclass(frozen=True)
class Server:
    name: str
    dialect: str
    gpu: int  # lanes on one GPU are neighbours
    room: int | None  # how many models it keeps loaded, if it has several
    load_seconds: float


@dataclass(frozen=True)
class Lane:
    name: str
    server: Server
    model: str
    slots: int
    exclusive: bool
    sparse: bool  # a mixture of experts, which may batch only SPARSE_BATCH streams
    decode: float  # tokens a second, alone
    prefill: float
    declared: bool  # routes.yaml gives those speeds

    @property
    def most_streams(self):
        return min(self.slots, SPARSE_BATCH) if self.sparse else self.slots

    def step_seconds(self, batch):
        """A batch of four decodes at half the speed."""
        return (1 + (batch - 1) / 3) / self.decode


@dataclass(frozen=True)
class Mishap:
    at: float
    kind: str
    lane: str
    seconds: float
    after: int  # tokens that a broken reply gets
    slowdown: float
    layout: "Layout | None"  # what a reload brings


@dataclass(frozen=True)
class Layout:
    """The part of routes.yaml that a reload changes."""

    names: dict[str, str]  # the file's name for each lane that it has
    remarks: dict[str, dict]  # for each lane, settings that change nothing about its engine
    routes: dict[str, dict]  # lanes go by their own names here


@dataclass(frozen=True)
class Scenario:
    seed: int
    kind: str  # of traffic
    lanes: list[Lane]
    keys: dict[str, dict]
    layout: Layout
    requests: list[Request]
    mishaps: list[Mishap]
    replicas: int
    redis_delay: float  # seconds for a round trip


def draw(seed, size=SIZE):
    dice = random.Random(seed)
    (kind,) = dice.choices(list(KINDS), list(KINDS.values()))
    # A flood must last long to show shares of time, and on few slow lanes that takes few tokens.
    pace, servers = (0.5, dice.randint(1, 2)) if kind == "flood" else (dice.choice(PACES), dice.randint(1, 4))
    lanes = [lane for name in "abcd"[:servers] for lane in _lanes_of_server(dice, name, pace)]
    keys = {
        "people": {},
        "others": {},
        "limited": {"max_streams": dice.randint(1, 2)},
        "batch": {"priority": "low", "floor": 0},
    }
    layout = _layout(dice, lanes, pace, waits=(120,) if kind == "flood" else (3, 10, 30, 60))
    traffic = Traffic(dice, pace, size)
    requests = traffic.draw(kind, streams=sum(lane.most_streams for lane in lanes))
    mishaps = [_mishap(dice, traffic.seconds, lanes, pace) for _ in range(dice.choice([0, 0, 1, 1, 2, 3, 6]))]
    mishaps.sort(key=lambda mishap: mishap.at)
    replicas, redis_delay = dice.choice([1, 1, 1, 2]), dice.choice([0.0002, 0.001, 0.004])
    return Scenario(seed, kind, lanes, keys, layout, requests, mishaps, replicas, redis_delay)


def _lanes_of_server(dice, name, pace):
    several = dice.random() < 0.15
    server = Server(
        name,
        dialect="ollama" if several else dice.choice(DIALECTS),
        gpu=dice.randrange(3),
        room=dice.choice([1, 1, 2]) if several else None,
        load_seconds=round(dice.uniform(1, 6) / pace, 2) if several else 0,
    )
    lane = Lane(
        name,
        server,
        model="m",
        slots=dice.choice([1, 1, 2, 4]),
        exclusive=not several and dice.random() < 0.25,
        sparse=dice.random() < 0.2,
        decode=round(dice.uniform(12, 60) * pace, 1),
        prefill=round(dice.uniform(300, 3000) * pace),
        declared=several or dice.random() < 0.5,  # a model that is not loaded cannot be probed
    )
    models = "mno"[: dice.randint(2, 3)] if several else "m"
    return [replace(lane, name=f"{name}-{model}", model=model) for model in models] if several else [lane]


def _layout(dice, lanes, pace, waits):
    kept = [lane.name for lane in lanes if dice.random() < 0.9] or [lanes[0].name]
    names = {name: dice.choice([name, name, name + RENAMED]) for name in kept}
    routes = {}
    for route in ROUTES:
        members = dice.sample(kept, dice.randint(1, len(kept)))
        fallback = [name for name in kept if name not in members and dice.random() < 0.5]
        routes[route] = {
            "lanes": members,
            "fallback": fallback,
            "floor": dice.choice(FLOORS) * pace,
            "below_floor": dice.choice(["serve", "serve", "refuse"]),
            "late": dice.choice(["serve", "serve", "serve", "refuse"]),
            "max_wait": dice.choice(waits),
        }
    return Layout(names, {lane.name: _remarks(dice, lane) for lane in lanes}, routes)


def _remarks(dice, lane):
    possible = {
        "model": lane.model,
        "engine": lane.server.dialect,
        "api_key": "unasked-for",
        "quantization": "Q4_0",
        "timeouts": {"connect": 2},
    }
    if lane.server.room:  # lanes on one server must agree on how it is reached
        return {"model": lane.model}
    return {name: value for name, value in possible.items() if dice.random() < 0.4}


def _mishap(dice, seconds, lanes, pace):
    kind = dice.choice(MISHAPS)
    return Mishap(
        at=dice.uniform(0, seconds),
        kind=kind,
        lane=dice.choice(lanes).name,
        seconds=dice.uniform(4, 15) if kind == "slow" else dice.uniform(0.1, 6),
        after=dice.randrange(8),
        slowdown=dice.choice([1.5, 2, 5]),
        layout=_layout(dice, lanes, pace, waits=(3, 10, 30)) if kind == "reload" else None,
    )
