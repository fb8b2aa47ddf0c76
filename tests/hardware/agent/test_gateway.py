"""A real agent and a real gateway, with simulated engines and a stand-in for NVML."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

from gateway.simulator import Fault
from tests.harness import Client, until

pytest_plugins = ["tests.hardware.agent.standin"]

MOST_REQUESTS = 5000  # per client


async def test_a_gpu_fault_moves_traffic_with_no_failed_request(nvml, engines, serve):
    nvml.install(3)
    for index in range(3):
        nvml.set(index, millijoules=None)  # so that energy grows by itself, from the power
    agent = await nvml.agent("--token", "s3cret")
    servers = {name: await engines() for name in "abc"}
    gateway = await serve(
        {
            "hosts": {"localhost": {"agent": agent, "agent_token": "s3cret"}},
            "lanes": {name: {"url": servers[name], "gpus": [i], "slots": 1} for i, name in enumerate(servers)},
            "routes": {"m": {"lanes": list(servers)}},
        }
    )
    replies, stop = [], asyncio.Event()

    async def client(stream):
        for _ in range(MOST_REQUESTS):
            if not stop.is_set():
                replies.append(await gateway.chat("m", max_tokens=40, stream=stream))

    async def lanes_used(count):
        """The lanes of this many more replies, leaving out those that may have started already."""
        start = len(replies) + len(clients)
        await until(lambda: len(replies) >= start + count)
        return {reply.lane for reply in replies[start:]}

    async def all_serve_at_once():
        """Short replies need not spread: a lane that has had a hiccup is passed over until it has been probed."""
        async with AsyncExitStack() as stack:
            held = [await stack.enter_async_context(gateway.running("m", "[[tokens=5000]]")) for _ in servers]
        return {reply.lane for reply in held} == set(servers)

    clients = [asyncio.create_task(client(stream)) for stream in (True, False, True)]
    try:
        await gateway.until_status(lambda now: all(lane["joules_per_token"] for lane in now["lanes"]))
        await until(all_serve_at_once)

        nvml.xid(0, 79)
        nvml.set(1, error="!15")
        nvml.xid(2, 13)
        nvml.set(2, clocks=0x40, memory=f"{32 * 2**30} {32 * 2**30 - 1}")
        await gateway.until_status(lambda now: now["hosts"][0]["gpus"][2]["low_memory"])
        for name in "ab":
            await gateway.until_state(name, "down")
        await gateway.until_status(lambda now: not any(lane["streams"] for lane in now["lanes"][:2]))
        assert await lanes_used(6) == {"c"}
        lanes, (host,) = await gateway.lanes(), (await gateway.status())["hosts"]
        assert "GPU 0 raised Xid 79" in lanes["a"]["detail"] and lanes["b"]["detail"] == "GPU 1 is lost"
        assert (host["gpus"][2]["throttled"], host["gpus"][2]["fault"]) == (["heat"], None)

        await nvml.stop_agent()
        await gateway.until_status(lambda now: now["hosts"][0]["agent"]["state"] == "silent")
        await until(all_serve_at_once)
    finally:
        stop.set()
        await asyncio.gather(*clients)

    assert [reply for reply in replies if not reply.whole] == []
    assert "s3cret" not in gateway.log


def two_lanes(agent, first, second):
    return {
        "hosts": {"localhost": {"agent": agent}},
        "lanes": {"a": {"url": first, "gpus": [0]}, "b": {"url": second, "gpus": [1]}},
        "routes": {"m": {"lanes": ["a"], "fallback": ["b"]}},
    }


async def test_after_a_recoverable_xid_a_lane_is_back_once_it_passes_a_trial(nvml, engines, serve):
    nvml.install(2)
    hit = await engines()
    gateway = await serve(two_lanes(await nvml.agent(), hit, await engines()))

    hit.fault = Fault("status", status=500, message="CUDA error")
    nvml.xid(0, 94)
    await until(lambda: "a rests for 2 s: it is on GPU 0, which raised Xid 94" in gateway.log)
    await gateway.until_state("a", "up")
    failed_trial = await gateway.chat("m")
    assert (failed_trial.whole, failed_trial.lane) == (True, "b")
    await until(lambda: "a rests for 4 s" in gateway.log)

    hit.fault = None
    await gateway.until_state("a", "up")
    assert (await gateway.chat("m")).lane == "a"
    async with gateway.running("m", "[[tokens=5000]]") as one, gateway.running("m", "[[tokens=5000]]") as two:
        assert (one.lane, two.lane) == ("a", "a")
    assert "b rests" not in gateway.log


async def test_another_program_on_a_lanes_gpu_is_named_without_its_arguments(nvml, engines, serve):
    # Not a child of this process, in which the engines listen, or it would be taken for their worker.
    shell = await asyncio.create_subprocess_shell("sleep 98.765 >/dev/null & echo $!", stdout=asyncio.subprocess.PIPE)
    other, own, gib = int((await shell.communicate())[0]), os.getpid(), 2**30
    try:
        nvml.install(2)
        nvml.set(0, processes=f"{own} {gib}", graphics=f"{other} {2 * gib}", shares=f"{own} 30 {other} 50 {other} 70")
        nvml.set(1, processes=f"{own} {gib}", graphics=f"{other} {2**22}", shares="!6")
        servers = await engines(), await engines()
        agent = await nvml.agent()
        gateway = await serve(two_lanes(agent, *servers))
        async with Client(agent) as client:
            report = await client.get("/gpus")
    finally:
        os.kill(other, signal.SIGKILL)
    [finding] = [each for each in (await gateway.status())["findings"] if each["code"] == "other_program"]
    assert (finding["lane"], finding["warning"]) == ("a", True)
    assert "GPU 0 is also used by sleep (2.0 GiB, 60% of its time)" in finding["message"]
    assert [each["utilization"] for each in report.json["gpus"][1]["programs"]] == [0, 0]
    assert b"98.765" not in report.body
