"""The floor benchmark: its traces, its scoring, and HAProxy's part in it. Speeds are not judged here."""

import asyncio
import csv
import json
import random
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import balancer, floor, load, proxies, replay, traces
from bench.balancer import Setting
from bench.load import Stream
from gateway.simulator import Curve, Engine, count_tokens, words
from scripts.testing import require
from tests.harness import chunk, sse, until

HEADING = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def mooncake(milliseconds, blocks, prompt=1100, reply=7):
    row = {"timestamp": milliseconds, "input_length": prompt, "output_length": reply, "hash_ids": blocks}
    return json.dumps(row) + "\n"


def written(path, text):
    path.write_text(text)
    return path


def run_floor(*flags):
    command = [sys.executable, "-m", "bench.floor", *map(str, flags)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_every_contender_replays_a_trace_and_is_drawn(tmp_path):
    require("haproxy")
    trace = written(tmp_path / "a&b.csv", HEADING + "2023-11-16 18:00:00.0,20,3\n2023-11-16 18:00:00.5,30,4\n")
    documents = written(tmp_path / "documents.jsonl", mooncake(0, [0], prompt=400))
    chart = tmp_path / "chart.svg"

    run = run_floor("--trace", trace, "--documents", documents, "--seconds", 1, "--per-minute", 600, "--chart", chart)

    assert run.returncode == 0, run.stdout + run.stderr
    rows = [line[2:-2].split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")][2:]
    assert {row[0] for row in rows} == {"Pacelane", *(setting.name for setting in balancer.settings(False))}
    assert {row[-1] for row in rows} == {"0"}  # failed requests
    drawn = " ".join(ElementTree.parse(chart).getroot().itertext())
    assert all(text in drawn for text in ("simulated", "a&b.csv", "Pacelane", rows[1][0]))


def test_with_no_trace_the_workload_is_seeded_and_called_synthetic():
    options = floor.parse_options([])
    workload = floor.make_workload(options)

    assert workload == floor.make_workload(options) != floor.make_workload(floor.parse_options(["--seed", "2"]))
    assert 90 <= len(workload.people) < 94  # 18 a minute, in whole sessions of up to four turns
    assert floor.sources(options).count("synthetic") == 2


def test_an_azure_trace_is_read_in_order_of_arrival(tmp_path):
    rows = "2024-05-10 00:00:02.5000000+00:00,396,109\r\n2024-05-10 00:00:00.2500000+00:00,374,0\r\n"
    first, second = traces.read(written(tmp_path / "trace.csv", HEADING + rows))

    assert (second.at - first.at, first.prompt, first.reply, second.prompt, second.reply) == (2.25, 374, 1, 396, 109)
    assert first.session != second.session


def test_mooncakes_blocks_make_sessions_and_shared_prefixes(tmp_path):
    rows = mooncake(0, [0, 1, 2]) + mooncake(1500, [0, 1, 3]) + mooncake(2000, [0, 4, 5])
    first, again, stranger = traces.read(written(tmp_path / "trace.jsonl", rows))

    assert again.at == 1.5 and first.session == again.session != stranger.session
    one, other = (replay.prompt_text(request, str(request.at)).split()[:-1] for request in (first, again))
    assert count_tokens(" ".join(one)) == 1100
    assert one[:1024] == other[:1024] and one[1024:] != other[1024:]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("trace.txt", "", "neither .csv nor .jsonl"),
        ("trace.csv", HEADING, "holds no requests"),
        ("trace.csv", "time,size\n1,2\n", "line 2: there is no 'TIMESTAMP'"),
        ("trace.csv", HEADING + "noon,1,2\n", "line 2: .*noon"),
        ("trace.csv", HEADING + "2023-11-16 18:00:00,1\n", "line 2"),
        ("trace.csv", HEADING + "2023-11-16 18:00:00,-1,2\n", "line 2: -1 is not a count"),
        ("trace.jsonl", mooncake(0, [0]) + "{", "line 2"),
        ("trace.jsonl", "[]", "line 1: this is not a JSON object"),
        ("trace.jsonl", mooncake(float("nan"), [0]), "line 1: nan is not a time"),
        ("trace.jsonl", mooncake(0, None), "line 1"),
    ],
)
def test_a_malformed_trace_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(traces.BadTrace, match=cause):
        traces.read(written(tmp_path / name, text))


def test_a_missing_trace_ends_in_a_message_that_says_where_to_get_one(tmp_path):
    run = run_floor("--trace", tmp_path / "absent.csv")

    assert run.returncode == 1 and run.stderr.startswith("Cannot read") and "AzurePublicDataset" in run.stderr


def test_a_trace_that_ends_within_the_warm_up_is_refused(tmp_path):
    trace = written(tmp_path / "trace.jsonl", mooncake(0, [0]))
    with pytest.raises(traces.BadTrace, match="No request falls"):
        floor.make_workload(floor.parse_options(["--trace", str(trace)]))


def test_thinning_keeps_sessions_whole_and_their_times_unscaled():
    requests = [traces.Request(100 + at, 10, 10, str(at % 20)) for at in range(60)]

    chosen = traces.thin(requests, seconds=60, per_minute=6, dice=random.Random(1))

    sessions = {int(request.session) for request in chosen}
    assert len(sessions) == 2
    assert [request.at for request in chosen] == sorted(first + gap for first in sessions for gap in (0, 20, 40))


def test_a_good_request_is_whole_and_in_time_and_keeps_its_floor():
    def stream(first, last, tokens=31, ended=True):
        return Stream(tokens, 0, first, last, ended, sse(chunk("stop", content=words(tokens)), "[DONE]"))

    good, too_short_to_time = stream(5, 6), stream(1, 9, tokens=15)
    late, slow, cut = stream(5.1, 6), stream(1, 2.1), stream(1, 2, ended=False)
    documents = [replay.Document(500, 1, whole=True), replay.Document(700, 2, whole=False)]

    result = replay.summarise("proxy", [good, too_short_to_time, late, slow, cut], documents, seconds=10, lag=0)

    assert (result.good, result.started, result.kept, result.work, result.failed) == (2 / 5, 3 / 5, 3 / 5, 50, 2)


def scored(good, work, lag=0):
    return replay.Result(f"HAProxy {good} {work}", 100, good, good, 1, 1, 2, work, 0, lag)


def test_only_settings_that_are_beaten_on_both_counts_are_left_out():
    best = [scored(1, 10), scored(0.9, 20), scored(0.2, 40)]
    assert floor.unbeaten([scored(1, 5), scored(0.5, 15), scored(0.1, 40), *reversed(best)]) == best


def test_a_run_in_which_any_process_lagged_says_so(monkeypatch, capsys):
    require("haproxy")
    monkeypatch.setattr(floor, "measure", lambda workload: (scored(0.97, 30), [scored(0.8, 20, lag=0.2)]))
    floor.main(floor.parse_options([]))
    assert "too busy" in capsys.readouterr().out


@asynccontextmanager
async def haproxy(setting, lanes):
    """Its engines, a function that sends a request, and a client. A request of 10,000 tokens holds its place."""
    require("haproxy")
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(curve=Curve({1: 100}))) for _ in range(lanes)]
        proxy = await stack.enter_async_context(proxies.running(balancer.launch, setting, engines))
        client = await stack.enter_async_context(load.client(proxy.url))

        def send(route, session, tokens=1):
            body = load.chat_body(route, f"[[tokens={tokens}]]")
            task = asyncio.create_task(load.ask(client, body, tokens, {"x-route": route, "x-session": session}))
            stack.callback(task.cancel)
            return task

        yield engines, send, client


def sessions_seen(engine):
    return [request.headers["x-session"] for request in engine.requests]


async def queued(client):
    async with client.get("/stats;csv") as response:
        rows = csv.DictReader((await response.text()).splitlines())
    return max(int(row["qcur"] or 0) for row in rows)


async def until_queued(client, count):
    async def reached():
        return await queued(client) == count

    await until(reached)


async def test_haproxy_serves_a_person_before_batch_work_that_came_earlier():
    async with haproxy(Setting(cap=1), lanes=1) as ([engine], send, client):
        holder = send("batch", "holder", tokens=10_000)
        await until(lambda: engine.active)
        waiters = []
        for route in ("batch", "chat"):
            waiters.append(send(route, route))
            await until_queued(client, len(waiters))
        holder.cancel()
        await asyncio.gather(*waiters)

        assert sessions_seen(engine) == ["holder", "chat", "batch"]


async def test_haproxy_keeps_batch_work_off_a_lane_set_aside_and_spills_people_from_it():
    async with haproxy(Setting(cap=1, people_cap=1, set_aside=1, spill=True), lanes=2) as ([aside, other], send, _):
        await send("batch", "first document")
        await send("batch", "second document")
        send("chat", "holder", tokens=10_000)
        await until(lambda: aside.active)
        await send("chat", "spilled")

        assert sessions_seen(aside) == ["holder"]
        assert sessions_seen(other) == ["first document", "second document", "spilled"]


@pytest.mark.parametrize(("sticky", "lanes_used"), [(True, 1), (False, 2)])
async def test_haproxy_keeps_a_sticky_session_on_its_lane(sticky, lanes_used):
    async with haproxy(Setting(cap=2, sticky=sticky), lanes=2) as (engines, send, _):
        for _ in range(4):
            await send("chat", "session")

        assert sum(bool(engine.requests) for engine in engines) == lanes_used
