"""Keeps a watcher on each server that the config names."""

import asyncio
from collections.abc import Callable, Container
from itertools import count

from gateway.config.models import Config
from gateway.core.lane import Lane
from gateway.core.server import ServerReport
from gateway.engines.watcher import Address, Watcher
from gateway.runtime.tasks import Tasks


class Discovery:
    def __init__(self, tasks: Tasks, on_report: Callable[[ServerReport], None]) -> None:
        self._tasks = tasks
        self._on_report = on_report
        self._watchers: dict[int, Watcher] = {}  # by server id
        self._watching: dict[int, asyncio.Task[None]] = {}
        self._entries: dict[str, Watcher] = {}  # by key under `lanes`
        self._ids = count()

    def configure(self, config: Config) -> None:
        known = {watcher.address: watcher for watcher in self._watchers.values()}
        self._entries = {}
        for name, lane in config.lanes.items():
            if (address := Address.of(lane, config)) not in known:
                known[address] = self._start(address)
            self._entries[name] = known[address]

    def reports(self) -> dict[str, ServerReport]:
        return {name: watcher.report for name, watcher in self._entries.items()}

    def watcher_of(self, lane: Lane) -> Watcher:
        return self._watchers[lane.server.id]

    def checked(self) -> list[asyncio.Event]:
        """One for each server, set once it has first been asked."""
        return [watcher.checked for watcher in self._watchers.values()]

    def keep_only(self, server_ids: Container[int]) -> None:
        for unused in [each for each in self._watchers if each not in server_ids]:
            self._watching.pop(unused).cancel()
            self._tasks.spawn(self._watchers.pop(unused).close_when_idle())

    async def close(self) -> None:
        for watcher in self._watchers.values():
            await watcher.connection.close()

    def _start(self, address: Address) -> Watcher:
        watcher = Watcher(address, next(self._ids), self._on_report)
        # A new key or timeout for the same process must not make its lanes vanish until the next check.
        if twin := next((old for old in self._watchers.values() if old.address.same_process(address)), None):
            watcher.inherit(twin)
        self._watchers[watcher.id], self._watching[watcher.id] = watcher, self._tasks.spawn(watcher.watch())
        return watcher
