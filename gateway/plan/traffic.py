"""The requests that a plan replays, and the ways in which a plan changes them."""

import itertools
import math
import random
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from gateway.core.model import prefixes
from gateway.domain import Priority
from gateway.plan import traces
from gateway.plan.errors import CannotPlan

BYTES_PER_TOKEN = 4  # of the text that a prompt is taken to have
LONGEST_SHIFT = 600  # seconds between a request and its copy, which so keeps to the same time of day
MOST_REQUESTS = 2_000_000


class Prefixes(NamedTuple):
    """Names for a prompt's first blocks, which prompts with the same beginning share. The rest of it is new."""

    names: bytes = b""  # one after another, each as long as a hash
    block: int = 1  # tokens

    def blocks(self, prompt_tokens: int) -> bytes:
        """As the gateway would have hashed them."""
        names = (self.names[at : at + prefixes.HASH] for at in range(0, len(self.names), prefixes.HASH))
        ends = (min(count * self.block, prompt_tokens) * BYTES_PER_TOKEN for count in itertools.count(1))
        return prefixes.from_names(zip(names, ends, strict=False))


NO_PREFIXES = Prefixes()


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request. A term that is None comes from its key or its route, in whichever file is tried."""

    at: float  # seconds
    route: str
    prompt: int  # tokens
    reply: int  # tokens
    session: str
    prefixes: Prefixes = NO_PREFIXES
    key: str = ""
    max_tokens: int | None = None
    floor: float | None = None
    strict: bool = False  # it is refused where no lane reaches its floor
    start_within: float | None = None  # 0 for no target
    priority: Priority | None = None
    resumable: bool = True  # as far as the request itself goes
    restartable: bool = False
    patience: float = math.inf  # seconds in the queue after which its client leaves
    asides: tuple["Arrival", ...] = ()  # the questions and steps that are answered first, one after another
    is_aside: bool = False  # its floor and start target are its route's, whatever its key's
    optional: bool = False  # an aside without which the request goes on, as a dispatch route's question

    @property
    def routes(self) -> list[str]:
        return [*(aside.route for aside in self.asides), self.route]


@dataclass(frozen=True, slots=True)
class Recorded:
    """How a request really fared. Its fields mean what a visit's do, and its times are those of the arrivals."""

    route: str
    came_at: float
    ended_at: float
    first_token: float | None
    tokens: int
    is_batch: bool
    error: str | None
    good: bool | None
    start_kept: bool | None
    floor_kept: bool | None
    pauses: int
    waits: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Traffic:
    arrivals: Sequence[Arrival]  # in order
    source: str  # in words
    notes: Sequence[str] = ()  # what was left out or made up
    recording: Sequence[Recorded] = ()  # none for a trace
    lanes_used: frozenset[str] | None = None  # by their names in status; not known for a trace

    @property
    def began(self) -> float:
        return self.arrivals[0].at

    @property
    def seconds(self) -> float:
        return self.arrivals[-1].at - self.began


def from_trace(requests: Sequence[traces.Request], route: str, source: str) -> Traffic:
    arrivals = [Arrival(each.at, route, each.prompt, each.reply, each.session, _prefixes(each)) for each in requests]
    return Traffic(arrivals, source)


def _prefixes(request: traces.Request) -> Prefixes:
    return Prefixes(b"".join(map(name_of, request.blocks)), request.block)


def name_of(text: str) -> bytes:
    return zlib.crc32(text.encode()).to_bytes(prefixes.HASH)


def scaled(traffic: Traffic, load: float) -> Traffic:
    """Copies or drops whole sessions, the same ones each time. A higher load keeps those of a lower."""
    if load == 1:
        return traffic
    if load * len(traffic.arrivals) > MOST_REQUESTS:
        raise CannotPlan(f"{load:g} times this traffic is over {MOST_REQUESTS:,} requests. Replay a shorter stretch.")
    arrivals = []
    for copy in range(math.ceil(load)):
        for arrival in traffic.arrivals:
            dice = random.Random(f"{copy} {arrival.session}")
            if dice.random() < load - copy:
                arrivals.append(_copied(arrival, copy, dice.random(), traffic) if copy else arrival)
    if not arrivals:
        raise CannotPlan(f"At {load:g} times this traffic, no request is left.")
    return replace(traffic, arrivals=sorted(arrivals, key=lambda arrival: arrival.at))


def _copied(arrival: Arrival, copy: int, draw: float, traffic: Traffic) -> Arrival:
    """Copies an arrival as another client's, with no prompt in common. A shift past the end wraps round."""
    span = traffic.seconds
    offset = (arrival.at - traffic.began + draw * min(LONGEST_SHIFT, span)) % span if span else 0
    renamed = arrival.prefixes._replace(names=arrival.prefixes.names.translate(_renaming(copy)))
    return replace(arrival, at=traffic.began + offset, prefixes=renamed)


@cache
def _renaming(copy: int) -> bytes:
    return bytes(random.Random(copy).sample(range(256), 256))
