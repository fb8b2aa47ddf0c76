import asyncio
import json
import os
import pty
import re
import signal
import sys

import pytest
import pytest_asyncio
from click.testing import CliRunner
from rich.console import Console

from gateway.cli import main
from gateway.cli.status import view
from gateway.simulator import Curve
from tests.harness import free_port, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "admin-secret"
MODEL = "[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(module_rig, shared):
    lanes = {
        "[/narrow]": {"url": await module_rig.engine(model=MODEL, slots=1, curve=Curve({1: 100})), "gpus": [0, 1]},
        "gone": {"url": f"http://127.0.0.1:{free_port()}", "model": "m", "gpus": []},
        "crawling": {"url": await module_rig.engine(), "gpus": [2], "speed": {"decode": 9}},
    }
    routes = {"chat": {"lanes": ["[/narrow]", "gone"]}, "fast": {"lanes": ["crawling"], "floor": 40}}
    config = {"lanes": lanes, "routes": routes, "keys": {"ops": {"key": KEY, "admin": True}}}
    async with shared.lend(config, up=False) as gateway:
        await gateway.until_status(lambda now: [lane["state"] for lane in now["lanes"]] == ["up", "down", "up"])
        yield gateway


async def status(gateway, *flags, key=KEY):
    return await asyncio.to_thread(CliRunner().invoke, main, ["status", "--url", gateway.url, "--key", key, *flags])


async def watch(gateway, *flags, **streams):
    command = [sys.executable, "-m", "gateway", "status", "--watch", "--url", gateway.url, "--key", KEY, *flags]
    return await asyncio.create_subprocess_exec(*command, env=os.environ | {"TERM": "xterm"}, **streams)


async def test_it_says_what_is_down_or_slow_and_why_a_request_waits(gateway):
    async with gateway.running("chat", max_tokens=30_000):
        waiter = asyncio.create_task(gateway.chat("chat", max_tokens=1))
        await gateway.until_queued(1)
        result = await status(gateway)
    await waiter
    assert result.exit_code == 0
    assert "2 of 3 lanes up, 1 running, 1 waiting" in result.output
    assert "gone is down since" in result.output
    assert "9.0 tok/s alone, under a floor of 40" in result.output
    assert "[/narrow]: 1 of 1 slots are taken" in result.output


async def test_names_are_neither_markup_nor_escapes(gateway):
    output = (await status(gateway)).output
    assert r"[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J" in output
    assert output.replace("\n", "").isprintable()


async def test_json_is_the_admin_status(gateway):
    lanes = json.loads((await status(gateway, "--json")).output)["lanes"]
    assert {lane["name"]: lane["state"] for lane in lanes} == {"[/narrow]": "up", "gone": "down", "crawling": "up"}


@pytest.mark.parametrize("flags", [[], ["--watch"], ["--watch", "--json"]])
async def test_a_wrong_key_is_an_error_that_names_the_flag(gateway, flags):
    result = await status(gateway, *flags, key="wrong")
    assert result.exit_code == 1
    assert "--key" in result.output


async def test_watching_json_gives_a_line_each_time(gateway):
    process = await watch(gateway, "--json", stdout=asyncio.subprocess.PIPE, limit=2**20)  # a line has 50 records
    try:
        first, second = [json.loads(await process.stdout.readline()) for _ in range(2)]
    finally:
        process.send_signal(signal.SIGINT)
    assert second["time"] > first["time"]
    assert await process.wait() == 0


async def test_watching_a_terminal_outlasts_the_gateway_and_restores_the_screen(module_rig):
    gateway = await module_rig.serve({"lanes": {"only": await module_rig.engine()}})
    screen, terminal = pty.openpty()
    drawn, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(screen, lambda: drawn.extend(os.read(screen, 65536)))
    process = await watch(gateway, stdout=terminal, stderr=terminal)
    try:
        await until(lambda: b"1 of 1 lanes up" in drawn)
        await gateway.stop()
        await until(lambda: b"No answer from" in drawn)
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0
        await until(lambda: b"\x1b[?1049l" in drawn)
    finally:
        if process.returncode is None:
            process.kill()
        loop.remove_reader(screen)
        os.close(screen)
        os.close(terminal)


async def test_a_key_is_trimmed_and_one_that_no_header_can_carry_is_a_usage_error(gateway):
    assert (await status(gateway, key=f"{KEY}\n")).exit_code == 0
    result = await status(gateway, key="schlüssel")
    assert (result.exit_code, "--key" in result.output, "schlüssel" in result.output) == (2, True, False)


def shown(status, in_full=False):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*view(status, in_full))
    return capture.get()


async def test_a_drained_lane_is_still_said_to_be_down(gateway):
    await gateway.post("/admin/lanes/gone/drain")
    output = (await status(gateway)).output
    await gateway.post("/admin/lanes/gone/resume")
    assert re.search(r"gone is down since .*: connection refused\ngone is drained since", output)
    assert re.search(r"gone +down, drained", output)


async def test_a_silent_lane_is_trouble(gateway):
    now = await gateway.status()
    now["lanes"][0]["silent_since"] = now["time"] - 70
    assert re.search(r"\[/narrow] is silent since .* \(70 s\)", shown(now))
    assert re.search(r"\[/narrow] +silent", shown(now))


async def test_all_lists_every_reason(gateway):
    reasons = [{"lane": f"lane-{number}", "message": "1 of 1 slots are taken"} for number in range(6)]
    waiter = {"route": "chat", "key": None, "floor": 0, "waited": 1, "paused": None}
    waiter |= {"reasons": reasons, "unlisted_reasons": 0}
    now = await gateway.status() | {"queued": 1, "queue": [waiter]}
    assert "and 2 more lanes (--all shows them)" in shown(now)
    assert "lane-5: 1 of 1" in shown(now, in_full=True)
    assert (await status(gateway, "--all")).exit_code == 0


async def test_it_says_what_limits_a_lane_if_that_is_not_its_slots(gateway):
    assert "is limited to" not in (await status(gateway)).output
    now = await gateway.status()
    assert now["lanes"][0]["limit"] == {"streams": 1, "by": "slots", "message": "its 1 slot"}
    now["lanes"][0]["limit"] = {"streams": 2, "by": "cap", "message": "a cap"}
    assert "[/narrow] is limited to 2 streams by a cap." in map(str, view(now))
