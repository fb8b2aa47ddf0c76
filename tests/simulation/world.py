"""Plays a scenario against the whole gateway, over HTTP and on virtual time, and keeps a history of what was seen."""

import asyncio
import json
import socket
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from gateway.http.gateway import Gateway
from gateway.runtime import status
from gateway.simulator import Curve, Device, Fault, clock
from gateway.simulator.batch import Batch, Job
from tests.harness.inprocess import InProcessRig
from tests.simulation.clients import Clients, Exchange, number_in
from tests.simulation.scenario import EXPERTS, JITTER, Layout, Mishap, Scenario

LOOK_EVERY = 0.3  # seconds between looks at the lanes and the queue
LONGEST_LIFE = 300  # seconds after the last arrival, which is more than all of a request's waits and tries
QUIET = 20  # seconds after the last request, in which rests and the gateway's own requests end
TIMEOUTS = {"first_token": 20, "idle": 8, "heartbeat": 2}
ADMIN = {"authorization": "Bearer secret-of-admin"}


@dataclass
class Stay:
    """The time that one engine request spent in its engine."""

    lane: str
    number: int | None  # of the client's request
    job: Job
    began: float
    ended: float = float("inf")
    abandoned: bool = False  # the gateway hung up


@dataclass
class History:
    scenario: Scenario
    start: float = 0
    exchanges: list[Exchange] = field(default_factory=list)
    stays: list[Stay] = field(default_factory=list)
    looks: list[tuple[float, dict]] = field(default_factory=list)  # the last is all of /admin/status, after the quiet
    layouts: list[tuple[float, Layout]] = field(default_factory=list)  # each from when it was written
    mishaps: list[Mishap] = field(default_factory=list)  # those that have been played
    drains: list[tuple[str, float, float]] = field(default_factory=list)  # lane, from, until
    lanes_by_url: dict[str, str] = field(default_factory=dict)
    records: dict[int, dict] = field(default_factory=dict)  # by number
    counters: Counter = field(default_factory=Counter)  # from /metrics at the end, each summed over its labels
    log: str = ""

    @cached_property
    def stays_by_number(self):
        stays = defaultdict(list)
        for stay in self.stays:
            stays[stay.number].append(stay)
        return stays

    def decisions(self):
        """Everything that the gateway decided, and when, as lines that two runs of a seed must share."""
        events = [(self.start + each.at, str(each)) for each in self.scenario.mishaps]
        for each in self.exchanges:
            events.append((each.began, str(each.request)))
            if each.ended:
                events.append((each.ended, f"request {each.request.number} ends: {each.outcome}"))
        for stay in self.stays:
            who = "a probe" if stay.number is None else f"request {stay.number}"
            events.append((stay.began, f"{who} enters {stay.lane}"))
            events.append((stay.ended, f"{who} leaves {stay.lane} with {len(stay.job.token_times)} tokens"))
        return [f"{at - self.start:10.5f} {what}" for at, what in sorted(events)]


class WatchedBatch(Batch):
    def __init__(self, engine, lane, stays):
        super().__init__(engine)
        self._lane, self._stays = lane, stays

    @contextmanager
    def hold(self, job, answer):
        self._stays.append(stay := Stay(self._lane, number_in(job.prompt), job, time.monotonic()))
        try:
            with super().hold(job, answer):
                yield
        except asyncio.CancelledError:
            stay.abandoned = True
            raise
        finally:
            stay.ended = time.monotonic()


class RecordKeeper:
    """Stands in for the gateway's standard output. Clients give their request's number as its id."""

    is_terminal, dropped = False, 0

    def __init__(self, records):
        self._records = records

    def write(self, lines):
        self._records |= {int(record["client_id"]): record for record in map(json.loads, lines)}

    def drain(self):
        pass


def play(scenario):
    with TemporaryDirectory() as directory, ExitStack() as cleanup:
        return clock.run(World(scenario, cleanup).play(Path(directory)))


class World:
    def __init__(self, scenario, cleanup):
        self._scenario, self._cleanup = scenario, cleanup
        self._history = History(scenario)
        self._engines = {}
        self._engine_mishap = defaultdict(asyncio.Lock)  # one at a time on each lane
        self._admin_action = asyncio.Lock()

    async def play(self, directory):
        scenario, history = self._scenario, self._history
        async with InProcessRig.open(directory, tracebacks_fail=False) as rig:
            await self._start_engines(rig)
            with patch("gateway.http.server.Gateway", self._watched_gateway):
                self._gateway = await rig.serve(self._config(scenario.layout), headers=ADMIN)
            self._clients = Clients(self._gateway.port)
            history.start = time.monotonic()
            async with asyncio.TaskGroup() as group:
                looking = group.create_task(self._keep_looking())
                actors = [group.create_task(self._client(each)) for each in scenario.requests]
                actors += [group.create_task(self._mishap(each)) for each in scenario.mishaps]
                await asyncio.wait(actors, timeout=scenario.requests[-1].at + LONGEST_LIFE)
                for task in (looking, *actors):
                    task.cancel()
            self._clients.close()
            await asyncio.sleep(QUIET)
            last = await self._gateway.status()
            history.looks.append((time.monotonic(), last))
            await self._read_counters()
        history.log = self._gateway.log
        return history

    def _watched_gateway(self, source, driver, on_loopback, label, _records, history):
        """Looks and records are taken from inside. Over HTTP they would cost more than the requests do."""
        self._driver = driver
        return Gateway(source, driver, on_loopback, label, RecordKeeper(self._history.records), history)

    async def _read_counters(self):
        for family in text_string_to_metric_families((await self._gateway.get("/metrics")).body.decode()):
            if family.type == "counter":
                self._history.counters[family.name] = round(sum(sample.value for sample in family.samples))

    async def _start_engines(self, rig):
        devices = defaultdict(Device)
        for lane in self._scenario.lanes:
            engine = self._engines[lane.name] = await rig.engine(
                dialect=lane.dialect,
                slots=lane.slots,
                port=self._reserve_port(),
                device=devices[lane.gpu],
                curve=Curve({1: lane.decode, 4: lane.decode / 2}, lane.prefill),
                jitter=JITTER,
                seed=self._scenario.seed,
            )
            engine.batch = WatchedBatch(engine, lane.name, self._history.stays)
            self._history.lanes_by_url[engine.url] = lane.name

    def _reserve_port(self):
        """So that nothing else takes it while its engine is dead."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _config(self, layout):
        self._history.layouts.append((time.monotonic(), layout))
        lanes, routes = {}, {}
        for lane in self._scenario.lanes:
            entry = {"url": self._engines[lane.name], "slots": lane.slots, "gpus": [lane.gpu]}
            if lane.exclusive:
                entry["exclusive"] = "turns"
            if lane.sparse:
                entry["experts"] = EXPERTS
            if lane.name in layout.names:
                lanes[layout.names[lane.name]] = entry | layout.remarks[lane.name]
        for name, route in layout.routes.items():
            routes[name] = route | {
                part: [layout.names[each] for each in route[part]] for part in ("lanes", "fallback")
            }
        keys = self._scenario.keys | {"admin": {"admin": True}}
        keys = {name: settings | {"key": f"secret-of-{name}"} for name, settings in keys.items()}
        return {"lanes": lanes, "routes": routes, "keys": keys, "timeouts": TIMEOUTS}

    async def _keep_looking(self):
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if self._clients.busy:
                self._history.looks.append((time.monotonic(), status.status(self._driver)))

    async def _client(self, request):
        await asyncio.sleep(request.at)
        self._history.exchanges.append(exchange := Exchange(request, time.monotonic()))
        await self._clients.send(exchange)

    async def _mishap(self, mishap):
        await asyncio.sleep(mishap.at)
        if mishap.kind in ("reload", "bad reload", "drain"):
            async with self._admin_action:
                await self._administer(mishap)
        else:
            async with self._engine_mishap[mishap.lane]:
                await self._break_engine(self._engines[mishap.lane], mishap)
        self._history.mishaps.append(mishap)

    async def _administer(self, mishap):
        _, layout = self._history.layouts[-1]
        if mishap.kind == "reload":
            await self._gateway.reload(self._config(mishap.layout))
        elif mishap.kind == "bad reload":
            self._gateway.write_config("lanes: [")
        elif name := layout.names.get(mishap.lane):
            assert (await self._gateway.post(f"/admin/lanes/{name}/drain")).status == 200
            began = time.monotonic()
            await asyncio.sleep(mishap.seconds)
            self._history.drains.append((mishap.lane, began, time.monotonic()))
            assert (await self._gateway.post(f"/admin/lanes/{name}/resume")).status == 200

    async def _break_engine(self, engine, mishap):
        match mishap.kind:
            case "kill":
                await engine.kill()
            case "slow":
                engine.slowdown = 5
            case "busy":
                engine.fault = Fault("status", status=429, message="Too many requests")
            case kind:
                engine.fault = Fault(kind, after=mishap.after)
        await asyncio.sleep(mishap.seconds)
        engine.fault, engine.slowdown = None, 1
        await engine.start()
