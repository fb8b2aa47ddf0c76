"""Carries out the scheduler's `Pause`: preempts an attempt, or reports why it cannot be.

An answer is resumed only if it is known to be resumable. One that its client has seen none of may restart instead.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from gateway.core.fleet.lease import Lease
from gateway.core.messages import Limitation
from gateway.core.policy.limits import needed_context
from gateway.domain import Resume, Way
from gateway.engines.faults import Fault
from gateway.relay import resuming, unstreamed
from gateway.relay.answer import Answer
from gateway.relay.demand import prompt_of
from gateway.relay.offload import off_loop_if_large
from gateway.relay.outgoing import outgoing
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")

ASKING_TIME = 2  # seconds that a lane has to show that it would resume; the client gets no token meanwhile
WORD_TIME, WORD_POLL = 1, 0.01  # seconds for which a pause waits for a word after white space, and between looks
HEADROOM = 1.1  # on an estimate of the tokens that a resume would send, which must fit the lane's context


def way_now(lease: Lease, has_tokens: bool, now: float) -> Way:
    """How an attempt would give way now. One that is stopped in its prefill resumes, with nothing to join."""
    if not has_tokens and (lease.state.watched or lease.in_prefill(now)):
        return Way.RESUME if lease.state.stoppable else Way.RUN_ON
    return lease.state.way


def why_it_runs_on(lease: Lease) -> str:
    return lease.state.why_not_resumed or "its prefill cannot be stopped"


class Running(Protocol):
    """What the pauser asks of its attempt."""

    @property
    def is_over(self) -> bool: ...
    def seconds_to_stop(self) -> float | None: ...


class Pauser:
    """Answers each `Pause` for one attempt, which it ends by calling `stop`.

    While `deciding` is set the attempt takes nothing from its lane, so the answer checked is the one kept.
    """

    def __init__(self, held: HeldLease, answer: Answer, attempt: Running, stop: Callable[[], None]) -> None:
        self.deciding: asyncio.Future[None] | None = None
        self.resume: Resume | None = None  # once it has stopped the attempt
        self.stopping_time = 0.0  # seconds that the lane then needs to notice
        self._held, self._answer = held, answer
        self._attempt, self._stop = attempt, stop
        self._check: asyncio.Task[None] | None = None

    def __enter__(self) -> "Pauser":
        held, answer = self._held, self._answer
        answer.engine = held.watcher.engine.name
        if held.lease.state.way is Way.RESUME and (why := resuming.why_not_here(held, answer.request)):
            held.limited(Limitation.NO_RESUME, why)
        held.when_asked_to_pause(self._asked)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Fault) and self._answer.continuation:
            resuming.learn_from(self._held, error)
        self._held.when_asked_to_pause(lambda: None)
        if self._check:
            self._check.cancel()
            self._check = None

    def _asked(self) -> None:
        if self.deciding or self._check or self._attempt.is_over:
            return
        if self._held.progress.events and self._held.lease.state.way is Way.RESUME and self._answer.ends_in_space:
            self._check = asyncio.create_task(self._decide_after_a_word())
        else:
            self._decide()

    async def _decide_after_a_word(self) -> None:
        """Waits for a word: a resume leaves out white space at the end, and its lane might not write the same."""
        for _ in range(round(WORD_TIME / WORD_POLL)):
            await asyncio.sleep(WORD_POLL)
            if not self._answer.ends_in_space:
                break
        self._check = None
        if self._held.pause and not self._attempt.is_over:
            self._decide()

    def _decide(self) -> None:
        held, lease = self._held, self._held.lease
        self.deciding = asyncio.get_running_loop().create_future()
        has_tokens = bool(held.progress.events)
        way = way_now(lease, has_tokens, time.monotonic())
        if way is Way.RUN_ON:
            self._go_on(Limitation.NO_PAUSE, why_it_runs_on(lease))
        elif way is Way.RESUME and has_tokens:
            self._check = asyncio.create_task(self._pause_if_resumable())
        else:
            self._pause(restarts=way is Way.RESTART)

    def _pause(self, restarts: bool = False) -> None:
        if (seconds := self._attempt.seconds_to_stop()) is None:
            self._go_on(Limitation.NO_PAUSE, unstreamed.KEPT_BY_STREAMS)
            return
        self.resume, self.stopping_time = self._held.resume(restarts), seconds
        resuming.note_pause(self._held)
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
        await resuming.require_continuing(held, asked, continuation)
        return None
