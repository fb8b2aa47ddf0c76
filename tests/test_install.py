"""An installed Pacelane works with nothing but its declared dependencies, away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from gateway.simulator import words
from tests.harness import Client, free_port, until

ROOT = Path(__file__).parent.parent
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PACELANE_"))}


def run(*command):
    result = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(directory):
    # Built from a copy, because setuptools would reuse whatever an earlier build left in the checkout.
    source = directory / "source"
    names = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory / "dist", source)
    [built] = (directory / "dist").glob("pacelane-*.whl")
    return built


def committed_head(_directory):
    return f"git+{ROOT.as_uri()}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"


@pytest.fixture(params=[wheel, committed_head])
def pacelane(request, tmp_path):
    """The command, in a new environment that holds only Pacelane and what it requires."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    venv.create(tmp_path / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", request.param(tmp_path))
    return tmp_path / "venv/bin/pacelane"


async def test_an_install_serves_a_request_from_outside_the_checkout(pacelane, engines, tmp_path):
    engine, port, log = await engines(model="m"), free_port(), tmp_path / "gateway.log"
    command = [pacelane, "serve", "--lane", engine.url, "--port", str(port), "--state-dir", tmp_path / "state"]
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=tmp_path, env=ENV, stdout=output, stderr=output)

    async def ready():
        assert process.poll() is None, log.read_text()
        with suppress(aiohttp.ClientError):
            return (await client.get("/readyz")).status == 200

    try:
        async with Client(f"http://127.0.0.1:{port}") as client:
            await until(ready, timeout=60, every=0.1, describe=log.read_text)
            reply = await client.chat("m", max_tokens=5)
    finally:
        process.kill()
        process.wait()

    assert reply.whole, reply
    assert reply.text == words(5)
