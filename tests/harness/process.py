"""A real gateway process in front of simulated engines."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from gateway.simulator import Engine
from scripts.engines import free_port
from tests.harness.client import Client
from tests.harness.waiting import until

_ROOT = Path(__file__).parents[2]
_used_ports = set()


def _unused_port():
    """To a gateway that outlives a test, an engine on an earlier one's port is that lane again, with its history."""
    while (port := free_port()) in _used_ports:
        pass
    _used_ports.add(port)
    return port


def _url_of(engine):
    return engine.url


class Gateway(Client):
    """`python -m gateway serve` on loopback, and a client of it."""

    def __init__(self, directory, headers=None, port=None):
        self.port = port or free_port()
        super().__init__(f"http://127.0.0.1:{self.port}", headers)
        self.config_path = directory / "routes.yaml"
        self.state_dir = directory / "state"
        self.log_path = directory / "gateway.log"
        self.process = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def assert_no_traceback(self):
        lines = [line for line in self.log.splitlines() if not line.startswith("{")]  # without the request records
        assert not any("Traceback" in line for line in lines), "\n".join(lines)

    def write_config(self, config):
        """Replace routes.yaml with text, or with a mapping in which an engine stands for its URL."""
        if not isinstance(config, str):
            lanes = {
                name: {"url": lane} if isinstance(lane, Engine) else lane for name, lane in config["lanes"].items()
            }
            keys = config.get("keys", {})  # written out, or a reload would not drop those of the config before
            config = json.dumps(config | {"lanes": lanes, "keys": keys}, indent=2, default=_url_of)
        draft = self.config_path.with_suffix(".draft")
        draft.write_text(config)
        draft.replace(self.config_path)

    async def reload(self, config):
        """Put a config in force, without waiting for the gateway to notice the file."""
        self.write_config(config)
        before = self.log.count("reloaded")
        self.send_signal(signal.SIGHUP)
        await until(lambda: self.log.count("reloaded") > before, every=0.005, describe=lambda: self.log[-2000:])

    def send_signal(self, number):
        self.process.send_signal(number)

    async def start(self, *flags, env=None, under=()):
        """`under` is a command that ends by becoming the gateway, whose command line follows its own."""
        command = [sys.executable, "-m", "gateway", "serve", "--port", self.port, "--state-dir", self.state_dir, *flags]
        command[:0] = under
        if self.config_path.exists():
            command += ["--config", self.config_path]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PACELANE_", "OTEL_"))}
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=_ROOT, env=inherited | (env or {}), stdout=log, stderr=subprocess.STDOUT
            )
        await until(self._ready, timeout=60, every=0.05, describe=lambda: f"the gateway is ready\n{self.log}")

    async def _ready(self):
        assert self.process.poll() is None, f"the gateway exited:\n{self.log}"
        with suppress(aiohttp.ClientError):
            return (await self.get("/readyz")).status == 200

    async def exited(self):
        """Wait for the process to end, and return its status."""
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def stop(self):
        await self.close()
        if self.process:
            await asyncio.to_thread(self.end_process)

    def end_process(self):
        """Kills it, unless coverage is being measured, which a process writes down only as it exits."""
        if "COVERAGE_PROCESS_CONFIG" in os.environ:
            self.process.terminate()
            self.process.send_signal(signal.SIGINT)  # a second signal ends the requests that still run
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.process.kill()
        self.process.wait()

    async def status(self):
        reply = await self.get("/admin/status")
        assert reply.status == 200, reply
        return reply.json

    async def lanes(self):
        """Each lane's status, by name."""
        return {lane["name"]: lane for lane in (await self.status())["lanes"]}

    async def record(self, reply):
        """The record of a request, once it has been settled."""

        async def found():
            answer = await self.get(f"/admin/requests/{reply.headers['x-request-id']}")
            return answer.status == 200 and answer.json

        return await until(found)

    async def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families((await self.get("/metrics")).body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def until_status(self, condition, timeout=30):
        """Wait until `condition` holds for /admin/status."""
        status = None

        async def holds():
            nonlocal status
            status = await self.status()
            return condition(status)

        await until(holds, timeout=timeout, describe=lambda: json.dumps(status))

    async def until_state(self, name, *states):
        await self.until_status(lambda now: any(one["name"] == name and one["state"] in states for one in now["lanes"]))

    async def until_queued(self, count):
        await self.until_status(lambda now: len(now["queue"]) == count)

    async def until_idle(self):
        """Wait until no lease is held and nothing is queued."""
        await self.until_status(lambda now: not now["queue"] and not any(lane["streams"] for lane in now["lanes"]))


class Rig:
    """Starts engines and gateways, and stops them all at the end."""

    gateway_class = Gateway

    def __init__(self, directory):
        self._directory = directory
        self.engines = []
        self.gateways = []

    @classmethod
    @asynccontextmanager
    async def open(cls, directory, *, tracebacks_fail=True):
        rig = cls(directory)
        try:
            yield rig
        finally:
            for gateway in rig.gateways:
                await gateway.stop()
            await asyncio.gather(*(engine.kill() for engine in rig.engines))
        for gateway in rig.gateways if tracebacks_fail else ():
            gateway.assert_no_traceback()

    async def engine(self, **settings):
        engine = await Engine(**{"port": _unused_port()} | settings).start()
        self.engines.append(engine)
        return engine

    async def serve(self, config=None, *flags, env=None, headers=None):
        """A ready gateway. `headers` go with each of the test's own requests."""
        directory = self._directory / f"gateway-{len(self.gateways)}"
        directory.mkdir()
        gateway = self.gateway_class(directory, headers)
        self.gateways.append(gateway)
        if config is not None:
            gateway.write_config(config)
        await gateway.start(*flags, env=env)
        return gateway
