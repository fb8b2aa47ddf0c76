"""Orders one model's lines as a tree of shared prefixes, and cuts that into runs, each of which is for one slot."""

from collections.abc import Sequence
from itertools import pairwise

from gateway.core.model import prefixes
from gateway.jobs.nouns import Line
from gateway.jobs.reading import Entry

LEAST_SHARED = 1024  # bytes; less is quicker to read again than to wait for
MAX_RUN = 64  # lines, so that a prefix which very many share is still spread over all slots
BRANCH = 0.25  # a run ends where lines share this much more with those on their own side


def in_order(entries: Sequence[Entry]) -> list[Line]:
    """Branches come in the order of their hashes. So any stretch of a job is a fair sample of it, for its estimate."""
    entries = sorted(entries)
    with_last = (prefixes.length(prefixes.common(one.blocks, other.blocks)) for one, other in pairwise(entries))
    shared = [0, *with_last, 0]  # by each line with the one before it
    firsts = _first_of_each_run(shared)
    lines = []
    for first, end in pairwise([*firsts, len(entries)]):
        fork = min(shared[first + 1 : end], default=0)
        for position in range(first, end):
            _, length, start, size = entries[position]
            new = length - shared[position]
            lines.append(Line(position=position, run=first, fork=fork, new_bytes=new, start=start, size=size))
    return lines


def _first_of_each_run(shared: Sequence[int]) -> list[int]:
    firsts = [0]
    for position in range(1, len(shared) - 1):
        before, here, after = shared[position - 1 : position + 2]
        is_between_branches = max(before, after) - here >= max(LEAST_SHARED, BRANCH * here)
        if here < LEAST_SHARED or is_between_branches or position - firsts[-1] == MAX_RUN:
            firsts.append(position)
    return firsts
