"""Decides what is news, from what one replica sees and what all have told. No I/O; times are seconds since the epoch.

A trouble lasts while any replica sees it, and is over once none has for a while. So replicas that disagree do not
contradict each other, and a lane that flaps stays in one trouble.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

Facts = dict[str, Any]  # about one lane, route, key or job, as an alert's JSON has them

FORMAT_VERSION = 1
GATHER = 7  # seconds by which news may be early, to go with other news; a host's lanes are checked up to 5 s apart
GAP = 60  # seconds between two alerts of one event
CALM = (20, 120, 600, 1800)  # seconds without a trouble before it is over: the first time, the second, and so on
RELAPSE = 3600  # seconds after its end in which a trouble counts as the same one again
CONFIRM_EVERY = 4  # seconds; with GATHER, well under the shortest calm


class Sight(NamedTuple):
    """A trouble that this replica sees now."""

    facts: Facts
    due_in: float = 0  # seconds for which it must go on to be news


class Trouble(Struct):
    seen: float  # last, by any replica
    relapses: int = 0
    ended: float | None = None

    @property
    def calm(self) -> int:
        return CALM[min(self.relapses, len(CALM) - 1)]


class Topic(Struct):
    """The troubles of one kind that have been told."""

    troubles: dict[str, Trouble] = {}  # by the name of the lane or route
    began_at: float = 0  # when a beginning was last told
    ended_at: float = 0

    def lasting(self) -> list[str]:
        return [name for name, trouble in self.troubles.items() if trouble.ended is None]

    def begin(self, sights: Mapping[str, Sight], now: float) -> list[Facts]:
        """Notes what is seen, and returns the troubles to tell of."""
        lasting = set(self.lasting())
        for name in lasting & sights.keys():
            if now >= self.troubles[name].seen + CONFIRM_EVERY:
                self.troubles[name].seen = now
        new = _due_together({name: sight.due_in for name, sight in sights.items() if name not in lasting})
        if not new or now < self.began_at + GAP:
            return []
        self.began_at = now
        for name in new:
            earlier = self.troubles.get(name)
            self.troubles[name] = Trouble(now, earlier.relapses + 1 if earlier else 0)
        return [sights[name].facts | {"relapses": self.troubles[name].relapses} for name in new]

    def end(self, watched_since: float, now: float) -> list[str]:
        """Returns the troubles to tell the end of. Before `watched_since`, nobody may have been looking."""
        self.troubles = {name: each for name, each in self.troubles.items() if now < (each.ended or now) + RELAPSE}
        lasting = {name: self.troubles[name] for name in self.lasting()}
        over = _due_together({name: max(each.seen, watched_since) + each.calm - now for name, each in lasting.items()})
        if not over or now < self.ended_at + GAP:
            return []
        self.ended_at = now
        for name in over:
            self.troubles[name].ended = now
        return over


class SpentQuotas(Struct):
    """The quotas that have been told of. One that is raised and spent again is news again."""

    renewals: dict[str, float] = {}  # by the quota's size and its key's name
    told_at: float = 0

    def add(self, spent: list[Facts], now: float) -> list[Facts]:
        """Returns those to tell of."""
        self.renewals = {name: renews for name, renews in self.renewals.items() if renews > now - GAP}
        by_name = {f"{quota['tokens']} {quota['key']}": quota for quota in spent}
        new = {name: quota for name, quota in by_name.items() if self.renewals.get(name, 0) < quota["renews"]}
        if not new or now < self.told_at + GAP:
            return []
        self.told_at = now
        self.renewals |= {name: quota["renews"] for name, quota in new.items()}
        return list(new.values())


class Told(Struct, kw_only=True):
    """All that has been told. It is stored, in Redis and in the state folder."""

    version: int = FORMAT_VERSION
    changed_at: float = 0  # of two copies, the later counts
    lanes: Topic
    promises: Topic
    quotas: SpentQuotas
    jobs_until: float = 0  # jobs that ended up to then are no news
    jobs_told_at: float = 0

    @classmethod
    def nothing(cls) -> "Told":
        return cls(lanes=Topic(), promises=Topic(), quotas=SpentQuotas())


def _due_together(due_in: Mapping[str, float]) -> list[str]:
    if min(due_in.values(), default=1) > 0:
        return []
    return [name for name, seconds in due_in.items() if seconds <= GATHER]
