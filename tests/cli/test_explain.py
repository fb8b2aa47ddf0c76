import asyncio
import json
import re

import pytest
import pytest_asyncio
from click.testing import CliRunner

from gateway.cli import main

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(module_rig, shared):
    lanes = {
        "quick": {"url": await module_rig.engine(context=4096), "gpus": [0], "speed": {"decode": 90}},
        "[/slow]": {"url": await module_rig.engine(context=65536), "gpus": [1], "speed": {"decode": 20}},
    }
    routes = {
        "chat": {"lanes": list(lanes)},
        "check": {"lanes": ["[/slow]"]},
        "checked": {"steps": [{"name": "draft", "route": "chat"}, {"route": "check", "prompt": "{draft}"}]},
    }
    async with shared.lend({"lanes": lanes, "routes": routes}, up=False) as gateway:
        await gateway.until_status(lambda now: [lane["state"] for lane in now["lanes"]] == ["up", "up"])
        yield gateway


async def explain(gateway, *arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, ["explain", "--url", gateway.url, *arguments])


async def test_each_lane_gets_a_verdict_and_none_gets_a_request(gateway, module_rig):
    result = await explain(gateway, "chat", "--floor", "40")
    assert result.exit_code == 0
    assert "chat (floor 40 tok/s" in result.output
    assert "would start now on quick" in result.output
    (slow,) = [line for line in result.output.splitlines() if line.startswith("[/slow]")]
    assert "too_slow" in slow
    assert "20.0 tok/s alone" in slow
    assert not any(engine.requests for engine in module_rig.engines)


async def test_a_floor_that_no_lane_reaches_is_explained(gateway):
    result = await explain(gateway, "chat", "--floor", "500")
    assert result.exit_code == 0
    assert "would be refused" in result.output
    assert "No lane can reach 500 tok/s" in result.output


async def test_a_long_prompt_goes_to_the_lane_that_holds_it(gateway):
    answer = json.loads((await explain(gateway, "chat", "--prompt-tokens", "20000", "--json")).output)
    assert answer["prompt_tokens"] == 20000
    assert {each["lane"]: each["code"] for each in answer["lanes"]} == {"quick": "context", "[/slow]": "chosen"}


async def test_each_step_of_a_route_is_explained(gateway):
    output = (await explain(gateway, "checked")).output
    assert re.findall(r"(\w+) \(no floor", output) == ["checked", "chat", "check"]
    assert re.findall(r"would start now on (\S+)\.", output) == ["quick", "[/slow]"]


async def test_an_unknown_model_names_the_nearest(gateway):
    result = await explain(gateway, "chatt")
    assert result.exit_code == 1
    assert "nearest routes are: chat" in result.output


@pytest.mark.parametrize(
    "flag", ["--floor=nan", "--floor=inf", "--floor=-1", "--prompt-tokens=0", "--start-within=0", "--start-within=inf"]
)
async def test_a_bad_number_names_its_flag(gateway, flag):
    result = await explain(gateway, "chat", flag)
    assert result.exit_code == 2
    assert flag.split("=")[0] in result.output
