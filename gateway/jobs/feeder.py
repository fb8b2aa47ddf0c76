"""Sends one key's lines for one model to the scheduler, no faster than lanes take them.

It knows nothing of slots. Each run that has begun keeps its next line waiting, to take over the slot that has its
prefix. A few first lines of further runs wait too, for any slot that comes free.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from gateway.config.models import Key
from gateway.domain import Refusal, Run
from gateway.jobs.caller import Broke, Later, LineCaller, Outcome, is_last_try
from gateway.jobs.nouns import Line, Name, Part, Result
from gateway.jobs.outlook import Outlook
from gateway.relay.serve import internal_error

LEAST_OPENING = 2  # runs whose first line waits. Quick lines get more, or the store's delay would idle the lanes.
MOST_SENT, MOST_SENT_BYTES = 512, 32 * 2**20  # of its lines that wait or run
MOST_RUNS = 256  # that it has claimed
CLAIM_AHEAD = 0.25  # seconds of work
STUCK_AFTER = 1  # seconds for which a run has waited, beside an idle lane and with no line running
FIRST_REST, LONGEST_REST = 0.5, 15  # seconds, after a line has been turned away

Send = Callable[[Part, Line, LineCaller], Awaitable[Outcome]]


class _Rest:
    """A pause that doubles each time that it is needed again."""

    def __init__(self) -> None:
        self._seconds = self._until = 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    def begin(self) -> None:
        if self.is_over:
            self._seconds = min(max(2 * self._seconds, FIRST_REST), LONGEST_REST)
            self._until = time.monotonic() + self._seconds

    def forget(self) -> None:
        self._seconds = 0


@dataclass(eq=False)
class _Run:
    unsent: deque[Line]
    began: float | None = None
    has_had_lane: bool = False
    is_stuck: bool = False  # other runs may get a lane that it cannot, so they must not wait for it
    waiting: set[Name] = field(default_factory=set)  # its lines that have had no lane yet
    rest: _Rest = field(default_factory=_Rest)

    @property
    def is_unopened(self) -> bool:
        return not (self.has_had_lane or self.is_stuck)


@dataclass(eq=False)
class _Sent:
    line: Line
    run: _Run
    caller: LineCaller
    task: asyncio.Task[Outcome]

    @property
    def is_stuck(self) -> bool:
        return self.run.is_stuck and self.line.name in self.run.waiting


class Feeder:
    """Owns the lines that have been claimed for it, until each has an outcome. `on_change` is called after any."""

    def __init__(self, send: Send, on_change: Callable[[], None]) -> None:
        self.parts: dict[int, Part] = {}  # by number, in order
        self.results: list[Result] = []  # these two wait for the runner to store them
        self.suspects: list[Line] = []
        self.turned_away: str | None = None  # the error code, if that is what last happened to a line
        self.lanes: frozenset[str] = frozenset()
        self._send, self._on_change = send, on_change
        self._key: Key | None = None
        self._may_send = False
        self._has_all = False  # the store had no more lines for it, when last asked
        self._runs: list[_Run] = []  # those that have lines with no lane yet, in order
        self._sent: dict[Name, _Sent] = {}
        self._rest = _Rest()
        self._ended_at: deque[float] = deque(maxlen=MOST_SENT)  # of its latest lines

    def assign(self, parts: Sequence[Part], key: Key | None, outlook: Outlook) -> None:
        """Tells it what it is to work on, about once a second. `outlook` is that of the first part."""
        is_overtaken = bool(self.parts and parts) and parts[0].number not in self.parts
        self.parts, self._key, self._has_all = {part.number: part for part in parts}, key, False
        self._may_send = bool(parts) and not (outlook.obstacle or outlook.is_queued)
        self.lanes = outlook.lanes
        if outlook.is_forbidden:
            self._withdraw(lambda sent: True)
        if is_overtaken:  # the runner gives back what it no longer holds
            self._withdraw(lambda sent: not sent.run.has_had_lane)
            for run in self._runs:
                run.unsent = run.unsent if run.has_had_lane else deque()
        for run in self._runs if outlook.has_idle_lane and not self._is_running else ():
            run.is_stuck |= bool(run.waiting) and time.monotonic() - (run.began or 0) > STUCK_AFTER

    def lines(self) -> Iterator[Line]:
        yield from (line for run in self._runs for line in run.unsent)
        yield from (sent.line for sent in self._sent.values())
        yield from (result.line for result in self.results)
        yield from self.suspects

    @property
    def runs_wanted(self) -> int:
        """How many to claim now. Quick lines are claimed several at a time, to spare the store."""
        if self._has_all or not self._may_send or len(self._runs) >= MOST_RUNS or self._has_suspect():
            return 0
        since = time.monotonic() - CLAIM_AHEAD
        while self._ended_at and self._ended_at[0] < since:
            self._ended_at.popleft()
        spare = sum(run.is_unopened for run in self._runs) - self._most_opening
        return len(self._ended_at) - spare if spare < len(self._ended_at) // 2 else 0

    @property
    def is_quiet(self) -> bool:
        """None of its lines is on a lane, or about to be."""
        return all(sent.is_stuck for sent in self._sent.values())

    @property
    def has_last_try(self) -> bool:
        """Whether a line of its is having its last try, or could have it now."""
        lines = [sent.line for sent in self._sent.values() if not sent.is_stuck]
        if self._may_send and self._rest.is_over:
            lines += (run.unsent[0] for run in self._runs if run.unsent and run.rest.is_over)
        return any(map(is_last_try, lines))

    def take(self, runs: list[list[Line]]) -> None:
        self._runs += (_Run(deque(lines)) for lines in runs)
        self._has_all = not runs

    def forget_stored(self, results: int, suspects: int) -> None:
        """The first so many of each are in the store now."""
        del self.results[:results], self.suspects[:suspects]
        self._has_all &= not suspects

    def keep_only(self, held: Collection[Name]) -> None:
        """Withdraws its other lines: their job has ended, or its lease on them has."""
        for run in self._runs:
            run.unsent = deque(line for line in run.unsent if line.name in held)
        self._withdraw(lambda sent: sent.line.name not in held)

    def stop(self) -> None:
        self._may_send = False
        self._withdraw(lambda sent: True)

    async def until_idle(self) -> None:
        await asyncio.gather(*(sent.task for sent in self._sent.values()), return_exceptions=True)

    def feed(self) -> None:
        """Sends whatever may be sent now."""
        self._runs = [run for run in self._runs if run.unsent or run.waiting]
        if not (self._may_send and self._rest.is_over) or any(sent.line.tries for sent in self._sent.values()):
            return
        ready = [run for run in self._runs if run.unsent and run.rest.is_over]
        if suspect := next((run for run in ready if run.unsent[0].tries), None):
            if self.is_quiet:
                self._send_next(suspect)
            return
        opening = sum(bool(run.waiting) and run.is_unopened for run in self._runs)
        # At the end, the scheduler sees every line, so that it can share the last runs among idle slots.
        is_ending = self._has_all and all(run.has_had_lane for run in self._runs)
        for run in ready:
            if run.has_had_lane:
                while run.unsent and (is_ending or not run.waiting) and self._has_room_for(run.unsent[0]):
                    self._send_next(run)
            elif (
                not run.waiting and (run.is_stuck or opening < self._most_opening) and self._has_room_for(run.unsent[0])
            ):
                self._send_next(run)
                opening += run.is_unopened

    @property
    def _most_opening(self) -> int:
        return LEAST_OPENING + min(len(self._ended_at), len(self._sent)) // 2

    @property
    def _is_running(self) -> bool:
        return any(name not in sent.run.waiting for name, sent in self._sent.items())

    def _has_suspect(self) -> bool:
        """One that is being turned away does not count, or it would keep every other line from being claimed."""
        unsent = (run.unsent[0] for run in self._runs if run.unsent and run.rest.is_over)
        return any(line.tries for line in (*unsent, *(sent.line for sent in self._sent.values())))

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
        caller = LineCaller(part, line, hint, self._key, partial(self._admitted, line, run))
        task = asyncio.ensure_future(self._send(part, line, caller))
        self._sent[line.name] = sent = _Sent(line, run, caller, task)
        task.add_done_callback(lambda _: self._ended(sent))

    def _admitted(self, line: Line, run: _Run) -> None:
        if line.name in run.waiting:
            run.waiting.remove(line.name)
            run.has_had_lane = True
            self._on_change()

    def _withdraw(self, which: Callable[[_Sent], bool]) -> None:
        """Such lines are dropped. Those that the store still has are claimed again."""
        for sent in self._sent.values():
            if which(sent) and not sent.caller.is_withdrawn:
                sent.caller.is_withdrawn = True
                sent.task.cancel()

    def _ended(self, sent: _Sent) -> None:
        line, run = sent.line, sent.run
        del self._sent[line.name]
        run.waiting.discard(line.name)
        outcome = _outcome_of(sent.task)
        if isinstance(outcome, Result):
            self.results.append(outcome)
            self._ended_at.append(time.monotonic())
            self.turned_away = None
            self._rest.forget()
        elif isinstance(outcome, Broke):
            self.suspects.append(line)
            self._rest.begin()
        elif not sent.caller.is_withdrawn:
            self._send_later(line, run, outcome.code)
        self._on_change()

    def _send_later(self, line: Line, run: _Run, code: str) -> None:
        """All rest, in case the cause is common to them. Their rest stays short while any line is answered."""
        self.turned_away, run.is_stuck = code, True
        run.unsent.appendleft(line)
        if run not in self._runs:
            self._runs.insert(0, run)
        run.rest.begin()
        self._rest.begin()


def _outcome_of(task: asyncio.Task[Outcome]) -> Outcome:
    if task.cancelled():
        return Later("client_left")
    try:
        return task.result()
    except Refusal as refusal:  # its text could not be read
        return Later(refusal.code)
    except Exception as error:
        return Later(internal_error("a line of a job", error).code)
