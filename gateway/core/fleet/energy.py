"""Gives each GPU's energy to the lanes on it, by the tokens that they wrote meanwhile."""

from collections.abc import Mapping

from gateway.core.fleet.lane import Lane


class EnergyMeter:
    def __init__(self) -> None:
        self._written: dict[Lane, float] = {}  # tokens, at the last reading

    def forget(self, lane: Lane) -> None:
        self._written.pop(lane, None)

    def read(self, written: Mapping[Lane, float], joules: Mapping[int, float]) -> None:
        """`written` has the tokens so far of one host's lanes, and `joules` its GPUs' energy since the last reading."""
        wrote = {lane: tokens - self._written.get(lane, tokens) for lane, tokens in written.items()}
        self._written |= written
        for lane, tokens in wrote.items():
            gpus = lane.placement.gpus
            if tokens > 0 and gpus and gpus <= joules.keys():
                totals = {
                    gpu: sum(n for each, n in wrote.items() if gpu in (each.placement.gpus or ())) for gpu in gpus
                }
                lane.profile.add_energy(sum(joules[gpu] * tokens / totals[gpu] for gpu in gpus), tokens)
