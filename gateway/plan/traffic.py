"""The requests that a plan replays, and the ways in which a plan changes them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gateway.domain import Priority
from gateway.plan import traces
from gateway.plan.errors import CannotPlan

Prefix = tuple[int, bytes]  # tokens covered, and a name that prompts with the same beginning share

LAST_PREFIXES = 12  # as the gateway hashes a prompt at the ends of its last messages,
LADDER = frozenset(math.ceil(1.3**rung) for rung in range(30))  # and at these numbers of blocks
LONGEST_SHIFT = 600  # seconds between a request and its copy, which so keeps to the same time of day
MOST_REQUESTS = 2_000_000


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request. A term that is None comes from its key or its route, in whichever file is tried."""

    at: float  # seconds
    route: str
    prompt: int  # tokens
    reply: int  # tokens
    session: str
    prefixes: tuple[Prefix, ...] = ()  # shortest first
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
class Traffic:
    arrivals: Sequence[Arrival]  # in order
    source: str  # in words
    notes: Sequence[str] = ()  # what was left out or made up
    recorded_good: float | None = None  # the share that really was

    @property
    def began(self) -> float:
        return self.arrivals[0].at

    @property
    def seconds(self) -> float:
        return self.arrivals[-1].at - self.began


def from_trace(requests: Sequence[traces.Request], route: str, source: str) -> Traffic:
    arrivals = [Arrival(each.at, route, each.prompt, each.reply, each.session, _prefixes(each)) for each in requests]
    return Traffic(arrivals, source)


def _prefixes(request: traces.Request) -> tuple[Prefix, ...]:
    """A request's prefixes. Small blocks are grouped to the size of Mooncake's, except within the first group."""
    together = max(traces.BLOCK // request.block, 1)
    groups = len(request.blocks) // together
    counts = [count for count in range(1, min(together, len(request.blocks) + 1)) if count in LADDER]
    counts += (group * together for group in range(1, groups + 1) if group in LADDER or group > groups - LAST_PREFIXES)
    return tuple((min(count * request.block, request.prompt), request.blocks[count - 1].encode()) for count in counts)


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
    prefixes = tuple((end, b"%d/%s" % (copy, name)) for end, name in arrival.prefixes)
    return replace(arrival, at=traffic.began + offset, prefixes=prefixes)
