"""One contender's run in the floor benchmark: its own simulated fleet, people from a trace, and batch clients."""

import asyncio
import itertools
import json
import random
import signal
import time
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiohttp

from bench import balancer, load, proxies, traces
from bench.report import percentile
from bench.scenarios import JITTER, V100
from gateway.simulator import Engine, words
from tests.harness import CHAT, user

LANES, SLOTS, STEP = 3, 4, 2048  # llama.cpp's default slots, and the prompt tokens that it reads in a step
FLOOR = 30  # tokens/s
SHORTEST_TIMED = 16  # tokens; a floor does not apply to a shorter reply
START_WITHIN = 5  # seconds
PATIENCE = 60  # seconds after which a person leaves
BATCH_CLIENTS = LANES * SLOTS
BATCH_PATIENCE = 900  # seconds
TOO_LATE = 0.05  # seconds at p99; a simulated device makes up this much lateness, and beyond it runs slow
# In tokens. An idle lane can serve the longest request of a person in time, so every one of them could be good.
LONGEST_PROMPT, LONGEST_DOCUMENT, LONGEST_REPLY = 8000, 16_000, 1000


class Workload(NamedTuple):
    people: list[traces.Request]
    documents: list[traces.Request]
    warm_up: float  # seconds that are served but not counted
    seconds: float  # that are counted, after those


class Document(NamedTuple):
    tokens: int  # read and written
    ended: float
    whole: bool


class Result(NamedTuple):
    name: str
    requests: int  # of people; `good`, `started` and `kept` are shares of these
    good: float
    started: float
    kept: float
    wait_p50: float
    wait_p99: float
    work: float  # batch tokens a second
    failed: int  # requests of either kind that were not whole
    lag: float  # seconds that this process's timers were late, at p99


def run(workload, setting):
    """Measure HAProxy with a setting, or Pacelane with None."""
    return until_terminated(measure(workload, setting))


def obey_only_the_pool():
    """Ctrl-C reaches workers too. They wait for the pool's SIGTERM, so that they stop their proxies just once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def until_terminated(measurement):
    """Run a coroutine in a worker process, which SIGTERM stops."""

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        return await measurement

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit from None


async def measure(workload, setting):
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(_engine(seed)) for seed in range(LANES)]
        launcher = (balancer.launch, setting, engines) if setting else (proxies.pacelane, _routes_file(engines))
        proxy = await stack.enter_async_context(proxies.running(*launcher))
        people_client = await stack.enter_async_context(load.client(proxy.url, PATIENCE))
        batch_client = await stack.enter_async_context(load.client(proxy.url, BATCH_PATIENCE))

        began = time.monotonic()
        counted_from = began + workload.warm_up
        counted_until = counted_from + workload.seconds
        backlog, documents, lateness = enumerate(itertools.cycle(workload.documents)), [], []
        async with asyncio.TaskGroup() as group:
            # Batch work goes on until the last person is answered, so that the last are no better off than the first.
            background = [
                group.create_task(_work_through(batch_client, backlog, documents)) for _ in range(BATCH_CLIENTS)
            ]
            asking = [
                group.create_task(_ask(people_client, number, request, began))
                for number, request in enumerate(workload.people)
            ]
            await asyncio.sleep(workload.warm_up)
            background.append(group.create_task(load.watch_lateness(lateness)))
            await asyncio.sleep(counted_until - time.monotonic())
            streams = await asyncio.gather(*asking)
            for task in background:
                task.cancel()

    return summarise(
        setting.name if setting else "Pacelane",
        [stream for stream, request in zip(streams, workload.people, strict=True) if request.at >= workload.warm_up],
        [document for document in documents if counted_from <= document.ended < counted_until],
        workload.seconds,
        lag=percentile(lateness, 0.99),
    )


def summarise(name, streams, documents, seconds, lag):
    def started(stream):
        return stream.whole and stream.wait <= START_WITHIN

    def kept(stream):
        return stream.whole and (stream.tokens < SHORTEST_TIMED or stream.speed >= FLOOR)

    waits = [stream.wait for stream in streams]
    return Result(
        name,
        requests=len(streams),
        good=sum(started(stream) and kept(stream) for stream in streams) / len(streams),
        started=sum(map(started, streams)) / len(streams),
        kept=sum(map(kept, streams)) / len(streams),
        wait_p50=percentile(waits, 0.5),
        wait_p99=percentile(waits, 0.99),
        work=sum(document.tokens for document in documents if document.whole) / seconds,
        failed=sum(not each.whole for each in [*streams, *documents]),
        lag=lag,
    )


def _engine(seed):
    return Engine(curve=V100.curve, slots=SLOTS, prefill_chunk=STEP, jitter=JITTER, seed=seed)


def _routes_file(engines):
    """Where the lanes are and what is wanted of them, but no speeds."""
    lanes = {f"v100-{gpu}": {"url": engine.url, "gpus": [gpu]} for gpu, engine in enumerate(engines)}
    chat = {"lanes": list(lanes), "floor": FLOOR, "start_within": START_WITHIN}
    batch = {"lanes": list(lanes), "priority": "low", "max_wait": BATCH_PATIENCE}
    return {"lanes": lanes, "routes": {"chat": chat, "batch": batch}}


def prompt_text(request, own_name):
    """`request.prompt` tokens, and the simulator's marker for the reply's length. No proxy is told that length."""
    pieces = []
    for number, start in enumerate(range(0, request.prompt, request.block)):
        name = request.blocks[number] if number < len(request.blocks) else f"{own_name}, block {number}"
        pieces.append(load.prose(random.Random(name), min(request.block, request.prompt - start)))
    return f"{' '.join(pieces)} [[tokens={request.reply}]]"


def _shortened(request, longest_prompt):
    return request._replace(prompt=min(request.prompt, longest_prompt), reply=min(request.reply, LONGEST_REPLY))


async def _ask(client, number, request, began):
    request = _shortened(request, LONGEST_PROMPT)
    body = load.chat_body("chat", prompt_text(request, f"person {number}"))
    await asyncio.sleep(began + request.at - time.monotonic())
    return await load.ask(client, body, request.reply, {"x-route": "chat", "x-session": request.session})


async def _work_through(client, backlog, documents):
    """Send one document after another, until cancelled. None shares a prefix, so all that is counted was read."""
    for number, request in backlog:
        request = _shortened(request, LONGEST_DOCUMENT)._replace(blocks=())
        body = json.dumps({"model": "batch", "messages": [user(prompt_text(request, f"document {number}"))]})
        try:
            async with client.post(CHAT, data=body, headers={"x-route": "batch"}, raise_for_status=True) as response:
                reply = await response.json()
            whole = reply["choices"][0]["message"]["content"] == words(request.reply)
        except (aiohttp.ClientError, TimeoutError, KeyError):
            whole = False
        documents.append(Document(request.prompt + request.reply, time.monotonic(), whole))
        if not whole:
            await asyncio.sleep(1)
