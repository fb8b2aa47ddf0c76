"""pacelane calibrate"""

import asyncio
import re

import pytest

from gateway.runtime.profiles import Store
from gateway.simulator import Curve, Fault
from tests.cli.running import dead_url, pacelane, routes_file
from tests.harness import until
from tests.harness.dns import NAME

EXPERTS = {"total": 8, "active": 2}


@pytest.fixture
def directly(tmp_path):
    """Calibrates these lanes with no gateway running."""

    async def run(lanes, *arguments, state_dir=tmp_path):
        with dead_url() as url:
            flags = "--url", url, "--config", routes_file(tmp_path, lanes=lanes), "--state-dir", state_dir
            return await pacelane("calibrate", *flags, *arguments)

    return run


def table(output):
    """Streams -> (tok/s each, tok/s in all, experts touched)."""
    rows = re.findall(r"^ *(\d+) +([\d.]+) +([\d.]+) +(\S+) *$", output, re.MULTILINE)
    return {int(streams): (float(each), float(total), touched) for streams, each, total, touched in rows}


async def test_with_no_gateway_it_says_so_measures_within_the_admins_cap_and_saves(engines, directly, tmp_path):
    engine = await engines(curve=Curve({1: 250, 2: 50}), context=1024)
    result = await directly({"a": {"url": engine, "experts": EXPERTS | {"max_touched": 0.5}}}, "--floor", 80)
    assert result.exit_code == 0, result.output
    assert "must be idle" in " ".join(result.stdout.split())
    one, two = table(result.stdout).values()
    assert (one[2], two[2], engine.peak) == ("25%", "44%", 2)
    assert (one[0], two[0]) == pytest.approx((250, 50), rel=0.4)
    assert two[1] == pytest.approx(2 * two[0], abs=0.2)
    assert "Streams that fit a floor of 80 tok/s: 1." in result.stdout
    assert "a is limited to 2 streams by its `max_touched` of 0.5" in result.stdout
    [saved] = Store(tmp_path).saved()
    assert saved.profile().curve.batches == [1, 2]


async def test_a_running_gateway_makes_it_wait_its_turn_and_keeps_the_profile(engines, front):
    engine = await engines(slots=1, context=1024, curve=Curve({1: 400}), fault=Fault("hang", after=1, times=1))
    gateway = await front(engine, floor=10, keys={"ops": {"key": "ops-key", "admin": True}})
    refused = await pacelane("calibrate", "--url", gateway.url)
    assert (refused.exit_code, "--key" in refused.stderr) == (1, True)

    async with gateway.running("chat@0"):
        calibration = asyncio.create_task(pacelane("calibrate", "a", "--url", gateway.url, PACELANE_API_KEY="ops-key"))
        await gateway.until_queued(1)
        assert len(engine.requests) == 1
    result = await calibration
    assert "must be idle" not in result.stdout
    assert "Streams that fit a floor of 10 tok/s: 1.\nThe profile is saved." in result.stdout, result.output
    assert (await gateway.lanes())["a"]["speed"]["source"] == "measured"
    assert engine.peak == 1


async def test_a_client_that_hangs_up_ends_the_calibration(engines, front):
    gateway = await front(engine := await engines(fault=Fault("hang", after=1)))
    async with gateway.open("POST", "/admin/lanes/a/calibrate"):
        await until(lambda: engine.active)
    await until(lambda: not engine.active)
    assert [request.outcome for request in engine.requests] == ["cancelled"]


async def test_a_model_is_loaded_only_if_its_lane_is_named(engines, directly, tmp_path):
    engine = await engines(dialect="ollama", preloaded=False, context=1024)
    result = await directly({"a": {"url": engine}})
    assert (result.exit_code, engine.loads) == (1, [])
    assert "Name a lane" in result.stderr

    (unwritable := tmp_path / "a-file").touch()
    result = await directly({"a": {"url": engine}}, "a", state_dir=unwritable)
    assert (list(table(result.stdout)), engine.loads) == ([1], ["m:latest"])
    assert "could not be saved" in result.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [("drafts", "`draft`"), ("broken", "broken"), ("draft", "down")],
    ids=["unknown", "fails", "down"],
)
async def test_a_lane_that_cannot_be_measured_is_a_plain_error(engines, directly, name, words):
    with dead_url() as dead:
        result = await directly({"draft": {"url": dead}, "broken": {"url": await engines(fault=Fault("status"))}}, name)
    assert result.exit_code == 1
    assert words in result.stderr.splitlines()[-1]
    assert result.stderr.replace("\n", "").isprintable()


async def test_a_lane_with_pods_is_calibrated_by_its_name_in_the_file(engines, dns, directly):
    engine = await engines(slots=1, context=1024)
    dns.point(engine.address)
    result = await directly({"v": {"url": f"http://{NAME}:{engine.port}", "discover": "dns"}}, "v")
    assert (result.exit_code, f"v@{engine.address}, with" in result.output) == (0, True), result.output


async def test_it_measures_past_the_prior_and_then_check_says_where_batching_stops_paying(engines, directly, tmp_path):
    engine = await engines(curve=Curve({1: 400, 2: 100, 3: 60}), slots=3, context=256)
    lanes = {"a": {"url": engine, "experts": EXPERTS}}
    check = "check", routes_file(tmp_path, lanes=lanes), "--state-dir", tmp_path
    assert "a is limited to 2 streams by a prior, since 3 streams would touch 58%" in (await pacelane(*check)).stdout

    result = await directly(lanes)

    assert list(table(result.stdout)) == [1, 2, 3]
    for output in (result.stdout, (await pacelane(*check)).stdout):
        assert "a is limited to 1 stream by measurement" in output
