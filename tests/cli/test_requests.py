"""What `pacelane requests ID` says of pauses."""

import asyncio
import re

from tests.cli.running import pacelane
from tests.relay.pausing import HIGH, LOW, WORK, lane_of, one_slot, until_written


async def test_it_says_for_whom_a_request_restarted_and_why_it_did_not_resume(engines, front):
    engine = await one_slot(engines)
    gateway = await front(lane_of(engine))
    work = asyncio.create_task(gateway.chat("chat", f"{WORK} [[tokens=5000]]", headers=LOW, seed=1, max_tokens=30))
    await until_written(engine, 2)
    person = await gateway.chat("chat", headers=HIGH, max_tokens=1)
    record = await gateway.record(await work)

    shown = (await pacelane("requests", record["id"], "--url", gateway.url)).stdout
    assert re.search(rf"Paused for +{person.headers['x-request-id']}\n", shown)
    assert re.search(r"Restarted +1x\n", shown) and "2 (restarts)" in shown
    assert re.search(r"Not resumable +`seed` would not survive a resume\n", shown)
