"""How many tokens a lane's cache holds, learned from its hits and misses.

Caches drop their oldest prompt first. So a prompt is a hit unless its depth, its own tokens and all newer ones,
has at some time been over the capacity. The estimate is the depth that best divides the hits from the misses.
"""

import math

STEP = 1.1  # depths within this factor are counted together
SHALLOWEST = 256  # tokens
MEMORY = 0.8  # what each observation leaves of the earlier ones at its depth
EVIDENCE = 1.5  # more misses than hits beyond a capacity, since any cache misses now and then


class Capacity:
    def __init__(self) -> None:
        self.tokens: int | None = None  # None while no limit has shown
        self._balance: dict[int, float] = {}  # misses less hits, by the logarithm of depth

    def note(self, depth: int, hit: bool) -> None:
        level = int(math.log(max(depth, SHALLOWEST), STEP))
        self._balance[level] = MEMORY * self._balance.get(level, 0) + (-1 if hit else 1)
        levels, beyond, most = sorted(self._balance, reverse=True), 0.0, EVIDENCE
        self.tokens = None
        for level, shallower in zip(levels, [*levels[1:], None], strict=True):
            beyond += self._balance[level]
            if beyond > most:  # halfway between the deepest hit and the shallowest miss
                most, self.tokens = (
                    beyond,
                    int((STEP**level + (0 if shallower is None else STEP ** (shallower + 1))) / 2),
                )
