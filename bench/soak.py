"""Whether memory, tasks and sockets stay flat while lanes fail, clients leave and the config is reloaded."""

import asyncio
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import load, report
from bench.report import MB
from gateway.simulator import Curve, Fault, words
from tests.harness import Rig, chat_config, until

CLIENTS, SAMPLES = 24, 20
WARM_UP = 1 / 4  # of the run; by then the lists of recent records and samples have filled
FULL_RUN = 20  # minutes
MOST_GROWTH = 3 * MB  # after the warm-up of a full run
LEAVING = 0.1  # the share of clients that do not wait for their answer
MISHAP_SECONDS = 1.5
HUNG = 120  # seconds; far beyond every timeout of the config
MISHAPS = ("kill", "slow", "reload", "hang", "cut", "error", "vanish", "status", "stale", "loading")
EXPLICIT = {"lane_failed", "lane_timeout", "no_lane_available", "queue_timeout"}
CURVE = Curve({1: 200, 4: 120}, prefill=50_000)


class Sample(NamedTuple):
    requests: int
    resident: int  # bytes
    tasks: int
    sockets: int


def config(engines):
    """Lanes are named by position, so a new order renames them all."""
    lanes = ({"url": engine, "slots": 4} for engine in engines)
    return chat_config(*lanes, floor=20, max_wait=10, timeouts={"first_token": 1, "idle": 1})


class Soak:
    def __init__(self, gateway, engines, seed):
        self.outcomes = Counter()
        self.broken = None  # the first reply that was neither whole nor an explicit error
        self._gateway, self._engines, self._dice = gateway, engines, random.Random(seed)

    async def run(self, seconds):
        """Returns samples taken at even intervals."""
        async with asyncio.TaskGroup() as group:
            group.create_task(load.repeat(self._request, CLIENTS, seconds))
            group.create_task(load.repeat(lambda: self._mishap(min(MISHAP_SECONDS, seconds / 8)), 1, seconds))
            began, samples = time.monotonic(), []
            for number in range(1, SAMPLES + 1):
                await asyncio.sleep(began + seconds * number / SAMPLES - time.monotonic())
                samples.append(await self.sample())
        self._reload(self._engines)
        return samples

    async def sample(self):
        await self._gateway.get("/metrics")  # as a monitored gateway is asked
        process = psutil.Process(self._gateway.process.pid)
        tasks = (await self._gateway.status())["process"]["tasks"]
        return Sample(self.outcomes.total(), process.memory_info().rss, tasks, len(process.net_connections("tcp")))

    def _reload(self, engines):
        self._gateway.write_config(config(engines))
        self._gateway.process.send_signal(signal.SIGHUP)

    async def _mishap(self, seconds):
        dice = self._dice
        engine, kind = dice.choice(self._engines), dice.choice(MISHAPS)
        if kind == "kill":
            await engine.kill()
        elif kind == "slow":
            engine.slowdown = 15
        elif kind == "reload":
            self._reload(dice.sample(self._engines, len(self._engines) - dice.randrange(2)))
        else:
            engine.fault = Fault(kind, after=dice.randrange(20), times=dice.randint(1, 5))
        await asyncio.sleep(seconds)
        engine.fault, engine.slowdown = None, 1
        await engine.start()

    async def _request(self):
        dice = self._dice
        tokens = dice.randint(1, 60)
        prompt = f"{load.prose(dice, dice.randint(10, 500))} [[tokens={tokens}]]"
        leaves = dice.random() < LEAVING
        try:
            async with asyncio.timeout(dice.uniform(0, 0.4) if leaves else HUNG):
                reply = await self._gateway.chat("chat", prompt, stream=dice.random() < 0.8)
        except TimeoutError:
            if not leaves:
                raise
            outcome = "left"
        else:
            if reply.whole and reply.text == words(tokens):
                outcome = "whole"
            elif reply.code in EXPLICIT and not reply.done and not reply.cut:
                outcome = reply.code
                await asyncio.sleep(0.1)  # a refusal is instant, and must not make a busy loop
            else:
                outcome, self.broken = "broken", self.broken or reply
        self.outcomes[outcome] += 1


async def main(options):
    minutes = options.minutes or (0.25 if options.quick else FULL_RUN)
    with tempfile.TemporaryDirectory() as directory:
        async with Rig.open(Path(directory)) as rig:
            dialects = ("llama.cpp", "llama.cpp", "ollama", "vllm", "vllm")
            engines = [await rig.engine(dialect=each, slots=4, curve=CURVE, keep_alive=0.5) for each in dialects]
            gateway = await rig.serve(config(engines))
            soak = Soak(gateway, engines, options.seed)
            before = await soak.sample()
            samples = await soak.run(minutes * 60)
            await gateway.until_idle()

            async def settled():
                nonlocal after
                after = await soak.sample()
                return after.tasks <= before.tasks and after.sockets <= before.sockets

            after = None
            with suppress(AssertionError):
                await until(settled, every=0.25)
            counters = {"failovers": "failovers", "continuations": "continuations", "reloads": "config_reloads"}
            counts = {word: await gateway.metric(f"pacelane_{name}_total") for word, name in counters.items()}

    base, *later = samples[round(SAMPLES * WARM_UP) - 1 :]
    warm_at = f"{minutes * WARM_UP:.3g} min"
    growth = max(sample.resident for sample in later) - base.resident
    during = {f"{minutes * number / SAMPLES:.3g} min": sample for number, sample in enumerate(samples, 1)}
    report.table(
        ["When", "Requests", "Memory, MB", f"÷ at {warm_at}", "Tasks", "Sockets"],
        [
            [when, f"{n:,}", f"{resident / MB:.1f}", f"{resident / base.resident:.3f}×", tasks, sockets]
            for when, (n, resident, tasks, sockets) in ({"Before": before} | during | {"After": after}).items()
        ],
    )
    report.method(
        f"{CLIENTS} clients and {len(engines)} simulated engines, with seed {options.seed}. One lane at a time is "
        "killed, hung, slowed or made to fail, or the config is reloaded. Memory is the gateway's resident size. "
        f"After {warm_at} it grew by at most {growth / MB:.1f} MB. "
        f"Replies: {', '.join(f'{count:,} {outcome}' for outcome, count in soak.outcomes.most_common())}. "
        f"The gateway counted {', '.join(f'{count:,.0f} {word}' for word, count in counts.items())}.",
        options.quick,
    )
    if soak.broken:
        raise SystemExit(f"A reply was neither whole nor an explicit error: {soak.broken}")
    if after.tasks > before.tasks or after.sockets > before.sockets:
        raise SystemExit("Tasks or sockets were left over.")
    if minutes >= FULL_RUN and growth >= MOST_GROWTH:
        raise SystemExit(f"Memory grew by {growth / MB:.1f} MB after {warm_at}.")


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--minutes", type=float, help=f"default: {FULL_RUN}")
    parser.add_argument("--seed", type=int, default=1)
    report.run(main(parser.parse_args()))
