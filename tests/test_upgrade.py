"""A state folder that the last release's own gateway wrote opens whole, with that gateway's routes.yaml."""

import asyncio
import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gateway.simulator import Curve
from tests.cli.running import pacelane
from tests.harness import jobs, until
from tests.harness.process import Gateway

ROOT = Path(__file__).parent.parent
RELEASE = "68d045a"  # the commit of 0.2.0
CONFIG = """
lanes:
  a: {{url: "{a}"}}
  b: {{url: "{b}", slots: 2}}
routes:
  chat: {{lanes: [a], aliases: [gpt-4o], floor: 5, start_within: 30}}
  small: {{lanes: [b]}}
keys:
  ops: {{key: ops, admin: true}}
  tax: {{key: tax, quota: {{tokens: 1M, per: month}}}}
  spent: {{key: spent, quota: {{tokens: 10, per: month}}}}
"""


def key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture
def release(tmp_path):
    """A folder that has the release's source."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "gateway"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the release's commit: {archive.stderr.decode()}")
    (folder := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def as_known_to(old, new):
    """`new` without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: as_known_to(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_known_to, old, new))
    return new


async def use(gateway):
    """Leaves records of three keys on two lanes, a refusal, a spent quota and an outage."""
    for name, model in [("tax", "chat"), ("tax", "gpt-4o"), ("ops", "small"), ("spent", "chat")] + [
        ("ops", "chat")
    ] * 3:
        reply = await gateway.chat(model, "word " * 300 + "[[tokens=60]]", stream=True, headers=key(name))
        assert reply.whole, reply
        await gateway.record(reply)
    await gateway.record(await gateway.chat("no-such-model"))

    async def outages():
        return (await gateway.get("/admin/outages")).json["outages"]

    async def is_over():
        return all(outage["ended"] for outage in await outages())

    assert (await gateway.post("/admin/lanes/b/drain")).status == 200
    await until(outages)
    assert (await gateway.post("/admin/lanes/b/resume")).status == 200
    await until(is_over)


async def stored(gateway):
    pages = ("requests", "outages", *(f"usage?by={by}" for by in ("key", "route", "lane", "hour")))
    answers = {page: (await gateway.get(f"/admin/{page}")).json for page in pages}
    assert not any("incomplete" in answer for answer in answers.values())
    status = await gateway.status()
    speeds = {lane["name"]: [lane["speed"], lane["curve"]] for lane in status["lanes"]}
    return answers | {"quotas": status["quotas"], "speeds": speeds}


async def test_the_folder_of_the_last_release_opens_whole(release, rig, engines, tmp_path):
    curve = Curve({1: 400, 2: 300}, prefill=20_000)
    a, b = await engines(curve=curve), await engines(dialect="vllm", curve=curve)
    rig.gateways.append(gateway := Gateway(tmp_path, key("ops")))
    gateway.write_config(CONFIG.format(a=a.url, b=b.url))
    folder = ["--state-dir", gateway.state_dir]

    await gateway.start(under=["sh", "-c", 'cd "$0" && exec "$@"', release])
    await use(gateway)
    before = await stored(gateway)
    gateway.send_signal(signal.SIGTERM)
    await gateway.exited()
    with closing(sqlite3.connect(gateway.state_dir / "history.sqlite3")) as history:
        assert history.execute("PRAGMA user_version").fetchone() == (1,), "the release did not write this"
    assert len(before["requests"]["requests"]) == 8 and before["outages"]["outages"] and len(before["quotas"]) == 2
    assert [speed["source"] for speed, _ in before["speeds"].values()] == ["measured", "measured"]

    # The commands first meet the folder as the release left it.
    command = [sys.executable, "-m", "gateway", "report", *folder]
    old_report = await asyncio.to_thread(subprocess.check_output, command, cwd=release, text=True)
    assert (await pacelane("report", *folder)).stdout == old_report
    plan = json.loads((await pacelane("plan", "--json", "--config", gateway.config_path, *folder)).stdout)
    assert (plan["recorded"]["requests"], plan["today"]["requests"], plan["today"]["lanes"]) == (7, 7, ["a", "b"])

    await gateway.start()
    assert as_known_to(before, await stored(gateway)) == before
    assert (await gateway.chat("chat", headers=key("spent"))).code == "quota_exceeded"
    answers, _ = await jobs.results(gateway, await jobs.submit(gateway, jobs.lines(2)))
    assert len(answers) == 2
