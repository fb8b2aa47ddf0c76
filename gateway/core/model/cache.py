"""How much of a prompt a lane has cached."""

from gateway.domain import CacheChange, Prompt

SHARED_PROMPTS = 64
CACHE_MEMORY = 8  # requests over which a hit rate or a loss is averaged
LEAST_HIT_RATE = 0.5


class PromptCache:
    """The prompts that a lane probably still holds.

    A slot keeps its last prompt until its next request, and lends it to no other slot. With `shared` (vLLM's blocks,
    llama.cpp's cache in RAM), a prompt outlives its slot. That can be switched off unseen, so it is checked.
    """

    def __init__(self) -> None:
        self.engine_keeps = False  # by its kind, the engine is expected to be `shared`
        self._hit_rate = 1.0  # of the hits that were predicted
        self._loss: float | None = None
        self._prompts: list[tuple[frozenset[bytes], int]] = []  # (hashes, tokens), oldest first

    @property
    def shared(self) -> bool:
        return self.engine_keeps and self._hit_rate > LEAST_HIT_RATE

    @property
    def loss(self) -> float:
        """The price of a pause: the share of a request's cached tokens that must be read again when it resumes."""
        return (0 if self.shared else 1) if self._loss is None else self._loss

    def note_resume(self, lost: float) -> None:
        self._loss = self.loss + (lost - self.loss) / CACHE_MEMORY

    def note_prediction(self, hit: bool) -> None:
        self._hit_rate += (hit - self._hit_rate) / CACHE_MEMORY

    def share_of(self, prompt: Prompt) -> float:
        return self._best(prompt)[0] / prompt.length if self._prompts and prompt.prefixes else 0

    def apply(self, change: CacheChange, pool: int | None) -> None:
        prompt = Prompt(length=change.length, prefixes=change.prefixes)
        if change.tokens is None:
            self.take(prompt, change.idle_slots)
        else:
            self.put(prompt, change.tokens, pool)

    def take(self, prompt: Prompt, idle_slots: int) -> None:
        """A request has taken a slot, which leaves `idle_slots`."""
        if self._prompts:
            covered, index = self._best(prompt)
            if covered and (not self.shared or covered > prompt.length / 2):
                del self._prompts[index]
            del self._prompts[: max(len(self._prompts) - (SHARED_PROMPTS if self.shared else idle_slots), 0)]

    def put(self, prompt: Prompt, tokens: int, pool: int | None) -> None:
        self._prompts.append((frozenset(digest for _, digest in prompt.prefixes), tokens))
        del self._prompts[:-SHARED_PROMPTS]
        while pool and len(self._prompts) > 1 and sum(size for _, size in self._prompts) > pool:
            del self._prompts[0]

    def clear(self) -> None:
        self._prompts.clear()

    def _best(self, prompt: Prompt) -> tuple[int, int]:
        """(bytes cached, index of the prompt that holds them)."""
        best = (0, 0)
        if prompt.prefixes:
            first = prompt.prefixes[0][1]  # every prompt is hashed at the shortest length
            for index in range(len(self._prompts) - 1, -1, -1):
                hashes = self._prompts[index][0]
                if first in hashes:
                    best = max(best, (next(n for n, digest in reversed(prompt.prefixes) if digest in hashes), index))
                    if best[0] == prompt.length:
                        break
        return best
