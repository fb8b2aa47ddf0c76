"""Answers the scheduler's wish to pause an attempt.

An answer is paused only once it is known to be resumable. One that its client cannot see may be restarted instead.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.messages import Limitation
from gateway.core.policy.limits import needed_context
from gateway.domain import Resume, Way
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
        if held.lease.state.way is Way.RESUME and (why := checks.why_not_here(held, answer.request)):
            held.limited(Limitation.NO_RESUME, why)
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
        if self._held.progress.events and self._held.lease.state.way is Way.RESUME and self._answer.ends_in_space:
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
        if self._held.pause and not self._finished():
            self._decide()

    def _decide(self) -> None:
        held, lease = self._held, self._held.lease
        self.deciding = asyncio.get_running_loop().create_future()
        if not held.progress.events and (lease.state.watched or lease.in_prefill(time.monotonic())):
            if lease.state.stoppable:
                self._pause()
            else:
                self._go_on(Limitation.NO_PAUSE, "its prefill cannot be stopped")
        elif lease.state.way is Way.RESUME:
            self._check = asyncio.create_task(self._pause_if_resumable())
        elif lease.state.way is Way.RESTART and not self._answer.committed:
            self._pause(restarts=True)
        else:
            self._go_on(Limitation.NO_PAUSE, lease.state.why_not_resumed)

    def _pause(self, restarts: bool = False) -> None:
        self.resume = self._held.resume(restarts)
        repeats.note_pause(self._held)
        self._stop()

    async def _pause_if_resumable(self) -> None:
        why: str | None = "its lane did not show that it would resume"
        try:
            async with asyncio.timeout(ASKING_TIME):
                why = await self._why_not_resumed()
        except (Fault, TimeoutError):
            pass
        except Exception as error:  # the attempt waits for a verdict. The error's own words may quote the answer.
            log.warning("%s: %s, asking whether it would resume", self._held.lane.name, type(error).__name__)
        if why:
            self._go_on(Limitation.NO_RESUME, why)  # the scheduler asks again if a restart is worth its price
        else:
            self._pause()

    def _go_on(self, limitation: Limitation, why: str) -> None:
        deciding, self.deciding, self._check = self.deciding, None, None
        if deciding and not deciding.done():
            deciding.set_result(None)
        self._held.limited(limitation, why)

    async def _why_not_resumed(self) -> str | None:
        held, answer = self._held, self._answer
        if why := answer.why_not_continued():
            return why
        size = sum(map(len, answer.request.text.pieces))
        continuation, request, text = await off_loop_if_large(size, answer.rest_from_here)
        if context := held.lane.context_for(held.demand):
            demand = replace(held.demand, prompt=await off_loop_if_large(size, lambda: prompt_of(text)), counted={})
            sent = HEADROOM * (held.lease.prompt_tokens + held.progress.tokens)
            if max(needed_context(held.lane, demand), sent) >= context:
                return "it is too near the end of its context"
        asked = await off_loop_if_large(size, lambda: outgoing(request, held))
        await checks.require_continuing(held, asked, continuation)
        return None
