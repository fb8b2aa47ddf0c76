"""What can be asked of the history. Times are seconds since the epoch."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from msgspec import Struct

Promise = Literal["floor", "start", "any"]

# What usage is grouped by. It is also filtered by the first.
SUBJECTS, TIMES = ("key", "user", "tag", "route", "lane"), ("month", "day", "hour")
MOST_WANTED = 100  # names in one filter of usage
USUAL_LIMIT, MOST_RECORDS = 50, 10_000
SPAN_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])", re.ASCII)
EPOCH_SECONDS = re.compile(r"\d{10}(\.\d+)?", re.ASCII)  # so that a bare 7 or 2026 is no time in 1970


class Filter(Struct, frozen=True):
    key: str | None = None
    route: str | None = None
    lane: str | None = None
    model: str | None = None  # the route, or the lane's model
    status: int | None = None
    missed: Promise | None = None
    since: float | None = None
    until: float | None = None  # exclusive
    limit: int = USUAL_LIMIT
    user: str | None = None
    tag: str | None = None


class UsageQuery(NamedTuple):
    by: Sequence[str] = ("key",)  # each one of `SUBJECTS` or `TIMES`
    since: float | None = None
    until: float | None = None  # exclusive
    only: Mapping[str, Sequence[str]] = {}  # for some of `SUBJECTS`, the names of which a request must have one


def parse_grouping(given: Iterable[str]) -> list[str]:
    """Each may be a list with commas. Raises a ValueError whose words are for the user."""
    by = list(dict.fromkeys(word.strip() for words in given for word in words.split(",")))
    if not set(by) <= {*SUBJECTS, *TIMES}:
        raise ValueError(f"give one or more of {', '.join(SUBJECTS + TIMES)}")
    return by or ["key"]


def parse_time(text: str, now: float) -> float:
    """Raises a ValueError whose words are for the user."""
    text = text.strip()
    if span := SPAN.fullmatch(text.lower()):
        return now - float(span[1]) * SPAN_SECONDS[span[2]]
    if EPOCH_SECONDS.fullmatch(text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        advice = "a span such as 90m, 12h or 7d, a date such as 2026-12-25, or a time such as 2026-12-25T16:30Z"
        raise ValueError(f"give {advice}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
