"""What the tests of pausing share: a lane with one slot, low-priority work on it, and people who interrupt."""

import asyncio
from contextlib import asynccontextmanager

from gateway.simulator import Curve
from tests.harness import until

LOW, HIGH = {"x-pacelane-priority": "low"}, {"x-pacelane-priority": "high"}
DECODE, PREFILL = 20, 500  # tokens a second
WORK = "Work."  # in the prompt of the request that is to be paused
LONG = " river" * 4000  # takes 8 s to read


async def one_slot(engines, **settings):
    return await engines(**{"slots": 1, "curve": Curve({1: DECODE}, PREFILL)} | settings)


def lane_of(engine, **settings):
    return {"url": engine, "slots": engine.slots, "speed": {"decode": DECODE, "prefill": PREFILL}} | settings


def attempts(engine):
    """The engine's requests for the work, without those that only asked how a prompt would be rendered."""
    return [each for each in engine.requests if WORK in str(each.body) and "_debug_render_only" not in each.body]


async def until_written(engine, tokens, attempt=0):
    await until(lambda: len(attempts(engine)) > attempt and len(attempts(engine)[attempt].token_times) >= tokens)


async def interrupt(gateway, tokens=2):
    reply = await gateway.chat("chat", f"[[tokens={tokens}]]", headers=HIGH)
    assert reply.whole, reply


@asynccontextmanager
async def paused_work(gateway, engine, *, tokens=40, stream=True, headers=None, **fields):
    """The task of a chat request that has been paused in mid-answer, by a person who stays until the block ends."""
    prompt = f"{WORK} [[tokens={tokens}]]"
    work = asyncio.create_task(gateway.chat("chat", prompt, headers=LOW | (headers or {}), stream=stream, **fields))
    await until_written(engine, 5)
    async with gateway.running("chat", "[[tokens=5000]]", headers=HIGH | {"x-pacelane-pause": "never"}):
        assert [each.outcome for each in attempts(engine)] == ["cancelled"]
        yield work
