"""`make run`, as a new user meets it."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest

from scripts import models
from scripts.testing import require, required
from tests.harness import Client, free_port, until

ROOT = Path(__file__).parents[2]


@asynccontextmanager
async def running(port=None, **env):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "scripts.run"),
        cwd=ROOT,
        env=os.environ | {"PACELANE_LISTEN_PORT": str(port or free_port())} | env,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


async def read_banner(process):
    try:
        return (await process.stdout.readuntil(b"Ctrl-C")).decode()
    except asyncio.IncompleteReadError as ended:
        pytest.fail(ended.partial.decode())


async def paste(banner):
    """Send the request that the banner shows."""
    url, path, body = re.search(r"curl -i (http://[^/]+)(\S+).*?-d '(.*?)'", banner, re.DOTALL).groups()
    async with Client(url) as client:
        return await client.post(path, json.loads(body))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def bare_machine(tmp_path):
    return {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}


@pytest.fixture
def real_engines():
    require("llama-server")
    with required():
        models.smollm2()


async def test_the_printed_request_gets_a_real_answer_and_ctrl_c_leaves_no_process(real_engines):
    async with running() as process:
        banner = await read_banner(process)
        reply = await paste(banner)
        children = psutil.Process(process.pid).children(recursive=True)
        names = {child.name() for child in children}
        process.send_signal(signal.SIGINT)

        assert await process.wait() == 0

    assert "SIMULATED" not in banner
    assert reply.whole, reply
    assert {"llama-server", "ollama"} <= names
    await until(lambda: not any(map(is_alive, children)))


async def test_without_engines_it_says_why_and_serves_lanes_labelled_as_simulated(bare_machine):
    async with running(**bare_machine) as process:
        banner = await read_banner(process)
        reply = await paste(banner)

    assert "llama-server is not on PATH" in banner
    assert "SIMULATED" in banner
    assert reply.whole, reply
    assert "simulated" in reply.text


async def test_closing_the_terminal_stops_the_gateway(bare_machine):
    async with running(**bare_machine) as process:
        await read_banner(process)
        [gateway] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGHUP)
        await process.wait()

    assert not is_alive(gateway)


async def test_a_port_in_use_is_reported_with_the_way_out(bare_machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with running(taken.getsockname()[1], **bare_machine) as process:
            output, _ = await process.communicate()

    assert process.returncode == 1
    assert b"is in use. Choose another: make run PACELANE_LISTEN_PORT=" in output
