"""What a worker does with one seed. It is not in `__main__`, which a worker that is not forked cannot import."""

import gc
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.invariants import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play


@dataclass
class Totals:
    outcomes: Counter = field(default_factory=Counter)  # how requests ended
    mishaps: Counter = field(default_factory=Counter)
    counted: Counter = field(default_factory=Counter)
    cpu_seconds: float = 0

    def add(self, other):
        self.outcomes += other.outcomes
        self.mishaps += other.mishaps
        self.counted.update(other.counted)
        self.cpu_seconds += other.cpu_seconds


def judge(seed, size):
    """The breaches, and the seed's totals."""
    began = time.process_time()
    try:
        history = play(draw(seed, size))
        return breaches(history), Totals(
            outcomes=Counter(each.outcome for each in history.exchanges if each.ended),
            mishaps=Counter(each.mishap.kind for each in history.troubles),
            counted=_counts(history),
            cpu_seconds=time.process_time() - began,
        )
    except Exception:
        return [traceback.format_exc()], Totals()
    finally:
        gc.collect()  # the gateway freezes what exists when it starts, so this seed's garbage would stay for good


def _counts(history):
    """What shows that the seeds reach the hard cases."""
    return Counter(
        {
            "seeds on two replicas": history.scenario.replicas > 1,
            "pauses": sum(record["pauses"] for record in history.records.values()),
            "model loads": sum(stay.job is None for stay in history.stays),
            "long prefixes found cached": sum(bool(stay.job and stay.job.cached > 500) for stay in history.stays),
            "tokens": sum(len(stay.token_times) for stay in history.stays),
        }
    )
