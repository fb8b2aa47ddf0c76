"""Reads this machine's GPUs. Nothing else imports pynvml, and nothing here changes a card.

Any call may be unsupported by a card, or missing from an older driver, so each field fails by itself.
"""

import ctypes
import time
from collections import defaultdict, deque
from collections.abc import Set
from contextlib import suppress
from statistics import fmean
from typing import Any

import pynvml

from gateway.hardware.agent import xids
from gateway.hardware.agent.programs import identify
from gateway.hardware.readings import MOST_PROGRAMS, Program, Reading, RecoverableXid

THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "is lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "has too little power",
}
REMEDIES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "install NVIDIA's driver, or run the container with NVIDIA's runtime",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load NVIDIA's kernel module",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was updated while in use, so reboot",
}
RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack; 0 means none
MOST_EVENTS = 256  # per reading, since a failing card can raise them without end
MOST_PROCESSES = 1024  # on one card, for the oldest call
SAMPLED_SECONDS = 10  # over which a process's utilization is averaged
UNKNOWN_BYTES = 2**64 - 1


class NoDriver(Exception):
    """NVML cannot be used here. The message says why, and what to do."""


class _OldestProcess(ctypes.Structure):
    """nvmlProcessInfo_v1_t"""

    _fields_ = (("pid", ctypes.c_uint), ("usedGpuMemory", ctypes.c_ulonglong))


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.links: tuple[str, ...] = ()
        self.xids: deque[int] = deque(maxlen=16)
        self.serious_xid: int | None = None  # NVML never says that one is over, so it stands until a restart
        self.recoverable_xid: RecoverableXid | None = None
        self._may_need_recovery = False
        self._fault: str | None = None
        self._energy: float | None = None
        self._last: tuple[float, int | None] | None = None  # the time and the card's own counter, in mJ
        self.handle: Any = None
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            self._fault = FAULTS.get(error.value)
        # Read once, because a lost card no longer tells who it is.
        self.uuid: str | None = self.ask("UUID")
        self._name = self.ask("Name")
        self._capability = self.ask("CudaComputeCapability")

    def ask(self, field: str, *arguments: object) -> Any:
        """The result of nvmlDeviceGet<field>, or None."""
        call = getattr(pynvml, f"nvmlDeviceGet{field}", None)
        try:
            return call(self.handle, *arguments) if call and self.handle else None
        except pynvml.NVMLError as error:
            self._fault = FAULTS.get(error.value, self._fault)
            return None

    def read(self) -> Reading:
        if self.handle:
            self._fault = None
        memory, rates, milliwatts = self.ask("MemoryInfo"), self.ask("UtilizationRates"), self.ask("PowerUsage")
        power = None if milliwatts is None else milliwatts / 1000
        self._add_energy(power)
        temperature = self._either("TemperatureV", "Temperature", pynvml.NVML_TEMPERATURE_GPU)
        reasons = self._either("CurrentClocksEventReasons", "CurrentClocksThrottleReasons") or 0
        xid = self.serious_xid and f"raised Xid {self.serious_xid}; once it is sound, restart the agent"
        recovery = self._recovery()
        return Reading(
            self.index,
            self.uuid,
            self._name,
            compute_capability=self._capability and float("{}.{}".format(*self._capability)),
            links=self.links,
            memory_total=memory and memory.total,
            memory_used=memory and memory.used,
            utilization=rates and rates.gpu / 100,
            power=power,
            energy=self._energy,
            temperature=temperature,
            throttled=tuple(name for bits, name in THROTTLES.items() if reasons & bits),
            xids=tuple(self.xids),
            fault=self._fault or xid or recovery,
            recoverable_xid=self.recoverable_xid,
            programs=self._programs(),
        )

    def note_xid(self, number: int, harmless: Set[int]) -> None:
        self.xids.append(number)
        if number in harmless:
            return
        if number == xids.RECOVERY_ACTION_CHANGED:
            self._may_need_recovery = True
        elif number in xids.RECOVERABLE:
            earlier = self.recoverable_xid.count if self.recoverable_xid else 0
            self.recoverable_xid = RecoverableXid(number, earlier + 1)
        else:
            self.serious_xid = self.serious_xid or number

    def _recovery(self) -> str | None:
        """The fault, while the driver asks for a recovery action. It is asked only once it has announced a change."""
        fields = self.ask("FieldValues", [RECOVERY_ACTION_FIELD]) if self._may_need_recovery else None
        if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal:
            return "needs the recovery action that `nvidia-smi -q` names"
        return None

    def _programs(self) -> tuple[Program, ...]:
        """The busiest and largest."""
        memory = self.processes("Graphics") | self.processes()
        shares = self._shares_of_time() if memory else None
        ranked = sorted(memory, key=lambda pid: ((shares or {}).get(pid, 0), memory[pid] or 0), reverse=True)
        programs = []
        for pid in ranked[:MOST_PROGRAMS]:
            name, like_engine, ports = identify(pid)
            share = None if shares is None else shares.get(pid, 0)
            programs.append(Program(name, memory[pid], share, like_engine, ports))
        return tuple(programs)

    def _shares_of_time(self) -> dict[int, float] | None:
        """By process id, for those that were not idle. Cards before Maxwell do not tell."""
        since = int((time.time() - SAMPLED_SECONDS) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.handle, since)
        except pynvml.NVMLError as error:  # with no samples, the binding raises even a success
            return {} if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
        shares = defaultdict(list)
        for sample in samples:
            if sample.smUtil <= 100:
                shares[sample.pid].append(sample.smUtil / 100)
        return {pid: fmean(each) for pid, each in shares.items()}

    def processes(self, kind: str = "Compute") -> dict[int, int | None]:
        """Bytes in use, by process id. Drivers before 510, and 535.98, lack the newest call."""
        found = self._either(f"{kind}RunningProcesses_v3", f"{kind}RunningProcesses_v2")
        if found is None:
            return self._processes_by_oldest_call(kind)
        return {each.pid: each.usedGpuMemory for each in found}

    def _processes_by_oldest_call(self, kind: str) -> dict[int, int | None]:
        """pynvml has no binding for it: its function of this name makes the newest call."""
        call = getattr(pynvml.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses", None)
        count, found = ctypes.c_uint(MOST_PROCESSES), (_OldestProcess * MOST_PROCESSES)()
        if not (call and self.handle) or call(self.handle, ctypes.byref(count), found) != pynvml.NVML_SUCCESS:
            return {}
        return {
            each.pid: None if each.usedGpuMemory == UNKNOWN_BYTES else each.usedGpuMemory
            for each in found[: count.value]
        }

    def _either(self, field: str, deprecated: str, *arguments: object) -> Any:
        value = self.ask(field, *arguments)
        return self.ask(deprecated, *arguments) if value is None else value

    def _add_energy(self, power: float | None) -> None:
        """Cards before Volta have no counter, so there power is summed over the readings."""
        now, counter = time.monotonic(), self.ask("TotalEnergyConsumption")
        then, before = self._last or (now, counter)
        self._last = now, counter
        if counter is not None and before is not None and counter >= before:
            self._energy = (self._energy or 0) + (counter - before) / 1000
        elif power is not None:
            self._energy = (self._energy or 0) + power * (now - then)


class Gpus:
    """NVML stays open for the life of the process. One thread at a time may use this."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            remedy = REMEDIES.get(error.value, "see whether `nvidia-smi` works here")
            raise NoDriver(f"NVML cannot be used on this machine ({str(error).rstrip('.')}): {remedy}.") from None
        self.driver: str | None = None
        with suppress(pynvml.NVMLError):
            self.driver = pynvml.nvmlSystemGetDriverVersion()
        self._devices = [Device(index) for index in range(count)]
        self._events: Any = None
        self._harmless: Set[int] = xids.HARMLESS
        for device in self._devices:
            device.links = tuple(peer.uuid for peer in self._devices if peer.uuid and _linked(device, peer))

    def watch_xids(self, ignored: Set[int] = frozenset()) -> list[int]:
        """Starts collecting Xid errors, of which NVML keeps no history. Returns the GPUs that cannot report them."""
        self._harmless = xids.HARMLESS | ignored
        with suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
        return [device.index for device in self._devices if not self._register(device)]

    def read(self) -> tuple[Reading, ...]:
        if self._events:
            self._collect_xids()
        return tuple(device.read() for device in self._devices)

    def processes(self) -> dict[int, dict[int, int | None]]:
        """Bytes in use, by GPU index and then by process id."""
        return {device.index: device.processes() for device in self._devices}

    def _register(self, device: Device) -> bool:
        with suppress(pynvml.NVMLError):
            if self._events and device.handle:
                pynvml.nvmlDeviceRegisterEvents(device.handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
                return True
        return False

    def _collect_xids(self) -> None:
        devices = {_address(device.handle): device for device in self._devices if device.handle}
        with suppress(pynvml.NVMLError):  # a timeout is how NVML says that there are no more
            for _ in range(MOST_EVENTS):
                event = pynvml.nvmlEventSetWait_v2(self._events, 1)
                if device := devices.get(_address(event.device)):
                    device.note_xid(event.eventData, self._harmless)


def _linked(device: Device, peer: Device) -> bool:
    """Asks about the pair, since the state of a link does not say where it leads, and that may be a switch."""
    if device is peer:
        return False
    return bool(device.ask("P2PStatus", peer.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
