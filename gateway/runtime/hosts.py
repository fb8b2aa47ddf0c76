"""The machines that lanes run on, and what their agents say about the GPUs.

An agent can only add knowledge. Once it is silent, all that it said is dropped, faults included, and the lanes' own
health decides.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from gateway.config import models
from gateway.config.models import Config
from gateway.core.fleet.device import GpuFaults, Setback
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.hardware.cards import describe
from gateway.hardware.links import groups_of
from gateway.hardware.placement import Placement
from gateway.hardware.readings import PATH, Reading, Report, number

log = logging.getLogger("pacelane")

INTERVAL, TIMEOUT = 1.0, 2.0  # seconds
MISSES = 3  # polls in a row without an answer, before an agent counts as silent


async def ask(connection: Connection, timeout: float) -> Report | str:
    """An agent's report, or why there is none."""
    try:
        return msgspec.convert(await connection.json(PATH, timeout=timeout), Report)
    except msgspec.ValidationError:
        return "its answer is not an agent's"
    except Fault as fault:
        reasons = {401: "the token is missing or wrong", 404: "it is not an agent", 503: "it cannot read its GPUs"}
        return reasons.get(fault.status, fault.summary)


class Agent:
    """Polls one host's agent."""

    def __init__(self, host: str, settings: models.Host, on_poll: Callable[[str, Report | None], None]) -> None:
        self.address = agent_address(settings)
        self.report: Report | None = None
        self.detail = ""  # why its last poll had no answer
        self.polled = asyncio.Event()
        self.since = time.time()
        self._host, self._on_poll = host, on_poll
        self.task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        connection, misses = Connection(*self.address), 0
        try:
            while True:
                answer = await ask(connection, TIMEOUT)
                misses = misses + 1 if isinstance(answer, str) else 0
                self.detail = answer if isinstance(answer, str) else ""
                self.polled.set()
                if isinstance(answer, Report):
                    self._set(answer)
                elif misses == MISSES:
                    log.warning("the agent of %s is silent: %s", self._host, answer)
                    self._set(None)
                await asyncio.sleep(INTERVAL)
        finally:
            await connection.close()

    def _set(self, report: Report | None) -> None:
        before, self.report = self.report, report
        if (before is None) != (report is None):
            self.since = time.time()
        if report and not before:
            log.info("the agent of %s reports %d GPUs", self._host, len(report.gpus))
        try:
            self._on_poll(self._host, before)
        except Exception:  # if polling ended here, a fault would keep its lanes out for good
            log.exception("the report of %s could not be taken in", self._host)


class Hosts:
    def __init__(
        self,
        on_change: Callable[[], None],
        on_energy: Callable[[str, dict[int, float]], None],
        on_setback: Callable[[Setback], None],
    ) -> None:
        self._on_change, self._on_energy, self._on_setback = on_change, on_energy, on_setback
        self._settings: dict[str, models.Host] = {}
        self._used: dict[str, set[int]] = {}  # the GPUs that lanes name, for every host that has a lane
        self._agents: dict[str, Agent] = {}
        self._readings: dict[str, dict[int, Reading]] = {}  # by index in the file
        self._tasks: set[asyncio.Task[None]] = set()

    def configure(self, config: Config) -> None:
        """Faults and cards may differ afterwards; `on_change` is called only for what polls find."""
        self._used = defaultdict(set)
        for lane in config.lanes.values():
            if lane.host or not lane.discover:  # otherwise each pod is a host
                self._used[lane.machine].update(lane.gpus or ())
        self._settings = {name: models.Host() for name in (*config.hosts, *self._used)} | config.hosts
        for name, agent in list(self._agents.items()):
            if name not in self._settings or agent.address != agent_address(self._settings[name]):
                self._agents.pop(name).task.cancel()
        for name, settings in config.hosts.items():
            if settings.agent and name not in self._agents:
                agent = self._agents[name] = Agent(name, settings, self._polled)
                self._tasks.add(agent.task)
                agent.task.add_done_callback(self._tasks.discard)
        self._readings = {name: self._number(name, agent.report) for name, agent in self._agents.items()}

    async def close(self) -> None:
        for agent in self._agents.values():
            agent.task.cancel()
        self._agents, self._readings = {}, {}
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def gpu_faults(self) -> GpuFaults:
        return {name: {i: each.fault or "" for i, each in found.items()} for name, found in self._readings.items()}

    def inventory(self, name: str) -> dict[int, models.Gpu]:
        """What the file lists, and what the agent adds."""
        return self._settings[name].inventory | self._cards(name) if name in self._settings else {}

    def cards(self) -> dict[str, dict[int, models.Gpu]]:
        return {name: self._cards(name) for name, readings in self._readings.items() if readings}

    def readings(self) -> dict[str, dict[int, Reading]]:
        """By host, and by index in the file."""
        return self._readings

    def polled(self) -> list[asyncio.Event]:
        """One for each agent, set once it has first been asked."""
        return [agent.polled for agent in self._agents.values()]

    def with_links(self, config: Config) -> Config:
        """The config, with the NVLink groups that agents report where the file gives none."""
        found = {
            name: host.model_copy(update={"nvlink": groups_of(self._readings[name])})
            for name, host in config.hosts.items()
            if not host.nvlink and self._readings.get(name)
        }
        return config.model_copy(update={"hosts": config.hosts | found})

    def status(self, placements: Iterable[Placement] = ()) -> list[dict[str, Any]]:
        """`placements` add the hosts that the file does not name, which are pods."""
        used = {name: set(self._used.get(name, ())) for name in self._settings}
        for placement in placements:
            used.setdefault(placement.host, set()).update(placement.gpus or ())
        return [self._status(name, self._settings.get(name) or models.Host(), gpus) for name, gpus in used.items()]

    def _status(self, name: str, settings: models.Host, used: set[int]) -> dict[str, Any]:
        agent, readings = self._agents.get(name), self._readings.get(name, {})
        cards = dict.fromkeys(used, models.Gpu()) | settings.inventory | self._cards(name)
        return {
            "name": name,
            "nvlink": settings.nvlink or groups_of(readings),
            "agent": agent
            and {"state": "up" if agent.report else "silent", "since": agent.since, "detail": agent.detail},
            "gpus": [_gpu_status(index, cards[index], readings.get(index, Reading(index))) for index in sorted(cards)],
        }

    def _number(self, name: str, report: Report | None) -> dict[int, Reading]:
        if not report:
            return {}
        inventory = self._settings[name].inventory
        readings = number(report.gpus, inventory)
        # With no UUID to miss, a listed card has gone if it was reported a moment ago.
        gone = {index for index in self._readings.get(name, ()) if index in inventory and not inventory[index].uuid}
        gone -= readings.keys()
        return readings | {index: Reading(index, fault="is missing") for index in gone}

    def _faults(self, name: str) -> dict[int, str]:
        return {index: each.fault for index, each in self._readings.get(name, {}).items() if each.fault}

    def _cards(self, name: str) -> dict[int, models.Gpu]:
        listed = self._settings[name].inventory if name in self._settings else {}
        return {i: each.card(listed.get(i) or models.Gpu()) for i, each in self._readings.get(name, {}).items()}

    def _polled(self, name: str, before: Report | None) -> None:
        report, faults, cards = self._agents[name].report, self._faults(name), self._cards(name)
        earlier = self._readings[name] if before and report and before.started_at == report.started_at else {}
        readings = self._readings[name] = self._number(name, report)
        for index, fault in self._faults(name).items() - faults.items():
            log.warning("GPU %d of %s %s", index, name, fault)
        if (faults, cards) != (self._faults(name), self._cards(name)):
            self._on_change()
        if report:
            self._on_energy(name, _joules(earlier, readings))
        if before:  # what a first report holds may be long past
            for index, reading in readings.items():
                xid = reading.recoverable_xid
                if xid and xid != earlier.get(index, Reading(index)).recoverable_xid:
                    self._on_setback(Setback(name, index, xid.number, only_gpu=len(readings) == 1))


def agent_address(settings: models.Host) -> tuple[str, str | None]:
    return settings.agent or "", settings.agent_token.get_secret_value() if settings.agent_token else None


def _joules(before: dict[int, Reading], after: dict[int, Reading]) -> dict[int, float]:
    return {
        index: now.energy - then.energy
        for index, now in after.items()
        if (then := before.get(index)) and then.energy is not None and now.energy is not None
        if now.energy >= then.energy
    }


def _gpu_status(index: int, card: models.Gpu, reading: Reading) -> dict[str, Any]:
    size = describe(card).memory_gib
    return {
        "index": index,
        "name": card.name or None,
        "uuid": card.uuid,
        "memory_total": round(size * 2**30) if size else None,
        "memory_used": reading.memory_used,
        "utilization": reading.utilization,
        "power": reading.power,
        "temperature": reading.temperature,
        "throttled": list(reading.throttled),
        "low_memory": reading.low_memory,
        "fault": reading.fault,
    }
