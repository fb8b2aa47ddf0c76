"""The running gateway: the parts that every handler uses, and the status of the whole."""

import asyncio
import time
from importlib.metadata import version
from typing import Any

from gateway.alerts.service import Alerts
from gateway.cluster.names import Kept
from gateway.config.models import Config
from gateway.config.reload import Source
from gateway.domain import State
from gateway.hardware.findings import Finding
from gateway.http.access import Access
from gateway.http.body import Bodies
from gateway.http.overload import Capacity
from gateway.jobs.desk import Desk, Place
from gateway.relay.serve import Requests
from gateway.runtime import status
from gateway.runtime.driver import Driver
from gateway.runtime.lookup import Lookup
from gateway.runtime.quotas import Quotas
from gateway.runtime.usage_sharing import UsageSharing
from gateway.telemetry.history.keeper import History, Unwell
from gateway.telemetry.journal import Journal, Unfinished
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.output import Output
from gateway.telemetry.record import Record
from gateway.telemetry.spans import Spans

FINDINGS_CACHE_SECONDS_PER_100_LANES = 2  # since a large fleet's take long to work out


class Gateway:
    def __init__(
        self,
        source: Source,
        driver: Driver,
        on_loopback: bool,
        label: str | None,
        records: Output | None,
        history: History,
        jobs: Place,
    ) -> None:
        self.source = source
        self.driver = driver
        self.config = source.config
        self.access = Access(source.config, on_loopback)
        self.capacity = Capacity(source.config.limits, driver.shed)
        self.bodies = Bodies(self.capacity)
        self.spans = Spans()
        self.metrics = Metrics(self._status_for_metrics)
        self.journal = Journal(records, self._recorded)
        self.history = history
        self.sharing = UsageSharing(history, driver.ledger)
        self.running: dict[str, Unfinished] = {}  # by id
        self.lookup = Lookup(self.journal, history, self.sharing, driver.ledger, self.running)
        self.quotas = Quotas(driver.ledger, history.book.origin, self.sharing.recalled)
        self.requests = Requests(driver, self.quotas, self.spans, self.journal, self.running)
        self.jobs = Desk(jobs, driver, self.quotas, self.requests)
        self.alerts = Alerts(driver, self.quotas, self.jobs, jobs.state_dir)
        self.stopping = False
        self.started_at = time.time()
        self._version = version("pacelane")
        self._on_loopback = on_loopback
        self._label = label
        self._loop = asyncio.get_running_loop()
        self._findings: tuple[float, list[Finding]] = (float("-inf"), [])
        self._snapshot: tuple[float, dict[str, Any]] = (float("-inf"), {})

    def configure(self, config: Config) -> None:
        self.config, self.access = config, Access(config, self._on_loopback)
        self.driver.configure(config)
        self.capacity.limits = config.limits
        self.history.configure(config.limits)
        self.jobs.note_reload()
        self.alerts.webhook.configure(config.alerts)
        self._findings = (float("-inf"), [])

    def stop(self) -> None:
        """Refuses new requests, and sends waiting batch work back, or people would be shut out until it was done."""
        self.stopping = True
        self.jobs.stop()
        self.alerts.stop()
        self.driver.stop_waiting_work()

    @property
    def state(self) -> str:
        return "stopping" if self.stopping else "ready" if self.driver.ready.is_set() else "starting"

    def findings(self) -> list[Finding]:
        if time.monotonic() > self._findings[0]:
            life = FINDINGS_CACHE_SECONDS_PER_100_LANES * len(self.driver.fleet.lanes) / 100
            self._findings = time.monotonic() + life, status.findings(self.driver)
        return self._findings[1]

    def status(self) -> dict[str, Any]:
        source = self.source
        path = source.path and str(source.path)
        return {
            "version": self._version,
            "time": time.time(),
            "started_at": self.started_at,
            "state": self.state,
            "label": self._label,
            "config": {"path": path, "loaded_at": source.loaded_at, "reloads": source.reloads, "error": source.error},
            "process": {
                "tasks": len(asyncio.all_tasks()),
                "requests": len(self.running),
                "held": self.capacity.held,
                "records_dropped": self.journal.dropped,
            },
            "history": self.history.status(),
            "quotas": self.quotas.status(self.config.keys),
            "alerts": self.alerts.webhook.status(),
            **status.status(self.driver),
        }

    def unwell_lanes(self) -> Unwell:
        lanes = (lane for lane in self.driver.fleet.lanes.values() if lane.state is not State.UP)
        # That a drained lane is also down is the greater news.
        worst = {lane.name: lane.condition if lane.health.state is State.UP else lane.health for lane in lanes}
        return {name: (each.state, each.detail) for name, each in worst.items()}

    async def snapshot(self) -> dict[str, Any]:
        """Fixes the status that the next collection of metrics reads."""
        self.journal.flush()
        self._snapshot = time.monotonic(), self.status()
        return self._snapshot[1]

    def _status_for_metrics(self) -> dict[str, Any]:
        """Runs in a thread, and the state belongs to the loop."""
        taken, snapshot = self._snapshot
        if time.monotonic() - taken < 1:
            return snapshot
        return asyncio.run_coroutine_threadsafe(self.snapshot(), self._loop).result(5)

    def _recorded(self, record: Record, line: bytes) -> None:
        self.metrics.add(record)
        self.alerts.note(record)
        self.sharing.note(self.history.add(record, line))
        self.driver.ledger.keep(Kept.RECORDS, record.id, line)
