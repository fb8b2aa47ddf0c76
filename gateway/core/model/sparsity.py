"""How large a batch may be on a mixture of experts.

Each added stream makes a decode step read more experts. A batch defeats sparsity when that costs more than the stream
adds. The share of experts touched is the prior for it, and the lane's own curve decides once there is one.
"""

import math
import sys
from typing import NamedTuple

from gateway.core.model.speed.curve import Curve

MAX_TOUCHED, MAX_TOUCHED_OFFLOADED = 0.5, 0.25  # the priors: shares of the experts that a batch may touch
# Total speed need not rise steadily. Granite on a CPU made 50, 40, 45, 48, 63 and 72 tokens/s with 1, 2, 3, 4, 8 and
# 16 streams.
STILL_PAYS = 0.85  # of the best total of any smaller batch
TRIED_UP_TO = 4  # times the largest batch that pays, before larger ones are taken to lose too
SMALL_BATCH = 4  # streams; a lane that runs no more than these is soon empty, so that one can be timed alone


class Sparsity(NamedTuple):
    total: int
    active: int
    max_touched: float
    is_cap: bool = True  # the admin wrote `max_touched`; otherwise it is only the prior

    def touched(self, batch: int) -> float:
        return 1 - (1 - self.active / self.total) ** batch

    @property
    def batch_by_share(self) -> int:
        """The largest that touches no more than `max_touched`."""
        if self.max_touched >= 1:
            return sys.maxsize
        idle = 1 - self.active / self.total
        return max(int(math.log(1 - self.max_touched) / math.log(idle) + 1e-9), 1) if idle else 1

    def largest_batch(self, curve: Curve, wanted: int) -> int:
        """The most streams to run now, where there are slots and requests for `wanted`."""
        totals = {} if self.is_cap else total_speeds(curve)
        if not totals:
            return self.batch_by_share
        tried = max(totals)
        if 1 not in totals and tried <= SMALL_BATCH:
            return 1  # there is nothing yet to compare a batch with
        paying = largest_paying(totals)
        if paying == tried:
            return max(2 * tried, self.batch_by_share)
        worth_trying = min(2 * tried, TRIED_UP_TO * paying, wanted)
        return worth_trying if worth_trying > tried else paying


def total_speeds(curve: Curve) -> dict[int, float]:
    """Tokens a second over all streams, by measured batch size, smallest first."""
    steps = {batch: curve.predict(batch, 0) for batch in curve.batches if curve.is_measured(batch)}
    return {batch: batch / step.likely for batch, step in steps.items() if step}


def largest_paying(totals: dict[int, float]) -> int:
    best, paying = 0.0, 1
    for batch, total in totals.items():
        best = max(best, total)
        if total >= STILL_PAYS * best:
            paying = batch
    return paying
