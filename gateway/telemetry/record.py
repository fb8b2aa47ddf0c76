"""What happened to one request. Durations are seconds, and speeds tokens per second."""

import time
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct, field

from gateway.domain import FLOOR_TOKENS, Code, Reason

OK, CANCELLED, PAUSED = "ok", "cancelled", "paused"
CLIENT_LEFT = 499  # nginx's status for it
MOST_REASONS = 32


class Why(Struct, gc=False):
    lane: str
    code: str
    message: str


class Attempt(Struct, gc=False):
    lane: str
    engine: str
    model: str
    route: str
    step: str | None = None
    aside: bool = False  # the gateway reads this answer itself, instead of relaying it
    continues: bool = False
    wait: float = 0
    floor: float = 0
    below_floor: bool = False
    predicted_speed: float | None = None
    speed: float | None = None
    first_token: float | None = None
    seconds: float = 0
    prompt_tokens: int | None = None
    tokens: int = 0
    prompt_cut: bool = False
    outcome: str = CANCELLED

    @property
    def floor_kept(self) -> bool | None:
        return self.speed >= self.floor if self.floor and self.speed and self.tokens >= FLOOR_TOKENS else None


class Record(Struct, dict=True):
    id: str
    api: str
    time: float = field(default_factory=time.time)
    key: str | None = None
    route: str | None = None
    chosen: str | None = None  # by a dispatch route
    defaulted: str | None = None  # why that was its default: timeout, refused or invalid
    stream: bool = False
    status: int = 200  # for an error inside a stream, the status that it would have had
    error: str | None = None
    lane: str | None = None
    model: str | None = None
    floor: float = 0
    below_floor: bool = False
    wait: float = 0
    wait_cause: str | None = None
    reasons: list[Why] = []
    first_token: float | None = None
    seconds: float = 0
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    prompt_cut: bool = False
    predicted_speed: float | None = None
    speed: float | None = None
    floor_kept: bool | None = None
    trace_id: str | None = None
    attempts: list[Attempt] = []

    def __post_init__(self) -> None:
        # Outside the fields, and so never written.
        self.began = time.monotonic()
        self._first_at = self._last_at = 0.0

    def note_wait(self, seconds: float, cause: Code | None, reasons: Iterable[Reason]) -> None:
        self.wait += seconds
        self.wait_cause = cause or self.wait_cause
        for reason in islice(reasons, MOST_REASONS - len(self.reasons)):
            if (why := Why(reason.lane, reason.code, reason.message)) not in self.reasons:
                self.reasons.append(why)

    def note_tokens(self, attempt: Attempt, first_at: float, last_at: float) -> None:
        if not attempt.aside:
            self._first_at, self._last_at = self._first_at if attempt.continues else first_at, last_at

    def close(self) -> None:
        """Sums up the attempts."""
        self.seconds = time.monotonic() - self.began
        self.first_token = self._first_at - self.began if self._first_at else None
        answer: list[Attempt] = []  # those that wrote what the client got
        for attempt in self.attempts:
            if not attempt.aside:
                answer = [*answer, attempt] if attempt.continues else [attempt]
            elif attempt.outcome == OK:
                self.prompt_tokens = (self.prompt_tokens or 0) + (attempt.prompt_tokens or 0)
                self.completion_tokens += attempt.tokens
            self.prompt_cut = self.prompt_cut or attempt.prompt_cut
        if not answer:
            return
        first, last, tokens = answer[0], answer[-1], sum(attempt.tokens for attempt in answer)
        self.lane, self.model, self.predicted_speed, self.speed = (
            last.lane,
            last.model,
            first.predicted_speed,
            first.speed,
        )
        self.below_floor = any(attempt.below_floor for attempt in answer)
        self.completion_tokens += tokens
        if prompt := first.prompt_tokens or (last.prompt_tokens and last.prompt_tokens - tokens + last.tokens):
            self.prompt_tokens = (self.prompt_tokens or 0) + prompt
        if len(answer) > 1 and self._last_at > self._first_at:  # the client also sat through the change of lanes
            self.speed = (tokens - 1) / (self._last_at - self._first_at)
        if self.floor and self.speed and tokens >= FLOOR_TOKENS:
            self.floor_kept = self.speed >= self.floor

    def describe(self) -> str:
        parts = [time.strftime("%H:%M:%S", time.localtime(self.time)), self.id, str(self.status), self.route or "-"]
        parts += [f"on {' > '.join(attempt.lane for attempt in self.attempts)}"] if self.attempts else []
        parts += [f"key {self.key}"] if self.key else []
        parts += [f"waited {self.wait:.1f} s ({self.wait_cause})"] if self.wait_cause else []
        parts += [f"{self.completion_tokens} tokens"] if self.completion_tokens else []
        parts += [f"{self.speed:.1f} tok/s"] if self.speed else []
        if self.floor_kept is not None:
            parts.append(f"floor {self.floor:g} {'kept' if self.floor_kept else 'missed'}")
        return "  ".join([*parts, f"{self.seconds:.2f} s", self.error or ""]).rstrip()
