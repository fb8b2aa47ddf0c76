"""When a lane gets a speed probe: only while it is idle and loaded, and a request has met a doubt about it."""

import asyncio
import logging
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gateway.domain import Priority
from gateway.engines.faults import Fault
from gateway.runtime.desk import Admission, Desk
from gateway.runtime.fleet import Fleet, Spawn
from gateway.runtime.lane import LiveLane
from gateway.runtime.synthetic import Synthetic

log = logging.getLogger("pacelane")

PROMPT_TOKENS, REPLY_TOKENS = 128, 24
PATIENCE, TIMEOUT = 1.5, 20  # seconds
FIRST_PAUSE, LONGEST_PAUSE = 5, 20  # seconds between probes of a lane that is known to be too slow
BETWEEN_PAIRS = 100  # samples
IN_A_ROW = 4  # probes that may leave the doubt standing, before a real request becomes the trial


@dataclass(slots=True)
class History:
    running: bool = False
    ended_at: float = float("-inf")
    in_a_row: int = 0
    pause: float = 0


class Prober:
    def __init__(self, fleet: Fleet, desk: Desk, spawn: Spawn) -> None:
        self._fleet = fleet
        self._desk = desk
        self._spawn = spawn
        self._histories: WeakKeyDictionary[LiveLane, History] = WeakKeyDictionary()

    def ask(self, lane: LiveLane, awaited: bool) -> None:
        """`awaited`: a request waits for the result. Otherwise one was turned away, and there is no hurry."""
        if not (lane.probeable and lane.idle):
            return
        history, now = self._histories.setdefault(lane, History()), time.monotonic()
        if history.running or not (awaited or now >= history.ended_at + history.pause):
            return
        if now > history.ended_at + 3 * LONGEST_PAUSE:
            history.pause = 0
        history.in_a_row = history.in_a_row + 1 if awaited and now < history.ended_at + 1 else 1
        history.pause = FIRST_PAUSE if awaited else min(max(history.pause * 1.5, FIRST_PAUSE), LONGEST_PAUSE)
        streams = lane.batch_wanted or 1
        if lane.batch_wanted:
            lane.batch_wanted, lane.next_pair = 0, lane.profile.count + BETWEEN_PAIRS
        prompt = min(PROMPT_TOKENS, (lane.context or PROMPT_TOKENS * 4) // 4) // streams**2
        probes = [Synthetic(lane, prompt, REPLY_TOKENS + 8 * (streams > 1), Priority.LOW) for _ in range(streams)]
        if admitted := {probe: admission for probe in probes if (admission := self._desk.seize(lane, probe.demand))}:
            history.running = True
            self._spawn(self._run(lane, admitted, history))

    async def _run(self, lane: LiveLane, probes: dict[Synthetic, Admission], history: History) -> None:
        useful = True
        try:
            confirmed = all(await asyncio.gather(*map(self._desk.confirm, probes.values())))
            if confirmed:
                await lane.server.probe()  # the model may have been unloaded since the last look
            if confirmed and lane.probeable:
                useful = all(await asyncio.gather(*map(self._send, probes, probes.values())))
            else:  # another replica was first, or there is nothing to probe
                history.in_a_row -= 1
                lane.next_pair = 0 if len(probes) > 1 else lane.next_pair
        finally:
            for admission in probes.values():
                self._desk.release(admission, sent=False)
            history.running, history.ended_at = False, time.monotonic()
        if not useful or history.in_a_row >= IN_A_ROW:
            lane.probes_paused = True
            asyncio.get_running_loop().call_later(FIRST_PAUSE, self._resume, lane)
        self._fleet.refresh(lane)

    async def _send(self, probe: Synthetic, admission: Admission) -> bool:
        lane = admission.lane
        admission.lease.admitted_at = time.monotonic()  # its prefill is timed from here
        try:
            await probe.run(self._desk, admission, min(TIMEOUT, lane.timeouts.first_token), PATIENCE)
        except Fault as fault:
            log.debug("%s: a speed probe failed: %s", lane.name, fault.summary)
            lane.server.report(fault)
            return False
        return True

    def _resume(self, lane: LiveLane) -> None:
        lane.probes_paused = False
        self._fleet.refresh(lane)
