"""A device: a GPU, or a host's RAM. The lanes that compute on one take turns, which makes them neighbours."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gateway.hardware.placement import Placement

GpuFaults = Mapping[str, Mapping[int, str]]  # host -> each GPU that its agent reports -> its fault, or ""


@dataclass(slots=True, eq=False)
class Device:
    gpu: int | None = None  # its index; None for RAM, or for whatever else a host has
    fault: str = ""
    lane_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Setback:
    """A GPU has raised a recoverable Xid error. The card is sound, but an engine on it may not be."""

    host: str
    gpu: int
    xid: int
    only_gpu: bool  # of its host

    def hits(self, placement: Placement) -> bool:
        """As with a fault, a lane whose GPUs are unknown stays while it may be on another."""
        if placement.host != self.host:
            return False
        return self.only_gpu if placement.gpus is None else self.gpu in placement.gpus


class Host:
    def __init__(self, faults: Mapping[int, str]) -> None:
        self._gpus = {index: Device(index, fault) for index, fault in faults.items()}
        self._reported = list(self._gpus.values())
        self._ram = Device()

    def add_gpus(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._gpus.setdefault(index, Device(index))

    def devices_under(self, placement: Placement) -> list[Device]:
        """A lane whose GPUs are unknown may be on any device."""
        if placement.gpus is None:
            return [*self._gpus.values(), self._ram]
        gpus = [self._gpus[index] for index in sorted(placement.gpus)]
        return [*gpus, self._ram] if placement.uses_ram else gpus

    def fault_under(self, placement: Placement) -> str:
        """Why a lane there must be taken out, or nothing. One whose GPUs are unknown stays while any is sound."""
        if placement.gpus is None and not all(gpu.fault for gpu in self._reported):
            return ""
        return "; ".join(f"GPU {each.gpu} {each.fault}" for each in self.devices_under(placement) if each.fault)


def hosts_of(placements: Iterable[Placement], faults: GpuFaults) -> dict[str, Host]:
    named: defaultdict[str, set[int]] = defaultdict(set)
    for placement in placements:
        named[placement.host].update(placement.gpus or ())
    hosts = {name: Host(faults.get(name, {})) for name in named}
    for name, host in hosts.items():
        host.add_gpus(sorted(named[name]))
    return hosts
