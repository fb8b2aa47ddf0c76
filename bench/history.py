"""How long `pacelane usage` and `pacelane requests` take on a large history, from a gateway and from the file."""

import asyncio
import random
import shlex
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import msgspec

from bench import report
from bench.tools import bare_variables
from gateway.telemetry.history.database import FILE_NAME, Database
from gateway.telemetry.history.usage import UsageBook
from gateway.telemetry.record import OK, Attempt, Record, Why
from tests.harness import Rig

DAYS = 30
BATCH = 10_000  # records in one write
KEYS = [f"team-{number}" for number in range(20)]
ROUTES = {f"route-{route}": [f"lane-{route}{lane}" for lane in "abc"] for route in range(4)}
FLOOR, START_WITHIN = 20, 5
RARE_KEY = "left-long-ago"  # only the oldest record has it, so a search for it passes over all the others
QUICK_QUESTIONS = ("usage", f"requests --key-name {RARE_KEY}")
QUESTIONS = (
    *QUICK_QUESTIONS,
    "usage --by lane --since 7d --json",
    "usage --by hour",
    "usage --by day --key-name team-3 --csv",
    "requests",
    "requests client-0",
    "requests --missed floor --since 7d",
    "requests --key-name team-3 --model route-1-model --status 429 --until 15d",
    "requests --lane lane-0a --status 418",
    "requests --limit 10000",
)


def invented_record(number, moment, dice):
    [key] = dice.choices(KEYS, weights=range(len(KEYS), 0, -1)) if number else [RARE_KEY]
    route = dice.choice(list(ROUTES))
    lane, model = dice.choice(ROUTES[route]), f"{route}-model"
    record = Record(f"{dice.getrandbits(64):016x}", "chat", time=moment, key=key, route=route, stream=True, model=model)
    record.client_id = f"client-{number}" if number % 3 == 0 else None
    record.floor, record.start_within, record.wait = FLOOR, START_WITHIN, dice.expovariate(1)
    if record.wait > 2:
        record.wait_cause, record.reasons = (
            "slots",
            [Why(each, "slots", "4 of 4 slots are taken") for each in ROUTES[route]],
        )
    if dice.random() < 0.02:
        record.status, record.error, record.start_kept, record.good = 429, "queue_timeout", False, False
        return record
    record.lane, record.reply_id = lane, f"chatcmpl-{dice.getrandbits(128):032x}"
    record.prompt_tokens, record.completion_tokens = dice.randint(20, 8000), dice.randint(16, 1000)
    record.speed, record.first_token = dice.uniform(FLOOR - 1, 3 * FLOOR), record.wait + record.prompt_tokens / 4000
    record.seconds = record.first_token + record.completion_tokens / record.speed
    record.floor_kept, record.start_kept = record.speed >= FLOOR, record.first_token <= START_WITHIN
    record.good = record.floor_kept and record.start_kept
    shared = ("wait", "floor", "speed", "first_token", "seconds", "prompt_tokens")
    figures = {name: getattr(record, name) for name in shared}
    record.attempts = [Attempt(lane, "vllm", model, route, tokens=record.completion_tokens, outcome=OK, **figures)]
    return record


def fill(state_dir, count):
    dice, book = random.Random(1), UsageBook()
    span = DAYS * 86400 - 7200  # so that the gateway finds none too old to keep
    first = time.time() - span - 600
    with closing(Database.open(state_dir)) as database:
        for start in range(0, count, BATCH):
            numbers = range(start, min(start + BATCH, count))
            records = [invented_record(number, first + span * number / count, dice) for number in numbers]
            rows = {row.identity: row for record in records for row in book.add(record)}
            database.write([(record, msgspec.json.encode(record)) for record in records], rows.values())


def timed(question, source, repeats, home):
    """The median seconds from the command's start to its exit, and the lines that it printed."""
    command = [sys.executable, "-m", "gateway", *shlex.split(question), *map(str, source)]
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, env=bare_variables(home))
        times.append(time.perf_counter() - began)
        if result.returncode:
            sys.exit(f"pacelane {question} failed: {result.stderr}")
    return median(times), len(result.stdout.splitlines())


async def measure(count, quick):
    repeats = 1 if quick else 5
    with TemporaryDirectory() as folder:
        home, state_dir = Path(folder), Path(folder, "state")
        report.progress(f"Writing {count:,} records to {state_dir}")
        fill(state_dir, count)
        size = (state_dir / FILE_NAME).stat().st_size
        async with Rig.open(home) as rig:
            # Room for all of it, or the gateway would delete records while they are being asked for.
            config = {"lanes": {"idle": await rig.engine()}, "limits": {"history_bytes": 2 * size + 2**30}}
            gateway = await rig.serve(config, "--state-dir", state_dir)
            rows = []
            for question in QUICK_QUESTIONS if quick else QUESTIONS:
                report.progress(f"pacelane {question}")
                asked, lines = await asyncio.to_thread(timed, question, ("--url", gateway.url), repeats, home)
                read, _ = await asyncio.to_thread(timed, question, ("--state-dir", state_dir), repeats, home)
                rows.append((f"`{question}`", lines, report.figure(asked), report.figure(read)))
    report.table(("Command", "Lines printed", "From the gateway, s", "From the file, s"), rows)
    report.method(
        f"{count:,} simulated records over {DAYS} days, in a file of {size / report.MB:,.0f} MB that has just been "
        f"written. The median of {repeats}, from the command's start to its exit.",
        quick,
    )


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--records", type=report.positive, help="default: a million, or 10,000 with --quick")
    options = parser.parse_args()
    report.run(measure(max(int(options.records or (10_000 if options.quick else 1_000_000)), 1), options.quick))
