"""Sends one key's lines for one model to the scheduler, no faster than lanes take them.

It knows nothing of slots. Each run that has begun keeps its next line waiting, to take over the slot that has its
prefix. A few first lines of further runs wait too, for any slot that comes free.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from gateway.config.models import Key
from gateway.domain import Refusal, Run
from gateway.jobs.caller import Broke, Later, LineCaller, Outcome
from gateway.jobs.nouns import Line, Part, Result
from gateway.relay.serve import internal_error

LEAST_OPENING = 2  # runs whose first line waits. Quick lines get more, or the store's delay would idle the lanes.
MOST_SENT, MOST_SENT_BYTES = 512, 32 * 2**20  # of its lines that wait or run
FIRST_REST, LONGEST_REST = 0.5, 15  # seconds, after a line has been turned away

Send = Callable[[Part, Line, LineCaller], Awaitable[Outcome]]


@dataclass(eq=False)
class _Run:
    unsent: deque[Line]
    began: float | None = None
    has_had_lane: bool = False
    waiting: set[tuple[int, int]] = field(default_factory=set)  # the names of its lines that have had no lane yet


@dataclass(eq=False)
class _Sent:
    line: Line
    run: _Run
    caller: LineCaller
    task: asyncio.Task[Outcome]


class Feeder:
    """Owns the lines that have been claimed for it, until each has an outcome. `on_change` is called after any."""

    def __init__(self, send: Send, on_change: Callable[[], None]) -> None:
        self.parts: dict[int, Part] = {}  # by number, in order. The runner sets these three.
        self.key: Key | None = None
        self.may_send = False
        self.has_all = False  # the store had no more lines for it, when last asked
        self.results: list[Result] = []  # these two wait for the runner to store them
        self.suspects: list[Line] = []
        self.turned_away: str | None = None  # the error code, if that is what last happened to a line
        self._send, self._on_change = send, on_change
        self._runs: list[_Run] = []  # those that have lines with no lane yet, in order
        self._sent: dict[tuple[int, int], _Sent] = {}
        self._rest, self._rest_until = 0.0, 0.0
        self._ended_at: deque[float] = deque(maxlen=MOST_SENT)  # of its latest lines

    def lines(self) -> Iterator[Line]:
        yield from (line for run in self._runs for line in run.unsent)
        yield from (sent.line for sent in self._sent.values())
        yield from (result.line for result in self.results)
        yield from self.suspects

    @property
    def runs_wanted(self) -> int:
        """How many to claim now: enough for a quarter of a second, so that a more urgent job is not kept waiting."""
        if self.has_all or not self.may_send or self._has_suspect():
            return 0
        since = time.monotonic() - 0.25
        while self._ended_at and self._ended_at[0] < since:
            self._ended_at.popleft()
        unopened = sum(not run.has_had_lane for run in self._runs)
        enough = self._most_opening + len(self._ended_at)
        return enough - unopened if unopened < self._most_opening + len(self._ended_at) // 2 else 0

    def take(self, runs: list[list[Line]]) -> None:
        self._runs += (_Run(deque(lines)) for lines in runs)
        self.has_all = not runs

    def keep_only(self, held: Collection[tuple[int, int]]) -> None:
        """Withdraws its other lines: their job has ended, or its lease on them has."""
        for run in self._runs:
            run.unsent = deque(line for line in run.unsent if line.name in held)
        for name, sent in self._sent.items():
            if name not in held:
                self._withdraw(sent)

    async def withdraw_all(self) -> None:
        self.may_send = False
        self.keep_only(())
        await asyncio.gather(*(sent.task for sent in self._sent.values()), return_exceptions=True)

    def withdraw_sent(self) -> None:
        """They go back to their runs."""
        for sent in self._sent.values():
            self._withdraw(sent)

    def feed(self) -> None:
        """Sends whatever may be sent now."""
        self._runs = [run for run in self._runs if run.unsent or run.waiting]
        if (
            not self.may_send
            or time.monotonic() < self._rest_until
            or any(each.line.tries for each in self._sent.values())
        ):
            return
        suspect = next((run for run in self._runs if run.unsent and run.unsent[0].tries), None)
        if suspect:
            if not self._sent:
                self._send_next(suspect)
            return
        opening = sum(bool(run.waiting) and not run.has_had_lane for run in self._runs)
        # At the end, the scheduler sees every line, so that it can share the last runs among idle slots.
        is_ending = self.has_all and all(run.has_had_lane for run in self._runs)
        for run in self._runs:
            if run.has_had_lane:
                while run.unsent and (is_ending or not run.waiting) and self._has_room_for(run.unsent[0]):
                    self._send_next(run)
            elif not run.waiting and opening < self._most_opening and self._has_room_for(run.unsent[0]):
                self._send_next(run)
                opening += 1

    @property
    def _most_opening(self) -> int:
        return LEAST_OPENING + min(len(self._ended_at), len(self._sent)) // 2

    def _has_suspect(self) -> bool:
        return any(line.tries for line in self.lines())

    def _has_room_for(self, line: Line) -> bool:
        size = line.size + sum(sent.line.size for sent in self._sent.values())
        return not self._sent or (len(self._sent) < MOST_SENT and size <= MOST_SENT_BYTES)

    def _send_next(self, run: _Run) -> None:
        line = run.unsent.popleft()
        if (part := self.parts.get(line.part)) is None:  # its job has ended
            return
        run.began = run.began or time.monotonic()
        run.waiting.add(line.name)
        hint = Run(run.began, line.fork, 0 if run.has_had_lane else len(run.unsent))
        caller = LineCaller(part, line, hint, self.key, partial(self._admitted, line, run))
        task = asyncio.ensure_future(self._send(part, line, caller))
        self._sent[line.name] = sent = _Sent(line, run, caller, task)
        task.add_done_callback(lambda _: self._ended(sent))

    def _admitted(self, line: Line, run: _Run) -> None:
        if line.name in run.waiting:
            run.waiting.remove(line.name)
            run.has_had_lane = True
            self._on_change()

    def _withdraw(self, sent: _Sent) -> None:
        if not sent.caller.is_withdrawn:
            sent.caller.is_withdrawn = True
            sent.task.cancel()

    def _ended(self, sent: _Sent) -> None:
        line, run = sent.line, sent.run
        del self._sent[line.name]
        run.waiting.discard(line.name)
        outcome = _outcome_of(sent.task)
        if isinstance(outcome, Later):
            run.unsent.appendleft(line)
            if run not in self._runs:
                self._runs.insert(0, run)
            if not sent.caller.is_withdrawn:
                self._rest_after(outcome.code)
        elif isinstance(outcome, Broke):
            self.suspects.append(line)
            self._rest_after(None)
        else:
            self.results.append(outcome)
            self._ended_at.append(time.monotonic())
            self.turned_away, self._rest = None, 0
        self._on_change()

    def _rest_after(self, code: str | None) -> None:
        self.turned_away = code
        if (now := time.monotonic()) >= self._rest_until:
            self._rest = min(max(2 * self._rest, FIRST_REST), LONGEST_REST)
            self._rest_until = now + self._rest


def _outcome_of(task: asyncio.Task[Outcome]) -> Outcome:
    if task.cancelled():
        return Later("client_left")
    try:
        return task.result()
    except Refusal as refusal:  # its text could not be read
        return Later(refusal.code)
    except Exception as error:
        return Later(internal_error("a line of a job", error).code)
