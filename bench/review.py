"""A review job beside chat: Pacelane, against HAProxy and vllm-router's cache-aware policy with sorted input.

The same questions are put to each of many documents, on two lanes, while people chat. Pacelane gets a job whose lines
come question by question. The others get plain requests, document by document, from a client with so many workers.
"""

import asyncio
import json
import multiprocessing
import os
import random
import re
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench import balancer, chart, load, proxies, replay, report
from bench.scenarios import JITTER, V100
from gateway.simulator import Engine
from scripts import engines, granite
from tests.harness import CHAT, Client, jobs, user

LANES, SLOTS, QUESTIONS = 2, 4, 8
RIVALS = ("HAProxy", "vllm-router")
START_WITHIN = 5  # seconds
PATIENCE = 60  # seconds after which a person leaves


class Work(NamedTuple):
    """Sizes are tokens, as the least and the most."""

    seconds: float  # after which a contender is stopped, and judged by what it has done
    documents: int
    document: tuple[int, int]
    answer: tuple[int, int]
    people_per_minute: float
    chat: tuple[int, int]
    reply: tuple[int, int]
    floor: float
    seed: int = 1


SIMULATED = Work(300, 60, (3000, 9000), (30, 90), 10, (100, 1500), (50, 400), 30)
REAL = Work(130, 12, (500, 900), (12, 20), 5, (20, 60), (30, 60), 6)


class Contender(NamedTuple):
    proxy: str
    workers: int = 0
    set_aside: bool = False  # a lane for people
    by_hand: bool = False  # each worker has a document of its own, which no sorting of the input gives

    @property
    def name(self):
        workers = f"{self.workers} at a time" + ", a document each" * self.by_hand
        return ", ".join([self.proxy, *["a lane for people"] * self.set_aside, *[workers] * bool(self.workers)])


class Result(NamedTuple):
    contender: Contender
    per_minute: float  # replies
    read: float  # prompt tokens for each reply, by the engines' own counts, people's included
    good: int
    people: int
    lag: float

    @property
    def name(self):
        return self.contender.name


def contenders(real):
    workers = (1, 2) if real else (1, 2, 4, 8)
    found = [Contender("Pacelane"), *(Contender(proxy, each) for proxy in RIVALS for each in workers)]
    found += [] if real else [Contender("HAProxy", each, set_aside=True) for each in (1, 4)]
    return [*found, Contender("HAProxy", LANES * SLOTS, by_hand=True)]


def chat_body(model, text, tokens, session):
    """vllm-router tells chats apart by `session_params` alone. The marker gives a simulated reply its length."""
    body = {"model": model, "messages": [user(f"{text} [[tokens={tokens}]]")], "max_tokens": tokens, "ignore_eos": True}
    return body | {"session_params": {"session_id": session}}


def documents_of(work):
    """For each, a request for every question."""
    dice, documents = random.Random(work.seed), []
    questions = [load.prose(dice, 16) for _ in range(QUESTIONS)]
    for _ in range(work.documents):
        name, text = dice.randbytes(8).hex(), load.prose(dice, dice.randint(*work.document))
        asks = (f"{name} {text}\n{question}?" for question in questions)
        documents.append([chat_body("batch", ask, dice.randint(*work.answer), name) for ask in asks])
    return documents


def session_of(body):
    return body["session_params"]["session_id"]


async def as_a_job(url, documents, seconds):
    """Returns the replies that it got, as does `as_requests`."""
    bodies = (body for question in zip(*documents, strict=True) for body in question)
    lines = [jobs.line(str(number)) | {"body": body} for number, body in enumerate(bodies)]
    async with Client(url) as client:
        deadline, job = time.monotonic() + seconds, await jobs.submit(client, lines)
        while job["status"] not in jobs.ENDED and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            job = (await client.get(f"/v1/batches/{job['id']}")).json
        return job["request_counts"]["completed"]


async def as_requests(contender, url, documents, seconds):
    turns = iter(documents if contender.by_hand else ([body] for document in documents for body in document))
    replies = 0

    async def worker(session):
        nonlocal replies
        for turn in turns:
            for body in turn:
                headers = {"x-route": "batch", "x-session": session_of(body)}
                async with session.post(CHAT, json=body, headers=headers, raise_for_status=True) as response:
                    await response.read()
                replies += 1

    async with load.client(url, replay.BATCH_PATIENCE) as session:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(worker(session) for _ in range(contender.workers))), seconds)
    return replies


async def is_good(session, body, floor):
    """Whether a person's reply is whole, starts in time and keeps the floor."""
    sent, times, is_whole = time.monotonic(), [], False
    with suppress(aiohttp.ClientError, TimeoutError):
        headers = {"x-route": "chat", "x-session": session_of(body)}
        async with session.post(CHAT, json=body | {"stream": True}, headers=headers) as response:
            async for line in response.content:
                for choice in json.loads(line[6:]).get("choices", ()) if line.startswith(b"data: {") else ():
                    times += [time.monotonic()] * bool(choice["delta"].get("content"))
                    is_whole = is_whole or bool(choice.get("finish_reason"))
    return is_whole and times[0] - sent <= START_WITHIN and body["max_tokens"] - 1 >= floor * (times[-1] - times[0])


async def people(url, work, batch):
    """They come at random for as long as the batch work lasts, and the first at once."""
    dice, asks = random.Random(-work.seed), []
    async with load.client(url, PATIENCE) as session:
        while not batch.done():
            name, text = dice.randbytes(8).hex(), load.prose(dice, dice.randint(*work.chat))
            body = chat_body("chat", f"{name} {text}", dice.randint(*work.reply), name)
            asks.append(asyncio.create_task(is_good(session, body, work.floor)))
            await asyncio.wait([batch], timeout=dice.expovariate(work.people_per_minute / 60))
        return await asyncio.gather(*asks)


def launcher(contender, lanes, work):
    if contender.proxy == "vllm-router":
        return proxies.vllm_router, lanes, "cache_aware"
    if contender.proxy == "HAProxy":
        setting = balancer.Setting(SLOTS, SLOTS * contender.set_aside, int(contender.set_aside), sticky=True)
        return balancer.launch, setting, lanes
    entries = {f"lane-{gpu}": {"url": lane.url, "gpus": [gpu]} for gpu, lane in enumerate(lanes)}
    chat = {"lanes": list(entries), "floor": work.floor, "start_within": START_WITHIN}
    return proxies.pacelane, {"lanes": entries, "routes": {"chat": chat, "batch": {"lanes": list(entries)}}}


@asynccontextmanager
async def simulated_fleet():
    """Yields the lanes, and a function that gives the tokens that they have read."""
    settings = {"curve": V100.curve, "slots": SLOTS, "prefill_chunk": replay.STEP, "jitter": JITTER}
    async with AsyncExitStack() as stack:
        fleet = (Engine(**settings, cached_prompts=2 * SLOTS, seed=n) for n in range(LANES))
        lanes = [await stack.enter_async_context(engine) for engine in fleet]

        async def tokens_read():
            return sum(lane.batch.read for lane in lanes)

        yield lanes, tokens_read


@asynccontextmanager
async def real_fleet(model):
    """Each engine has cores of its own, which it shares with the proxy and the clients if there are no others."""
    cores, lanes = sorted(os.sched_getaffinity(0)), []
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        for number in range(LANES):
            os.sched_setaffinity(0, cores[number * engines.THREADS :][: engines.THREADS])  # the engine inherits it
            lanes.append(stack.enter_context(engines.llama_cpp("--model", model, slots=SLOTS)))
        os.sched_setaffinity(0, cores[LANES * engines.THREADS :] or cores)

        async def tokens_read():
            total = 0
            for lane in lanes:
                async with Client(lane.url) as client:
                    page = bytes((await client.get("/metrics")).body)
                total += float(re.search(rb"^llamacpp:prompt_tokens_total (\S+)", page, re.MULTILINE)[1])
            return total

        yield lanes, tokens_read


async def measure(fleet, work, contender):
    documents, lateness = documents_of(work), []
    send = partial(as_requests, contender) if contender.workers else as_a_job
    async with fleet() as (lanes, tokens_read), proxies.running(*launcher(contender, lanes, work)) as proxy:
        began, batch = time.monotonic(), asyncio.create_task(send(proxy.url, documents, work.seconds))
        watching, chatting = map(asyncio.create_task, (load.watch_lateness(lateness), people(proxy.url, work, batch)))
        replies, seconds, read = await batch, time.monotonic() - began, await tokens_read()
        good = await chatting
        watching.cancel()
    lag = report.percentile(lateness, 0.99)
    return Result(contender, 60 * replies / seconds, read / max(replies, 1), sum(good), len(good), lag)


def run(fleet, work, contender):
    report.progress(contender.name)
    return replay.until_terminated(measure(fleet, work, contender))


def main(options):
    work = (REAL if options.real else SIMULATED)._replace(seed=options.seed)
    work = work._replace(documents=1, document=(300, 300), answer=(2, 2), reply=(8, 8)) if options.quick else work
    field = [each for each in contenders(options.real) if each.proxy in ("Pacelane", *(options.beside or [each.proxy]))]
    if options.real:
        model = options.model or granite.granite()
        results = [run(partial(real_fleet, model), work, each) for each in field]
    else:
        with multiprocessing.Pool(len(field), initializer=replay.obey_only_the_pool) as pool:
            results = pool.map(partial(run, simulated_fleet, work), field)
    ours, *theirs = results
    results = [ours, *sorted(theirs, key=lambda result: -result.per_minute)]
    rows = [[r.name, report.figure(r.per_minute), f"{r.read:,.0f}", f"{r.good} of {r.people}"] for r in results]
    report.table(["", "Replies a minute", "Tokens read a reply", "People's requests that were good"], rows)
    best = max((each for each in theirs if not each.contender.by_hand), key=lambda result: result.per_minute)
    where = f"Real llama.cpp with {model.name}" if options.real else "Simulated V100s"
    lead = report.ratio(ours.per_minute, best.per_minute)
    report.method(
        f"{where}, {work.documents} documents. Pacelane did {lead} the best with sorted input.", options.quick
    )
    if not options.real and max(result.lag for result in results) > replay.TOO_LATE:
        print(report.TOO_BUSY)
    if options.chart:
        columns = (
            ("Replies a minute", lambda result: result.per_minute, "{:.0f}"),
            ("People's requests that were good", lambda result: result.good / result.people, "{:.0%}"),
        )
        note = f"{QUESTIONS} questions on each document, on two lanes"
        chart.save(options.chart, chart.draw("A review job beside chat", note, columns, {where: results}))


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--real", action="store_true", help="on the llama-server on PATH, one contender at a time")
    parser.add_argument("--model", type=Path, help="a GGUF file for --real; default: Granite")
    parser.add_argument("--beside", action="append", choices=RIVALS, help="default: both")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="an SVG to write")
    with report.tidy_exit():
        main(parser.parse_args())
