"""A lane with what admission does not see of it: its server, its settings and its health."""

import hashlib
import time
from dataclasses import dataclass, field

from gateway.config import models
from gateway.core.breaker import Breaker
from gateway.core.lane import OWN_ROUTE, Lane, Sparsity
from gateway.core.speed.sampler import SpeedSampler
from gateway.domain import Api, Facts, State, same_model
from gateway.engines.watcher import Server
from gateway.hardware.placement import Placement

MAX_TOUCHED, MAX_TOUCHED_OFFLOADED = 0.5, 0.25


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


@dataclass(slots=True, eq=False, kw_only=True, weakref_slot=True)
class LiveLane(Lane):
    server: Server
    settings: models.Lane
    timeouts: models.Timeouts
    placement: Placement
    entry: str = ""  # its key under `lanes`
    facts: Facts | None = None  # None until the server has listed the model
    since: float = field(default_factory=time.time)  # of its state, on the wall clock
    breaker: Breaker = field(default_factory=Breaker)
    gauge: SpeedSampler = field(init=False)
    probes_paused: bool = False
    starts: int = 0  # the server's, when last looked at
    metered: float | None = None  # tokens written at the last energy reading
    overflowed: bool = False  # its slots have turned out to share one context

    def __post_init__(self) -> None:
        self.gauge = SpeedSampler(self)

    @property
    def model(self) -> str:
        """The name that the server knows it by."""
        return self.facts.model if self.facts else self.settings.model or ""

    @property
    def model_name(self) -> str:
        """Equal for lanes that have the same model."""
        return same_model(self.settings.model or self.model)

    @property
    def spellings(self) -> set[str]:
        """The names that mean it, however many models its server has."""
        return {self.entry, f"{self.entry}/{self.model}", f"{self.entry}/{self.model.removesuffix(':latest')}"}

    @property
    def may_continue(self) -> bool:
        return self.server.engine.may_continue if self.settings.continues is None else self.settings.continues

    @property
    def quantization(self) -> str | None:
        return self.settings.quantization or (self.facts.quantization if self.facts else None)

    @property
    def listed_context(self) -> int | None:
        """For display. Admission does not trust a figure that another client may have set."""
        return self.context or (self.facts.context if self.facts else None)

    @property
    def most_streams(self) -> int:
        """By its slots and its sparsity."""
        return min(self.slots, self.sparsity.largest_batch) if self.sparsity else self.slots

    @property
    def own_route(self) -> str:
        return OWN_ROUTE + self.id

    @property
    def scopes(self) -> tuple[str, ...]:
        """What an admission here depends on, for replicas to agree about."""
        host = f"host {self.placement.host}"
        return (host, f"exclusive {self.settings.exclusive}") if self.settings.exclusive else (host,)

    @property
    def identity(self) -> str:
        """What its speed depends on. Empty while the server has not said."""
        if not self.facts:
            return ""
        place = self.placement
        gpus = None if place.gpus is None else sorted(place.gpus)
        return digest(self.server.engine.name, self.facts.build, self.model, self.quantization, gpus, place.offloaded)

    def take_facts(self) -> None:
        """Joins what the admin says with what the engine says."""
        settings, facts, engine = self.settings, self.facts or Facts(""), self.server.engine
        self.slots = settings.slots or facts.slots
        remembered = engine.truncates and not facts.loaded and settings.context  # the admin may know better
        self.context = min(filter(None, (settings.context, None if remembered else facts.context)), default=None)
        if not facts.context_is_ours:
            self.context = None  # so the first request loads the model, and sees the context that we get
        self.counts = engine.counts
        self.context_pool = settings.context_pool or (self.context if self.overflowed else facts.context_pool)
        self.lacks, self.truncates, self.spans_boards = facts.lacks, engine.truncates, self.placement.spans_boards
        if self.starts != self.server.starts or not facts.loaded:
            self.cache.clear()
        self.starts, self.loaded, self.cache.shared = self.server.starts, facts.loaded, engine.shares_cache
        experts = settings.experts or models.Experts()
        counts = (experts.total, experts.active) if experts.total and experts.active else facts.experts
        limit = experts.max_touched or (MAX_TOUCHED_OFFLOADED if experts.offloaded else MAX_TOUCHED)
        self.sparsity = Sparsity(*counts, limit) if counts else None
        self.profile.curve.declared = 1 / settings.speed.decode if settings.speed.decode else None
        self.profile.declared_prefill = settings.speed.prefill

    def take_state(self, now: float, drained: bool, gpu_fault: str, share: int | None) -> None:
        """`share` is how many streams this replica may have while it cannot see the others."""
        if drained:
            state, detail = State.DRAINED, ""
        elif gpu_fault:
            state, detail = State.DOWN, gpu_fault
        elif self.server.state is not State.UP:
            state, detail = self.server.state, self.server.detail
        elif self.facts is None:
            state, detail = State.DOWN, f"the server does not list {self.settings.model or 'any model'}"
        elif share == 0:
            state, detail = State.DOWN, "Redis cannot be reached, and --redis-outage is refuse"
        elif self.breaker.resting(now):
            state, detail = State.RESTING, f"after {self.breaker.failures} failures; the last {self.breaker.cause}"
        else:
            state, detail = State.UP, ""
        if state is not self.state:
            self.since = time.time()
        self.state, self.detail = state, detail
        self.on_trial = self.breaker.on_trial
        self.allowed = 1 if self.on_trial else share
        self.probeable = state is State.UP and self.loaded and Api.CHAT not in self.lacks and not self.probes_paused
