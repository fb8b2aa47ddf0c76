"""The official Node `openai` SDK. The cases and what they assert are in sdk.cjs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bench.tools import bare_variables
from scripts import cache
from scripts.models import NAME
from scripts.testing import required
from tests.harness import chat_config

HERE = Path(__file__).parent
SDK_VERSION = "7.79.0"
OLDEST_NODE, CONDA_NODE = 22, "nodejs=26.10.0"  # the SDK needs the first


def find_node():
    node = shutil.which("node")
    if node and int(cache.build_step([node, "--print", "parseInt(process.versions.node)"])) >= OLDEST_NODE:
        return Path(node)
    if not (micromamba := shutil.which("micromamba")):
        raise cache.Unavailable(f"neither Node.js {OLDEST_NODE} or later nor micromamba is on PATH")
    create = [micromamba, "create", "--yes", "--override-channels", "--channel", "conda-forge", CONDA_NODE, "--prefix"]
    return cache.entry("programs/node", lambda prefix: cache.build_step([*create, prefix])) / "bin/node"


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """`sdk(case, gateway, engine)` runs a case. `doomed` is the engine that it may kill."""

    def install(directory):
        flags = ["--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        variables = os.environ | {"PATH": f"{node.parent}{os.pathsep}{os.environ['PATH']}"}
        cache.build_step(["npm", "install", *flags, f"openai@{SDK_VERSION}"], env=variables)

    with required():
        node = find_node()
        modules = cache.entry(f"tools/openai-node-{SDK_VERSION}", install) / "node_modules"
    variables = bare_variables(tmp_path_factory.mktemp("home")) | {"NODE_PATH": str(modules)}

    def run(case, gateway, engine, doomed=None):
        command = [node, HERE / "sdk.cjs", case, gateway.url, engine.url, *([str(doomed.pid)] if doomed else [])]
        assert subprocess.run(command, env=variables, timeout=170).returncode == 0, f"`{case}` failed; see its stderr"

    return run


@pytest.mark.parametrize(
    "case", ["models", "plain", "streamed", "helper", "responses", "responsesStreamed", "responsesHelper", "errors"]
)
async def test_the_sdk_gets_what_the_engine_says(case, sdk, llama_cpp, configure):
    engine = llama_cpp()
    sdk(case, await configure(chat_config({"url": engine.url})), engine)


async def test_tool_calls_parse_whole_and_streamed(sdk, llama_cpp, configure):
    engine = llama_cpp("--jinja", "--chat-template-file", HERE / "tools.jinja")
    sdk("tools", await configure(chat_config({"url": engine.url})), engine)


async def test_the_stream_helper_takes_a_continued_stream_for_one_answer(sdk, llama_cpp, serve):
    doomed, survivor = llama_cpp(), llama_cpp()
    # The request starts on the lane that is declared faster.
    lanes = [{"url": e.url, "model": NAME, "speed": {"decode": speed}} for e, speed in ((doomed, 1000), (survivor, 2))]
    gateway = await serve(chat_config(*lanes))

    sdk("continued", gateway, survivor, doomed)

    await gateway.until_status(lambda now: now["requests"])
    [record] = (await gateway.status())["requests"]
    assert [attempt["lane"] for attempt in record["attempts"]] == ["a", "b"]


async def test_the_stream_helper_throws_when_no_lane_can_continue(sdk, llama_cpp, serve):
    doomed = llama_cpp()
    sdk("cutShort", await serve(chat_config({"url": doomed.url})), doomed, doomed)
