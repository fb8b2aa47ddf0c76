"""A lane: one model on one server. The fleet builds it, and only the scheduler and its parts change it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.config import models
from gateway.core.fleet.breaker import Breaker
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.outside import Outside
from gateway.core.fleet.server import Server, server_name
from gateway.core.model.cache import PromptCache
from gateway.core.model.sparsity import MAX_TOUCHED, MAX_TOUCHED_OFFLOADED, Sparsity
from gateway.core.model.speed.profile import Profile
from gateway.domain import OWN_ROUTE, POOL_OUTPUT, SOUND, Api, Demand, Facts, Feature, Reservation, State, same_model
from gateway.hardware.placement import Placement


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


class Load(NamedTuple):
    """The sums over a lane's leases."""

    batch: int = 0
    context: float = 0  # tokens
    pool: float = 0  # tokens, with the output set aside
    floor: float = 0  # the strictest
    decoding: bool = False  # False while all its requests only prefill, as embeddings do
    probes: int = 0  # leases of the gateway's own requests


IDLE = Load()


class Spec(NamedTuple):
    """What routes.yaml says of a lane."""

    name: str
    entry: str  # its key under `lanes`, which several lanes share if the server has several models
    settings: models.Lane
    timeouts: models.Timeouts
    placement: Placement
    profile_id: str  # what its profile is saved under: its id, but one for all the pods of an entry
    pod: str = ""


class Limits(NamedTuple):
    """What a lane can take: the admin's word joined with the engine's."""

    slots: int = 1
    context: int | None = None
    context_pool: int | None = None
    sparsity: Sparsity | None = None
    lacks: frozenset[Api | Feature] = frozenset()


class Health(NamedTuple):
    """A lane's state as it would be if it were not drained."""

    state: State = State.UP
    detail: str = ""  # why it is not up
    since: float = 0


class Allowances(NamedTuple):
    """What this replica may run during an outage of Redis."""

    slots: Mapping[str, int]  # by lane id; none on a lane that is not listed
    lasting: bool  # the outage is too long to wait out, so a lane with no slots is down here


class Condition(NamedTuple):
    state: State = State.UP
    detail: str = ""  # why it is not up
    since: float = 0
    allowed: int | None = None  # fewer streams than its slots: on trial, or until every replica has registered
    allowance: int | None = None  # this replica's slots, during an outage of Redis


@dataclass(slots=True)
class Silence:
    """How long a lane has given no sign of life. `silence` judges it."""

    heard_at: float = 0  # its last sign
    seconds: float = 0  # since then in which it has had work of ours. Clients that give up do not start it anew.
    since: float = 0  # when the first of those began
    asked: float = 0  # `seconds` when it was asked a question, if it has been
    hung: bool = False

    def note_life(self, at: float) -> None:
        if at > self.heard_at:
            self.heard_at, self.seconds, self.asked, self.hung = at, 0, 0, False


@dataclass(slots=True, eq=False)
class Lane:
    id: str  # from its server's address and its model, so that it outlives a change of name
    # The fleet's:
    spec: Spec
    server: Server
    facts: Facts | None = None  # None until the server has listed the model
    limits: Limits = field(default_factory=Limits)
    condition: Condition = field(default_factory=Condition)
    health: Health = field(default_factory=Health)
    drained_since: float | None = None
    gpu_fault: str = ""
    neighbours: tuple["Lane", ...] = ()
    mates: tuple["Lane", ...] = ()  # the neighbours that run in its batch, and so use its slots and its pool
    counted_with: tuple["Lane", ...] = ()  # others whose requests are in its census, such as its mates
    partners: tuple["Lane", ...] = ()  # those with the same `exclusive` name
    siblings: tuple["Lane", ...] = ()  # the other models of its server
    around: tuple["Lane", ...] = ()  # itself and all of those: the lanes that a change on it can matter to
    routes: tuple[str, ...] = ()
    member_of: frozenset[str] = frozenset()  # those of its routes for which it is more than a fallback
    urgent: bool = False  # one of its routes has a floor or a start target
    removed: bool = False  # from the config; it stays until its streams have ended
    # The lease book's:
    leases: list[Lease] = field(default_factory=list)  # of all replicas, and stand-ins for outside work
    outside: Outside = field(default_factory=Outside)  # only a `lead` has any
    reservations: list[Reservation] = field(default_factory=list)  # of the other replicas
    paused: set[str] = field(default_factory=set)  # the ids of this replica's requests that wait to resume from it
    stopped_prefill: tuple[float, float] = (0, 0)  # when one was last preempted, and by when its step will have ended
    cache: PromptCache = field(default_factory=PromptCache)
    idle_since: float = 0  # when a lease last ended
    profile: Profile = field(default_factory=Profile)
    # Kept by `health`, `silence` and `probing`:
    silence: Silence = field(default_factory=Silence)
    breaker: Breaker = field(default_factory=Breaker)
    overflowed: bool = False  # its slots have turned out to share one context
    probes_paused: bool = False
    batch_to_probe: int = 1  # the streams of its next speed probe

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def settings(self) -> models.Lane:
        return self.spec.settings

    @property
    def timeouts(self) -> models.Timeouts:
        return self.spec.timeouts

    @property
    def placement(self) -> Placement:
        return self.spec.placement

    @property
    def state(self) -> State:
        return self.condition.state

    @property
    def slots(self) -> int:
        return self.limits.slots

    @property
    def context(self) -> int | None:
        return self.limits.context

    @property
    def listed_context(self) -> int | None:
        """For display. Admission does not trust a figure that another client may have set."""
        return self.context or (self.facts.context if self.facts else None)

    @property
    def loaded(self) -> bool:
        return not self.facts or self.facts.loaded

    @property
    def model(self) -> str:
        """The name that the server knows it by."""
        return self.facts.model if self.facts else self.settings.model or ""

    @property
    def model_name(self) -> str:
        """Equal for lanes that have the same model."""
        return same_model(self.settings.model or self.model)

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its server's other names for the same model."""
        return self.facts.aliases if self.facts and self.server.aliases_are_synonyms else ()

    @property
    def spellings(self) -> set[str]:
        """The names that mean it, however many pods its entry has, and models its server."""
        servers = {self.spec.entry, server_name(self.spec.entry, self.spec.pod)}
        names = (self.model, self.model.removesuffix(":latest"), *self.aliases)
        return servers | {f"{server}/{name}" for server in servers for name in names}

    @property
    def drain_mark(self) -> str:
        """Stands for its address and model among the drained names, so that a new name does not end a drain."""
        return f"#{self.spec.profile_id}"

    @property
    def kin(self) -> str:
        """Its name in `Demand.only`. The pods of an entry have one for each model, which so covers later pods."""
        return f"{server_name(self.spec.entry, '*')}/{self.model}" if self.spec.pod else self.name

    @property
    def may_continue(self) -> bool:
        return self.server.engine.may_continue if self.settings.continues is None else self.settings.continues

    @property
    def quantization(self) -> str | None:
        return self.settings.quantization or (self.facts.quantization if self.facts else None)

    @property
    def most_streams(self) -> int:
        """By its slots, and by a `max_touched` that the admin wrote."""
        sparsity = self.limits.sparsity
        return min(self.slots, sparsity.batch_by_share) if sparsity and sparsity.is_cap else self.slots

    @property
    def identity(self) -> str:
        """What its speed depends on. Empty while the server has not said."""
        if not self.facts:
            return ""
        place = self.placement
        gpus = None if place.gpus is None else sorted(place.gpus)
        return digest(self.server.engine.name, self.facts.build, self.model, self.quantization, gpus, place.offloaded)

    @property
    def probeable(self) -> bool:
        """Whether a speed probe would be sent, if the lane were idle. A probe never loads a model."""
        return self.state is State.UP and self.loaded and not self.probes_paused and Api.CHAT not in self.limits.lacks

    @property
    def paused_answers(self) -> int:
        """Those that wait to resume here. Other replicas' show only once it is drained, as reservations."""
        return len(self.paused) + (len(self.reservations) if self.state is State.DRAINED else 0)

    @property
    def in_use(self) -> bool:
        return bool(self.paused or self.gateway_leases)

    @property
    def gateway_leases(self) -> list[Lease]:
        return [lease for lease in self.leases if not lease.is_outside]

    @property
    def lead(self) -> "Lane":
        """The one that has the outside work of all that are counted together."""
        return min((self, *self.counted_with), key=lambda lane: lane.id) if self.counted_with else self

    @property
    def outside_nearby(self) -> int:
        """The outside streams on its hardware."""
        return sum(lane.outside.streams or 0 for lane in {self.lead, *self.neighbours})

    @property
    def has_free_slot(self) -> bool:
        return len(self.leases) < self.slots

    @property
    def idle(self) -> bool:
        """Whether its hardware is: neighbours count."""
        return not self.leases and not any(lane.leases for lane in self.neighbours)

    def context_asked(self, demand: Demand) -> int | None:
        return demand.context if demand.context and self.server.engine.heeds_context else None

    def context_for(self, demand: Demand) -> int | None:
        return self.context_asked(demand) or self.context

    def is_loaded_with(self, context: int | None) -> bool:
        """None stands for the server's own default."""
        return self.facts.loaded_context == context if context and self.facts else self.loaded

    def prompt_tokens(self, demand: Demand) -> int:
        return demand.counted.get(self.name) or self.profile.tokenizer.estimate(demand.prompt)

    def settling(self, now: float) -> float:
        """Seconds for which it may still be in the step of a preempted prefill. Any token shows its end."""
        stopped_at, ends_by = self.stopped_prefill
        if now >= ends_by or any(each.state.watched and each.state.counted_at > stopped_at for each in self.leases):
            return 0
        return ends_by - now

    def load(self, now: float, leases: list[Lease] | None = None) -> Load:
        """Of these leases, or else of all."""
        leases = self.leases if leases is None else leases
        if not leases:
            return IDLE
        batch, context, pool, floor, decoding, probes = 0, 0.0, 0.0, 0.0, False, 0
        for lease in leases:
            state = lease.state
            tokens = state.tokens if state.watched else lease.tokens_at(now)
            batch += lease.slots
            context += (state.prefill.tokens + tokens) * lease.slots
            if self.limits.context_pool:
                pool += pool_need(state.prefill.tokens, lease.max_tokens, lease.slots, lease.set_aside, tokens)
            if state.floor > floor:
                floor = state.floor
            decoding = decoding or lease.decodes
            if lease.route == OWN_ROUTE:
                probes += 1
        return Load(batch, context, pool, floor, decoding, probes)

    def step(self, load: Load) -> tuple[float, float] | None:
        """Likely and planned seconds per token, with no neighbour busy."""
        return self.profile.curve.predict(load.batch, load.context) if load.decoding else (0, 0)


def pool_need(
    prompt: int, max_tokens: int | None, slots: int, set_aside: int = POOL_OUTPUT, written: float = 0
) -> float:
    """Room is kept ahead of the output, since an overflow kills every stream in the pool."""
    ahead = max(set_aside, written + POOL_OUTPUT / 2)
    return (prompt + (ahead if max_tokens is None else min(max_tokens, ahead))) * slots


def limits_of(lane: Lane) -> Limits:
    settings, facts = lane.settings, lane.facts or Facts("")
    context = _context(settings, facts, lane.server.engine.truncates)
    pool = settings.context_pool or (context if lane.overflowed else facts.context_pool)
    slots = 1 if facts.one_slot else settings.slots or facts.slots
    lacks = facts.lacks | (frozenset(Api) - SOUND) if settings.speech_only else facts.lacks
    return Limits(slots, context, pool, _sparsity(settings, facts), lacks)


def _context(settings: models.Lane, facts: Facts, truncates: bool) -> int | None:
    if not facts.context_is_ours:
        return None  # so the first request loads the model, and sees the context that we get
    if truncates and not facts.loaded and settings.context:
        return settings.context  # the engine's figure is only remembered, and the admin may know better
    return min(filter(None, (settings.context, facts.context)), default=None)


def _sparsity(settings: models.Lane, facts: Facts) -> Sparsity | None:
    experts = settings.experts or models.Experts()
    counts = (experts.total, experts.active) if experts.total and experts.active else facts.experts
    offloaded = experts.offloaded or facts.offloaded
    limit = experts.max_touched or (MAX_TOUCHED_OFFLOADED if offloaded else MAX_TOUCHED)
    return Sparsity(*counts, limit, experts.max_touched is not None, offloaded) if counts else None
