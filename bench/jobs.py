"""What it costs the gateway to start large jobs, and to run a line of one."""

import asyncio
import random
import time

from bench import load, proxies, report
from bench.report import MB, figure
from gateway.simulator import Curve, Engine
from tests.harness import Client, jobs

QUESTIONS, DOCUMENT_TOKENS = 8, 600
LONG = 900  # seconds


def review(count):
    dice = random.Random(1)
    documents = [load.prose(dice, DOCUMENT_TOKENS) for _ in range(count // QUESTIONS)]
    lines = [jobs.line(str(n), f"{documents[n % len(documents)]}\n{load.prose(dice, 20)}?") for n in range(count)]
    return jobs.jsonl(lines)


async def answered(client, started):
    replies = [await client.get(f"/v1/batches/{job['id']}") for job in started]
    return sum(reply.json["request_counts"]["completed"] for reply in replies)


async def measure(engine, data, count, seconds, database):
    def launcher(directory, port):
        launch = proxies.pacelane(directory, port, {"lanes": {"fast": {"url": engine.url}}})
        return launch._replace(variables={"PACELANE_DATABASE": database})

    async with proxies.running(launcher) as proxy, Client(proxy.url) as client:
        resident, began = proxy.reset_peak(), time.monotonic()
        first = await jobs.submit(client, data)
        uploaded = time.monotonic()
        await jobs.until_job(client, first, lambda now: now["request_counts"]["completed"])
        timings = [uploaded - began, time.monotonic() - uploaded]
        started = [first] + [(await jobs.create(client, first["input_file_id"])).json for _ in range(count - 1)]
        await jobs.until_job(client, started[-1], lambda now: now["request_counts"]["total"], timeout=LONG)
        before, cpu, began = await answered(client, started), proxy.cpu_seconds(), time.monotonic()
        await asyncio.sleep(seconds)
        cpu, seconds, lines = (
            proxy.cpu_seconds() - cpu,
            time.monotonic() - began,
            await answered(client, started) - before,
        )
        for job in started:
            await client.post(f"/v1/batches/{job['id']}/cancel")
        return [*timings, (proxy.peak_bytes() - resident) / MB, lines / seconds, 1000 * cpu / lines]


async def main(options):
    lines, counts, seconds = (2000, (1, 3), 0.5) if options.quick else (50_000, (1, 10), 20)
    data, rows = review(lines), []
    for count in counts:
        engine = await Engine(model="chat", slots=16, curve=Curve({1: 1000, 16: 1000}, prefill=1e6)).start()
        engine.answer = "Yes"
        rows.append([count, *map(figure, await measure(engine, data, count, seconds, options.database))])
        await engine.kill()
    report.table(
        ["Jobs", "Upload, s", "To the first answer, s", "Memory over rest, MB", "Lines/s", "CPU a line, ms"], rows
    )
    report.method(
        f"Each job has {lines:,} lines in {len(data) / MB:.0f} MB: {QUESTIONS} questions on each document, question by "
        f"question. A simulated llama.cpp answers at once. Lines are counted for {seconds} s, once all jobs are in "
        f"order. The store is {'PostgreSQL' if options.database else 'SQLite'}.",
        options.quick,
    )


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--database", metavar="URL", default="", help="an empty PostgreSQL; default: SQLite")
    report.run(main(parser.parse_args()))
