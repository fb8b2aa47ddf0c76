"""The process: listens, reloads on a change or SIGHUP, and on SIGTERM lets its streams finish."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import uvicorn

from gateway.config.fields import is_loopback
from gateway.config.reload import Source
from gateway.http.app import create_app
from gateway.http.connection import ClientConnection
from gateway.http.gateway import Gateway
from gateway.http.listener import Acceptor, listen
from gateway.http.memory import return_large_blocks_when_freed
from gateway.runtime.driver import Driver
from gateway.runtime.ledger.local import Ledger
from gateway.runtime.profiles import Store
from gateway.telemetry.output import STDOUT, Output

log = logging.getLogger("pacelane")

KEEP_ALIVE = 75  # seconds; longer than the 60 for which proxies reuse a connection
# Seconds for which a busy thread keeps the loop waiting, after each of the loop's system calls. The default is 0.005.
THREAD_TURN = 0.0002
SWEEP = 5  # seconds between looks for stuck connections
LAST_WORDS = 2  # seconds for last bytes to reach clients, and again for telemetry to reach its collector


@dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 8400
    state_dir: Path | None = None
    ledger: Callable[[], Ledger] = field(default=Ledger)
    label: str | None = None  # a banner for status and the dashboard
    records: bool = True  # whether request records go to standard output


async def serve(source: Source, options: Options, on_ready: Callable[[str], None] = lambda url: None) -> None:
    return_large_blocks_when_freed()
    sys.setswitchinterval(THREAD_TURN)
    with listen(options.host, options.port) as listener:
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        async with Driver(source.config, options.ledger(), Store(options.state_dir)) as driver:
            records = Output(STDOUT) if options.records else None
            gateway = Gateway(source, driver, is_loopback(options.host), options.label, records)
            driver.spawn(source.watch(gateway.configure))
            driver.spawn(_announce(gateway, url, on_ready))
            try:
                await Server(gateway, listener).serve(sockets=[])  # it accepts clients by itself
            finally:
                await _close_telemetry(gateway)


class Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(gateway), http=ClientConnection, ws="none", lifespan="off", interface="asgi3", log_config=None,
            access_log=False, proxy_headers=False, server_header=False, date_header=False,
            timeout_keep_alive=KEEP_ALIVE, timeout_graceful_shutdown=LAST_WORDS,
        )  # fmt: skip
        super().__init__(config)
        self._gateway = gateway
        self._listener = listener
        self._signals = 0
        self._signalled = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        handlers = {signal.SIGTERM: self._stop, signal.SIGINT: self._stop, signal.SIGHUP: self._gateway.source.ask}
        for number, handler in handlers.items():
            loop.add_signal_handler(number, handler)
        yield

    async def main_loop(self) -> None:
        new_connection = partial(ClientConnection, self.config, self.server_state, {})
        async with asyncio.TaskGroup() as group:
            accepting = group.create_task(Acceptor(new_connection, self.server_state.connections).run(self._listener))
            await self._serve_until_stopped()
            accepting.cancel()
        self._listener.close()

    async def _serve_until_stopped(self) -> None:
        gateway = self._gateway
        while not self._signals:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._signalled.wait(), SWEEP)
            for connection in self._connections():
                connection.close_if_stuck(time.monotonic())
        # The socket stays open meanwhile, so that a load balancer is told to go elsewhere instead of being refused.
        deadline = time.monotonic() + gateway.config.timeouts.shutdown
        log.info("stopping: %d requests have %g s to finish", len(gateway.running), gateway.config.timeouts.shutdown)
        while self._busy() and time.monotonic() < deadline and self._signals < 2:
            await asyncio.sleep(0.05)
        for end in list(gateway.running):
            end()

    def _busy(self) -> bool:
        return bool(self._gateway.running) or any(c.transport.get_write_buffer_size() for c in self._connections())

    def _connections(self) -> list[ClientConnection]:
        return [connection for connection in self.server_state.connections if isinstance(connection, ClientConnection)]

    def _stop(self) -> None:
        self._gateway.stopping = True
        self._signals += 1
        self._signalled.set()


async def _announce(gateway: Gateway, url: str, on_ready: Callable[[str], None]) -> None:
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
    on_ready(url)


async def _close_telemetry(gateway: Gateway) -> None:
    gateway.journal.close()
    await gateway.snapshot()
    # Daemon threads, so that a dead collector cannot hold the process up.
    closers = [threading.Thread(target=part.close, daemon=True) for part in (gateway.spans, gateway.metrics)]
    for closer in closers:
        closer.start()
    deadline = time.monotonic() + LAST_WORDS
    while any(closer.is_alive() for closer in closers) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
