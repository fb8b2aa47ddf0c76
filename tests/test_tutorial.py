"""The tutorial's files and requests give what it shows. Its `pacelane` commands are played through the harness."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gateway.simulator import Curve

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
MODEL = "llama3.2:1b"
SECRETS = {"app": "pl-secret-of-the-app-0123456789", "admin": "pl-secret-of-the-admin-0123456789"}


def blocks(step, language):
    [section] = [section for section in TUTORIAL.split("\n## ") if section.startswith(f"{step}. ")]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


@pytest.fixture
def speed():
    return 1000


@pytest.fixture
async def ollamas(engines, speed):
    return [await engines(dialect="ollama", model=MODEL, slots=1, curve=Curve({1: speed})) for _ in range(2)]


@pytest.fixture
def start(configure, ollamas):
    """`await start(step)` gives a gateway with that step's routes.yaml, or with what `--lane` amounts to."""

    def start(step):
        [text] = blocks(step, "yaml") or ['lanes: {local: {url: "http://localhost:11434"}}']
        text = text.replace("http://localhost:11434", ollamas[0].url).replace("http://localhost:11435", ollamas[1].url)
        text = text.replace("${APP_KEY}", SECRETS["app"]).replace("${ADMIN_KEY}", SECRETS["admin"])
        return configure(YAML(typ="safe").load(text))

    return start


async def play(step, gateway, directory):
    """Run the step's requests, and find each line shown in their output, in order. `...` stands for any text."""
    requests = [block for block in blocks(step, "sh") if "curl" in block]
    assert requests
    for request, shown in zip(requests, blocks(step, "text"), strict=True):
        script = re.sub(r"^pacelane .*\n", "", request, flags=re.MULTILINE).replace(
            "http://localhost:8400", gateway.url
        )
        script = script.replace("sleep 1\n", "sleep 0.1\n")  # these engines are ten times as fast as a reader's
        shell = await asyncio.create_subprocess_shell(script, cwd=directory, stdout=subprocess.PIPE)
        output = (await shell.communicate())[0].decode()
        lines = [".*".join(map(re.escape, line.split("..."))) for line in shown.splitlines()]
        assert re.search(r"[\s\S]*".join(lines), output), output


# At 1,000 tokens/s a probe is over too soon to be timed, and a lane of unknown speed is tried instead of refused.
@pytest.mark.parametrize("speed", [150])
async def test_one_ollama_answers_and_keeps_or_refuses_a_floor(start, tmp_path):
    gateway = await start(1)

    await play(1, gateway, tmp_path)
    await play(2, gateway, tmp_path)


async def test_the_second_lane_answers_when_the_first_is_drained(start, tmp_path):
    gateway = await start(3)
    await gateway.post("/admin/lanes/first/drain")

    await play(3, gateway, tmp_path)


async def test_a_question_is_answered_beside_batch_work_which_ends_whole(start, tmp_path):
    await play(4, await start(4), tmp_path)

    stories = [json.loads(path.read_text()) for path in tmp_path.glob("story-*.json")]
    assert [story["usage"]["completion_tokens"] for story in stories] == [500] * 4


async def test_a_request_needs_its_key(start, tmp_path):
    (tmp_path / "app.key").write_text(SECRETS["app"] + "\n")

    await play(5, await start(5), tmp_path)
