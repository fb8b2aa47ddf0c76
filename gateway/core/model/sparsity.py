"""How large a batch may be on a mixture of experts.

Each added stream makes a decode step read more experts. A batch defeats sparsity when that costs more than the stream
adds. The share of experts touched is the prior for it, and the lane's own curve decides once there is one.
"""

import math
import sys
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from gateway.core.model.speed.curve import Curve, Totals
from gateway.domain import Demand, Purpose

MAX_TOUCHED, MAX_TOUCHED_OFFLOADED = 0.5, 0.25  # the priors: shares of the experts that a batch may touch
PAYS = 0.95  # of the best total speed; nearer than this is noise
# Total speed can dip and rise again. Granite on a CPU made 50, 40, 45, 48, 63 and 72 tokens/s with 1, 2, 3, 4, 8 and
# 16 streams. So batches are tried up to TRIED_UP_TO times the largest that has reached PROMISING of the best total.
PROMISING, TRIED_UP_TO = 0.8, 4
SMALL_BATCH = 4  # streams; a lane that runs no more than these is soon empty, so that one can be timed alone


class Basis(StrEnum):
    """What a limit on the batch rests on."""

    CAP = "cap"  # the admin's `max_touched`
    PRIOR = "prior"  # the share of experts touched, while nothing larger is measured
    TRIAL = "trial"  # a batch that is run in order to measure it
    MEASURED = "measured"  # larger batches write less in all


class BatchLimit(NamedTuple):
    streams: int
    basis: Basis


class Sparsity(NamedTuple):
    total: int
    active: int
    max_touched: float
    is_cap: bool = True  # the admin wrote `max_touched`; otherwise it is only the prior
    offloaded: bool = False

    def touched(self, batch: int) -> float:
        return 1 - (1 - self.active / self.total) ** batch

    @property
    def batch_by_share(self) -> int:
        """The largest that touches no more than `max_touched`."""
        idle = 1 - self.active / self.total
        if self.max_touched >= 1 or not (idle or self.is_cap):  # with no idle expert there is no sparsity to lose
            return sys.maxsize
        return max(int(math.log(1 - self.max_touched) / math.log(idle) + 1e-9), 1) if idle else 1

    def holds_back(self, demand: Demand) -> bool:
        """Only an admin's cap binds all. The rest is about decode throughput, which calibration is there to measure."""
        return self.is_cap or (demand.writes and not demand.start_within and demand.purpose is not Purpose.CALIBRATION)

    def yields_if_untimed(self, basis: Basis) -> bool:
        """Replies that are not streamed never lift a limit that awaits a measurement. Offloaded experts keep theirs."""
        return basis in (Basis.PRIOR, Basis.TRIAL) and not self.offloaded

    def limit(self, curve: Curve, wanted: int) -> BatchLimit:
        """The most streams to run now, where there are slots and requests for `wanted`."""
        if self.is_cap:
            return BatchLimit(self.batch_by_share, Basis.CAP)
        prior = BatchLimit(self.batch_by_share, Basis.PRIOR)
        if not (totals := curve.total_speeds):
            return prior
        smallest, largest = totals[0][0], totals[-1][0]
        if smallest > 1 and largest <= SMALL_BATCH:
            return BatchLimit(1, Basis.TRIAL)  # there is nothing yet to compare a batch with
        promising, among_tried = _judge(totals)
        larger = BatchLimit(min(2 * largest, TRIED_UP_TO * promising), Basis.TRIAL)
        if promising == largest and prior.streams >= larger.streams:
            larger = prior
        if min(larger.streams, wanted) > largest or among_tried.streams == largest:
            return larger
        return among_tried


@lru_cache(maxsize=256)
def _judge(totals: Totals) -> tuple[int, BatchLimit]:
    """The largest promising batch, and the limit for when no larger batch is left to try."""
    peak, best = max(totals, key=lambda each: each[1])
    batches = [batch for batch, _ in totals]
    promising, paying = (max(batch for batch, total in totals if total >= share * best) for share in (PROMISING, PAYS))
    # Where the total has been seen to fall, or never to rise, a better batch may be in a gap beside the best.
    if paying < batches[-1] or peak == batches[0]:
        for below, above in pairwise((0, *batches)):
            if above - below > 1 and peak in (below, above):
                return promising, BatchLimit((below + above) // 2, Basis.TRIAL)
    return promising, BatchLimit(paying, Basis.MEASURED)
