"""What a lane's prompt cache holds, by its engine's rules.

A slot keeps its last prompt until its next request. On an engine that `keeps_prompts`, a prompt then moves to a larger
store, which drops the oldest first. Unless the engine `shares_cache`, a prompt serves one request at a time: that
request takes it out, and puts back its own.
"""

from bisect import bisect, bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from gateway.core.fleet.server import Traits
from gateway.core.model import prefixes
from gateway.core.model.capacity import Capacity
from gateway.domain import CacheChange, CachedPrompt, Demand, Lesson

MOST_PROMPTS, MOST_BYTES = 256, 4 << 20  # that are remembered, held or not
LEAST_MISS = 256  # tokens; fewer may be rounding, a template's suffix or a block. Shorter prompts are forgotten first
LEAST_KEPT = 0.25  # of a prompt; llama.cpp does not load one from its store for less
LOSS_MEMORY = 8  # resumes over which the loss is averaged
LEAST_STORE = 8192  # tokens; a cache that holds fewer is taken to be its slots alone
DEEPER = 1.2  # than the depth at which it was dropped, is where a prompt is taken to be afterwards
NEAR_CHECKPOINT = 4 * prefixes.BLOCK  # bytes before a fork
BETWEEN_TURNS = 60  # seconds for which a conversation is expected back

_blocks = attrgetter("blocks")


@dataclass(slots=True, eq=False)
class Entry:
    prompt: CachedPrompt
    blocks: bytes  # the prompt's
    at: float  # when its request began, or once it has, ended
    warm_since: float | None  # when its conversation last came in from outside the cache; None if it is in none
    depth: int = 0  # the most that is known; see `capacity`
    only_sent: bool = False  # any part of it may have been read, so it counts only against other groups


class Match(NamedTuple):
    length: int = 0  # bytes of a prompt
    entry: Entry | None = None  # that begins with them

    @property
    def is_fork(self) -> bool:
        """Whether the engine has to rewind to it."""
        return self.entry is not None and self.length < prefixes.length(self.entry.blocks)

    @property
    def needs_rewinding(self) -> bool:
        """A fork, with no checkpoint at it."""
        checkpoint = self.entry.prompt.checkpoint if self.entry else 0
        return self.is_fork and not (checkpoint and 0 <= self.length - checkpoint <= NEAR_CHECKPOINT)

    @property
    def is_most(self) -> bool:
        """Of its entry, whose place the new prompt then takes."""
        return self.entry is not None and self.length > prefixes.length(self.entry.blocks) / 2


NO_MATCH = Match()


class Lookup(NamedTuple):
    held: Match = NO_MATCH  # the longest of its cache group's that the engine would use
    known: Match = NO_MATCH  # the longest of them that has been there
    foreign: int = 0  # bytes that it shares with another group's


class PromptCache:
    def __init__(self) -> None:
        self.engine = Traits()
        self.pool: int | None = None  # the lane's context pool
        self.rewind = 1.0  # the share of a prefix that is reused at a fork with no checkpoint: less on a hybrid model
        self.has_hit = False
        self.learned = Capacity()
        self._loss: float | None = None
        self._running: dict[str, Entry] = {}  # by the name of the lease
        self._held: dict[Entry, None] = {}  # oldest first, as is the next
        self._dropped: dict[Entry, None] = {}
        self._sorted: list[Entry] = []  # both of those, by their blocks
        self._paused: dict[str, Entry] = {}  # by request id, until another request takes it
        self._short: dict[Entry, None] = {}  # of both, oldest first
        self._groups: Counter[str] = Counter()  # of the sorted
        self._tokens = self._bytes = 0  # of the held, and of all blocks
        self._last: tuple[Demand, Lookup] | None = None

    @property
    def capacity(self) -> int | None:
        """Tokens, if known. llama.cpp's store is in host memory, beyond its pool."""
        has_store = self.engine.keeps_prompts and not self.engine.shares_cache
        limits = (self.learned.tokens, None if has_store else self.pool)
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def loss(self) -> float:
        """The price of a pause: the share of a request's cached tokens that must be read again when it resumes."""
        if self._loss is not None:
            return self._loss
        return 0 if self.engine.keeps_prompts and (self.learned.tokens or LEAST_STORE) >= LEAST_STORE else 1

    def note_resume(self, lost: float) -> None:
        self._loss = self.loss + (lost - self.loss) / LOSS_MEMORY

    def would_keep(self, tokens: int) -> bool:
        """Whether a prompt of this size is there for the very next request."""
        return (self.engine.caches or self.has_hit) and tokens <= (self.learned.tokens or tokens)

    def would_be_spoiled(self, idle_slots: int, now: float) -> bool:
        """Whether leaving so few slots idle would drop a prompt that is worth keeping."""
        lost = [] if self.engine.keeps_prompts else list(self._held)[: max(len(self._held) - idle_slots, 0)]
        return any(entry.warm_since is not None and now - entry.at < BETWEEN_TURNS for entry in lost)

    # Looking up

    def look_up(self, demand: Demand) -> Lookup:
        """Among the prompts that are not running."""
        if not self._sorted:
            return Lookup()
        if self._last is None or self._last[0] is not demand:
            self._last = demand, self._look_up(demand.prompt.blocks, demand.cache_group)
        return self._last[1]

    def _look_up(self, blocks: bytes, group: str) -> Lookup:
        held, known, foreign = Lookup()
        middle = bisect_left(self._sorted, blocks, key=_blocks)
        for side in (range(middle - 1, -1, -1), range(middle, len(self._sorted))):
            for match in _matches(blocks, map(self._sorted.__getitem__, side)):
                assert match.entry
                if match.entry.prompt.group != group:
                    foreign = max(foreign, match.length)
                elif match.length > held.length and not match.entry.only_sent:
                    held = match if match.entry in self._held and self.would_lend(match) else held
                    known = match if match.length > known.length else known
                if match.length <= held.length and (match.length <= foreign or not group):
                    break
        return Lookup(held, held if held.length == known.length else known, foreign)

    def would_lend(self, match: Match) -> bool:
        """Whether the engine would use the match, were its entry held."""
        is_in_store = self.engine.keeps_prompts and not self.engine.shares_cache
        return match.entry is not None and match.length >= is_in_store * LEAST_KEPT * prefixes.length(
            match.entry.blocks
        )

    def running_with(self, blocks: bytes, longer_than: int) -> Iterator[tuple[str, Match]]:
        """The leases whose prompts share over so many bytes with these blocks, oldest first."""
        if not self._running:
            return
        start = blocks[: (len(prefixes.within(blocks, longer_than)) if longer_than else 0) + prefixes.SIZE]
        for name, entry in self._running.items() if prefixes.length(start) > longer_than else ():
            if entry.blocks.startswith(start):
                yield name, Match(prefixes.length(prefixes.common(blocks, entry.blocks)), entry)

    def has_other_groups(self, group: str) -> bool:
        return len(self._groups) > (group in self._groups)

    def has_paused(self, request: str) -> bool:
        """False if another request has taken what it left, or that has been forgotten."""
        return request in self._paused

    def depth_of(self, entry: Entry) -> int:
        if entry in self._held:
            self._note_depths()
        return entry.depth if entry in self._held else round(DEEPER * entry.depth)

    def conversations(self, now: float) -> list[Entry]:
        """The latest turn of each that is running or expected back."""
        recent = []
        for entry in reversed(self._held):
            if now - entry.at >= BETWEEN_TURNS:
                break
            recent.append(entry)
        return [entry for entry in (*self._running.values(), *recent) if entry.warm_since is not None]

    # Changes, which every replica applies

    def apply(self, change: CacheChange, now: float) -> None:
        self._last, prompt = None, change.prompt
        if change.lesson:
            self._learn(change.lesson)
        warm_since = None if change.warm_for is None else now - change.warm_for
        entry = Entry(prompt, prompt.blocks, now, warm_since)
        if change.idle_slots is not None:
            self._take(change.lease, entry, change.idle_slots)
            return
        self.end(change.lease)
        if prompt.tokens:
            self._put(entry)

    def end(self, lease: str) -> None:
        self._running.pop(lease, None)

    def clear(self) -> None:
        while self._held:
            self._drop_oldest()

    def _take(self, lease: str, entry: Entry, idle_slots: int) -> None:
        self._running[lease] = entry
        earlier = self._paused.pop(entry.prompt.request, None)
        match = self._look_up(entry.blocks, entry.prompt.group).held
        # An engine that shares lends a prompt without giving it up, so there it is replaced when its successor is put.
        if taken := earlier or (match.entry if match.is_most and not self.engine.shares_cache else None):
            self._forget(taken)
        if entry.prompt.group and entry.blocks:
            self._remember(replace(entry, only_sent=True), self._dropped)
        while not self.engine.keeps_prompts and len(self._held) > max(idle_slots, 0):
            self._drop_oldest()

    def _put(self, entry: Entry) -> None:
        match = self._look_up(entry.blocks, entry.prompt.group).known
        is_copy = not match.is_fork or self.engine.shares_cache or match.entry not in self._held
        if match.entry and match.is_most and is_copy:
            self._forget(match.entry)
        self._tokens += entry.prompt.tokens
        if entry.prompt.request:
            self._paused[entry.prompt.request] = entry
        self._remember(entry, self._held)
        capacity = self.capacity
        while (
            capacity is not None and self._tokens > capacity and len(self._held) > self.would_keep(entry.prompt.tokens)
        ):
            self._drop_oldest()

    def _remember(self, entry: Entry, among: dict[Entry, None]) -> None:
        group, first = entry.prompt.group, bisect_left(self._sorted, entry.blocks, key=_blocks)
        for twin in self._sorted[first : bisect(self._sorted, entry.blocks, first, key=_blocks)] if group else ():
            if twin.only_sent and twin.prompt.group == group:
                self._forget(twin)
        among[entry] = None
        if entry.prompt.room < LEAST_MISS:
            self._short[entry] = None
        insort(self._sorted, entry, key=_blocks)
        self._groups[group] += 1
        self._bytes += len(entry.blocks)
        while len(self._sorted) > MOST_PROMPTS or self._bytes > MOST_BYTES:
            self._forget(self._least_useful(), note_depths=False)

    def _least_useful(self) -> Entry:
        """Of the group that has the most, so that no key can make the gateway forget another's prompts."""
        [(group, _)] = self._groups.most_common(1)
        ranked = chain(self._short if len(self._short) > 1 else (), self._dropped, self._held)
        return next(entry for entry in ranked if entry.prompt.group == group)

    def _drop_oldest(self) -> None:
        entry, self._last = next(iter(self._held)), None
        entry.depth = max(entry.depth, self._tokens)
        del self._held[entry]
        self._tokens -= entry.prompt.tokens
        self._dropped[entry] = None

    def _forget(self, entry: Entry, note_depths: bool = True) -> None:
        if entry in self._held:
            if note_depths:  # the older ones are about to rise
                self._note_depths()
            del self._held[entry]
            self._tokens -= entry.prompt.tokens
        self._dropped.pop(entry, None)
        self._short.pop(entry, None)
        del self._sorted[self._sorted.index(entry, bisect_left(self._sorted, entry.blocks, key=_blocks))]
        self._bytes -= len(entry.blocks)
        self._groups[entry.prompt.group] -= 1
        if not self._groups[entry.prompt.group]:
            del self._groups[entry.prompt.group]
        if self._paused.get(entry.prompt.request) is entry:
            del self._paused[entry.prompt.request]

    def _note_depths(self) -> None:
        depth = self._tokens
        for entry in self._held:
            if depth > entry.depth:
                entry.depth = depth
            depth -= entry.prompt.tokens

    def _learn(self, lesson: Lesson) -> None:
        self.has_hit = self.has_hit or lesson.share > 0.5
        if lesson.depth is not None:
            self.learned.note(lesson.depth, hit=lesson.share > 0.5)
        if lesson.rewound:
            self.rewind += (lesson.share - self.rewind) / 2


def _matches(blocks: bytes, entries: Iterable[Entry]) -> Iterator[Match]:
    """For entries that lie ever further from the blocks in sorted order, and so share ever less."""
    shared = blocks
    for entry in entries:
        if not entry.blocks.startswith(shared):
            shared = prefixes.common(shared, entry.blocks)
        if not shared:
            return
        yield Match(prefixes.length(shared), entry)
