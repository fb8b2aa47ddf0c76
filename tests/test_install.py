"""An installed Pacelane works with nothing but its declared dependencies, away from the checkout."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import venv
from contextlib import asynccontextmanager, suppress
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


@pytest.fixture(scope="module", params=[wheel, committed_head])
def pacelane(request, tmp_path_factory):
    """The command, in a new environment that holds only Pacelane and what it requires."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    directory = tmp_path_factory.mktemp("install")
    venv.create(directory / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", request.param(directory))
    return directory / "venv/bin/pacelane"


@asynccontextmanager
async def serving(command, port, directory, env):
    """Run a shell command that starts a gateway, and wait until it is ready."""
    log = directory / "gateway.log"
    with log.open("w") as output:
        process = subprocess.Popen(f"exec {command}", shell=True, cwd=directory, env=env, stdout=output, stderr=output)

    async def ready():
        assert process.poll() is None, log.read_text()
        with suppress(aiohttp.ClientError):
            return (await client.get("/readyz")).status == 200

    try:
        async with Client(f"http://127.0.0.1:{port}") as client:
            await until(ready, timeout=60, every=0.1, describe=log.read_text)
        yield
    finally:
        process.kill()
        process.wait()


async def test_the_readmes_commands_get_an_answer_and_run_a_job_from_outside_the_checkout(pacelane, engines, tmp_path):
    """Only the two addresses are changed. The fixture has done the installing."""
    ollama, port = await engines(dialect="ollama", model="any-model:7b", preloaded=False), free_port()
    readme = (ROOT / "README.md").read_text()
    readme = readme.replace("http://localhost:11434", ollama.url).replace("localhost:8400", f"127.0.0.1:{port}")
    start, ask, job, *_ = re.findall(r"^```sh\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    install, serve = start.splitlines()
    env = ENV | {
        "PATH": f"{pacelane.parent}{os.pathsep}{ENV['PATH']}",
        "PACELANE_LISTEN_PORT": str(port),
        "PACELANE_URL": f"http://127.0.0.1:{port}",
        "XDG_STATE_HOME": str(tmp_path),
    }

    async with serving(serve, port, tmp_path, env):
        shell = await asyncio.create_subprocess_shell(
            f"{ask}({job}) >&2", cwd=tmp_path, env=env, stdout=subprocess.PIPE
        )
        output, _ = await shell.communicate()

    assert install.endswith("pip install .")
    [choice] = json.loads(output)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (words(ollama.length), "stop")
    results = map(json.loads, (tmp_path / "rivers.results.jsonl").read_text().splitlines())
    answers = {each["custom_id"]: each["response"]["body"]["choices"][0]["message"]["content"] for each in results}
    assert list(answers.items()) == [(river, words(60)) for river in ("Nile", "Rhine", "Ganges")]
