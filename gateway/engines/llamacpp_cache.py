"""What is known of the prompt cache of one model on llama.cpp, which reports nothing about it.

A model with recurrent layers cannot rewind its state. On older builds, such as b9222, the server aborts when such a
model is sent a prompt that ends exactly where a cached prompt or one of its checkpoints does.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.engines.faults import Fault

TRIALS = 3  # another request can take the slot in mid-trial, so one failure proves nothing
DIGITS = 32  # in each half of a trial's prompt: far more tokens than lie between a prompt's end and its checkpoint
LEAST_REUSED = 4  # tokens; a start-of-text token alone does not count
MOST_MISSES = 2  # slices in a row that found the slice before them gone


@dataclass(slots=True)
class Cache:
    build: str
    survives_repeats: bool  # as far as is known
    failed_trials: int = 0
    missed_slices: int = 0
    refuses_slices: bool = False

    @property
    def slices(self) -> bool:
        may_abort = self.failed_trials and not self.survives_repeats
        return not (may_abort or self.refuses_slices or self.missed_slices >= MOST_MISSES)

    async def try_rewinding(self, reused_of: Callable[[str], Awaitable[int]]) -> None:
        """Sends two prompts that part halfway. Only a model that can rewind reuses the first half.

        They are random, so neither can be cached already.
        """
        if self.survives_repeats or self.failed_trials >= TRIALS:
            return
        half = f"{secrets.randbelow(10**DIGITS):0{DIGITS}}"
        try:
            await reused_of(f"{half} a {half}")
            self.survives_repeats |= await reused_of(f"{half} b {half}") >= LEAST_REUSED
        except Fault as fault:
            if not fault.status:
                raise
        self.failed_trials += not self.survives_repeats
