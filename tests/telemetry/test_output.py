"""A reader of standard output and error that stalls stops nothing."""

import asyncio
import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.harness import Gateway

ROUTE = "\N{SNOWMAN}" * 250  # makes a long record


@pytest.fixture
async def piped(engines, tmp_path):
    """`pacelane serve 2>&1 | reader`, where the test is the reader."""
    gateway = Gateway(tmp_path)
    config = {"lanes": {"a": {"url": (await engines()).url}}, "routes": {ROUTE: {"lanes": ["a"]}}}
    gateway.write_config(json.dumps(config, ensure_ascii=False))
    flags = ["--port", gateway.port, "--state-dir", gateway.state_dir, "--config", gateway.config_path]
    command = [sys.executable, "-m", "gateway", "serve", *map(str, flags)]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    gateway.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=buffered)
    with gateway.process.stdout as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)  # so that it soon fills
        while b"serving" not in await asyncio.to_thread(pipe.readline):
            assert gateway.process.poll() is None
        yield gateway
        await gateway.stop()


async def make_records(gateway, count):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    body = json.dumps({"model": ROUTE, "input": "Hi", "throughput_floor": "bad"}, ensure_ascii=False).encode()
    for _ in range(count // 10):
        writer.write(b"POST /v1/embeddings HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body) * 10)
        for _ in range(10):
            await reader.readuntil(b"}}")
    writer.close()


async def test_a_full_pipe_stops_neither_requests_nor_shutdown(piped):
    async with asyncio.timeout(30):
        await make_records(piped, 20)
        for reloads in range(1, 40):  # a log line each
            piped.process.send_signal(signal.SIGHUP)
            await piped.until_status(lambda now, reloads=reloads: now["config"]["reloads"] >= reloads)
        assert (await piped.chat(ROUTE)).whole
    piped.process.terminate()
    assert await piped.exited() == 0


async def test_each_record_is_written_whole_or_counted_as_dropped(piped):
    assert b"pacelane_records_dropped_total 0" in (await piped.get("/metrics")).body
    await make_records(piped, 4500)
    dropped = await piped.metric("pacelane_records_dropped_total")
    reading = asyncio.create_task(asyncio.to_thread(piped.process.stdout.readlines))
    piped.process.terminate()
    lines = await reading
    records = [json.loads(line) for line in lines if b"req_" in line]
    assert (dropped > 0, len(records) + dropped) == (True, 4500)
    assert sum(b"being dropped" in line for line in lines) == 1
