"""Floors on real engines: two llama.cpp lanes on the same cores, with and without Pacelane.

The floor is set a third of the way from the speed of two streams to that of one. Speeds are timed at the client.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp

from scripts import engines, models
from tests.harness.process import Gateway

WORDS = ["the", "court", "held", "that", "a", "party", "may", "not", "rely", "on", "its", "own", "delay", "in", "law"]
CLIENTS = 4
SHORT = 20  # words in a prompt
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


async def measure(urls, options):
    connector, no_limit = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_limit) as session:
        dice = random.Random(-1)
        alone = [(await ask(session, url, options.long, 64, dice)).speed for url in urls * 2]
        pairs = [await asyncio.gather(*(ask(session, url, SHORT, 64, dice) for url in urls)) for _ in range(2)]
        solo, pair = statistics.median(alone), statistics.median(result.speed for both in pairs for result in both)
        floor = round(pair + (solo - pair) * options.between, 1)
        print(f"A long prompt alone gets {solo:.1f} tok/s, and two short ones {pair:.1f} each. The floor is {floor}.\n")
        print("| | Floors kept | Total tok/s | First token, median | Prediction error, median and p90 |")
        print("|---|---|---|---|---|")
        lane = {"gpus": []} | ({"experts": options.experts} if options.experts else {})
        route = {"lanes": ["a", "b"], "floor": floor, "max_wait": 3600}
        with tempfile.TemporaryDirectory() as directory:
            gateway = Gateway(Path(directory))
            lanes = {name: lane | {"url": url} for name, url in zip("ab", urls, strict=True)}
            gateway.write_config({"lanes": lanes, "routes": {"chat": route}})
            try:
                await gateway.start()
                print(row("Pacelane", floor, *await load(session, [gateway.url], options)), flush=True)
            finally:
                await gateway.stop()
        print(row("Direct", floor, *await load(session, urls, options)))


def experts(text):
    total, active = map(int, text.split(","))
    return {"total": total, "active": active}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file; default SmolLM2-135M-Instruct")
    parser.add_argument("--experts", type=experts, metavar="TOTAL,ACTIVE")
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--long", type=int, default=200, help="words in a long prompt; a quarter are long")
    parser.add_argument(
        "--between", type=float, default=1 / 3, help="0 puts the floor at two streams' speed, 1 at one's"
    )
    options = parser.parse_args()
    model, cores = options.model or models.smollm2().gguf, sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        os.sched_setaffinity(0, cores[-engines.THREADS :])  # the engines inherit it
        lanes = [stack.enter_context(engines.llama_cpp("--model", model, *FLAGS)) for _ in range(2)]
        os.sched_setaffinity(0, cores[: -engines.THREADS] or cores)
        asyncio.run(measure([lane.url for lane in lanes], options))


if __name__ == "__main__":
    main()
