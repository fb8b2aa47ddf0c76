"""A route: a model name that clients ask for, and the lanes that may serve it."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from cachetools import LRUCache

from gateway.config import models
from gateway.core.fleet.lane import Lane
from gateway.core.model.prefixes import landmarks
from gateway.domain import POOL_OUTPUT, Api, Demand, ModelTie, Prompt

DEFAULT_SETTINGS = models.Route()
REPLY_MEMORY = 8  # replies
TYPICAL_REPLY = 256  # tokens, until the route has had one
HOMES_PER_LANE = 32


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
    cursor: int = 0  # these two serve only a large route: see `tiers.candidates`
    _homes: LRUCache[bytes, Lane] = field(init=False)  # by the deepest landmarks of a prompt

    def __post_init__(self) -> None:
        self.members = {lane: place for place, lane in enumerate(self.lanes)}
        self._homes = LRUCache(HOMES_PER_LANE * max(len(self.lanes), 1))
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

    def serves_below_floor(self, demand: Demand) -> bool:
        return not demand.own_floor and self.settings.below_floor == "serve"

    def expected_tokens(self, demand: Demand) -> float:
        """How long an attempt's answer is likely to be. Clients set limits far above what is written."""
        limit = demand.max_tokens
        usual = self.usual_reply or (TYPICAL_REPLY if limit is None else POOL_OUTPUT)
        if demand.resume:
            usual = max(usual - demand.resume.written, usual / 2)
        return usual if limit is None else min(limit, usual)

    def home_of(self, prompt: Prompt) -> Lane | None:
        """The lane that had the latest prompt to begin as this one does."""
        return next((self._homes[mark] for mark in landmarks(prompt.blocks) if mark in self._homes), None)

    def note_choice(self, prompt: Prompt, chosen: Lane, last_looked_at: Lane) -> None:
        self.cursor = self.members.get(last_looked_at, self.cursor)
        self.note_home(prompt.blocks, chosen)

    def note_home(self, blocks: bytes, lane: Lane) -> None:
        for mark in landmarks(blocks)[:2] if len(self.lanes) > 1 and lane in self.members else ():
            self._homes[mark] = lane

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
