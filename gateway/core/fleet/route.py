"""A route: a model name that clients ask for, and the lanes that may serve it."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from gateway.config import models
from gateway.core.fleet.lane import Lane
from gateway.domain import Api, ModelTie

DEFAULT_SETTINGS = models.Route()
REPLY_MEMORY = 8  # replies


@dataclass(eq=False)
class Route:
    name: str
    settings: models.Route
    lanes: tuple[Lane, ...]
    fallback: tuple[Lane, ...] = ()
    members: dict[Lane, int] = field(init=False)  # each lane's place in `lanes`
    least_context: float = field(init=False)
    group: str = ""  # see `shares`
    usual_reply: float | None = None  # tokens, a moving mean
    cursor: int = 0  # these two serve only a large route: see `ranking.shortlist`
    homes: OrderedDict[bytes, Lane] = field(default_factory=OrderedDict)

    def __post_init__(self) -> None:
        self.members = {lane: place for place, lane in enumerate(self.lanes)}
        self.measure()

    def measure(self) -> None:
        """To be called when a lane's context changes."""
        self.least_context = min((lane.context for lane in self.all_lanes if lane.context), default=float("inf"))

    def embedding_model(self, besides: Container[str]) -> ModelTie:
        """That of its first lane that embeds, since two models' vectors cannot be compared.

        `besides` names lanes that have turned out not to embed. While that lane has not told its model, none matches.
        """
        able = (lane for lane in self.all_lanes if Api.EMBEDDINGS not in lane.limits.lacks and lane.name not in besides)
        return next((ModelTie(lane.model_name) for lane in able), ModelTie("", or_any_member=True))

    def note_reply(self, tokens: int) -> None:
        usual = tokens if self.usual_reply is None else self.usual_reply
        self.usual_reply = usual + (tokens - usual) / REPLY_MEMORY

    @property
    def is_urgent(self) -> bool:
        return bool(self.settings.floor or self.settings.start_within)

    @property
    def all_lanes(self) -> tuple[Lane, ...]:
        return self.lanes + self.fallback

    @cached_property
    def lane_ids(self) -> frozenset[str]:
        return frozenset(lane.id for lane in self.lanes)

    @cached_property
    def rivals(self) -> tuple[str, ...]:
        """The routes that want the same hardware, in order of name."""
        near = {other for lane in self.all_lanes for other in lane.around}
        return tuple(sorted({name for lane in near for name in lane.routes}))
