"""A fleet on paper: a routes file, and what is known of each lane without asking its engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from gateway.config import models
from gateway.config.mistakes import suggest
from gateway.core.fleet.lane import digest
from gateway.core.fleet.server import Naming, ServerReport, Traits
from gateway.domain import Facts, State, same_model
from gateway.engines.watcher import ENGINES
from gateway.plan.errors import CannotPlan
from gateway.runtime.profiles import Saved


class Model(NamedTuple):
    """One model of a server."""

    facts: Facts
    saved: Saved | None
    assumptions: tuple[str, ...]


class Server(NamedTuple):
    engine: Traits
    models: tuple[Model, ...]  # none if nothing is known of its speed


@dataclass(frozen=True, slots=True)
class PaperFleet:
    config: models.Config
    servers: Mapping[str, Server]  # by key under `lanes`

    @classmethod
    def of(cls, config: models.Config, profiles: Mapping[str, Saved]) -> "PaperFleet":
        """`profiles` are by lane id. A lane with `discover` has as many pods as when its profile was saved."""
        fleet = cls(config, {entry: _server(entry, lane, profiles) for entry, lane in config.lanes.items()})
        for entry in [entry for entry, lane in config.lanes.items() if lane.discover]:
            pods = max((model.saved.about.pods for model in fleet.servers[entry].models if model.saved), default=1)
            for _ in range(pods - 1):
                fleet = fleet.with_lane_like(entry, same_host=bool(config.lanes[entry].host))
        return fleet

    def reports(self) -> dict[str, ServerReport]:
        """What the servers' watchers would say."""
        reports = {}
        for number, (entry, server) in enumerate(self.servers.items()):
            state, facts = State.UP if server.models else State.DOWN, tuple(model.facts for model in server.models)
            reports[entry] = ServerReport(number, state, "", server.engine, True, facts)
        return reports

    def with_lane_like(self, name: str, same_host: bool = False) -> "PaperFleet":
        """The new lane serves the same routes, and unless `same_host` has hardware of its own."""
        entry, chosen = self._find(name)
        twin = next(name for number in count(1) if (name := f"{entry}+{number}") not in self.servers)
        own_hardware = {} if same_host else {"host": f"the host of {twin}", "exclusive": None}
        settings = self.config.lanes[entry].model_copy(update=own_hardware)
        config = _replacing(self.config, entry, [entry, twin], self.config.lanes | {twin: settings})
        return PaperFleet(config, {**self.servers, twin: self.servers[entry]._replace(models=chosen)})

    def without_lane(self, name: str) -> "PaperFleet":
        entry, chosen = self._find(name)
        server = self.servers[entry]
        if others := tuple(model for model in server.models if model not in chosen):
            return PaperFleet(self.config, {**self.servers, entry: server._replace(models=others)})
        lanes = {name: lane for name, lane in self.config.lanes.items() if name != entry}
        return PaperFleet(_replacing(self.config, entry, [], lanes), {name: self.servers[name] for name in lanes})

    def _find(self, name: str) -> tuple[str, tuple[Model, ...]]:
        """The entry and the models that a name means. As in status, it is ENTRY, with @POD or /MODEL or both."""
        known = {entry: (entry, server.models) for entry, server in self.servers.items()}
        for entry, server in self.servers.items():
            for model in server.models:
                for spelling in (model.facts.model, model.facts.model.removesuffix(":latest")):
                    known.setdefault(f"{entry}/{spelling}", (entry, (model,)))
        if found := known.get(name) or known.get(self._on_any_pod(name)):
            return found
        raise CannotPlan(f"There is no lane `{name}` in the file or the profiles; {suggest(name, known)}")

    def _on_any_pod(self, name: str) -> str:
        """Pods on paper are all alike and have no addresses, so the last one stands for that which is named."""
        entry, at, rest = name.partition("@")
        lane = self.config.lanes.get(entry)
        if not (at and lane and lane.discover):
            return name
        pods = [each for each in self.servers if each == entry or each.startswith(f"{entry}+")]
        _, slash, model = rest.partition("/")
        return pods[-1] + slash + model


def _replacing(config: models.Config, entry: str, others: list[str], lanes: dict[str, models.Lane]) -> models.Config:
    """With these `lanes`, and with `others` wherever a route names `entry` or one of its models."""

    def replaced(names: list[str]) -> list[str]:
        result = []
        for name in names:
            means_it = name == entry or (name.startswith(f"{entry}/") and name not in config.lanes)
            result += [other + name.removeprefix(entry) for other in others] if means_it else [name]
        return result

    routes = {
        name: route.model_copy(update={"lanes": replaced(route.lanes), "fallback": replaced(route.fallback)})
        for name, route in config.routes.items()
    }
    return config.model_copy(update={"lanes": lanes, "routes": routes})


def _server(entry: str, lane: models.Lane, profiles: Mapping[str, Saved]) -> Server:
    writing = (item for item in profiles.items() if item[1].samples)  # a lane that only transcribes has a profile too
    newest_first = sorted(writing, key=lambda item: -item[1].saved_at)
    at_its_address = [saved for lane_id, saved in newest_first if lane_id == digest(lane.url, saved.about.model)]
    of_its_name = [saved for _, saved in newest_first if saved.about.lane in (entry, f"{entry}/{saved.about.model}")]
    found = _its_own(entry, lane, at_its_address)
    doubts: tuple[str, ...] = ()
    if not found and not lane.speed.decode:
        found, doubts = _its_own(entry, lane, of_its_name), ("its profile was measured at another address",)
    engine = _traits(lane, found[0] if found else None)
    if found:
        return Server(engine, tuple(_model(lane, engine, saved.about.model, saved, doubts) for saved in found))
    return Server(engine, (_model(lane, engine, lane.model or entry, None, ()),) if lane.speed.decode else ())


def _its_own(entry: str, lane: models.Lane, candidates: list[Saved]) -> list[Saved]:
    """The profiles of the models that the lane serves now. `candidates` are newest first, and may be of past ones."""
    if lane.model:
        alike = [saved for saved in candidates if _is_of(saved, lane.model)]
        # An engine may know the model by another name than the file's.
        renamed = [saved for saved in candidates if saved.about.lane == entry and not lane.speed.decode]
        return (alike or renamed)[:1]
    of_several = [saved for saved in candidates if saved.about.lane.endswith(f"/{saved.about.model}")]
    if not of_several or of_several[0] is not candidates[0]:
        return candidates[:1]
    listed = of_several[0].about.listed
    current = [saved for saved in of_several if listed is None or digest(saved.about.model) in listed]
    return list({saved.about.model: saved for saved in reversed(current)}.values())


def _is_of(saved: Saved, model: str) -> bool:
    """`model` is a lane's setting, for which its engine may have another name."""
    return saved.about.asked_model == model or same_model(saved.about.model) == same_model(model)


def _traits(lane: models.Lane, saved: Saved | None) -> Traits:
    kind = ENGINES.get(saved.about.engine if saved else lane.engine or "", ENGINES["openai"])
    traits: dict[str, Any] = {name: getattr(kind, name) for name in Traits._fields}
    traits["naming"] = Naming.ANY_FOR_ITS_ONE if lane.model else Naming.LISTED
    for name in ("keeps_prompts", "slices", "may_continue") if saved else ():
        if saved and (seen := getattr(saved.about, name)) is not None:
            traits[name] = seen
    return Traits(**traits)


def _model(lane: models.Lane, engine: Traits, name: str, saved: Saved | None, doubts: tuple[str, ...]) -> Model:
    slots = saved.about.slots if saved else None
    if not (slots or lane.slots):
        doubts += (f"`slots: {engine.default_slots}` is assumed",)
    if saved is None:
        if not lane.engine:
            doubts += ("a plain OpenAI server is assumed, as it has no `engine`",)
        return Model(Facts(name, slots=engine.default_slots), None, doubts)
    if lane.model and not _is_of(saved, lane.model):
        doubts += (f"its profile is of the model {name}",)
    about = saved.about
    facts = Facts(
        name,
        slots=slots or engine.default_slots,
        context=lane.context or about.context,
        context_pool=about.context_pool,
        quantization=about.quantization,
        experts=about.experts,
    )
    return Model(facts, saved, doubts)
