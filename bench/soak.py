"""Whether replies and jobs stay whole, and memory, tasks and sockets flat, through pauses, faults and reloads."""

import asyncio
import json
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from bench import load, report
from bench.report import MB
from gateway.simulator import Curve, Fault, words
from tests.harness import CHAT, Reply, Rig, chat_config, jobs, user

FULL_RUN, QUICK_RUN = 100_000, 1000  # requests
SAMPLES, QUARTER = 20, 5  # the first quarter is the warm-up, in which caches and lists of recent things fill
MOST_GROWTH = 3 * MB  # after the warm-up of a full run
LEAVING = 0.1  # the share of clients that do not wait for their answer
MISHAP_SECONDS = 1.5
HUNG = 120  # seconds; far beyond every timeout of the config
MISHAPS = ("kill", "slow", "reload", "hang", "cut", "error", "vanish", "status", "stale", "loading")
EXPLICIT = {"lane_failed", "lane_timeout", "no_lane_available", "queue_timeout"}
DIALECTS, SLOTS = ("llama.cpp", "llama.cpp", "ollama", "vllm", "vllm"), 2
CURVE = Curve({1: 200, 2: 160}, prefill=50_000)
LOW = {"x-pacelane-priority": "low", "x-pacelane-floor": "0"}
COUNTED = ("pauses", "failovers", "continuations", "config_reloads")  # by the gateway's metrics
JOBS_AT_ONCE, JOB_LINES, JOB_DOCUMENTS = 2, 8, 2  # more lines deepen the queue, which slows the whole run
LONGEST_LINE = 16  # tokens
DOCUMENT_TOKENS = 300  # enough for lines that share one to follow each other through a slot
NAMED, USERS, TAGS = 0.3, 40, 5  # the share of requests with a user and a tag, and how many there are of each


class Crowd(NamedTuple):
    """Clients of one kind. Each asks again once it has its answer and has thought."""

    clients: int
    headers: dict[str, str]
    lengths: tuple[int, ...]  # in tokens; mostly short, since tokens would otherwise take most of the time
    most_thought: float  # seconds


# There are more clients than slots. Replies are so short that it is mostly a start target that makes a pause worth it.
PEOPLE = Crowd(4, {}, lengths=(1, 2, 3, 4, 5, 6, 8, 20), most_thought=0.1)
HURRIED = PEOPLE._replace(clients=3, headers={"x-pacelane-start-within": "0.05"})
BATCH = Crowd(6, LOW, lengths=(1, 3, 5, 8, 12, 16, 40), most_thought=0)


class Sample(NamedTuple):
    requests: int
    seconds: float
    resident: int  # bytes
    tasks: int
    sockets: int


def config(engines):
    """Lanes are named by position, so a new order renames them all."""
    lanes = ({"url": engine, "slots": SLOTS} for engine in engines)
    return chat_config(*lanes, floor=10, max_wait=10, timeouts={"first_token": 1, "idle": 1})


def outcome_of(reply, tokens):
    """`whole`, the code of an explicit error, or `broken`. What comes before an error must be exact too."""
    answer = words(tokens)
    if reply.whole and reply.text == answer:
        return "whole"
    if not reply.cut and not reply.done and reply.code in EXPLICIT and answer.startswith(reply.text):
        return reply.code
    return "broken"


def is_answer(result, tokens):
    """Whether a line of a job's output is the whole of the answer that was asked for."""
    [choice] = result["response"]["body"]["choices"]
    return (choice["message"]["content"], choice["finish_reason"]) == (words(tokens), "stop")


class Soak:
    """It lasts for `seconds` if they are given, and otherwise for so many `requests`."""

    def __init__(self, gateway, engines, seed, requests, seconds):
        self.outcomes, self.mishaps = Counter(), Counter()
        self.broken = None  # the first reply that was neither whole nor an explicit error
        self.jobs = 0  # that have ended
        self.wrong_lines = []  # of jobs: each that has no result, or a wrong one
        # Requests by user and tag. One whose client left early may never have reached the gateway.
        self._named_sent, self._named_answered = Counter(), Counter()
        self._gateway, self._engines, self._dice = gateway, engines, random.Random(seed)
        self._requests, self._seconds = requests, seconds
        self._sent, self._began = 0, time.monotonic()

    @property
    def _progress(self):
        return (time.monotonic() - self._began) / self._seconds if self._seconds else self._sent / self._requests

    async def run(self):
        """Returns samples taken at even steps of its progress."""
        samples = []
        async with load.client(self._gateway.url, timeout=HUNG) as session, asyncio.TaskGroup() as group:
            for crowd in (PEOPLE, HURRIED, BATCH):
                for _ in range(crowd.clients):
                    group.create_task(self._client(session, crowd))
            for _ in range(JOBS_AT_ONCE):
                group.create_task(self._run_jobs())
            group.create_task(self._make_trouble())
            for number in range(1, SAMPLES + 1):
                while self._progress < number / SAMPLES:
                    await asyncio.sleep(0.05)
                samples.append(sample := await self.sample())
                report.progress(f"{sample.requests:,} requests, {sample.seconds:.0f} s, {sample.resident / MB:.1f} MB")
        self._reload(self._engines)
        return samples

    async def sample(self):
        for engine in self._engines:
            engine.requests.clear()  # or collecting this process's garbage would stall the engines
        await self._gateway.get("/metrics")  # as a monitored gateway is asked
        process = psutil.Process(self._gateway.process.pid)
        tasks = (await self._gateway.status())["process"]["tasks"]
        resident, sockets = process.memory_info().rss, len(process.net_connections("tcp"))
        return Sample(self.outcomes.total(), time.monotonic() - self._began, resident, tasks, sockets)

    async def miscounted_users(self):
        """Each user and tag for which usage has fewer requests than were answered, or more than were sent."""
        rows = (await self._gateway.get("/admin/usage?by=user&by=tag")).json["usage"]
        counted = Counter({(row["user"], row["tag"]): row["requests"] for row in rows if row["user"]})
        return [*(self._named_answered - counted), *(counted - self._named_sent)]

    def _reload(self, engines):
        self._gateway.write_config(config(engines))
        self._gateway.process.send_signal(signal.SIGHUP)

    async def _make_trouble(self):
        dice = self._dice
        while self._progress < 1:
            engine, kind = dice.choice(self._engines), dice.choice(MISHAPS)
            self.mishaps[kind] += 1
            if kind == "kill":
                await engine.kill()
            elif kind == "slow":
                engine.slowdown = 15
            elif kind == "reload":
                self._reload(dice.sample(self._engines, len(self._engines) - dice.randrange(2)))
            else:
                engine.fault = Fault(kind, after=dice.randrange(8), times=dice.randint(1, 5))
            ends = time.monotonic() + MISHAP_SECONDS
            while self._progress < 1 and time.monotonic() < ends:
                await asyncio.sleep(0.1)
            engine.fault, engine.slowdown = None, 1
            await engine.start()

    async def _run_jobs(self):
        while self._progress < 1:
            await self._job()
            self.jobs += 1

    async def _job(self):
        """Each line asks for another length, so an answer that is filed under another line's id is wrong."""
        dice = self._dice
        documents = [load.prose(dice, DOCUMENT_TOKENS) for _ in range(JOB_DOCUMENTS)]
        asked = {f"line-{n}": tokens for n, tokens in enumerate(dice.sample(range(1, LONGEST_LINE + 1), JOB_LINES))}
        lines = [
            jobs.line(name, f"{dice.choice(documents)} [[tokens={tokens}]]", max_tokens=LONGEST_LINE + 1)
            for name, tokens in asked.items()
        ]
        job = await jobs.submit(self._gateway, lines, metadata={"tag": "job"})
        await jobs.ended(self._gateway, job, timeout=HUNG)
        answers, failures = await jobs.results(self._gateway, job)  # which refuses a line that has two
        for name in sorted(asked | answers | failures):
            if not (name in asked and name in answers and is_answer(answers[name], asked[name])):
                self.wrong_lines.append(f"{name} asked for {asked.get(name)} tokens: {(answers | failures).get(name)}")

    async def _client(self, session, crowd):
        while self._progress < 1:
            self._sent += 1
            headers, dice, name = crowd.headers, self._dice, None
            if dice.random() < NAMED:
                name = f"user-{dice.randrange(USERS)}", f"tag-{dice.randrange(TAGS)}"
                headers = headers | {"x-pacelane-user": name[0], "x-pacelane-tag": name[1]}
            outcome = await self._request(session, crowd.lengths, headers)
            if name:
                self._named_sent[name] += 1
                self._named_answered[name] += outcome != "left"
            self.outcomes[outcome] += 1
            # A refusal is instant, and must not make a busy loop.
            await asyncio.sleep(0.1 if outcome in EXPLICIT else dice.uniform(0, crowd.most_thought))

    async def _request(self, session, lengths, headers):
        dice = self._dice
        tokens = dice.choice(lengths)
        prompt = f"{load.prose(dice, dice.randint(10, 300))} [[tokens={tokens}]]"
        body = {"model": "chat", "messages": [user(prompt)], "stream": dice.random() < 0.8}
        leaves = dice.random() < LEAVING
        try:
            async with asyncio.timeout(dice.uniform(0, 0.1) if leaves else None):
                async with session.post(CHAT, json=body, headers=headers) as response:
                    reply = await Reply(response).read()
        except (TimeoutError, aiohttp.ClientError) as error:
            if leaves and isinstance(error, TimeoutError):
                return "left"
            self.broken = self.broken or f"it was hung up on, or had no end after {HUNG} s: {error!r}"
            return "broken"
        outcome = outcome_of(reply, tokens)
        if outcome == "broken":
            self.broken = self.broken or f"{tokens} tokens were asked for: {reply}"
        return outcome


async def settled_sample(soak, before):
    """Once tasks and sockets are back to what they were, or have had long enough."""
    deadline = time.monotonic() + 30
    while is_left_over(sample := await soak.sample(), before) and time.monotonic() < deadline:
        await asyncio.sleep(0.25)
    return sample


def is_left_over(after, before):
    return after.tasks > before.tasks or after.sockets > before.sockets


def ends_of_paused_requests(gateway):
    """By the records that the gateway has printed."""
    with gateway.log_path.open() as log:
        records = (json.loads(line) for line in log if line.startswith("{"))
        return Counter(record["error"] or "whole" for record in records if record["pauses"])


def listed(counts):
    return ", ".join(f"{count:,.0f} {name.replace('config_', '')}" for name, count in counts.most_common()) or "none"


def print_table(before, samples, after):
    """A quarter has the highest of each figure that was sampled in it."""
    rows = {"Before": before}
    for number, first in enumerate(range(0, SAMPLES, QUARTER), 1):
        rows[f"Quarter {number}"] = Sample(*map(max, zip(*samples[first : first + QUARTER], strict=True)))
    rows["After"] = after
    warm = rows["Quarter 1"].resident
    report.table(
        ["When", "Requests", "Minutes", "Memory, MB", "÷ quarter 1", "Tasks", "Sockets"],
        [
            [when, f"{requests:,}", f"{seconds / 60:.1f}", f"{size / MB:.1f}", f"{size / warm:.3f}×", tasks, sockets]
            for when, (requests, seconds, size, tasks, sockets) in rows.items()
        ],
    )


async def main(options):
    requests = options.requests or (QUICK_RUN if options.quick else FULL_RUN)
    with tempfile.TemporaryDirectory() as directory:
        async with Rig.open(Path(directory), tracebacks_fail=False) as rig:
            engines = [await rig.engine(dialect=each, slots=SLOTS, curve=CURVE, keep_alive=0.5) for each in DIALECTS]
            gateway = await rig.serve(config(engines))
            await jobs.until_store(gateway)
            soak = Soak(gateway, engines, options.seed, requests, options.minutes and options.minutes * 60)
            before = await soak.sample()
            samples = await soak.run()
            await gateway.until_idle()
            after = await settled_sample(soak, before)
            counted = Counter({name: await gateway.metric(f"pacelane_{name}_total") for name in COUNTED})
            recorded = sum(row["requests"] for row in (await gateway.get("/admin/usage?by=route")).json["usage"])
            history = (await gateway.status())["history"]
            miscounted = await soak.miscounted_users()

        resident = [sample.resident for sample in samples]
        growth = max(resident) - max(resident[:QUARTER])
        print_table(before, samples, after)
        report.method(
            f"{PEOPLE.clients + HURRIED.clients} people, {HURRIED.clients} of them with a start target, "
            f"{BATCH.clients} batch clients of low priority and {len(engines)} simulated "
            f"engines, with seed {options.seed}. One lane at a time is killed, hung, slowed or made to fail, or the "
            f"config is reloaded: {soak.mishaps.total():,} times in all. Memory is the gateway's resident size, and a "
            f"quarter shows the highest of {QUARTER} samples. After the first it grew by {growth / MB:.1f} MB. "
            f"Replies: {listed(soak.outcomes)}. The gateway counted {listed(counted)}. "
            f"Beside them ran {soak.jobs:,} jobs, {JOBS_AT_ONCE} at a time: of their {soak.jobs * JOB_LINES:,} lines, "
            f"{len(soak.wrong_lines):,} lacked their one right answer. "
            f"Requests that were paused: {listed(ends_of_paused_requests(gateway))}. "
            f"The history counts {recorded:,} requests and tries of lines. "
            f"{NAMED:.0%} of requests had a user and a tag.",
            options.quick,
        )
        gateway.assert_no_traceback()
    if soak.broken:
        raise SystemExit(f"A reply was neither whole nor an explicit error: {soak.broken}")
    if soak.wrong_lines:
        raise SystemExit(f"A job's line lacked its one right answer: {soak.wrong_lines[0]}")
    if miscounted:
        raise SystemExit(f"Usage is wrong for these users and tags: {miscounted}")
    if is_left_over(after, before):
        raise SystemExit("Tasks or sockets were left over.")
    if history["problem"] or history["dropped"]:
        raise SystemExit(f"The history is not whole: {history}")
    if after.requests >= FULL_RUN and growth >= MOST_GROWTH:
        raise SystemExit(f"Memory grew by {growth / MB:.1f} MB after the first quarter.")


def count(text):
    """The type of an option."""
    report.positive(text)
    return int(text)


if __name__ == "__main__":
    parser = report.options(__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=count, help=f"how many to send; default: {FULL_RUN}")
    length.add_argument("--minutes", type=report.positive, help="run for this long instead")
    parser.add_argument("--seed", type=int, default=1)
    report.run(main(parser.parse_args()))
