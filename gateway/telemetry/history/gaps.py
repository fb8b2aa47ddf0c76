"""The periods for which the history lacks something, so that an answer about one can say that it is incomplete.

Each is an empty file in the state folder. That can be made on a full disk, and outlives a damaged or locked history.
"""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from gateway.telemetry.history.query import Filter
from gateway.telemetry.history.usage import hour_of


class Missing(StrEnum):
    RECORDS = "records"
    USAGE = "usage"
    UNMERGED = "unmerged"  # usage that only the copy of the totals has so far


NAME = re.compile(rf"history\.missing-({'|'.join(Missing)})-(\d+)-(\d+)-(\w+)", re.ASCII)


class Gap(NamedTuple):
    missing: Missing
    since: int  # seconds since the epoch
    until: int  # exclusive
    origin: str  # the process that noted it, as in `UsageRow`

    @classmethod
    def around(cls, missing: Missing, moments: Iterable[float], origin: str) -> Self:
        ordered = sorted(moments)
        return cls(missing, math.floor(ordered[0]), math.floor(ordered[-1]) + 1, origin)

    @property
    def file_name(self) -> str:
        return f"history.missing-{self.missing}-{self.since}-{self.until}-{self.origin}"


class Gaps:
    """Every call blocks, and none raises. What the folder will not take is still known to this process."""

    def __init__(self, state_dir: Path | None) -> None:
        self._state_dir = state_dir
        self._unsaved: set[Gap] = set()

    def all(self) -> set[Gap]:
        self._save()
        names: list[str] = []
        with suppress(OSError):
            names = [path.name for path in self._state_dir.iterdir()] if self._state_dir else []
        matches = filter(None, map(NAME.fullmatch, names))
        return self._unsaved | {Gap(Missing(each[1]), int(each[2]), int(each[3]), each[4]) for each in matches}

    def in_records(self, since: float | None, until: float | None) -> bool:
        return self._overlap([Missing.RECORDS], since or 0, until)

    def in_search(self, wanted: Filter, found: list[bytes]) -> bool:
        """A search that has found all that it may list lacks nothing older than the last of that."""
        is_full = len(found) == wanted.limit
        return self.in_records(msgspec.json.decode(found[-1])["time"] if is_full else wanted.since, wanted.until)

    def in_usage(self, since: float | None, until: float | None) -> bool:
        return self._overlap([Missing.USAGE, Missing.UNMERGED], hour_of(since or 0), until)

    def replace(self, old: Iterable[Gap], new: Iterable[Gap]) -> None:
        """The new are noted first, so that a process which is killed in between has forgotten none."""
        kept = set(new)
        self._unsaved |= kept
        self._save()
        for gap in set(old) - kept:
            self._unsaved.discard(gap)
            if self._state_dir:
                with suppress(OSError):
                    (self._state_dir / gap.file_name).unlink()

    def add(self, gap: Gap) -> None:
        self.replace((), [gap])

    def forget(self, is_over: Callable[[Gap], bool]) -> None:
        self.replace(filter(is_over, self.all()), ())

    def keep_in_memory(self) -> None:
        self._state_dir = None

    def _overlap(self, kinds: list[Missing], since: float, until: float | None) -> bool:
        end = math.inf if until is None else until
        return any(gap.missing in kinds and gap.since < end and since < gap.until for gap in self.all())

    def _save(self) -> None:
        with suppress(OSError):
            for gap in list(self._unsaved):
                if self._state_dir:
                    (self._state_dir / gap.file_name).touch(0o600)
                    self._unsaved.remove(gap)


def caveat(complete: bool) -> dict[str, bool]:
    """The field that marks an answer which may lack something."""
    return {} if complete else {"incomplete": True}
