"""Plays a scenario against whole gateways, over HTTP and on virtual time, and keeps a history of what was seen."""

import asyncio
import random
import socket
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from gateway.cluster.redis import RedisLedger, connect
from gateway.http.server import Options
from gateway.simulator import Device, Fault, clock
from tests.harness.inprocess import InProcessGateway
from tests.simulation.clients import Clients, Exchange
from tests.simulation.engines import WatchedEngine
from tests.simulation.history import History, Trouble
from tests.simulation.redis import redis_in_step
from tests.simulation.scenario import ADMIN_ACTIONS, EXPERTS

LOOK_EVERY = 2.3  # seconds between looks at /admin/status
LONGEST_LIFE = 900  # seconds, which is more than all of a request's waits and tries
QUIET = 20  # seconds after the last request, in which rests and the gateway's own requests end
MEETING = 2  # seconds in which replicas find each other
TIMEOUTS = {"first_token": 30, "idle": 20, "heartbeat": 2}
ADMIN = {"authorization": "Bearer secret-of-admin"}


def play(scenario):
    ids = random.Random(scenario.seed)  # replicas' names decide ties, and the order of Lua's tables
    with TemporaryDirectory() as directory, patch("secrets.token_hex", lambda size: ids.randbytes(size).hex()):
        return clock.run(World(scenario, Path(directory)).play())


class Replica(InProcessGateway):
    """One of several on a loop, so it takes its signals by call."""

    async def join(self, redis_url, replicas):
        self._handlers = {}
        shared = {"ledger": lambda: RedisLedger(connect(redis_url, None), replicas, refuse=False)} if redis_url else {}
        with (
            patch("tests.harness.inprocess.Options", partial(Options, **shared)),
            patch.object(asyncio.get_running_loop(), "add_signal_handler", self._keep_handler),
        ):
            await self.start()

    def send_signal(self, number):
        self._handlers[number]()

    def _keep_handler(self, number, handler, *arguments):
        self._handlers[number] = partial(handler, *arguments)


class World:
    def __init__(self, scenario, directory):
        self._scenario, self._directory = scenario, directory
        self._history = History(scenario)
        self._cleanup = AsyncExitStack()
        self._engines = {}  # by lane
        self._replicas, self._clients = [], []
        self._ended = defaultdict(asyncio.Event)  # by the request's number
        self._engine_mishap = defaultdict(asyncio.Lock)  # one at a time on each engine
        self._admin_action = asyncio.Lock()

    async def play(self):
        scenario, history = self._scenario, self._history
        async with self._cleanup:
            await self._start_engines()
            await self._start_replicas()
            history.start = time.monotonic()
            async with asyncio.TaskGroup() as group:
                looking = group.create_task(self._keep_looking())
                actors = [group.create_task(self._client(each)) for each in scenario.requests]
                actors += [group.create_task(self._mishap(each)) for each in scenario.mishaps]
                await asyncio.wait(actors)
                looking.cancel()
            for clients in self._clients:
                clients.close()
            await asyncio.sleep(QUIET)
            for replica in self._replicas:
                history.last_looks.append(await replica.status())
            await self._read_records()
        history.log = self._replicas[0].log  # which has what any of them logged
        return history

    async def _start_engines(self):
        devices = defaultdict(Device)
        for server, its_lanes in groupby(self._scenario.lanes, lambda lane: lane.server):
            lanes = list(its_lanes)
            settings = {"port": self._reserve_port(), "device": devices[server.gpu], "seed": self._scenario.seed}
            engine = await self._cleanup.enter_async_context(WatchedEngine.of(lanes, self._history.stays, **settings))
            self._engines |= {lane.name: engine for lane in lanes}

    def _reserve_port(self):
        """So that nothing else takes it while its engine is dead."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    async def _start_replicas(self):
        scenario, url = self._scenario, None
        if scenario.replicas > 1:
            url = await self._cleanup.enter_async_context(redis_in_step(self._directory, scenario.redis_delay))
        config = self._config(scenario.layout)
        for index in range(scenario.replicas):
            (directory := self._directory / f"replica-{index}").mkdir()
            replica = Replica(directory, ADMIN)
            self._cleanup.push_async_callback(replica.stop)
            replica.write_config(config)
            await replica.join(url, scenario.replicas)
            self._replicas.append(replica)
            self._clients.append(Clients(replica.port))
        await asyncio.sleep(MEETING if url else 0)

    def _config(self, layout):
        self._history.layouts.append((time.monotonic(), layout))
        lanes, routes = {}, {}
        for lane in self._scenario.lanes:
            entry = {"url": self._engines[lane.name], "slots": lane.slots, "gpus": [lane.server.gpu]}
            if lane.exclusive:
                entry["exclusive"] = "turns"
            if lane.sparse:
                entry["experts"] = EXPERTS
            if lane.declared:
                entry["speed"] = {"decode": lane.decode, "prefill": lane.prefill}
            if lane.server.room:
                entry["max_loaded"] = lane.server.room
            if lane.name in layout.names:
                lanes[layout.names[lane.name]] = entry | layout.remarks[lane.name]
        for name, route in layout.routes.items():
            routes[name] = route | {
                part: [layout.names[each] for each in route[part]] for part in ("lanes", "fallback")
            }
        keys = self._scenario.keys | {"admin": {"admin": True}}
        keys = {name: settings | {"key": f"secret-of-{name}"} for name, settings in keys.items()}
        return {"lanes": lanes, "routes": routes, "keys": keys, "timeouts": TIMEOUTS}

    async def _read_records(self):
        """Clients give their request's number as its id."""
        reply = await self._replicas[0].get(f"/admin/requests?limit={len(self._scenario.requests)}")
        self._history.records = {int(record["client_id"]): record for record in reply.json["requests"]}

    async def _keep_looking(self):
        while True:
            for replica in self._replicas:
                await asyncio.sleep(LOOK_EVERY)
                if any(clients.busy for clients in self._clients):
                    status = await replica.status()  # which may first wait for a census
                    self._history.looks.append((time.monotonic(), status))

    async def _client(self, request):
        if request.follows is not None:
            await self._ended[request.follows].wait()
        await asyncio.sleep(request.at)
        self._history.exchanges.append(exchange := Exchange(request, time.monotonic()))
        sending = asyncio.create_task(self._clients[request.replica % len(self._clients)].send(exchange))
        if (await asyncio.wait([sending], timeout=LONGEST_LIFE))[0]:
            sending.result()
        sending.cancel()
        self._ended[request.number].set()

    async def _mishap(self, mishap):
        await asyncio.sleep(mishap.at)
        engine, by_admin = self._engines[mishap.lane], mishap.kind in ADMIN_ACTIONS
        async with self._admin_action if by_admin else self._engine_mishap[engine]:
            began = time.monotonic()
            await (self._administer(mishap) if by_admin else self._break_engine(engine, mishap))
            self._history.troubles.append(Trouble(mishap, began, time.monotonic()))

    async def _administer(self, mishap):
        _, layout = self._history.layouts[-1]
        first, last = self._replicas[0], self._replicas[-1]
        if mishap.kind == "reload":
            config = self._config(mishap.layout)
            for replica in self._replicas:
                await replica.reload(config)
        elif mishap.kind == "bad reload":
            first.write_config("lanes: [")
        elif name := layout.names.get(mishap.lane):
            assert (await first.post(f"/admin/lanes/{name}/drain")).status == 200
            await asyncio.sleep(mishap.seconds)
            assert (await last.post(f"/admin/lanes/{name}/resume")).status == 200

    async def _break_engine(self, engine, mishap):
        match mishap.kind:
            case "kill":
                await engine.kill()
            case "slow":
                engine.slowdown = mishap.slowdown
            case "busy":
                engine.fault = Fault("status", status=429, message="Too many requests")
            case kind:
                engine.fault = Fault(kind, after=mishap.after)
        await asyncio.sleep(mishap.seconds)
        engine.fault, engine.slowdown = None, 1
        await engine.start()
