"""Profiles outlive the process, and trouble with their files is only a warning."""

import json
from pathlib import Path

import pytest

from gateway.runtime.profiles import Store
from tests.runtime.replica import Replica, config_of

FORMAT_1 = json.loads((Path(__file__).parents[1] / "fixtures/profiles/format-1.json").read_text())


@pytest.fixture
async def engine(engines):
    return await engines()


@pytest.fixture
async def saved(engine, tmp_path):
    """The file that a gateway left when it stopped, having measured `engine` on GPU 0."""
    async with Replica.open(config_of(a={"url": engine, "gpus": [0]}), state_dir=tmp_path) as replica:
        replica.knows("a", {1: 100, 2: 70})
    [path] = (tmp_path / "profiles").iterdir()
    return path


@pytest.fixture
def restart(engine, tmp_path):
    def restart(name="a", **settings):
        return Replica.open(config_of(**{name: {"url": engine, "gpus": [0]} | settings}), state_dir=tmp_path)

    return restart


@pytest.fixture
def replace(rig, engine):
    """Starts another engine at the same address."""

    async def replace(**settings):
        await rig.engines[-1].kill()
        await rig.engine(port=engine.port, **settings)

    return replace


def speed(replica, batch, name="a"):
    step = replica.lane(name).profile.curve.predict(batch, 0)
    return step and round(1 / step[0])


async def test_a_profile_survives_a_restart_and_a_new_name(saved, restart):
    async with restart("renamed", slots=2, speed={"decode": 5}) as replica:
        assert (speed(replica, 1, "renamed"), speed(replica, 2, "renamed")) == (100, 70)


@pytest.mark.parametrize(
    ("engine_changes", "lane_changes"),
    [
        ({"version": "old"}, {}),
        ({}, {"quantization": "q4_k_m"}),
        ({"model": "another"}, {}),
        ({}, {"gpus": [1]}),
        ({}, {"experts": {"total": 8, "active": 2, "offloaded": True}}),
    ],
    ids=["build", "quantization", "model", "gpus", "offloading"],
)
async def test_it_starts_again_when_what_was_measured_changes(saved, restart, replace, engine_changes, lane_changes):
    await replace(**engine_changes)
    async with restart(**lane_changes) as replica:
        assert speed(replica, 1) is None


async def test_also_while_the_gateway_runs(saved, restart, replace):
    async with restart() as replica:
        for build, known in [("current", 100), ("old", None)]:
            await replace(version=build)
            await replica.discovery.watcher_of(replica.lane()).check()
            assert (replica.lane().state, speed(replica, 1)) == ("up", known)


async def test_a_lane_that_was_too_slow_gets_a_new_trial_after_a_restart(engine, saved, restart):
    async with restart() as replica:
        assert await replica.ask(floor=150, own_floor=True)
    assert engine.requests


async def test_format_1_opens_whole(saved, restart):
    identity = {"identity": json.loads(saved.read_text())["identity"]}
    saved.write_text(json.dumps(FORMAT_1 | identity | {"from_a_later_release": [1]}))
    async with restart() as replica:
        profile = replica.lane().profile
        assert (speed(replica, 4), profile.prefill_seconds(1000)) == (pytest.approx(50, abs=1), pytest.approx(1.1))
        assert (profile.stall_factor, profile.correction, profile.tokens_per_event) == (2, 1.2, 2)
        assert profile.joules_per_token == 2.5
        profile.count += 1
    measured = FORMAT_1.keys() - {"identity", "saved_at", "about", "count"}
    assert {name: json.loads(saved.read_text())[name] for name in measured} == {
        name: FORMAT_1[name] for name in measured
    }


def test_a_report_reads_what_format_1_was_measured_on(tmp_path):
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/lane.json").write_text(json.dumps(FORMAT_1))
    [saved] = Store(tmp_path).saved()
    assert {name: getattr(saved.about, name) for name in FORMAT_1["about"]} == FORMAT_1["about"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: "[" * 100_000,
        lambda text: json.dumps(json.loads(text) | {"samples": [[0, 0, 0, 0]]}),
        lambda text: json.dumps(json.loads(text) | {"solos": [[-1, 0]]}),
    ],
    ids=["empty", "cut", "zeros", "nested", "no batch", "negative"],
)
async def test_a_damaged_file_is_a_warning_and_is_replaced(saved, restart, caplog, damage):
    saved.write_text(damage(saved.read_text()))
    async with restart() as replica:
        assert f"ignoring the profile {saved}" in caplog.text
        assert speed(replica, 1) is None
        replica.knows("a", {1: 30})
    async with restart() as replica:
        assert speed(replica, 1) == 30


async def test_a_newer_format_is_a_warning_and_is_not_destroyed(saved, restart, caplog):
    saved.write_text(newer := '{"version": 2, "samples": "in another shape"}')
    async with restart() as replica:
        assert "it has format 2" in caplog.text
        replica.knows("a", {1: 30})
    assert newer in [path.read_text() for path in saved.parent.iterdir()]


async def test_a_folder_that_cannot_be_written_is_one_warning_until_it_can(restart, tmp_path, caplog):
    (obstacle := tmp_path / "profiles").write_text("a file, which stops root too")
    async with restart() as replica:
        replica.knows("a", {1: 30})
        assert [await replica.save() for _ in range(2)] == [False, False]
        assert caplog.text.count("profiles cannot be saved") == 1
        assert await replica.ask()
        obstacle.unlink()
    async with restart() as replica:
        assert speed(replica, 1) == 30


async def test_a_write_that_fails_leaves_the_old_file_whole(saved, restart, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    async with restart() as replica:
        replica.knows("a", {1: 30})
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == {saved: before}
