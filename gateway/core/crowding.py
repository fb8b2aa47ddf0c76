"""How crowded a lane is with conversations.

A conversation stays on the lane that first reads it. There it competes with the others for the context pool and for
the cache, also while they are between turns and the lane looks idle.
"""

from typing import NamedTuple

from gateway.domain import Prompt

BETWEEN_TURNS = 60  # seconds after its last turn began for which a conversation is expected back
MOST_KEPT = 64  # conversations


class _Turn(NamedTuple):
    at: float
    tokens: int


class Conversations:
    """Those that have come back to a lane for its cache. A prompt that is sent once is none."""

    def __init__(self) -> None:
        self._turns: dict[bytes, _Turn] = {}  # the latest of each, by the hash of its whole prompt; oldest first

    def note_turn(self, prompt: Prompt, tokens: int, now: float) -> None:
        for _, digest in prompt.prefixes:
            self._turns.pop(digest, None)
        self._turns[prompt.prefixes[-1][1]] = _Turn(now, tokens)
        if len(self._turns) > MOST_KEPT:
            del self._turns[next(iter(self._turns))]

    def tokens(self, now: float) -> int:
        return sum(turn.tokens for turn in self._turns.values() if now - turn.at < BETWEEN_TURNS)
