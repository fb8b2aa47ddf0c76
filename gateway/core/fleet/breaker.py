"""A circuit breaker: it rests a lane that keeps failing real requests, and holds back one that says it is busy."""

FAILURES = 3  # in a row
BUSY_ALONE, BUSY_BESIDE_OURS = 0.5, 30  # seconds for which a lane's word that it is busy stands
FIRST_REST, LONGEST_REST = 2, 15  # seconds


class Breaker:
    def __init__(self) -> None:
        self.failures = 0
        self.cause = ""  # what the lane did, to follow "it"
        self.detail = ""  # why it rests, for status
        self.until: float | None = None  # set from the start of a rest until a trial passes
        self.busy_with = 0  # the streams that it had of ours when it last said that it was busy
        self.busy_until = -float("inf")
        self._rest = FIRST_REST

    def note_busy(self, streams: int, now: float) -> None:
        """It has turned a request away. Our other `streams` show its real limit; with none, someone else has it."""
        self.busy_with = streams
        self.busy_until = now + (BUSY_BESIDE_OURS if streams else BUSY_ALONE)

    def resting(self, now: float) -> bool:
        return self.until is not None and now < self.until

    @property
    def on_trial(self) -> bool:
        return self.until is not None

    def failed(self, cause: str) -> bool:
        """Whether the lane has now failed often enough to be rested."""
        self.failures += 1
        self.cause, self.detail = cause, f"after {self.failures} failures; the last {cause}"
        return self.failures >= FAILURES or self.on_trial

    def suspect(self, cause: str) -> None:
        """Something other than its requests shows that the lane is due a rest and a trial."""
        self.failures = max(self.failures, FAILURES)
        self.cause, self.detail = cause, f"it {cause}"

    def rest(self, now: float) -> float:
        """Returns for how many seconds."""
        seconds, self._rest = self._rest, min(self._rest * 2, LONGEST_REST)
        self.until = now + seconds
        return seconds

    def answered(self, now: float) -> None:
        """A first token ends a trial. Until a whole answer, one more failure rests the lane again, for longer."""
        if not self.resting(now):
            self.until = None

    def succeeded(self, now: float) -> None:
        if not self.resting(now):
            self.failures, self.until, self._rest = 0, None, FIRST_REST
