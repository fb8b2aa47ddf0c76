"""Answers the scheduler's wish to pause an attempt. An answer is paused only once it is known to be resumable."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.policy.rules import needed_context
from gateway.domain import Resume
from gateway.engines.faults import Fault
from gateway.relay import checks, repeats
from gateway.relay.answer import Answer
from gateway.relay.demand import prompt_of
from gateway.relay.offload import off_loop_if_large
from gateway.relay.outgoing import outgoing
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")

ASKING_TIME = 2  # seconds that a lane has to show that it would resume; the client gets no token meanwhile
WORD_TIME, WORD_POLL = 1, 0.01  # seconds for which a pause waits for a word after white space, and between looks
HEADROOM = 1.1  # on an estimate of the tokens that a resume would send, which must fit the lane's context


class Pauser:
    """While `deciding` is set the attempt takes nothing from its lane, so the answer checked is the one kept."""

    def __init__(self, held: HeldLease, answer: Answer, finished: Callable[[], bool], stop: Callable[[], None]) -> None:
        self.deciding: asyncio.Future[None] | None = None
        self.resume: Resume | None = None  # once it has stopped the attempt
        self._held, self._answer = held, answer
        self._finished, self._stop = finished, stop
        self._check: asyncio.Task[None] | None = None

    def __enter__(self) -> "Pauser":
        held, answer = self._held, self._answer
        answer.engine = held.watcher.engine.name
        if held.lease.pausable and checks.why_not_here(held, answer.request):
            held.cannot_pause()
        held.when_asked_to_pause(self._asked)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Fault) and self._answer.continuation:
            checks.learn_from(self._held, error)
        self._held.when_asked_to_pause(lambda: None)
        if self._check:
            self._check.cancel()
            self._check = None

    def _asked(self) -> None:
        if self.deciding or self._check or self._finished():
            return
        if self._held.progress.events and self._answer.ends_in_space:
            self._check = asyncio.create_task(self._decide_after_a_word())
        else:
            self._decide()

    async def _decide_after_a_word(self) -> None:
        """A resume leaves out white space at the end, and its lane might then write another kind, or none."""
        for _ in range(round(WORD_TIME / WORD_POLL)):
            await asyncio.sleep(WORD_POLL)
            if not self._answer.ends_in_space:
                break
        self._check = None
        if self._held.pause_cause and not self._finished():
            self._decide()

    def _decide(self) -> None:
        self.deciding = asyncio.get_running_loop().create_future()
        if self._held.progress.events:
            self._check = asyncio.create_task(self._pause_if_resumable())
        elif self._held.lease.stoppable:
            self._pause()
        else:
            self._go_on()

    def _pause(self) -> None:
        self.resume = self._held.resume()
        repeats.note_pause(self._held)
        self._stop()

    async def _pause_if_resumable(self) -> None:
        try:
            async with asyncio.timeout(ASKING_TIME):
                resumable = await self._is_resumable()
        except (Fault, TimeoutError):
            resumable = False
        except Exception as error:  # the attempt waits for a verdict. The error's own words may quote the answer.
            log.warning("%s: %s, asking whether it would resume", self._held.lane.name, type(error).__name__)
            resumable = False
        if resumable:
            self._pause()
        else:
            self._go_on()

    def _go_on(self) -> None:
        deciding, self.deciding, self._check = self.deciding, None, None
        if deciding and not deciding.done():
            deciding.set_result(None)
        self._held.cannot_pause()

    async def _is_resumable(self) -> bool:
        held, answer = self._held, self._answer
        if not held.lease.pausable or answer.why_not_continued():
            return False
        size = sum(map(len, answer.request.text.pieces))
        continuation, request, text = await off_loop_if_large(size, answer.rest_from_here)
        if context := held.lane.context_for(held.demand):
            demand = replace(held.demand, prompt=await off_loop_if_large(size, lambda: prompt_of(text)), counted={})
            sent = HEADROOM * (held.lease.prompt_tokens + held.progress.tokens)
            if max(needed_context(held.lane, demand), sent) >= context:
                return False
        asked = await off_loop_if_large(size, lambda: outgoing(request, held))
        await checks.require_continuing(held, asked, continuation)
        return True
