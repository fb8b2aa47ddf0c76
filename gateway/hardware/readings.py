"""What `pacelane agent` reports, and how its GPUs are matched to those in routes.yaml.

None means that the card or its driver does not say. Unknown fields are ignored, so versions can differ.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from gateway.config.fields import MAX_GPU_INDEX
from gateway.config.models import Gpu

PATH = "/gpus"
MAX_GPUS = 256  # on one host
MOST_PROGRAMS, MOST_PORTS, LONGEST_NAME = 32, 64, 64  # on one card, and of one program
LOW_MEMORY = 0.03  # the share that is free; vLLM leaves 10% by default

Amount = Annotated[float, Meta(ge=0, le=1e18)]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]


class RecoverableXid(Struct, frozen=True):
    """The latest Xid error that may have harmed a program, and left the card sound."""

    number: int
    count: int  # of all such errors since the agent started, which shows a repeat


class Program(Struct, frozen=True):
    """A process that uses a card."""

    name: Annotated[str, Meta(max_length=LONGEST_NAME)] | None = None  # None if the agent cannot see it
    memory: Bytes | None = None
    utilization: Amount | None = None  # 0 to 1
    like_engine: bool = False  # it or an ancestor is named like one
    ports: Annotated[tuple[int, ...], Meta(max_length=MOST_PORTS)] = ()  # that it and its ancestors listen on


class Reading(Struct, frozen=True):
    index: Annotated[int, Meta(ge=0, le=MAX_GPU_INDEX)]  # NVML's, which can change at a reboot
    uuid: str | None = None
    name: str | None = None
    compute_capability: Amount | None = None
    links: tuple[str, ...] = ()  # the UUIDs of the GPUs that it reaches by NVLink
    memory_total: Bytes | None = None
    memory_used: Bytes | None = None
    utilization: Amount | None = None  # 0 to 1
    power: Amount | None = None  # W
    energy: Amount | None = None  # J since the agent started
    temperature: float | None = None  # °C
    throttled: tuple[str, ...] = ()
    xids: tuple[int, ...] = ()  # the latest, serious or not
    fault: str | None = None  # why no lane should use it
    recoverable_xid: RecoverableXid | None = None
    programs: Annotated[tuple[Program, ...], Meta(max_length=MOST_PROGRAMS)] = ()

    @property
    def low_memory(self) -> bool:
        return bool(self.memory_total and self.memory_used and self.memory_used > self.memory_total * (1 - LOW_MEMORY))

    def card(self, listed: Gpu) -> Gpu:
        """The file's entry, with what this reading knows better."""
        return Gpu(
            name=self.name or listed.name,
            uuid=self.uuid or listed.uuid,
            memory_gib=self.memory_total / 2**30 if self.memory_total else listed.memory_gib,
            compute_capability=self.compute_capability or listed.compute_capability,
        )


class Report(Struct, frozen=True):
    gpus: Annotated[tuple[Reading, ...], Meta(max_length=MAX_GPUS)]
    started_at: float = 0  # tells one run of the agent from the next
    driver: str | None = None


def number(readings: Sequence[Reading], inventory: Mapping[int, Gpu]) -> dict[int, Reading]:
    """Readings by their index in the file: by UUID where it gives one, else by NVML's index."""
    listed = {gpu.uuid: index for index, gpu in inventory.items() if gpu.uuid}
    found = {listed[each.uuid]: each for each in readings if each.uuid in listed}
    # With no UUID in common this may be another machine's agent, which is no ground for stopping lanes.
    missing = {index: Reading(index, uuid, fault="is missing") for uuid, index in listed.items()} if found else {}
    others = {each.index: each for each in readings if each.uuid not in listed}  # a replaced card keeps its slot
    return dict(sorted((missing | others | found).items()))
