"""One request's way through a replay: what it asks of the scheduler, and how it fares."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.config.models import Key
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.domain import FLOOR_TOKENS, Code, Demand, ModelTie, Priority, Prompt, Resume
from gateway.plan.traffic import Arrival, floor_of, priority_of, start_within_of

LEFT = "client_left"


@dataclass(slots=True, eq=False)
class Visit:
    """Times are the replay's."""

    arrival: Arrival
    demand: Demand  # for its current attempt
    reply: int  # tokens, after its route's limit
    floor: float
    asked_at: float  # for its current attempt
    came_at: float  # before its asides
    written: int = 0  # tokens, in the attempts that have ended
    read_before_pause: int = 0  # tokens
    first_at: float | None = None
    ended_at: float = 0
    error: str | None = None
    pauses: int = 0
    waits: dict[Code, float] = field(default_factory=dict)  # seconds in the queue, by the rule that held it

    @classmethod
    def of(cls, name: str, arrival: Arrival, route: Route, key: Key | None, now: float) -> "Visit":
        terms = route.settings
        terms_key = None if arrival.is_aside else key
        floor = floor_of(terms, terms_key) if arrival.floor is None else arrival.floor
        start_within = start_within_of(terms, terms_key) if arrival.start_within is None else arrival.start_within
        limit = min(filter(None, (arrival.max_tokens, terms.max_tokens)), default=None)
        may_pause = terms.pause == "auto" and terms.continuation != "never" and not (key and key.pause == "never")
        near_a_limit = arrival.prompt >= route.least_context
        demand = Demand(
            id=name,
            route=route.name,
            arrived=now,
            deadline=now + terms.max_wait,
            max_wait=terms.max_wait,
            start_within=start_within or None,
            refuse_late=terms.late == "refuse",
            pausable=arrival.pausable and may_pause,
            prompt=Prompt(fixed=arrival.prompt, length=arrival.prompt, prefixes=arrival.prefixes),
            max_tokens=limit,
            floor=floor,
            own_floor=arrival.strict,
            priority=priority_of(terms, key) if arrival.priority is None else arrival.priority,
            key=arrival.key,
            max_streams=key.max_streams if key else None,
            counted={lane.name: arrival.prompt for lane in route.all_lanes} if near_a_limit else {},
        )
        return cls(arrival, demand, min(arrival.reply, limit or arrival.reply), floor, now, now)

    def ask_for_rest(self, resume: Resume, written: int, floor_lost: bool, lane: Lane) -> None:
        """After a pause, as `relay/retries.py` does. `written` is by the attempt that `lane` has just ended."""
        demand, now = self.demand, resume.paused_at
        self.written, self.pauses, self.asked_at = self.written + written, self.pauses + 1, now
        tokens = self.arrival.prompt + self.written
        self.demand = replace(
            demand,
            retry=True,
            has_queued=bool(self.waits),
            resume=resume,
            deadline=now + demand.max_wait - resume.waited,
            floor=0 if floor_lost else demand.floor,
            prompt=demand.prompt._replace(fixed=tokens, length=tokens),
            max_tokens=demand.max_tokens and demand.max_tokens - written,
            continues=self.written > 0,
            model=ModelTie(lane.model_name) if self.written else None,
            counted={},
        )

    @property
    def is_batch(self) -> bool:
        return self.demand.priority is Priority.LOW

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
