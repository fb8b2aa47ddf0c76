"""What one attempt expects of its lane's cache, what it finds there, and why that is less than the fleet has read."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from gateway.core.fleet.lane import Lane
from gateway.core.model import prefixes
from gateway.core.model.cache import LEAST_MISS, NO_MATCH, Match
from gateway.domain import Demand, Lesson, MissCause, Usage

UNEVEN = 0.25  # by which tokens a byte may differ between the parts of a prompt
SUFFIX = 32  # tokens that a template may add after the last message
ENDINGS_KEPT = 16384  # for the fleet


class Miss(NamedTuple):
    cause: MissCause
    tokens: int
    message: int | None = None  # the index of the one that was changed


@dataclass(slots=True)
class Reuse:
    """Only `Caches` changes it. Counts are tokens."""

    prompt_tokens: int = 0
    expected: int = 0
    at_most: int = 0  # by the engine's own count, that its slices must not cut short
    skips_cache: bool = False  # the engine must not use what it has, since that may be another cache group's
    among_others: bool = False  # other groups' prompts are there, which no hash can rule out: text splits many ways
    resumes: bool = False  # on the lane that paused it, where nobody has taken what it left
    fork: int = 0  # the bytes that it is known to share with another request
    checkpoint: int = 0  # the bytes after which the engine has one
    found_by_slice: int | None = None  # by its first
    first_slice: int | None = None  # the length of that, beyond which it could find nothing
    known: Match = NO_MATCH  # on its lane, as is the next
    depth: int = 0
    lost: Miss | None = None  # what it would have had to read again, had it found nothing
    changed: Miss | None = None

    def found(self, usage: Usage) -> int | None:
        """What was cached before any of the attempt's own work, if the engine says."""
        return usage.cached if self.found_by_slice is None else self.found_by_slice

    def miss(self, found: int) -> Miss | None:
        read = self.prompt_tokens - found
        changed = self.changed and self.changed._replace(tokens=min(self.changed.tokens, read))
        misses = [changed, self.lost and self.lost._replace(tokens=self.lost.tokens - found)]
        return max((miss for miss in misses if miss and miss.tokens >= LEAST_MISS), key=_tokens, default=None)

    def lesson(self, found: int, rewind: float) -> Lesson | None:
        """What its count shows of the lane's cache. `rewind` is the lane's, so far."""
        entry = self.known.entry
        if (
            self.skips_cache
            or not entry
            or (least := tokens_before(self.known.length, entry.prompt.size)[0]) < LEAST_MISS
        ):
            return None
        share = min((found + SUFFIX * bool(found)) / min(least, self.first_slice or least), 1)
        if not self.known.needs_rewinding:
            return Lesson(share, self.depth, rewound=False)
        # A prompt that was gone and one that could not be rewound look alike. A recent one was not gone.
        was_there = share > 0.1 or self.depth < 2 * entry.prompt.tokens
        return Lesson(share, self.depth if share > 0.5 or (rewind > 0.5 and not was_there) else None, was_there)


def _tokens(miss: Miss) -> int:
    return miss.tokens


def tokens_before(offset: int, size: tuple[int, int]) -> tuple[int, int]:
    """The least and the most that a prompt has before a byte. `size` is the whole prompt's, in bytes and tokens."""
    length, tokens = size
    middle = tokens * offset / max(length, 1)
    error = UNEVEN * min(middle, tokens - middle) + SUFFIX
    return max(round(middle - error), 0), round(middle + error + tokens * prefixes.BLOCK / max(length, 1))


def lent_by_running(lane: Lane, demand: Demand, longer_than: int) -> Match:
    """On an engine that shares its cache, a request lends its prompt from its first token on."""
    best = NO_MATCH
    for name, match in lane.cache.running_with(demand.prompt.blocks, longer_than):
        if match.length > best.length and _is_own(match, demand):
            lease = next((each for each in lane.leases if each.name == name), None)
            best = match if lease and lease.state.first_at is not None else best
    return best


def cached_bytes(lane: Lane, demand: Demand) -> int:
    """How much of its prompt the lane need not read, if it started now."""
    cache, held = lane.cache, lane.cache.look_up(demand).held
    length = round(held.length * cache.rewind) if held.needs_rewinding else held.length
    if cache.engine.shares_cache:
        length = max(length, lent_by_running(lane, demand, length).length)
    return length if length and demand.uses_cache and not must_skip_cache(lane, demand) else 0


def foreign_bytes(lane: Lane, demand: Demand) -> int:
    """How much of its prompt it could find cached from another group's, on an engine that does not keep them apart."""
    if not (demand.cache_group and lane.server.engine.skips_cache):
        return 0
    return lane.cache.look_up(demand).foreign


def must_skip_cache(lane: Lane, demand: Demand) -> bool:
    """The engine takes the longest match, whoever's it is. So it may look only where that is surely the request's own.

    Short of the prompt's end, a tie is not enough: the other could go on to match for part of a block.
    """
    if not (demand.cache_group and lane.server.engine.skips_cache):
        return False
    if not demand.prompt.longest and lane.cache.has_other_groups(demand.cache_group):
        return True  # the engine may cut off its beginning, so its hashes do not tell what it would match
    foreign = foreign_bytes(lane, demand)
    if demand.resume and not foreign and lane.cache.has_paused(demand.id):
        return False
    return lane.cache.look_up(demand).held.length <= min(foreign, max(demand.prompt.length - 1, 0))


def _is_own(match: Match, demand: Demand) -> bool:
    return match.entry is not None and match.entry.prompt.group == demand.cache_group


def longest_known(lane: Lane, demand: Demand, others: Iterable[Lane]) -> tuple[Match, MissCause]:
    """The most of its prompt that the lanes have read, and why its own lane would not have that."""
    found = [(lane.cache.look_up(demand).known, MissCause.EVICTED)]
    for each in dict.fromkeys((lane, *others)):
        running = each.cache.running_with(demand.prompt.blocks, found[0][0].length)
        cause = MissCause.BUSY if each is lane else MissCause.MOVED
        found += ((match, cause) for _, match in running if _is_own(match, demand))
        if each is not lane:
            lookup = each.cache.look_up(demand)
            found += [(lookup.held, MissCause.MOVED), (lookup.known, MissCause.EVICTED)]
    return max(found, key=lambda each: each[0].length)


class Endings:
    """The long messages that the fleet has read, by which a client is seen to have changed what comes before them."""

    def __init__(self) -> None:
        self._seen: LRUCache[tuple[str, bytes], None] = LRUCache(ENDINGS_KEPT)

    def note(self, group: str, names: Iterable[bytes]) -> None:
        for name in names:
            self._seen[group, name] = None

    def changed(self, demand: Demand, match: Match, tokens: int) -> Miss | None:
        """`match` is the longest beginning of it that has been read. `tokens` are its prompt's."""
        prompt, known = demand.prompt, match.length
        if match.entry and not match.is_fork:  # it has only added to that
            return None
        later = (each for each in prompt.endings if each.end > known and (demand.cache_group, each.name) in self._seen)
        if not (length := sum(each.end - max(each.start, known) for each in later)):
            return None
        message = bisect(prompt.messages, known) - 1
        return Miss(MissCause.CHANGED, round(tokens * length / prompt.length), message if message >= 0 else None)
