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

    def with_lane_like(self, entry: str, same_host: bool = False) -> "PaperFleet":
        """The new lane serves the same routes, and unless `same_host` has hardware of its own."""
        self._require(entry)
        twin = next(name for number in count(1) if (name := f"{entry}+{number}") not in self.servers)
        own_hardware = {} if same_host else {"host": f"the host of {twin}", "exclusive": None}
        settings = self.config.lanes[entry].model_copy(update=own_hardware)
        config = _replacing(self.config, entry, [entry, twin], self.config.lanes | {twin: settings})
        return PaperFleet(config, {**self.servers, twin: self.servers[entry]})

    def without_lane(self, entry: str) -> "PaperFleet":
        self._require(entry)
        lanes = {name: lane for name, lane in self.config.lanes.items() if name != entry}
        return PaperFleet(_replacing(self.config, entry, [], lanes), {name: self.servers[name] for name in lanes})

    def _require(self, entry: str) -> None:
        if entry not in self.servers:
            raise CannotPlan(f"There is no lane `{entry}` under `lanes`; {suggest(entry, self.servers)}")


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
    newest_first = sorted(profiles.items(), key=lambda item: -item[1].saved_at)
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
        alike = [saved for saved in candidates if same_model(saved.about.model) == same_model(lane.model)]
        # An engine may know the model by another name than the file's.
        renamed = [saved for saved in candidates if saved.about.lane == entry and not lane.speed.decode]
        return (alike or renamed)[:1]
    of_several = [saved for saved in candidates if saved.about.lane.endswith(f"/{saved.about.model}")]
    if not of_several or of_several[0] is not candidates[0]:
        return candidates[:1]
    return list({saved.about.model: saved for saved in reversed(of_several)}.values())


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
    if lane.model and same_model(lane.model) != same_model(name):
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
