"""Keeps a watcher on each server that the config names, and on each pod that a name stands for."""

import asyncio
from collections.abc import Callable, Container, Sequence
from itertools import count

from gateway.config import models
from gateway.config.models import Config
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.server import ServerReport, server_name
from gateway.domain import Kind
from gateway.engines.connection import UNRESOLVED
from gateway.engines.watcher import NO_POD, Address, Watcher
from gateway.runtime.experts import ExpertFinder
from gateway.runtime.names import Names
from gateway.runtime.tasks import Tasks


class Discovery:
    def __init__(
        self, tasks: Tasks, on_report: Callable[[ServerReport], None], on_new_pods: Callable[[], None]
    ) -> None:
        self.names = Names(tasks, self._pods_changed)
        self._on_new_pods = on_new_pods
        self._config: Config | None = None
        self._tasks = tasks
        self._on_report = on_report
        self._watchers: dict[int, Watcher] = {}  # by server id
        self._watching: dict[int, list[asyncio.Task[None]]] = {}
        self._finders: dict[int, ExpertFinder] = {}
        self._hosts: dict[int, models.Host | None] = {}  # by server id
        self._entries: dict[str, Watcher] = {}  # by `server_name`
        self._ids = count()

    def configure(self, config: Config) -> None:
        self._config = config
        self.names.configure(config)
        known = {watcher.address: watcher for watcher in self._watchers.values()}
        self._entries = {}
        for entry, lane in config.lanes.items():
            for pod in self._pods_of(lane):
                if (address := Address.of(lane, config, pod)) not in known:
                    known[address] = self._start(address, lane.host_name)
                self._entries[server_name(entry, pod or "")] = known[address]
                self._hosts[known[address].id] = config.hosts.get(lane.machine)

    def _pods_of(self, lane: models.Lane) -> Sequence[str | None]:
        if not lane.discover:
            return [None]
        resolved = self.names.resolved.get(lane.host_name)
        return resolved.addresses if resolved else [NO_POD]

    def _pods_changed(self) -> None:
        assert self._config
        self.configure(self._config)
        self._on_new_pods()

    def reports(self) -> dict[str, ServerReport]:
        return {name: watcher.report for name, watcher in self._entries.items()}

    def watcher_of(self, lane: Lane) -> Watcher:
        return self._watchers[lane.server.id]

    def checked(self) -> list[asyncio.Event]:
        """One for each server, set once it has first been asked."""
        return [watcher.checked for watcher in self._watchers.values()]

    async def find_experts(self) -> None:
        """Returns once what is otherwise found in the background has been looked for."""
        await asyncio.gather(*(finder.find() for finder in self._finders.values()))

    def keep_only(self, server_ids: Container[int]) -> None:
        for unused in [each for each in self._watchers if each not in server_ids]:
            for task in self._watching.pop(unused):
                task.cancel()
            del self._finders[unused], self._hosts[unused]
            self._tasks.spawn(self._watchers.pop(unused).close_when_idle())

    async def close(self) -> None:
        for watcher in self._watchers.values():
            await watcher.connection.close()

    def _start(self, address: Address, host_name: str) -> Watcher:
        watcher = Watcher(address, next(self._ids), self._on_report)
        # A new key or timeout for the same process must not make its lanes vanish until the next check.
        if twin := next((old for old in self._watchers.values() if old.address.same_process(address)), None):
            watcher.inherit(twin)
        work = self._stand_in(watcher, host_name) if address.pod == NO_POD else watcher.watch()
        finder = ExpertFinder(watcher, lambda: self._hosts.get(watcher.id))
        self._watchers[watcher.id], self._finders[watcher.id] = watcher, finder
        self._watching[watcher.id] = [self._tasks.spawn(work), self._tasks.spawn(finder.watch())]
        return watcher

    async def _stand_in(self, watcher: Watcher, host_name: str) -> None:
        """For a lane whose name has had no address yet. The name itself is never called."""
        await self.names.tried[host_name].wait()
        if host_name not in self.names.resolved:
            watcher.note_failure(Kind.UNREACHABLE, UNRESOLVED)
        watcher.checked.set()
