"""A waiter on one gateway pauses work on another, through a real Redis."""

import asyncio

from gateway.simulator import Curve, words
from tests.harness import chat_config
from tests.relay.pausing import HIGH, LOW, WORK, attempts


async def test_a_waiter_pauses_another_replicas_answer_which_a_drain_then_waits_for(engines, serve, redis):
    engine = await engines(slots=1, curve=Curve({1: 50}))
    config = chat_config({"url": engine, "speed": {"decode": 50, "prefill": 10000}})
    batch, people = await asyncio.gather(*(serve(config, "--redis", redis.url) for _ in range(2)))

    async with batch.running("chat", f"{WORK} [[tokens=200]]", headers=LOW) as work:
        await people.until_status(lambda now: now["lanes"][0]["streams"])
        async with people.running("chat", "[[tokens=5000]]", headers=HIGH | {"x-pacelane-pause": "never"}):
            assert [each.outcome for each in attempts(engine)] == ["cancelled"]
            await people.post("/admin/lanes/a/drain")
            await people.until_status(lambda now: now["lanes"][0]["paused"] == 1)
            engine.slowdown = 0.01
        await work.read()

    assert (work.whole, work.text, len(attempts(engine))) == (True, words(200), 2)
