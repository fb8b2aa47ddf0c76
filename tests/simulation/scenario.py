"""What a seed stands for: a fleet, its routes and keys, the requests, and what goes wrong. Plain data."""

import random
from dataclasses import dataclass

from tests.harness import DIALECTS

SECONDS = 20  # of a round, over which its requests arrive and its mishaps begin
SIZE = 500  # a scenario has rounds until it has this many requests
PACES = (1, 3, 6)  # a fleet that is so many times as fast gets so many times the requests, with floors to match
RENAMED = "2"  # ends the other name that a reload may give a lane
ROUTES = ("one", "two")
APIS = {"chat": 10, "messages": 2, "responses": 2, "completions": 2, "embeddings": 1}  # with their weights
PRIORITIES = ("high", "normal", "low")
FLOORS = (0, 0, 5, 10, 20)
FAULTS = ("cut", "hang", "error", "vanish", "status", "stale", "busy", "loading")
MISHAPS = (*FAULTS, "kill", "kill", "slow", "drain", "drain", "reload", "reload", "reload", "bad reload")


@dataclass(frozen=True)
class Lane:
    name: str
    dialect: str
    slots: int
    gpu: int  # lanes on one GPU are neighbours
    exclusive: bool
    sparse: bool  # a mixture of experts, which may batch only SPARSE_BATCH streams
    decode: float  # tokens a second, alone
    prefill: float


EXPERTS = {"total": 8, "active": 2, "max_touched": 0.5}
SPARSE_BATCH = 2  # two streams touch 44% of those experts, and three 58%
JITTER = 0.02  # the fraction by which an engine's steps vary


@dataclass(frozen=True)
class Request:
    number: int
    at: float
    route: str
    api: str
    stream: bool
    key: str
    priority: str | None
    floor: float | None
    prompt_words: int
    tokens: int
    patience: float | None  # seconds after which its client leaves
    start_within: float | None
    pause: str


@dataclass(frozen=True)
class Mishap:
    at: float
    kind: str
    lane: str
    seconds: float
    after: int  # tokens that a broken reply gets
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
    lanes: list[Lane]
    keys: dict[str, dict]
    layout: Layout
    requests: list[Request]
    mishaps: list[Mishap]


def draw(seed, size=SIZE):
    dice = random.Random(seed)
    pace = dice.choice(PACES)
    lanes = [_lane(dice, name, pace) for name in "abcd"[: dice.randint(1, 4)]]
    keys = {
        "people": {},
        "limited": {"max_streams": dice.randint(1, 2)},
        "batch": {"priority": "low", "floor": 0},
    }
    layout = _layout(dice, lanes, pace)
    mishaps_in_a_round = dice.choice([0, 3, 6, 12])
    arrivals, mishaps, began = [], [], 0
    while len(arrivals) < size:
        arrivals += _arrivals(dice, began, pace)
        mishaps += [_mishap(dice, began, lanes, pace) for _ in range(mishaps_in_a_round)]
        began += SECONDS
    requests = [_request(dice, number, at, list(keys), pace) for number, at in enumerate(sorted(arrivals)[:size])]
    return Scenario(seed, lanes, keys, layout, requests, sorted(mishaps, key=lambda mishap: mishap.at))


def _arrivals(dice, began, pace):
    """Of one round."""
    bursts = [began + dice.uniform(0, SECONDS) for _ in range(dice.randint(2, 10 * pace))]
    return [dice.choice(bursts) + dice.choice([0, dice.expovariate(1)]) for _ in range(dice.randint(15, 45) * pace)]


def _lane(dice, name, pace):
    return Lane(
        name,
        dialect=dice.choice(DIALECTS),
        slots=dice.choice([1, 1, 2, 4]),
        gpu=dice.randrange(3),
        exclusive=dice.random() < 0.3,
        sparse=dice.random() < 0.2,
        decode=dice.uniform(12, 60) * pace,
        prefill=dice.uniform(300, 3000) * pace,
    )


def _layout(dice, lanes, pace):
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
            "max_wait": dice.choice([3, 10, 30]),
        }
    return Layout(names, {lane.name: _remarks(dice, lane) for lane in lanes}, routes)


def _remarks(dice, lane):
    possible = {
        "model": "m",
        "engine": lane.dialect,
        "api_key": "unasked-for",
        "quantization": "Q4_0",
        "speed": {"decode": int(lane.decode)},
        "timeouts": {"connect": 2},
    }
    return {name: value for name, value in possible.items() if dice.random() < 0.4}


def _request(dice, number, at, keys, pace):
    (api,) = dice.choices(list(APIS), list(APIS.values()))
    return Request(
        number,
        at,
        route=dice.choice(ROUTES),
        api=api,
        stream=api != "embeddings" and dice.random() < 0.8,
        key=dice.choice(keys),
        priority=dice.choice([None, *PRIORITIES]),
        floor=dice.choice(FLOORS) * pace if dice.random() < 0.2 else None,
        prompt_words=dice.choice([5, 5, 50, 300, 1200]),
        tokens=dice.choice([1, 4, 8, 20, 32, 64]),
        patience=dice.expovariate(pace) if dice.random() < 0.15 else None,
        start_within=dice.choice([None, None, 1, 5]),
        pause=dice.choice(["auto", "auto", "auto", "never"]),
    )


def _mishap(dice, began, lanes, pace):
    kind = dice.choice(MISHAPS)
    return Mishap(
        at=began + dice.uniform(0, SECONDS),
        kind=kind,
        lane=dice.choice(lanes).name,
        seconds=dice.uniform(0.1, 6),
        after=dice.randrange(8),
        layout=_layout(dice, lanes, pace) if kind == "reload" else None,
    )
