"""`pacelane agent`, as a process and as a server."""

import socket
import subprocess
import sys

import pytest
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from gateway.cli import main
from gateway.hardware.agent import server
from gateway.hardware.agent.nvml import Gpus
from tests.harness import Client, until

pytest_plugins = ["tests.hardware.agent.standin"]


async def test_the_agent_reports_to_the_holder_of_its_token_and_ends_cleanly(nvml):
    nvml.install(2, boards=[(0, 1)])
    url = await nvml.agent("--ignore-xid", "63", PACELANE_AGENT_TOKEN="s3cret\n")
    token = {"authorization": "Bearer s3cret"}

    async with Client(url) as client:
        for headers in (None, {"authorization": "Bearer wrong"}, {"authorization": "Bearer sécret"}):
            refused = await client.get("/gpus", headers)
            assert refused.status == 401 and b"GPU-" not in refused.body
        assert (await client.post("/gpus", {}, token)).status == 405
        nvml.xid(1, 63)

        async def seen():
            gpu = (await client.get("/gpus", token)).json["gpus"][1]
            return gpu["xids"] and gpu

        gpu = await until(seen)

    assert (gpu["uuid"], gpu["links"], gpu["xids"], gpu["fault"]) == ("GPU-1abc", ["GPU-0abc"], [63], None)
    assert await nvml.stop_agent() == 0


async def test_an_old_reading_is_not_served_while_nvml_hangs(nvml, monkeypatch):
    monkeypatch.setattr(server, "INTERVAL", 0.01)
    nvml.install(1)
    with server.Sampler(Gpus()) as sampler:
        async with TestServer(server.application(sampler, None)) as site, Client(str(site.make_url(""))) as client:

            async def both_are(status):
                return [(await client.get(path)).status for path in ("/gpus", "/healthz")] == [status] * 2

            assert await both_are(200)
            nvml.set(0, hang="")
            monkeypatch.setattr(server, "STALE", 0.2)
            await until(lambda: both_are(503))
            nvml.set(0, hang=None)
            await until(lambda: both_are(200))


@pytest.mark.parametrize("token", [[], ["--token", " "]])
def test_beyond_loopback_it_needs_a_token_or_consent(nvml, token):
    nvml.use_driver("none")  # so that it could not go on to listen
    result = CliRunner().invoke(main, ["agent", "--host", "0.0.0.0", *token], env={"PACELANE_AGENT_TOKEN": None})

    assert result.exit_code == 2 and "--allow-anonymous" in result.stderr


@pytest.mark.parametrize(("driver", "words"), [("none", "install NVIDIA's driver"), ("current", "already in use")])
def test_what_keeps_it_from_starting_is_said_in_one_line(nvml, driver, words):
    nvml.use_driver(driver)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "gateway", "agent", "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, env=nvml.environment, capture_output=True, text=True, timeout=60)

    assert result.returncode == 1
    assert words in result.stderr and len(result.stderr.splitlines()) == 1
