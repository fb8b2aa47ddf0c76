"""NVLink groups: the largest sets of GPUs in which every pair has a direct link.

They are cliques, not connected components. All eight GPUs of a DGX-1 are connected, yet 12 of its 28 pairs have no
link, so its groups overlap.
"""

from collections.abc import Iterator, Mapping, Set
from itertools import islice

from gateway.hardware.readings import Reading

MOST_GROUPS = 256  # real machines have a handful, but a made-up graph can have exponentially many


def groups(peers: Mapping[int, Set[int]]) -> list[list[int]]:
    """Largest first. A link counts if both of its ends report it."""
    mutual = {a: {b for b in others if b != a and a in peers.get(b, ())} for a, others in peers.items()}

    def grow(group: list[int], candidates: set[int], done: set[int]) -> Iterator[list[int]]:
        """Bron and Kerbosch's search, with a pivot so that a fully linked switch takes one pass."""
        if not candidates:
            if len(group) > 1 and not done:
                yield sorted(group)
            return
        pivot = max(candidates | done, key=lambda gpu: len(mutual[gpu] & candidates))
        for gpu in candidates - mutual[pivot]:
            yield from grow([*group, gpu], candidates & mutual[gpu], done & mutual[gpu])
            candidates, done = candidates - {gpu}, done | {gpu}

    return sorted(islice(grow([], set(mutual), set()), MOST_GROUPS), key=lambda group: (-len(group), group))


def groups_of(readings: Mapping[int, Reading]) -> list[list[int]]:
    indices = {reading.uuid: index for index, reading in readings.items()}
    return groups({i: {indices[uuid] for uuid in each.links if uuid in indices} for i, each in readings.items()})
