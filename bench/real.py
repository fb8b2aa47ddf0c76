"""Real llama.cpp, with and without Pacelane, timed at the client. Lanes are as `pacelane init` writes them.

floors: two lanes on the same cores. The floor is a third of the way from the speed of two streams to that of one.
outside: two lanes on cores of their own, and such a floor. A third of the requests go straight to the first engine.
experts: a mixture of experts, to which people come in bursts. Their floor and start target suit a whole burst at once.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
from ruamel.yaml import YAML

from scripts import engines, granite, models
from tests.harness.process import Gateway

WORDS = ["the", "court", "held", "that", "a", "party", "may", "not", "rely", "on", "its", "own", "delay", "in", "law"]
CLIENTS = 4
SHORT = 20  # words in a prompt
BURST_REPLY = 96  # tokens: so many that a request which waits for another starts late
# A build without F16C reads a 16-bit cache so slowly that a long prompt alone is as slow as two streams.
FLAGS = ("--cache-ram", "0", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")


class Result(NamedTuple):
    tokens: int
    speed: float
    wait: float  # seconds to the first token
    predicted: float | None


async def ask(session, url, prompt_words, tokens, dice):
    prompt = " ".join(dice.choices(WORDS, k=prompt_words)) + ". Write a long essay about this."
    body = {"model": "chat", "messages": [{"role": "user", "content": prompt}], "stream": True}
    body |= {"max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}}
    sent, times, usage = time.monotonic(), [], None
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        assert reply.status == 200, await reply.text()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                usage = event.get("usage") or usage
                if any(choice["delta"].get("content") for choice in event["choices"]):
                    times.append(time.monotonic())
    predicted = reply.headers.get("x-pacelane-predicted-speed")
    count = usage["completion_tokens"]
    return Result(count, (count - 1) / (times[-1] - times[0]), times[0] - sent, predicted and float(predicted))


async def load(session, urls, options):
    """The same seeded requests each time, from clients that send them back to back."""
    numbers, results, began = iter(range(options.requests)), [], time.monotonic()

    async def client(url):
        for number in numbers:
            dice = random.Random(number)
            words = options.long if dice.random() < 0.25 else SHORT
            results.append(await ask(session, url, words, dice.randint(32, 96), dice))

    await asyncio.gather(*(client(url) for url in itertools.islice(itertools.cycle(urls), CLIENTS)))
    return results, time.monotonic() - began


def row(name, floor, results, seconds):
    kept = sum(result.speed >= floor for result in results)
    errors = [abs(result.speed / result.predicted - 1) for result in results if result.predicted]
    error = f"{statistics.median(errors):.1%}, {statistics.quantiles(errors, n=10)[-1]:.1%}" if len(errors) > 1 else "-"
    total, wait = sum(result.tokens for result in results) / seconds, statistics.median(r.wait for r in results)
    return f"| {name} | {kept} of {len(results)} | {total:.1f} | {wait:.1f} s | {error} |"


def lanes_by_init(urls):
    command = [sys.executable, "-m", "gateway", "init", *urls, "--output", "-"]
    written = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: lane | {"gpus": []} for name, lane in YAML(typ="safe").load(written)["lanes"].items()}


@asynccontextmanager
async def pacelane(lanes, **route):
    """A gateway that knows no speeds yet, with one route."""
    with tempfile.TemporaryDirectory() as directory:
        gateway = Gateway(Path(directory))
        gateway.write_config({"lanes": lanes, "routes": {"chat": route | {"lanes": list(lanes), "max_wait": 3600}}})
        try:
            await gateway.start()
            yield gateway
        finally:
            await gateway.stop()


async def floors(session, urls, options):
    dice = random.Random(-1)
    alone = [(await ask(session, url, options.long, 64, dice)).speed for url in urls * 2]
    pairs = [await asyncio.gather(*(ask(session, url, SHORT, 64, dice) for url in urls)) for _ in range(2)]
    solo, pair = statistics.median(alone), statistics.median(result.speed for both in pairs for result in both)
    floor = round(pair + (solo - pair) * options.between, 1)
    print(f"A long prompt alone gets {solo:.1f} tok/s, and two short ones {pair:.1f} each. The floor is {floor}.\n")
    print("| | Floors kept | Total tok/s | First token, median | Prediction error, median and p90 |")
    print("|---|---|---|---|---|")
    async with pacelane(lanes_by_init(urls), floor=floor) as gateway:
        print(row("Pacelane", floor, *await load(session, [gateway.url], options)), flush=True)
    print(row("Direct", floor, *await load(session, urls, options)), end="\n\n")


async def outside(session, urls, options):
    """Requests come at random, at a rate that keeps the lanes half busy."""
    dice = random.Random(-1)
    solo = statistics.median([(await ask(session, url, SHORT, 64, dice)).speed for url in urls * 2])
    pairs = [await asyncio.gather(*(ask(session, url, SHORT, 64, dice) for _ in range(2))) for url in urls]
    pair = statistics.median(result.speed for both in pairs for result in both)
    floor = round(pair + (solo - pair) * options.between, 1)
    print(f"One stream gets {solo:.1f} tok/s, and two on a lane {pair:.1f} each. The floor is {floor}.\n")
    print("| | Floors kept | Total tok/s | First token, median | Prediction error, median and p90 |")
    print("|---|---|---|---|---|")

    async def play(name, url_of):
        dice, began, asks = random.Random(options.seed), time.monotonic(), {True: [], False: []}
        while len(asks[False]) < options.requests:
            await asyncio.sleep(dice.expovariate(solo / 64))
            url = urls[0] if (bypasses := dice.random() < 1 / 3) else url_of(len(asks[False]))
            request = ask(session, url, SHORT, dice.randint(32, 96), random.Random(dice.random()))
            asks[bypasses].append(asyncio.create_task(request))
        results, _ = await asyncio.gather(asyncio.gather(*asks[False]), asyncio.gather(*asks[True]))
        print(row(name, floor, results, time.monotonic() - began), flush=True)

    lanes = {name: lane | {"gpus": [gpu]} for gpu, (name, lane) in enumerate(lanes_by_init(urls).items())}
    async with pacelane(lanes, floor=floor) as gateway:
        await play("Pacelane", lambda _: gateway.url)
    await play("In turn", lambda number: urls[number % len(urls)])
    print()


async def bursts(session, url, count, dice):
    """Each burst comes when the one before has been answered."""
    results, began = [], time.monotonic()
    for _ in range(count):
        results += await asyncio.gather(*(ask(session, url, SHORT, BURST_REPLY, dice) for _ in range(CLIENTS)))
    return results, time.monotonic() - began


async def experts(session, urls, options):
    dice = random.Random(0)  # one for all rows, or the later ones would find their prompts cached
    direct, seconds = await bursts(session, urls[0], options.bursts, dice)
    floor = round(min(result.speed for result in direct) / 2, 1)
    target = round(max(result.wait for result in direct) * 2, 1)
    ((name, lane),) = lanes_by_init(urls).items()
    print(f"`init` wrote experts: {lane.get('experts')}. The floor is {floor}, and the start target {target} s.\n")
    print("| | Floor and target kept | Total tok/s | First token, worst |")
    print("|---|---|---|---|")

    def show(title, results, seconds):
        good = sum(result.speed >= floor and result.wait <= target for result in results)
        total, wait = sum(result.tokens for result in results) / seconds, max(result.wait for result in results)
        print(f"| {title} | {good} of {len(results)} | {total:.1f} | {wait:.1f} s |", flush=True)

    show("Direct", direct, seconds)
    capped = lane | {"experts": lane.get("experts", {}) | {"max_touched": 0.5}}
    for title, settings in (("Pacelane", lane), ("Pacelane with `max_touched: 0.5`", capped)):
        async with pacelane({name: settings}, floor=floor, start_within=target) as gateway:
            await ask(session, gateway.url, SHORT, 24, dice)  # a cold lane's first request awaits a probe
            show(title, *await bursts(session, gateway.url, options.bursts, dice))
    print()


async def with_session(measure, urls, options):
    connector, no_limit = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_limit) as session:
        await measure(session, urls, options)


def run(measure, model, options, servers, slots, apart=False):
    cores, lanes = sorted(os.sched_getaffinity(0)), []
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        for number in range(servers):
            free = cores[: len(cores) - number * apart * engines.THREADS]
            os.sched_setaffinity(0, free[-engines.THREADS :])  # the engine inherits it
            lanes.append(stack.enter_context(engines.llama_cpp("--model", model, *FLAGS, slots=slots)))
        os.sched_setaffinity(0, free[: -engines.THREADS] or cores)
        print(f"## {measure.__name__}, on {model.name}\n", flush=True)
        asyncio.run(with_session(measure, [lane.url for lane in lanes], options))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("floors", "outside", "experts"))
    parser.add_argument("--seed", type=int, default=0, help="for outside")
    parser.add_argument("--model", type=Path, help="a GGUF file; default SmolLM2-135M for floors, Granite for experts")
    parser.add_argument("--requests", type=int, default=40, help="for floors and outside")
    parser.add_argument("--long", type=int, default=200, help="words in a long prompt; a quarter are long")
    parser.add_argument(
        "--between", type=float, default=1 / 3, help="0 puts the floor at two streams' speed, 1 at one's"
    )
    parser.add_argument("--bursts", type=int, default=3, help=f"for experts; each is of {CLIENTS} requests")
    options = parser.parse_args()
    if options.only in (None, "floors"):
        run(floors, options.model or models.smollm2().gguf, options, servers=2, slots=2)
    if options.only in (None, "outside"):
        run(outside, options.model or models.smollm2().gguf, options, servers=2, slots=4, apart=True)
    if options.only in (None, "experts"):
        run(experts, options.model or granite.granite(), options, servers=1, slots=CLIENTS)


if __name__ == "__main__":
    main()
