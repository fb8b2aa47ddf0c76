"""A server: one engine address, as its watcher last reported it."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from gateway.core.fleet.residency import Residency
from gateway.domain import Facts, State, same_model


class Naming(Enum):
    """Which model names a server answers to."""

    LISTED = auto()
    ANY_FOR_ITS_ONE = auto()  # it has one model, and ignores the name
    PERHAPS_UNLISTED = auto()  # it may serve more than it lists


class Traits(NamedTuple):
    """What admission must know of a kind of engine."""

    name: str = "openai"
    naming: Naming = Naming.PERHAPS_UNLISTED
    default_slots: int = 4
    truncates: bool = False  # it cuts a long prompt instead of refusing it
    counts: bool = False  # it has a tokenizer to ask
    counts_by_prefill: bool = False  # it has none, but can be asked under a lease to count, perhaps by a prefill
    to_raise_context: str = ""  # what to set, where its default is far under most models' own
    caches: bool = False  # a slot is known to keep its last prompt
    skips_cache: bool = False  # a request can turn the cache off, which is all that keeps cache groups apart
    shares_cache: bool = False  # one request's cached prompt serves others at the same time
    keeps_prompts: bool = False  # a prompt stays cached after its slot has gone to another
    read_step: int = 2048  # prompt tokens that it reads before it notices that a client has left
    slices: bool = False  # it can be sent a prefix of a prompt's exact tokens
    evicts_idle_first: bool = False  # to load a model, it never evicts one that is answering while another is idle
    heeds_context: bool = False  # a request may say with what context its model is to be loaded
    may_continue: bool = False  # it can carry on from half an answer, if the model's template allows
    infills: bool = False  # it is known to have /infill


class ServerReport(NamedTuple):
    id: int  # the same for as long as the address and its settings are
    state: State = State.LOADING
    detail: str = ""  # why it is not up
    engine: Traits = Traits()
    identified: bool = False  # `engine` is more than the default
    models: tuple[Facts, ...] = ()  # the last known, which outlive an outage
    starts: int = 0  # how often it has come up
    pod: str = ""  # its address, if it is one of those of a lane with `discover`
    responsive: bool = True  # False while its health checks time out


def server_name(entry: str, pod: str) -> str:
    """`entry` is a key under `lanes`."""
    return f"{entry}@{pod}" if pod else entry


@dataclass(slots=True, eq=False)
class Server:
    report: ServerReport
    residency: Residency = field(default_factory=Residency)

    def __post_init__(self) -> None:
        if self.report.models:
            self.residency.take_report(self.report.models, in_use=set())

    @property
    def id(self) -> int:
        return self.report.id

    @property
    def state(self) -> State:
        return self.report.state

    @property
    def engine(self) -> Traits:
        return self.report.engine

    @property
    def listing(self) -> list[tuple[str, tuple[str, ...], str]]:
        """What lanes and routes are built from."""
        return [(facts.model, facts.aliases, facts.runner) for facts in self.report.models]

    def find(self, name: str) -> Facts | None:
        """The model that a lane's `model` key means."""
        models, engine = self.report.models, self.engine
        if engine.naming is Naming.ANY_FOR_ITS_ONE:
            return next(iter(models), None)
        exact = (facts for facts in models if facts.model == name)
        alike = (facts for facts in models if same_model(facts.model) == same_model(name))
        found = next(exact, None) or self._by_alias(name) or next(alike, None)
        if not found and engine.naming is Naming.PERHAPS_UNLISTED and (models or self.state is State.UP):
            return Facts(name, slots=engine.default_slots)
        return found

    def _by_alias(self, name: str) -> Facts | None:
        found = next((facts for facts in self.report.models if name in facts.aliases), None)
        if found and not self.aliases_are_synonyms:
            return replace(found, model=name, aliases=())
        return found

    @property
    def aliases_are_synonyms(self) -> bool:
        """A proxy must be sent the alias itself: llama-swap can set request fields by it."""
        return self.engine.naming is Naming.LISTED
