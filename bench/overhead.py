"""What Pacelane costs beside vllm-router, LiteLLM and nginx, each on one core in front of the same fast engine."""

import asyncio
import os
import random
import resource
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench import load, proxies, report, tools
from bench.report import MB, figure, percentile
from scripts import cache

ROOT = Path(__file__).parents[1]
BODY = load.chat_body("m", load.prose(random.Random(1), 200))
CLIENTS = 16
TOKEN_SPEED, CROWD_SPEED = 50, 10  # tokens/s
WARM_UP_TOKENS = 30
NO_FLOOR = {"x-pacelane-floor": "0"}


class Plan(NamedTuple):
    seconds: float  # of each timed load
    idle_seconds: float
    samples: int  # of the first token's delay
    crowd: int
    crowd_tokens: int

    @property
    def crowd_seconds(self):
        """How long a stream of the crowd may take."""
        return max(4 * self.crowd_tokens / CROWD_SPEED, 30)


FULL, QUICK = Plan(8, 15, 1000, 1000, 150), Plan(0.3, 0.2, 20, 100, 6)

ROWS = {
    "request": "CPU per streamed request, µs",
    "token": "CPU per further token, µs",
    "p50": "Added delay to first token, p50, ms",
    "p99": "Added delay to first token, p99, ms",
    "whole": "{crowd:,} streams at once: whole within {seconds:g} s",
    "speed": "{crowd:,} streams at once: median tokens/s",
    "wait": "{crowd:,} streams at once: first token, p99, s",
    "peak": "{crowd:,} streams at once: peak memory, MB",
    "resident": "Memory at rest, MB",
    "idle": "Idle CPU, % of a core",
    "start": "Start-up, s",
    "size": "Installed, MB",
    "source": "Installed without bytecode, MB",
}


def pacelane(directory, port, engine):
    # A floor that is easily kept, so that every rule of admission is worked through.
    lanes = {"fast": {"url": engine.url, "slots": 2 * FULL.crowd}}
    routes = {"m": {"lanes": ["fast"], "floor": 1}}
    return proxies.pacelane(directory, port, {"lanes": lanes, "routes": routes, "keys": {"bench": {"key": load.KEY}}})


LAUNCHERS: dict[str, Callable] = {
    "Pacelane": pacelane,
    "vllm-router": lambda directory, port, engine: proxies.vllm_router(directory, port, [engine], "round_robin"),
    "LiteLLM": proxies.litellm,
    "nginx": proxies.nginx,
}


class Trial:
    """The measurements of one proxy."""

    def __init__(self, name, proxy, engine, session, plan):
        self._name, self._proxy, self._engine, self._session, self._plan = name, proxy, engine, session, plan

    async def run(self):
        # Warms up imports and pools. It also shows Pacelane the lane's speed, which replies of one token cannot:
        # until it knows that, a floor makes it run requests one at a time.
        await self._cpu_per_reply(WARM_UP_TOKENS, self._plan.seconds / 4)
        request = await self._cpu_per_reply(1, self._plan.seconds)
        figures = {"start": self._proxy.start_seconds, "request": request * 1e6} | await self._delay()
        tokens = int(TOKEN_SPEED * self._plan.seconds / 2)
        figures["token"] = (await self._cpu_per_reply(tokens, self._plan.seconds) - request) / (tokens - 1) * 1e6
        return figures | await self._rest() | await self._crowd()

    async def _cpu_per_reply(self, tokens, seconds):
        load.recite(self._engine, tokens, TOKEN_SPEED)
        before = self._proxy.cpu_seconds()
        streams = await load.repeat(lambda: load.ask(self._session, BODY, tokens), CLIENTS, seconds)
        await asyncio.sleep(seconds / 16)  # for logs and metrics that are written after the reply
        used = self._proxy.cpu_seconds() - before
        load.expect_whole(streams, self._name)
        return used / len(streams)

    async def _delay(self):
        """Requests go straight to the engine and through the proxy by turns, so that both meet the same noise."""
        load.recite(self._engine, 1)
        direct, proxied = [], []
        async with load.client(self._engine.url) as straight:
            for _ in range(self._plan.samples):
                for session, streams in ((straight, direct), (self._session, proxied)):
                    streams.append(await load.ask(session, BODY, 1))
                    await asyncio.sleep(0.002)
        load.expect_whole(direct + proxied, self._name)

        def wait(streams, share):
            return percentile([stream.wait for stream in streams], share) * 1000

        return {key: wait(proxied, share) - wait(direct, share) for key, share in (("p50", 0.5), ("p99", 0.99))}

    async def _rest(self):
        seconds = self._plan.idle_seconds
        await asyncio.sleep(seconds / 5)
        before = self._proxy.cpu_seconds()
        await asyncio.sleep(seconds)
        return {"idle": (self._proxy.cpu_seconds() - before) / seconds * 100, "resident": self._proxy.reset_peak() / MB}

    async def _crowd(self):
        tokens = self._plan.crowd_tokens
        load.recite(self._engine, tokens, CROWD_SPEED)
        async with load.client(self._proxy.url, timeout=self._plan.crowd_seconds) as session:
            streams = await asyncio.gather(
                *(load.ask(session, BODY, tokens, NO_FLOOR) for _ in range(self._plan.crowd))
            )
        whole = [stream for stream in streams if stream.whole]
        figures = {"whole": len(whole), "peak": self._proxy.peak_bytes() / MB}
        if whole:
            figures["speed"] = percentile([stream.speed for stream in whole], 0.5)
            figures["wait"] = percentile([stream.wait for stream in whole], 0.99)
        return figures


def fresh_install_bytes():
    """Of `pip install .`, from a copy, because setuptools would reuse what an earlier build left in the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        source, environment = Path(scratch, "source"), Path(scratch, "environment")
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
        tools.install(environment, source)
        return tools.installed_bytes(environment)


def sizes(name):
    if name == "nginx":
        return {}  # its libraries are the system's
    size, source = (
        fresh_install_bytes() if name == "Pacelane" else tools.installed_bytes(tools.environment(name.lower()))
    )
    return {"size": size / MB, "source": source / MB}


def print_table(columns, plan):
    ours = columns["Pacelane"]

    def cell(figures, key):
        if key not in figures:
            return "n/a"
        if key == "whole":
            return f"{figures[key]:,}"
        compared = figures is not ours and key in ours and key != "speed" and min(figures[key], ours[key]) > 0
        if not compared:
            return figure(figures[key])
        more = figures[key] >= ours[key]
        times = report.ratio(*sorted((figures[key], ours[key]), reverse=True))
        return f"{figure(figures[key])} ({times} {'more' if more else 'less'})"

    rows = [
        [
            label.format(crowd=plan.crowd, seconds=plan.crowd_seconds),
            *(cell(figures, key) for figures in columns.values()),
        ]
        for key, label in ROWS.items()
        if any(key in figures for figures in columns.values())
    ]
    report.table(["", *columns], rows)


def version(name):
    return proxies.system_version(name) if name == "nginx" else tools.VERSIONS[name.lower()]


def claim_cores():
    """Keep this process off one core, and return that core."""
    *others, core = sorted(os.sched_getaffinity(0))
    if not others:
        raise cache.Unavailable("This needs two cores: one for the proxy, and one for the engine and the clients.")
    os.sched_setaffinity(0, others)
    return core


async def main(options):
    plan, rivals = QUICK if options.quick else FULL, list(dict.fromkeys(options.beside or list(LAUNCHERS)[1:]))
    # Each stream is two sockets here and two in the proxy, which inherits the limit.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * FULL.crowd), most))
    columns = {name: {} if options.quick else sizes(name) for name in ["Pacelane", *rivals]}
    core = claim_cores()
    for name, figures in columns.items():
        report.progress(name)
        async with load.fast_engine() as engine:
            if not options.quick:
                async with proxies.running(LAUNCHERS[name], engine, core=core):
                    pass  # the start that is timed finds its files in memory
            async with proxies.running(LAUNCHERS[name], engine, core=core) as proxy, load.client(proxy.url) as session:
                figures |= await Trial(name, proxy, engine, session, plan).run()
    print_table(columns, plan)
    report.method(
        f"Brackets compare with Pacelane in this run. {', '.join(f'{name} {version(name)}' for name in rivals)}. Each "
        "proxy is one process pinned to one core; the clients and a simulated engine that plays a prepared reply share "
        "the rest. Pacelane has admission, metrics and its request log on; it and LiteLLM check a key. "
        "CPU is the proxy's user and system time "
        f"under {CLIENTS} clients with 1 KB prompts: per request for replies of one token, and per token for replies "
        f"at {TOKEN_SPEED} tokens/s. Delay is over {plan.samples:,} single requests, less the same percentile straight "
        f"to the engine. The {plan.crowd:,} streams start together, have no floor, and are sent {plan.crowd_tokens} "
        f"tokens at {CROWD_SPEED} a second. "
        "Memory is resident. Start-up ends at the first healthy answer. Size is site-packages after a fresh install, "
        "without pip and setuptools.",
        options.quick,
    )


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--beside", action="append", choices=list(LAUNCHERS)[1:], help="repeatable; default: all")
    report.run(main(parser.parse_args()))
