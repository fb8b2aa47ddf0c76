"""One request's way through a replay: what it asks of the scheduler, and how it fares."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.config.models import Key
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.domain import FLOOR_TOKENS, Code, Demand, ModelTie, Priority, Prompt, Resume
from gateway.engines.resuming import RESUMING
from gateway.plan.traffic import BYTES_PER_TOKEN, Arrival
from gateway.relay.call import Asker
from gateway.relay.demand import first_demand
from gateway.relay.retries import Retries

LEFT = "client_left"
NOT_RESUMABLE = dict.fromkeys(RESUMING, "it was not resumable when it was recorded")


@dataclass(slots=True, eq=False)
class Visit:
    """Times are the replay's."""

    arrival: Arrival
    retries: Retries
    demand: Demand  # for its current attempt
    reply: int  # tokens, after its route's limit
    floor: float
    asked_at: float  # for its current attempt
    came_at: float  # before its asides
    written: int = 0  # tokens, in the attempts that have ended
    cached_at_pause: int = 0  # tokens
    floor_lost: bool = False
    first_at: float | None = None
    ended_at: float = 0
    error: str | None = None
    pauses: int = 0
    waits: dict[Code, float] = field(default_factory=dict)  # seconds in the queue, by the rule that held it

    @classmethod
    def of(cls, name: str, arrival: Arrival, route: Route, key: Key | None, now: float) -> "Visit":
        limit = min(filter(None, (arrival.max_tokens, route.settings.max_tokens)), default=None)
        near_a_limit = arrival.prompt >= route.least_context
        asker = Asker(
            key_name=arrival.key,
            key=key,
            floor=arrival.floor,
            priority=arrival.priority,
            start_within=arrival.start_within,
        )
        demand = first_demand(
            asker,
            route,
            now,
            final=not arrival.is_aside,
            may_restart=arrival.restartable,
            why_not_resumed={} if arrival.resumable else NOT_RESUMABLE,
            max_tokens=limit,
            id=name,
            prompt=_prompt(arrival, written=0),
            counted={lane.name: arrival.prompt for lane in route.all_lanes} if near_a_limit else {},
        )
        demand = replace(demand, own_floor=arrival.strict)
        reply = min(arrival.reply, limit or arrival.reply)
        return cls(arrival, Retries(demand), demand, reply, demand.floor, now, now)

    def paused(self, resume: Resume, tokens: int, lane: Lane) -> None:
        """Makes its next demand, after an attempt that has decoded so many `tokens` on `lane`."""
        retries, limit = self.retries, self.demand.max_tokens
        self.pauses, self.asked_at = self.pauses + 1, resume.paused_at
        retries.paused(resume, self.floor_lost)
        if retries.restarted:
            self.written, self.first_at = 0, None
        elif tokens:
            self.written += tokens
            prompt = _prompt(self.arrival, self.written)
            retries.ask_for_rest(self.demand.api, prompt, limit and limit - tokens, ModelTie(lane.model_name))
        self.demand = retries.next_demand(resume.paused_at)

    @property
    def is_batch(self) -> bool:
        return self.demand.priority is Priority.LOW

    @property
    def tokens(self) -> int:
        return self.arrival.prompt + self.written

    @property
    def first_token(self) -> float | None:
        return None if self.first_at is None else self.first_at - self.came_at

    @property
    def start_kept(self) -> bool | None:
        target = self.demand.start_within
        if target is None or (self.error == LEFT and self.ended_at - self.came_at <= target):
            return None
        return self.first_token is not None and self.first_token <= target

    @property
    def floor_kept(self) -> bool | None:
        if not self.floor or self.error or self.first_at is None or self.written < FLOOR_TOKENS:
            return None
        return self.written - 1 >= self.floor * (self.ended_at - self.first_at)

    @property
    def good(self) -> bool | None:
        """As in a record: None if it was promised nothing, or if its client left before it had missed anything."""
        if not (self.floor or self.demand.start_within):
            return None
        if self.start_kept is False or self.floor_kept is False:
            return False
        return None if self.error == LEFT else not self.error


def _prompt(arrival: Arrival, written: int) -> Prompt:
    """Its prompt, followed by so many tokens of its answer."""
    tokens = arrival.prompt + written
    return Prompt(fixed=tokens, length=tokens * BYTES_PER_TOKEN, blocks=arrival.prefixes.blocks(arrival.prompt))
