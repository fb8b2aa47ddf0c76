"""What happened to one request. Durations are seconds, and speeds tokens per second."""

import time
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct, field

from gateway.domain import FLOOR_TOKENS, Code, MissCause, Reason

OK, CANCELLED, PAUSED = "ok", "cancelled", "paused"
CLIENT_LEFT = 499  # nginx's status for it
NO_ROOM = 429  # the one status under 500 that is not the client's doing
MOST_REASONS = 32
MOST_TOKENS = 2**31
MISS_CAUSES: dict[str, str] = {
    MissCause.EVICTED: "the lane's cache no longer had them",
    MissCause.BUSY: "another request was using the slot that had them",
    MissCause.MOVED: "another lane had them",
}


class Why(Struct, gc=False):
    lane: str
    code: str
    message: str


class CacheMiss(Struct, gc=False):
    """Prompt tokens that the fleet had read before, and read again."""

    cause: str  # a `MissCause`
    tokens: int
    message: int | None = None  # for `changed`, the index of the message that the client altered
    seconds: float = 0  # of prefill

    def describe(self) -> str:
        changed = self.cause == MissCause.CHANGED
        why = f"the client changed {changed_part(self.message)}" if changed else MISS_CAUSES.get(self.cause, self.cause)
        cost = f" in about {self.seconds:.1f} s" if self.seconds else ""
        return f"{self.tokens} tokens read again{cost}, as {why}"


def changed_part(message: int | None) -> str:
    return "the beginning of its prompt" if message is None else f"the message at index {message}"


class Attempt(Struct, gc=False):
    lane: str
    engine: str
    model: str
    route: str
    step: str | None = None
    aside: bool = False  # the gateway reads this answer itself, instead of relaying it
    continues: bool = False
    resumes: bool = False  # the attempt before it was paused
    written_before: int = 0  # tokens of the answer that it continues, which its lane counts as prompt
    wait: float = 0
    floor: float = 0
    below_floor: bool = False
    predicted_speed: float | None = None
    speed: float | None = None
    first_token: float | None = None
    seconds: float = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # before any of its own slices
    cache_miss: CacheMiss | None = None
    tokens: int = 0
    estimated_prompt_tokens: int = 0  # where its lane gave no count
    estimated_tokens: int = 0  # written besides `tokens`, unseen and uncounted
    prompt_cut: bool = False
    read_again: int = 0  # tokens that the pause before it had lost
    outside_streams: int = 0  # the most that were seen on its hardware meanwhile
    outcome: str = CANCELLED
    pause_cause: str | None = None
    paused_for: str | None = None  # the id of the request that it gave way to
    restarted: bool = False  # its pause dropped the answer so far
    way: str | None = None  # how it could give way after its first token, as a `Way`; older records lack it
    why_not_resumed: str | None = None  # unless that is to resume

    @property
    def failed(self) -> bool:
        return self.outcome not in (OK, CANCELLED, PAUSED)

    @property
    def paid_miss(self) -> CacheMiss | None:
        """Its cache miss, unless its lane failed before it is known to have read the prompt."""
        return None if self.failed and not self.tokens else self.cache_miss

    @property
    def own_prompt_tokens(self) -> int:
        """Without the part of the answer that it was sent."""
        return max((self.prompt_tokens or 0) - self.written_before, 0)

    @property
    def floor_kept(self) -> bool | None:
        return self.speed >= self.floor if self.floor and self.speed and self.tokens >= FLOOR_TOKENS else None


class Record(Struct, dict=True):
    id: str
    api: str
    time: float = field(default_factory=lambda: time.time())  # looked up late, for the sake of a virtual clock
    reply_id: str | None = None  # the `id` in the reply
    client_id: str | None = None  # the client's own x-request-id
    key: str | None = None
    user: str | None = None  # these two are the client's text, as `names` keeps it
    tag: str | None = None
    route: str | None = None
    chosen: str | None = None  # by a dispatch route
    defaulted: str | None = None  # why that was its default: timeout, refused or invalid
    stream: bool = False
    priority: str | None = None
    max_tokens: int | None = None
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
    cached_tokens: int | None = None  # of the prompt, on its first lane
    cache_miss: CacheMiss | None = None
    completion_tokens: int = 0
    estimated_prompt_tokens: int = 0  # these two were used besides those above, and no lane counted them
    estimated_completion_tokens: int = 0
    prompt_cut: bool = False
    trimmed: int = 0  # messages that `overflow: trim` dropped
    predicted_speed: float | None = None
    speed: float | None = None
    floor_kept: bool | None = None
    outside_streams: int = 0  # the most beside any attempt
    start_within: float | None = None
    start_kept: bool | None = None
    good: bool | None = None  # whole, started in time, and its floor kept
    pauses: int = 0
    restarts: int = 0  # of those pauses
    paused: float = 0  # seconds
    read_again: int = 0  # tokens
    trace_id: str | None = None
    attempts: list[Attempt] = []

    def __post_init__(self) -> None:
        # Outside the fields, and so never written.
        self.began = time.monotonic()
        self.charged_at = 0.0  # when its key was first charged for it, in seconds since the epoch
        self.broke_a_lane = False  # a lane had it, and then failed
        self._first_at = self._last_at = self._paused_at = 0.0

    def note_wait(self, seconds: float, cause: Code | None, reasons: Iterable[Reason]) -> None:
        self.wait += seconds
        self.wait_cause = cause or self.wait_cause
        for reason in islice(reasons, MOST_REASONS - len(self.reasons)):
            if (why := Why(reason.lane, reason.code, reason.message)) not in self.reasons:
                self.reasons.append(why)

    def note_tokens(self, attempt: Attempt, first_at: float, last_at: float) -> None:
        if not attempt.aside:
            self._first_at, self._last_at = self._first_at if attempt.continues else first_at, last_at

    def note_pause(self, at: float) -> None:
        self.pauses += 1
        self._paused_at = at

    def end_pause(self) -> None:
        if self._paused_at:
            self.paused += time.monotonic() - self._paused_at
            self._paused_at = 0.0

    def close(self) -> None:
        self.end_pause()
        self.seconds = time.monotonic() - self.began
        self.first_token = self._first_at - self.began if self._first_at else None
        self._sum_attempts()
        if self.start_within:
            self.start_kept = self._started_in(self.start_within)
        if self.start_within or self.floor:
            self.good = self._was_good()

    @property
    def used_tokens(self) -> tuple[int, int]:
        """Prompt and completion tokens, as usage and quotas count them, once it is closed."""
        prompt = (self.prompt_tokens or 0) + self.estimated_prompt_tokens
        return believable(prompt), believable(self.completion_tokens + self.estimated_completion_tokens)

    def tokens_so_far(self) -> int:
        """What it would have used, were it closed now."""
        draft = Record(self.id, self.api, attempts=self.attempts)
        draft._sum_attempts()
        return sum(draft.used_tokens)

    @property
    def let_down(self) -> bool:
        """It was refused or broken off, through no doing of its client's."""
        return self.status >= 500 or (self.status == NO_ROOM and self.error != "quota_exceeded")

    def _started_in(self, target: float) -> bool | None:
        if self.first_token is not None:
            return self.first_token <= target
        if not self.error:  # a reply that came in one piece began at some time between its wait and its end
            return True if self.seconds <= target else False if self.wait > target else None
        gave_up = self.status == CLIENT_LEFT and self.seconds > target
        return False if self.let_down or gave_up else None

    def _was_good(self) -> bool | None:
        """A request that its client ended or got wrong is judged only if it had missed something by then."""
        if self.let_down or self.start_kept is False or self.floor_kept is False:
            return False
        return None if self.error else True

    def _sum_attempts(self) -> None:
        answer: list[Attempt] = []  # those that wrote what the client got
        for attempt in self.attempts:
            if not attempt.aside:
                answer = [*answer, attempt] if attempt.continues else [attempt]
            elif attempt.outcome == OK:
                self.prompt_tokens = (self.prompt_tokens or 0) + attempt.own_prompt_tokens
                self.completion_tokens += attempt.written_before + attempt.tokens
                self.estimated_prompt_tokens += max(attempt.estimated_prompt_tokens - attempt.written_before, 0)
                self.estimated_completion_tokens += attempt.estimated_tokens
            elif attempt.outcome == CANCELLED:
                read = attempt.prompt_tokens or attempt.estimated_prompt_tokens
                self.estimated_prompt_tokens += max(read - attempt.written_before, 0)
                self.estimated_completion_tokens += attempt.written_before + attempt.tokens + attempt.estimated_tokens
            self.read_again += attempt.read_again
            self.restarts += attempt.restarted
            self.outside_streams = max(self.outside_streams, attempt.outside_streams)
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
        # Attempts that were paused before their first token are no part of the answer, but they met the cache first.
        began = next(index for index, attempt in enumerate(self.attempts) if attempt is first)
        while began and self.attempts[began].resumes:
            began -= 1
        self.cached_tokens, self.cache_miss = self.attempts[began].cached_tokens, self.attempts[began].cache_miss
        self.below_floor = any(attempt.below_floor for attempt in answer)
        self.completion_tokens += tokens
        if prompt := first.prompt_tokens or (last.prompt_tokens and last.prompt_tokens - tokens + last.tokens):
            self.prompt_tokens = (self.prompt_tokens or 0) + prompt
        else:
            self.estimated_prompt_tokens += first.estimated_prompt_tokens
        self.estimated_completion_tokens += last.estimated_tokens
        if len(answer) > 1 and self._last_at > self._first_at:  # the client also sat through what came between
            self.speed = (tokens - 1) / (self._last_at - self._first_at)
        if self.floor and self.speed and tokens >= FLOOR_TOKENS:
            self.floor_kept = self.speed >= self.floor

    def describe(self) -> str:
        parts = [time.strftime("%H:%M:%S", time.localtime(self.time)), self.id, str(self.status), self.route or "-"]
        parts += [f"on {' > '.join(self._lanes())}"] if self.attempts else []
        parts += [f"key {self.key}"] if self.key else []
        parts += [f"waited {self.wait:.1f} s ({self.wait_cause})"] if self.wait_cause else []
        parts += [self._describe_pauses()] if self.pauses else []
        parts += [self.cache_miss.describe()] if self.cache_miss else []
        parts += [f"trimmed {self.trimmed} messages"] if self.trimmed else []
        parts += [f"{self.completion_tokens} tokens"] if self.completion_tokens else []
        parts += [f"{self.speed:.1f} tok/s"] if self.speed else []
        if self.floor_kept is not None:
            parts.append(f"floor {self.floor:g} {'kept' if self.floor_kept else 'missed'}")
        if self.start_kept is not None:
            parts.append(f"start within {self.start_within:g} s {'kept' if self.start_kept else 'missed'}")
        return "  ".join([*parts, f"{self.seconds:.2f} s", self.error or ""]).rstrip()

    def _lanes(self) -> list[str]:
        """Resuming on the same lane is no change of lane."""
        lanes: list[str] = []
        for attempt in self.attempts:
            if not (attempt.resumes and attempt.lane == lanes[-1]):
                lanes.append(attempt.lane)
        return lanes

    def _describe_pauses(self) -> str:
        causes = ", ".join(dict.fromkeys(attempt.pause_cause for attempt in self.attempts if attempt.pause_cause))
        paused = f"paused {self.pauses}x for {self.paused:.1f} s ({causes}), {self.read_again} tokens read again"
        return f"{paused}, restarted {self.restarts}x" if self.restarts else paused


def believable(tokens: int) -> int:
    """It is a lane's word, and a total must neither fall nor outgrow SQLite's integers."""
    return min(max(tokens, 0), MOST_TOKENS)
