"""A lease: one request's place on a lane, from admission to the engine's last byte."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from gateway.domain import OUTSIDE_ROUTE, POOL_OUTPUT, Priority, Way

OVERDUE, OVERDUE_GRACE = 1.1, 0.25  # a prefill is overdue after so many times its predicted time, and so many seconds


class Prefill(NamedTuple):
    """What a prompt is expected to take on its lane. Times are seconds, and 0 while the lane's speed is unknown."""

    tokens: int = 0
    uncached: int = 0
    stall: float = 0  # for which the uncached part freezes other streams
    whole_stall: float = 0  # the same, if the cache should miss
    step: float = 0  # the part of it that cannot be stopped once it has begun
    slice_tokens: int = 0  # the size of its next slice, if it is prefilled in slices
    begins_at: float = math.inf  # when `stall` starts to run down

    @property
    def cached(self) -> int:
        return self.tokens - self.uncached


@dataclass(slots=True, eq=False)
class LeaseState:
    """What changes while a lease runs. Only `LeaseBook` writes it."""

    prefill: Prefill
    floor: float = 0  # 0 when it has none, is served below it, or has lost it for good
    step: float = 0  # planned seconds per token; 0 if unknown
    stoppable: bool = False  # it may be preempted before its first token
    way: Way = Way.RUN_ON  # and how it gives way after it
    why_not_resumed: str = ""  # unless its way is to resume
    watched: bool = True  # False while its tokens cannot be seen, so that they are credited instead
    first_at: float | None = None  # when its first token came
    tokens: float = 0  # how many it had at `counted_at`
    counted_at: float = 0


class Lease(Struct, frozen=True, eq=False):
    """The terms on which a request was admitted."""

    id: str
    lane: str  # the lane's id, which outlives a change of name
    admitted_at: float
    state: LeaseState
    request: str = ""  # the id of its request
    key: str = ""
    route: str = ""
    priority: int = Priority.NORMAL
    slots: int = 1
    max_tokens: int | None = None
    expected_tokens: float = 0  # of this attempt. Only ranking may rest on it, never safety.
    set_aside: int = POOL_OUTPUT
    context: int | None = None  # as in Demand, if its lane heeds it
    start_by: float = math.inf  # when its first token is due
    resume_by: float | None = None  # the same for a resumed answer, whose reserve is then used up
    protected_until: float = 0  # before this, only a floor's defence may preempt it
    restartable: bool = False  # it can still give way by a restart, should it turn out not to resume
    loss: float = 1  # the share of its prefill so far that a preemption is expected to lose
    # For display:
    asked_floor: float = 0  # whether or not it is defended
    written_before: int = 0  # tokens of its answer, in attempts that were paused or failed
    answer_began: float | None = None  # when the first of those came

    @property
    def name(self) -> str:
        """Unique among replicas."""
        return f"{self.request} {self.id}"

    @property
    def is_outside(self) -> bool:
        """Whether it only stands in for a request that did not come through the gateway."""
        return self.route == OUTSIDE_ROUTE

    @property
    def prompt_tokens(self) -> int:
        return self.state.prefill.tokens

    @property
    def decodes(self) -> bool:
        """False for a request that only prefills, such as one for embeddings."""
        return self.max_tokens != 0

    def in_prefill(self, now: float) -> bool:
        """Whether the engine is still on its prompt. An unwatched lease's first token is a prediction."""
        first_at = self.state.first_at
        return first_at is None or first_at > now

    def has_running_floor(self, now: float) -> bool:
        """Whether standing still spends its reserve."""
        return bool(self.state.floor) and (self.resume_by is not None or not self.in_prefill(now))

    def stall_left(self, now: float) -> float:
        """Seconds of its prefill that are still to come. One that is overdue has probably missed the cache."""
        first_at, prefill = self.state.first_at, self.state.prefill
        if first_at is not None and first_at <= now:
            return 0
        if prefill.whole_stall <= OVERDUE_GRACE:  # too short to count down
            return prefill.stall
        elapsed = max(now - prefill.begins_at, 0)
        if elapsed > OVERDUE * prefill.stall + OVERDUE_GRACE:
            return max(prefill.whole_stall - elapsed, min(2 * prefill.step, prefill.whole_stall))
        if prefill.slice_tokens:  # the end of each slice is reported
            elapsed = min(elapsed, prefill.step)
        return max(prefill.stall - elapsed, min(prefill.stall, OVERDUE_GRACE))

    def unstoppable_stall(self, now: float) -> float:
        """Seconds for which the engine would go on with its prefill, were it preempted now."""
        return min(self.state.prefill.step, self.stall_left(now))

    def tokens_at(self, now: float) -> float:
        state = self.state
        if state.watched or not state.step:
            return state.tokens
        return state.tokens + max(now - state.counted_at, 0) / state.step
