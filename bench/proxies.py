"""The proxies that are measured: how each is started on loopback, and what it has used."""

import asyncio
import json
import re
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import load, tools
from scripts import cache, programs
from scripts.engines import LOOPBACK, EngineProcess, free_port


class Launch(NamedTuple):
    command: list
    ready_path: str
    variables: dict | None = None


class Proxy:
    """A running proxy. Its figures cover the processes that it has started, too."""

    def __init__(self, process, start_seconds):
        self.url, self.start_seconds = process.url, start_seconds
        self._process = psutil.Process(process.pid)

    def _pids(self):
        return [each.pid for each in (self._process, *self._process.children(recursive=True))]

    def cpu_seconds(self):
        # The clock that clock_getcpuclockid(3) names. The counters in /proc move in steps of 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids())

    def reset_peak(self):
        """Make the peak what is resident now, and return that."""
        for pid in self._pids():
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        return self.peak_bytes()

    def peak_bytes(self):
        pages = (Path(f"/proc/{pid}/status").read_text() for pid in self._pids())
        return 1024 * sum(int(re.search(r"VmHWM:\s*(\d+)", page)[1]) for page in pages)


@asynccontextmanager
async def running(launcher, *arguments, core=None):
    """Start the proxy that `launcher(directory, port, *arguments)` describes, and wait until it is ready."""
    with tempfile.TemporaryDirectory() as name:
        directory, port = Path(name), free_port()
        launch = launcher(directory, port, *arguments)
        command = [*([] if core is None else ["taskset", "--cpu-list", core]), *launch.command]
        variables = tools.bare_variables(directory) | (launch.variables or {})
        began = time.monotonic()
        # In a thread, because a proxy may ask the engines of this event loop before it is ready.
        start = asyncio.create_task(
            asyncio.to_thread(EngineProcess, list(map(str, command)), variables, port, launch.ready_path)
        )
        try:
            yield Proxy(await asyncio.shield(start), time.monotonic() - began)
        finally:
            (await start).stop()


def _write(path, text):
    path.write_text(text)
    return path


def pacelane(directory, port, config):
    routes = _write(directory / "routes.yaml", json.dumps(config))
    flags = ["--config", routes, "--port", port, "--state-dir", directory / "state"]
    return Launch([sys.executable, "-m", "gateway", "serve", *flags], "/readyz")


def haproxy(directory, port, backends):
    """`backends` maps each value of the header x-route to (engine, cap) pairs. A cap of None is no cap."""
    text = ""
    for route, servers in backends.items():
        text += f"backend {route}\n"
        for engine, cap in servers:
            text += f"    server s{engine.port} {LOOPBACK}:{engine.port}{f' maxconn {cap}' if cap else ''}\n"
    return haproxy_with(directory, port, ["use_backend %[req.hdr(x-route)]"], text)


def haproxy_with(directory, port, rules, backends):
    """`rules` are lines for the frontend, and `backends` is the text of the sections that they name."""
    text = f"""
global
    nbthread 1
    maxconn 256
defaults
    mode http
    option http-no-delay
    balance leastconn
    timeout connect 3s
    timeout queue 900s
    timeout client 900s
    timeout server 900s
frontend clients
    bind {LOOPBACK}:{port}
    monitor-uri /readyz
"""
    text += "".join(f"    {rule}\n" for rule in rules) + backends
    return Launch([programs.find("haproxy"), "-db", "-f", _write(directory / "haproxy.cfg", text)], "/readyz")


def nginx(directory, port, engine):
    scratch = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    text = f"""
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log access.log;
    {scratch}
    upstream engine {{ server {LOOPBACK}:{engine.port}; keepalive 64; }}
    server {{
        listen {LOOPBACK}:{port} backlog=2048;
        location / {{
            proxy_pass http://engine;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""
    flags = ["-p", directory, "-e", "stderr", "-c", _write(directory / "nginx.conf", text)]
    return Launch([programs.find("nginx"), *flags], "/health")


def vllm_router(directory, port, engines, policy):
    flags = ["--host", LOOPBACK, "--port", port, "--worker-urls", *(each.url for each in engines), "--policy", policy]
    flags += ["--prometheus-host", LOOPBACK, "--prometheus-port", free_port(), "--log-level", "error"]
    return Launch([tools.environment("vllm-router") / "bin/vllm-router", *flags], "/health")


def litellm(directory, port, engine):
    target = {"model": f"openai/{engine.model}", "api_base": f"{engine.url}/v1", "api_key": "unused"}
    config = {"model_list": [{"model_name": engine.model, "litellm_params": target}]}
    flags = ["--host", LOOPBACK, "--port", port, "--config", _write(directory / "litellm.yaml", json.dumps(config))]
    # It fetches these tables from the web unless told to use its own copies. PRODUCTION stops it reading a .env file.
    tables = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    variables = {f"LITELLM_LOCAL_{table}": "True" for table in tables}
    variables |= {"HF_HUB_OFFLINE": "1", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    variables["LITELLM_MASTER_KEY"] = load.KEY  # it does not start without one
    return Launch([tools.environment("litellm") / "bin/litellm", *flags], "/health/liveliness", variables)


def system_version(name):
    """Of haproxy or nginx, which print it on different streams."""
    output = cache.build_step(["sh", "-c", '"$0" -v 2>&1', programs.find(name)])
    return re.search(r"\d+(\.\d+)+", output)[0]
