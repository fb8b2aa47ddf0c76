"""Lanes and routes as admission sees them. The driver keeps them up to date."""

import math
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.config import models
from gateway.core.prompts import PromptCache
from gateway.core.speed.profile import Profile
from gateway.domain import POOL_OUTPUT, Api, Demand, Feature, Hold, Lease, State

OWN_ROUTE = "\0"  # starts the name of a lane's route for probes; no configured name can
BUSY_ALONE, BUSY_BESIDE_OURS = 0.5, 30  # seconds for which a lane's word that it is busy stands


class Sparsity(NamedTuple):
    total: int
    active: int
    max_touched: float

    def touched(self, batch: int) -> float:
        return 1 - (1 - self.active / self.total) ** batch

    @property
    def largest_batch(self) -> int:
        if self.max_touched >= 1:
            return sys.maxsize
        idle = 1 - self.active / self.total
        return max(int(math.log(1 - self.max_touched) / math.log(idle) + 1e-9), 1) if idle else 1


class Load(NamedTuple):
    """The sums over a lane's leases."""

    batch: int = 0
    context: float = 0  # tokens
    pool: float = 0  # tokens, with the output set aside
    floor: float = 0  # the strictest
    stall: float = 0  # seconds of admitted prefill
    writing: bool = False  # False while all its requests only read, as embeddings do


IDLE = Load()


@dataclass(slots=True, eq=False)
class Lane:
    id: str
    name: str
    state: State = State.UP
    detail: str = ""  # why it is not up
    slots: int = 1
    on_trial: bool = False  # it has rested, and one request is to show whether it works
    allowed: int | None = None  # fewer streams than its slots: on trial, or while replicas cannot see each other
    context: int | None = None
    context_pool: int | None = None
    sparsity: Sparsity | None = None
    lacks: frozenset[Api | Feature] = frozenset()
    truncates: bool = False  # it cuts a long prompt instead of refusing it
    counts: bool = True  # its engine can count a prompt
    loaded: bool = True
    probeable: bool = False  # a speed probe would be sent, if the lane were idle
    # One stream says nothing about two, so under a floor of over half its speed, only a probe can find out.
    next_pair: int = 0  # the profile's count of samples from which one may be sent
    batch_wanted: int = 0  # the streams of its next probe, if more than one
    down_at: float = -math.inf  # when it last went down
    busy_with: int = 0  # the streams that it had of ours when it last said that it was busy
    busy_until: float = -math.inf
    spans_boards: bool = False
    profile: Profile = field(default_factory=Profile)
    cache: PromptCache = field(default_factory=PromptCache)
    neighbours: tuple["Lane", ...] = ()
    partners: tuple["Lane", ...] = ()  # those with the same `exclusive` name
    routes: tuple[str, ...] = ()
    leases: list[Lease] = field(default_factory=list)  # the ledger's own list
    holds: list[Hold] = field(default_factory=list)  # those of other replicas; the ledger's own list

    @property
    def idle(self) -> bool:
        """Whether its hardware is: neighbours count."""
        return not self.leases and not any(lane.leases for lane in self.neighbours)

    def note_busy(self, now: float) -> None:
        """It has turned one of its leases away. The others show its real limit; with none, someone else has it."""
        self.busy_with = len(self.leases) - 1
        self.busy_until = now + (BUSY_BESIDE_OURS if self.busy_with else BUSY_ALONE)

    def prompt_tokens(self, demand: Demand) -> int:
        return demand.counted.get(self.name) or self.profile.tokenizer.estimate(demand.prompt)

    def load(self, now: float) -> Load:
        if not self.leases:
            return IDLE
        batch, context, pool, floor, stall, writing = 0, 0.0, 0.0, 0.0, 0.0, False
        for lease in self.leases:
            tokens = lease.tokens if lease.watched else lease.tokens_at(now)
            batch += lease.slots
            context += (lease.prompt_tokens + tokens) * lease.slots
            if self.context_pool:
                pool += pool_need(lease.prompt_tokens, lease.max_tokens, lease.slots, lease.set_aside, tokens)
            if lease.floor > floor:
                floor = lease.floor
            if lease.first_at is None or lease.first_at > now:
                stall += lease.stall
            if lease.max_tokens != 0:
                writing = True
        return Load(batch, context, pool, floor, stall, writing)

    def step(self, load: Load) -> tuple[float, float] | None:
        """Likely and planned seconds per token, with no neighbour busy."""
        return self.profile.curve.predict(load.batch, load.context) if load.writing else (0, 0)


def pool_need(
    prompt: int, max_tokens: int | None, slots: int, set_aside: int = POOL_OUTPUT, written: float = 0
) -> float:
    """Room is kept ahead of the output, since an overflow kills every stream in the pool."""
    ahead = max(set_aside, written + POOL_OUTPUT / 2)
    return (prompt + (ahead if max_tokens is None else min(max_tokens, ahead))) * slots


@dataclass(slots=True, eq=False, weakref_slot=True)
class Route:
    name: str
    settings: models.Route
    lanes: tuple[Lane, ...]
    fallback: tuple[Lane, ...] = ()
    members: dict[Lane, int] = field(init=False)  # each lane's place in `lanes`
    least_context: float = field(init=False)
    cursor: int = 0  # these two serve only a large route: see `shortlist`
    homes: OrderedDict[bytes, Lane] = field(default_factory=OrderedDict)
    _rivals: frozenset[str] | None = None

    def __post_init__(self) -> None:
        self.members = {lane: place for place, lane in enumerate(self.lanes)}
        self.measure()

    def measure(self) -> None:
        """To be called when a lane's context changes."""
        self.least_context = min((lane.context for lane in self.all_lanes if lane.context), default=float("inf"))

    @property
    def all_lanes(self) -> tuple[Lane, ...]:
        return self.lanes + self.fallback

    @property
    def rivals(self) -> frozenset[str]:
        """The routes that want the same hardware, itself among them."""
        if self._rivals is None:
            near = {other for lane in self.all_lanes for other in (lane, *lane.neighbours, *lane.partners)}
            own = (name for lane in near for name in lane.routes if not name.startswith(OWN_ROUTE))
            self._rivals = frozenset({self.name, *own})
        return self._rivals
