"""Two gateway processes on one Redis."""

import asyncio
import json
import time

from gateway.simulator import Fault
from tests.harness import chat_config, until

MARKER = "zebra-marmalade"


async def test_gateways_share_records_and_slots_and_a_killed_ones_lease_is_free_within_8_s(engines, serve, redis):
    engine = await engines(slots=1, answer=f"{MARKER} " * 40, fault=Fault("hang", after=1, marker="[[hang]]"))
    config = chat_config(engine)
    doomed = await serve(config, "--redis", redis.url)
    survivor = await serve(config, env={"PACELANE_REDIS": redis.url})

    served = await doomed.chat("chat", f"{MARKER} " * 200, prompt_cache_key=MARKER)
    assert (await survivor.record(served))["lane"] == "a"
    engine.fault, hang = Fault("status", status=400, message=f"cannot parse {MARKER}"), engine.fault
    assert (await survivor.record(await doomed.chat("chat", MARKER)))["status"] == 400

    engine.fault = hang
    async with doomed.running("chat", f"{MARKER} [[hang]]"):
        await survivor.until_status(lambda now: now["lanes"][0]["streams"])
        waiting = asyncio.create_task(survivor.chat("chat"))
        await survivor.until_queued(1)
        assert MARKER not in json.dumps(await redis.contents())
        doomed.process.kill()
        killed_at = time.monotonic()
        await until(lambda: engine.requests[-1].at > killed_at)
    assert 3 < engine.requests[-1].at - killed_at < 8
    assert (await waiting).whole
    assert engine.peak == 1
