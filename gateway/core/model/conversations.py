"""How crowded a lane is with conversations.

A conversation stays on the lane that first reads it. There it competes with the others for the context pool and for
the cache, also while they are between turns and the lane looks idle.
"""

from typing import NamedTuple

from gateway.domain import Prompt

BETWEEN_TURNS = 60  # seconds after its last turn began for which a conversation is expected back
MOST_KEPT = 64  # conversations
PROMPTS_KEPT = 256  # that may yet turn out to have begun one


class _Turn(NamedTuple):
    at: float
    tokens: int


class Conversations:
    """A prompt is a turn of one if it extends an earlier whole prompt. Sharing a document with another is not that."""

    def __init__(self) -> None:
        # Both by the hash of the whole prompt, oldest first.
        self._unextended: dict[bytes, None] = {}
        self._turns: dict[bytes, _Turn] = {}  # the latest of each conversation

    def note_prompt(self, prompt: Prompt, tokens: int, now: float) -> None:
        whole = prompt.prefixes[-1][1]
        for _, digest in reversed(prompt.prefixes):
            if digest in self._unextended:
                if digest != whole:  # else it is only sent again
                    del self._unextended[digest]
                    self._note_turn(digest, whole, _Turn(now, tokens))
                break
        self._unextended[whole] = None
        if len(self._unextended) > PROMPTS_KEPT:
            del self._unextended[next(iter(self._unextended))]

    def _note_turn(self, earlier: bytes, whole: bytes, turn: _Turn) -> None:
        self._turns.pop(earlier, None)
        self._turns[whole] = turn
        if len(self._turns) > MOST_KEPT:
            del self._turns[next(iter(self._turns))]

    def tokens(self, now: float) -> int:
        return sum(turn.tokens for turn in self._turns.values() if now - turn.at < BETWEEN_TURNS)
