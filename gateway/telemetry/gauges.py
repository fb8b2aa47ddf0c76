"""The gauges, each a view of /admin/status."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gateway.domain import State

Entry = Mapping[str, Any]
Reading = Callable[[Entry], Iterable[tuple[float | None, dict[str, str]]]]


def _lanes(read: Callable[[Entry], float | None]) -> Reading:
    return lambda status: ((read(lane), {"lane": lane["name"]}) for lane in status["lanes"])


def _gpus(read: Callable[[Entry], float | None]) -> Reading:
    return lambda status: (
        (read(gpu), {"host": host["name"], "gpu": str(gpu["index"])})
        for host in status["hosts"]
        if host["agent"] and host["agent"]["state"] == "up"
        for gpu in host["gpus"]
    )


def _states(status: Entry) -> Iterable[tuple[float, dict[str, str]]]:
    for lane in status["lanes"]:
        yield from ((lane["state"] == state, {"lane": lane["name"], "state": state.value}) for state in State)


def _agents(status: Entry) -> Iterable[tuple[float, dict[str, str]]]:
    return ((host["agent"]["state"] == "up", {"host": host["name"]}) for host in status["hosts"] if host["agent"])


def _routes(field: str) -> Reading:
    return lambda status: ((route[field], {"route": route["name"]}) for route in status["routes"])


GAUGES: dict[str, tuple[str, Reading]] = {
    "queue.depth": ("Requests waiting on this replica", _routes("queued")),
    "queue.paused": ("Those of them that have been paused", _routes("paused")),
    "streams": ("Leases on the lane, of all replicas", _lanes(lambda lane: len(lane["streams"]))),
    "lane.outside_streams": ("Requests that bypass the gateway", _lanes(lambda lane: lane["outside_streams"])),
    "lane.slots": ("Requests that the lane takes at once", _lanes(lambda lane: lane["slots"])),
    "lane.state": ("1 for the state that the lane is in", _states),
    "lane.loaded": ("Whether its model is loaded", _lanes(lambda lane: lane["loaded"])),
    "lane.speed": ("Tokens a second for one stream alone", _lanes(lambda lane: lane["speed"]["decode"])),
    "lane.pause_price": ("The share of its work that a paused request loses", _lanes(lambda lane: lane["pause_price"])),
    "lane.joules_per_token": ("GPU energy for each token written", _lanes(lambda lane: lane["joules_per_token"])),
    "experts.touched": (
        "The share that the batch touches",
        _lanes(lambda lane: (lane["experts"] or {}).get("touched")),
    ),
    "agent.up": ("Whether the host's agent answers", _agents),
    "gpu.memory_used_bytes": ("VRAM in use", _gpus(lambda gpu: gpu["memory_used"])),
    "gpu.memory_total_bytes": ("VRAM", _gpus(lambda gpu: gpu["memory_total"])),
    "gpu.utilization": ("The share of time that the GPU is busy", _gpus(lambda gpu: gpu["utilization"])),
    "gpu.power_watts": ("Power drawn", _gpus(lambda gpu: gpu["power"])),
    "gpu.temperature_celsius": ("Core temperature", _gpus(lambda gpu: gpu["temperature"])),
    "gpu.throttled": ("Whether its clock is held down", _gpus(lambda gpu: bool(gpu["throttled"]))),
    "gpu.faulted": ("Whether it is lost or has had a serious Xid", _gpus(lambda gpu: bool(gpu["fault"]))),
    "ledger.connected": ("0 while Redis cannot be reached", lambda status: [(status["ledger"]["connected"], {})]),
    "config.valid": ("0 while the file on disk is refused", lambda status: [(not status["config"]["error"], {})]),
}
