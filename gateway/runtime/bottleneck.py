"""Says what limits the number of streams on a lane, for `status`, `check` and `calibrate`."""

from bisect import bisect_left
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.model.sparsity import Basis, BatchLimit, Sparsity
from gateway.core.model.speed.curve import Curve


class Bottleneck(NamedTuple):
    streams: int
    by: str  # `slots`, `floor` or a Basis
    message: str  # follows "limited by"


def bottleneck(lane: Lane, floor: float, context: float) -> Bottleneck:
    """The tightest limit while requests wait and no neighbour is busy. `context` is in tokens for each stream."""
    curve, sparsity = lane.profile.curve, lane.limits.sparsity
    found = Bottleneck(lane.slots, "slots", "its 1 slot" if lane.slots == 1 else f"its {lane.slots} slots")
    if sparsity and (limit := sparsity.limit(curve, wanted=lane.slots)).streams < found.streams:
        found = Bottleneck(limit.streams, limit.basis, _about_experts(sparsity, limit, curve))
    if floor and (streams := _most_over_floor(curve, floor, context, found.streams)):
        found = Bottleneck(streams, "floor", f"a floor of {floor:g} tok/s, which {streams + 1} streams would not keep")
    return found


def _most_over_floor(curve: Curve, floor: float, context: float, most: int) -> int | None:
    """None unless a batch that is within `most`, and within what has been measured, is too slow."""

    def too_slow(batch: int) -> bool:
        step = curve.predict(batch, batch * context)
        return step is not None and step.planned * floor > 1

    batches = range(2, min(most, max(curve.batches, default=0)) + 1)
    first = bisect_left(batches, True, key=too_slow)
    return batches[first] - 1 if first < len(batches) else None


def _about_experts(sparsity: Sparsity, limit: BatchLimit, curve: Curve) -> str:
    more = limit.streams + 1
    touching = f"{more} streams would touch {sparsity.touched(more):.0%} of its experts"
    match limit.basis:
        case Basis.CAP:
            return f"its `max_touched` of {sparsity.max_touched:g}, since {touching}"
        case Basis.PRIOR:
            return f"a prior, since {touching}, until traffic or `pacelane calibrate` measures whether that pays"
        case Basis.TRIAL:
            return "a trial of that batch on its experts, until traffic or `pacelane calibrate` has measured it"
    totals = dict(curve.total_speeds)
    best_larger = max(total for batch, total in totals.items() if batch > limit.streams)
    return (
        f"measurement, since batching its experts stops paying there: {totals[limit.streams]:.1f} tok/s in all, "
        f"and at most {best_larger:.1f} with more streams"
    )
