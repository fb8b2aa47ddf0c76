"""Usage, summed by the hour, so that no question about it has to read every record."""

import secrets
from collections import defaultdict

from msgspec import Struct

from gateway.telemetry.names import OTHERS
from gateway.telemetry.record import CLIENT_LEFT, Record, believable

HOUR, DAY = 3600, 86400
# That one process tells apart for one key in one UTC day: users, tags, and pairs of a user and a tag.
MOST_NAMES, MOST_PAIRS = 2000, 10_000

Identity = tuple[str, int, str, str, str, str, str]


class UsageRow(Struct, gc=False):
    """Its totals only grow, so a row can be stored twice or out of order: the one with more requests is the later.

    A row with no user and no tag counts every request of its hour, key, route and lane. A named row counts again those
    of them that had its user and tag. So quotas, and most questions, need not read the many named rows.
    """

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
    user: str = ""
    tag: str = ""

    @property
    def is_named(self) -> bool:
        return bool(self.user or self.tag)

    @property
    def identity(self) -> Identity:
        return self.origin, self.hour, self.key, self.route, self.lane, self.user, self.tag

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


_FIELDS = UsageRow.__struct_fields__
IDENTITY, TOTALS, NAMES = _FIELDS[:5], _FIELDS[5:-2], _FIELDS[-2:]


class _Roll:
    """The users and tags that one key has named today. Each has its own limit, so neither crowds out the other."""

    def __init__(self) -> None:
        self._users: set[str] = set()
        self._tags: set[str] = set()
        self._pairs: set[tuple[str, str]] = set()

    def enter(self, user: str, tag: str) -> tuple[str, str]:
        """Returns the names that they count under."""
        user, tag = _entered(user, self._users), _entered(tag, self._tags)
        if {user, tag} & {"", OTHERS} or (user, tag) in self._pairs:
            return user, tag
        if len(self._pairs) < MOST_PAIRS:
            self._pairs.add((user, tag))
            return user, tag
        return (OTHERS, tag) if len(self._users) >= len(self._tags) else (user, OTHERS)


def _entered(name: str, known: set[str]) -> str:
    if name and len(known) < MOST_NAMES:
        known.add(name)
    return name if not name or name in known else OTHERS


class UsageBook:
    """This process's rows of the latest hour, and of the one before it, in which a request may just have ended."""

    def __init__(self) -> None:
        self.origin = secrets.token_hex(6)
        self._latest = 0
        self._rows: dict[Identity, UsageRow] = {}
        self._rolls: defaultdict[str, _Roll] = defaultdict(_Roll)  # by key

    def add(self, record: Record) -> list[UsageRow]:
        """Returns the rows that it counts in, the named one last.

        A request counts in the hour in which it ended. A clock that is set back never reopens an earlier hour.
        """
        if (hour := hour_of(record.charged_at or record.time + record.seconds)) > self._latest:
            if hour // DAY > self._latest // DAY:
                self._rolls.clear()
            self._latest = hour
            self._rows = {names: row for names, row in self._rows.items() if row.hour == hour - HOUR}
        hour = hour if record.charged_at and hour == self._latest - HOUR else self._latest
        key = record.key or ""
        place = self.origin, hour, key, record.route or "", record.lane or ""
        rows = [self._row((*place, "", ""))]
        if record.user or record.tag:
            rows.append(self._row((*place, *self._rolls[key].enter(record.user or "", record.tag or ""))))
        for row in rows:
            row.add(record)
        return rows

    def _row(self, identity: Identity) -> UsageRow:
        if (row := self._rows.get(identity)) is None:
            origin, hour, key, route, lane, user, tag = identity
            row = self._rows[identity] = UsageRow(origin, hour, key, route, lane, user=user, tag=tag)
        return row


def hour_of(moment: float) -> int:
    return int(moment // HOUR * HOUR)
