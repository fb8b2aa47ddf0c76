"""Usage, summed by the hour, so that no question about it has to read every record."""

import secrets

from msgspec import Struct

from gateway.telemetry.record import CLIENT_LEFT, Record, believable

HOUR = 3600


class UsageRow(Struct, gc=False):
    """Its totals only grow, so a row can be stored twice or out of order: the one with more requests is the later."""

    origin: str  # one life of one process
    hour: int  # its start, in seconds since the epoch
    key: str  # these three are "" for none
    route: str
    lane: str
    requests: int = 0
    errors: int = 0  # not those whose client left
    prompt_tokens: int = 0
    completion_tokens: int = 0
    floors: int = 0  # requests whose floor could be judged
    floors_kept: int = 0
    starts: int = 0  # requests whose start target could be judged
    starts_kept: int = 0
    judged: int = 0  # requests that were either good or not
    good: int = 0
    wait: float = 0  # seconds
    cache_miss_tokens: int = 0  # of prompts that the fleet had read before; not what pauses lost
    cache_miss_seconds: float = 0

    def add(self, record: Record) -> None:
        self.requests += 1
        self.errors += record.error is not None and record.status != CLIENT_LEFT
        prompt, completion = record.used_tokens
        self.prompt_tokens += prompt
        self.completion_tokens += completion
        self.floors += record.floor_kept is not None
        self.floors_kept += record.floor_kept is True
        self.starts += record.start_kept is not None
        self.starts_kept += record.start_kept is True
        self.judged += record.good is not None
        self.good += record.good is True
        self.wait += record.wait
        for attempt in record.attempts:
            if miss := attempt.paid_miss:
                self.cache_miss_tokens += believable(miss.tokens)
                self.cache_miss_seconds += miss.seconds


IDENTITY, TOTALS = UsageRow.__struct_fields__[:5], UsageRow.__struct_fields__[5:]


class UsageBook:
    """This process's rows of the latest hour, and of the one before it, in which a request may just have ended."""

    def __init__(self) -> None:
        self.origin = secrets.token_hex(6)
        self._latest = 0
        self._rows: dict[tuple[int, str, str, str], UsageRow] = {}

    def add(self, record: Record) -> UsageRow:
        """A request counts in the hour in which it ended. A clock that is set back never reopens an earlier hour."""
        if (hour := hour_of(record.charged_at or record.time + record.seconds)) > self._latest:
            self._latest = hour
            self._rows = {names: row for names, row in self._rows.items() if row.hour == hour - HOUR}
        hour = hour if record.charged_at and hour == self._latest - HOUR else self._latest
        names = hour, record.key or "", record.route or "", record.lane or ""
        if (row := self._rows.get(names)) is None:
            row = self._rows[names] = UsageRow(self.origin, *names)
        row.add(record)
        return row


def hour_of(moment: float) -> int:
    return int(moment // HOUR * HOUR)
