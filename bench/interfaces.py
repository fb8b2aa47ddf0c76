"""What each interface takes: every client API on small and large inputs, the admin's pages, and each command."""

import asyncio
import json
import random
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from bench import load, proxies, report
from bench.report import figure
from bench.tools import bare_variables
from gateway.cli import COMMANDS
from gateway.protocols.speech.sound import Sound
from gateway.simulator import Curve, Engine, Script
from tests.harness import user
from tests.harness.speech import SPEAK, TRANSCRIBE

KEYS, LANES = 500, 20
PAGES = ("/v1/models", "/ui", "/admin/status", "/admin/usage?by=key", "/admin/usage?by=user&by=tag", "/metrics")
ASKING_COMMANDS = ("status", "usage", "requests", "explain chat", "jobs list")


class Size(NamedTuple):
    turns: int
    turn_tokens: int
    reply_tokens: int
    inputs: int  # to embed or rank
    sound_seconds: int


SMALL, LARGE = Size(1, 200, 20, 1, 5), Size(201, 400, 500, 256, 600)


def requests_of(size, dice):
    """By name, each as its lane's dialect, a path and a body. No cache has seen them."""
    texts = [load.prose(dice, size.turn_tokens) for _ in range(size.turns)]
    texts[-1] += f" [[tokens={size.reply_tokens}]]"
    turns = [user(text) | {"role": "assistant" if number % 2 else "user"} for number, text in enumerate(texts)]
    inputs = [load.prose(dice, 200) for _ in range(size.inputs)]
    streaming = {
        "Chat": ("llama.cpp", "/v1/chat/completions", {"messages": turns}),
        "Completions": ("llama.cpp", "/v1/completions", {"prompt": " ".join(texts), "max_tokens": 1000}),
        "Responses": ("llama.cpp", "/v1/responses", {"input": turns}),
        "Messages": ("llama.cpp", "/v1/messages", {"messages": turns, "max_tokens": 1000}),
        "Ollama's chat": ("ollama", "/api/chat", {"messages": turns}),
    }
    return {
        f"{name}{', streamed' * stream}": (dialect, path, body | {"stream": stream})
        for name, (dialect, path, body) in streaming.items()
        for stream in (False, True)
    } | {
        "Infill": ("llama.cpp", "/infill", {"input_prefix": " ".join(texts), "input_suffix": ""}),
        "Embeddings": ("vllm", "/v1/embeddings", {"input": inputs}),
        "Rerank": ("vllm", "/v1/rerank", {"query": texts[0], "documents": inputs}),
        "Transcription": ("openai", TRANSCRIBE, Sound.of_silence(size.sound_seconds).data),
        "Speech": ("openai", SPEAK, {"input": texts[0], "voice": "alloy"}),
    }


def encoded(body, model):
    if isinstance(body, bytes):
        form = httpx.Request("POST", "/", data={"model": model}, files={"file": ("memo.wav", body)})
        return form.read(), {"content-type": form.headers["content-type"]}
    return json.dumps(body | {"model": model}).encode(), {}


def script(engines, size):
    """The replies that the simulator does not make up itself. Vectors are as wide as a real model's."""

    def whole(value):
        return Script([json.dumps(value).encode()], content_type="application/json")

    dice = random.Random(0)
    vector = [dice.gauss(0, 1024**-0.5) for _ in range(1024)]
    vectors = [{"object": "embedding", "index": index, "embedding": vector} for index in range(size.inputs)]
    engines["vllm"].scripts["/v1/embeddings"] = whole({"object": "list", "data": vectors, "model": "m"})
    engines["llama.cpp"].scripts["/infill"] = whole({"content": load.prose(dice, size.reply_tokens), "stop": True})
    engines["openai"].scripts[TRANSCRIBE] = whole({"text": load.prose(dice, 3 * size.sound_seconds)})
    engines["openai"].scripts[SPEAK] = Script([Sound.of_silence(size.sound_seconds).data], content_type="audio/wav")


async def seconds_of(session, method, path, data=None, headers=None):
    began = time.perf_counter()
    async with session.request(method, path, data=data, headers=headers) as response:
        body = await response.read()
    if response.status != 200:
        sys.exit(f"{path} answered {response.status}: {body[:400]}")
    return time.perf_counter() - began


async def time_apis(gateway, engines, size, repeats, only):
    """By name, the milliseconds of the gateway's CPU for one request."""
    script(engines, size)
    dice, costs = random.Random(size.turns), {}
    async with load.client(gateway.url) as session:
        for _ in range(repeats + 1):
            for name, (dialect, path, body) in requests_of(size, dice).items():
                if only in (None, name):
                    request, before = encoded(body, dialect), gateway.cpu_seconds()
                    await seconds_of(session, "POST", path, *request)
                    costs.setdefault(name, []).append(1000 * (gateway.cpu_seconds() - before))
    return {name: median(each[1:]) for name, each in costs.items()}


async def time_pages(gateway, keys, repeats):
    """Once every key has used the gateway."""
    async with load.client(gateway.url) as session:
        for number, key in enumerate(keys):
            headers = {"authorization": f"Bearer {key}", "x-pacelane-user": f"u{number}", "x-pacelane-tag": "matter"}
            await seconds_of(session, "POST", "/v1/chat/completions", load.chat_body("chat", f"{number}"), headers)
        rows = []
        for page in PAGES:
            times = []
            for _ in range(repeats):
                await asyncio.sleep(0.1 * (repeats - 1))  # past what a page may keep for a moment
                times.append(await seconds_of(session, "GET", page))
            rows.append([f"`{page}`", figure(1000 * median(times))])
    return rows


def time_command(command, url, repeats):
    times = []
    with TemporaryDirectory() as home:
        variables = bare_variables(home) | {"PACELANE_URL": url, "PACELANE_API_KEY": load.KEY}
        for _ in range(repeats):
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "gateway", *command.split()], env=variables, capture_output=True, check=True
            )
            times.append(time.perf_counter() - began)
    return [f"`{command}`", figure(1000 * median(times))]


async def main(options):
    repeats, count = (1, 5) if options.quick else (9, KEYS)
    settings = {"curve": Curve({1: 2000, 8: 2000}, prefill=1e7), "context": 2**18, "prefill_chunk": 2**18}
    dialects = ["llama.cpp", "ollama", "vllm", "openai"]
    engines = {dialect: await Engine(dialect=dialect, **settings).start() for dialect in dialects}
    fleet = [await Engine(**settings).start() for _ in range(1 if options.quick else LANES)]
    keys = [f"{load.KEY}{number}" for number in range(count)]
    lanes = {
        name: {"url": each.url} for name, each in (engines | {f"lane-{n}": e for n, e in enumerate(fleet)}).items()
    }
    config = {
        "lanes": {name: lane | {"gpus": [gpu]} for gpu, (name, lane) in enumerate(lanes.items())},
        "routes": {name: {"lanes": [name]} for name in engines} | {"chat": {"lanes": list(lanes)[len(engines) :]}},
        "keys": {"admin": {"key": load.KEY, "admin": True}} | {f"key-{n}": {"key": key} for n, key in enumerate(keys)},
    }
    async with proxies.running(proxies.pacelane, config) as gateway:
        sizes = (SMALL, SMALL if options.quick else LARGE)
        small, large = [
            await time_apis(gateway, engines, size, options.repeats or repeats, options.only) for size in sizes
        ]
        report.table(
            ["CPU for a request, ms", "Small", "Large"], [[n, figure(small[n]), figure(large[n])] for n in small]
        )
        if not options.only:
            report.table([f"Page, with {count} keys", "ms"], await time_pages(gateway, keys, repeats))
            commands = ASKING_COMMANDS[:1] if options.quick else (*ASKING_COMMANDS, *(f"{n} --help" for n in COMMANDS))
            rows = [await asyncio.to_thread(time_command, each, gateway.url, min(repeats, 3)) for each in commands]
            report.table(["Command, from start to exit", "ms"], rows)
    for engine in (*engines.values(), *fleet):
        await engine.kill()
    report.method(
        f"Medians, one request at a time, on simulated engines. Small is {SMALL}; large is {LARGE}.", options.quick
    )


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--only", metavar="ROW", help="one API, as its row names it, for a profiler")
    parser.add_argument("--repeats", type=int, help="of each request")
    report.run(main(parser.parse_args()))
