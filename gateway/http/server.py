"""The process: listens, reloads on a change or SIGHUP, and on SIGTERM lets its streams finish."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.cluster.local import Ledger
from gateway.config.addresses import is_loopback
from gateway.config.reload import Source
from gateway.http.app import create_app, use_https
from gateway.http.certificate import Certificate
from gateway.http.connection import ClientConnection, protocol_factory
from gateway.http.gateway import Gateway
from gateway.http.listener import Acceptor, listen, open_plain, open_tls
from gateway.http.memory import return_free_pages, return_large_blocks_when_freed
from gateway.http.systemd import Notifier
from gateway.jobs.desk import Place
from gateway.runtime.driver import Driver
from gateway.runtime.profiles import Store
from gateway.telemetry.history.keeper import History
from gateway.telemetry.output import STDOUT, Output

if TYPE_CHECKING:
    from sqlalchemy import URL

log = logging.getLogger("pacelane")

# How long a busy thread keeps the loop waiting, after each of the loop's system calls. The default is 0.005.
THREAD_SWITCH_SECONDS = 0.0002
STUCK_CHECK_SECONDS = 5
FLUSH_SECONDS = 2  # at exit, for last bytes to reach clients, and again for telemetry to reach its collector
CLOSING_SECONDS = 20  # asked of systemd beyond the drain, for that flushing and for saving the history and profiles


@dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 8400
    state_dir: Path | None = None
    ledger: Callable[[], Ledger] = field(default=Ledger)
    database: "URL | None" = None  # for jobs
    jobs_in_state_dir: bool = True  # whether they may be kept there, for want of a database
    label: str | None = None  # a banner for status and the dashboard
    records: bool = True  # whether request records go to standard output
    certificate: Certificate | None = None  # with one, it serves TLS only


async def serve(source: Source, options: Options, on_ready: Callable[[str], None] = lambda url: None) -> None:
    return_large_blocks_when_freed()
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    with listen(options.host, options.port) as listener:
        host = f"[{options.host}]" if ":" in options.host else options.host
        scheme = "https" if options.certificate else "http"
        url = f"{scheme}://{host}:{listener.getsockname()[1]}"
        notifier = Notifier()
        async with Driver(source.config, options.ledger(), Store(options.state_dir)) as driver:
            records = Output(STDOUT) if options.records else None
            history = History(options.state_dir, source.config.limits)
            needs_database = options.ledger is not Ledger or not options.jobs_in_state_dir
            jobs = Place(options.database, options.state_dir, needs_database)
            gateway = Gateway(source, driver, is_loopback(options.host), options.label, records, history, jobs)
            history_work = (history.run(gateway.unwell_lanes), gateway.sharing.run(), gateway.lookup.run())
            history_tasks = [driver.spawn(work) for work in history_work]
            history_tasks.append(driver.spawn(gateway.lookup.recall_latest(gateway.started_at)))
            driver.spawn(source.watch(gateway.configure))
            driver.spawn(gateway.jobs.resume())
            gateway.alerts.start()
            driver.spawn(_announce(gateway, url, notifier, on_ready))
            try:
                await Server(gateway, listener, options.certificate, notifier).run()
            finally:
                await gateway.jobs.close()
                await gateway.alerts.close()
                for task in history_tasks:
                    task.cancel()
                await _close_telemetry(gateway)


class Server:
    """Serves clients on a listening socket until a signal stops it."""

    def __init__(
        self, gateway: Gateway, listener: socket.socket, certificate: Certificate | None, notifier: Notifier
    ) -> None:
        self._gateway = gateway
        self._listener = listener
        self._certificate = certificate
        self._notifier = notifier
        self._connections: set[ClientConnection] = set()
        self._serving_app = protocol_factory(create_app(gateway), self._connections)
        self._asking_for_https = protocol_factory(use_https, self._connections)
        self._signals = 0
        self._signalled = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        async with asyncio.TaskGroup() as group:
            accepting = group.create_task(Acceptor(self._open, self._connections).run(self._listener))
            await self._serve_until_signalled()
            # It still accepts, so that a load balancer is told to go elsewhere instead of being refused.
            await self._let_requests_finish()
            accepting.cancel()
        self._listener.close()
        await self._close_connections()

    async def _open(self, client: socket.socket) -> None:
        if self._certificate:
            await open_tls(self._serving_app, self._asking_for_https, self._certificate.context, client)
        else:
            await open_plain(self._serving_app, client)

    async def _serve_until_signalled(self) -> None:
        fleet, departures = self._gateway.driver.fleet, 0
        while not self._signals:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._signalled.wait(), STUCK_CHECK_SECONDS)
            for connection in list(self._connections):
                connection.close_if_stuck(time.monotonic())
            if departures < fleet.departures:  # lanes refer to each other, and a full collection may be hours away
                departures = fleet.departures
                gc.collect()
            return_free_pages()

    async def _let_requests_finish(self) -> None:
        running, seconds = self._gateway.running, self._gateway.config.timeouts.shutdown
        log.info("stopping: %d requests have %g s to finish", len(running), seconds)
        self._notifier.stopping(seconds + CLOSING_SECONDS)

        def busy() -> bool:
            return bool(running) or any(connection.unsent_bytes for connection in self._connections)

        await _wait_while(lambda: busy() and self._signals < 2, seconds)
        for request in list(running.values()):
            request.end()

    async def _close_connections(self) -> None:
        for connection in list(self._connections):
            connection.close_after_reply()
        await _wait_while(lambda: any(connection.closes_after_reply for connection in self._connections), FLUSH_SECONDS)
        for connection in list(self._connections):
            connection.output.abort()
        await _wait_while(lambda: bool(self._connections or self._gateway.running), FLUSH_SECONDS)

    def _reload(self) -> None:
        source = self._gateway.source
        self._notifier.reloading()
        if self._certificate:
            self._certificate.reload()
        source.ask(when_done=lambda: self._notifier.reloaded(config_is_good=source.error is None))

    def _stop(self) -> None:
        self._gateway.stop()
        self._signals += 1
        self._signalled.set()


async def _announce(gateway: Gateway, url: str, notifier: Notifier, on_ready: Callable[[str], None]) -> None:
    await gateway.driver.ready.wait()
    # What exists now lives for ever, and requests make few cycles, so the collector need not look often.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    for finding in gateway.findings():
        log.log(
            logging.WARNING if finding.warning else logging.INFO,
            "%s: %s (%s)",
            finding.lane,
            finding.message,
            finding.code,
        )
    log.info("serving %s/v1, with the dashboard at %s/ui", url, url)
    notifier.ready(url)
    on_ready(url)


async def _close_telemetry(gateway: Gateway) -> None:
    gateway.journal.close()
    await gateway.sharing.share_now()
    await gateway.history.close()
    await gateway.snapshot()
    # Daemon threads, so that a dead collector cannot hold the process up.
    closers = [threading.Thread(target=part.close, daemon=True) for part in (gateway.spans, gateway.metrics)]
    for closer in closers:
        closer.start()
    await _wait_while(lambda: any(closer.is_alive() for closer in closers), FLUSH_SECONDS)


async def _wait_while(condition: Callable[[], bool], max_seconds: float) -> None:
    deadline = time.monotonic() + max_seconds
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
