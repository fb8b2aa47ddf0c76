"""A replica of the first release and one of today share a Redis, as they do during an upgrade."""

import asyncio
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from gateway.simulator import Curve
from tests.harness import chat_config

RELEASE = "535b341"


@pytest.fixture
def released(tmp_path):
    """The variables that make a gateway run the released code."""
    archive = subprocess.run(["git", "archive", RELEASE, "gateway"], cwd=Path(__file__).parents[2], capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / RELEASE, filter="data")
    return {"PYTHONPATH": str(tmp_path / RELEASE), "PYTHONSAFEPATH": "1"}


async def test_they_keep_a_lanes_slots_and_share_drains_and_records(engines, serve, redis, released):
    engine = await engines(slots=2, curve=Curve({1: 400}))
    flags = "--redis", redis.url, "--expected-replicas", "2"
    old, new = await asyncio.gather(
        serve(chat_config(engine), *flags, env=released), serve(chat_config(engine), *flags)
    )
    for gateway in (old, new):
        await gateway.until_status(lambda now: now["ledger"]["connected"])
    assert ["records_dropped" in (await each.status())["process"] for each in (old, new)] == [False, True]

    replies = await asyncio.gather(*(gateway.chat("chat@20") for gateway in (old, new) * 10))
    assert (all(reply.whole for reply in replies), engine.peak) == (True, 2)
    assert [(await new.record(replies[0]))["lane"], (await old.record(replies[1]))["lane"]] == ["a", "a"]

    await old.post("/admin/lanes/a/drain")
    await new.until_state("a", "drained")
    await new.post("/admin/lanes/a/resume")
    await old.until_state("a", "up")
