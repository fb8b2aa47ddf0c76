"""Measures a lane across batch sizes and context lengths. Every request goes through admission, at low priority."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from gateway.core.queue import Waiter
from gateway.core.speed.curve import KNOWN
from gateway.domain import Api, Priority, Refusal, invalid
from gateway.engines.faults import Fault
from gateway.runtime.driver import Driver
from gateway.runtime.lane import LiveLane
from gateway.runtime.synthetic import Synthetic

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
SHORT, CONTEXTS = 128, (1024, 4096)  # prompt tokens
REPLY_TOKENS = 64
MAX_WAIT = 600  # seconds


async def calibrate(driver: Driver, lane: LiveLane) -> AsyncIterator[dict[str, Any]]:
    """Yields progress, and then the result."""
    if Api.CHAT in lane.lacks:
        raise invalid(f"{lane.name} writes no text, so it has no speed to measure.")
    rounds = _plan(lane)
    for done, (batch, prompt) in enumerate(rounds):
        yield {"done": done, "total": len(rounds), "streams": batch, "prompt_tokens": prompt}
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(batch):
                    group.create_task(_one(driver, lane, prompt))
        except ExceptionGroup as errors:
            if isinstance(error := errors.exceptions[0], Fault):
                raise Refusal(502, "lane_failed", f"{lane.name} {error.summary}.") from None
            raise error from None
        if not lane.loaded:
            await lane.server.probe()
            rounds[:] = _plan(lane)  # its context is known only now
    yield {"saved": await driver.save() and driver.store.folder is not None, "result": _result(lane)}


def _plan(lane: LiveLane) -> list[tuple[int, int]]:
    """(streams, prompt tokens). The first round loads the model, if need be."""
    context = lane.context or 2048
    short = min(SHORT, context // 4)
    most = min(lane.most_streams, BATCHES[-1], (lane.context_pool or 10**9) // (2 * short + REPLY_TOKENS))
    batches = sorted({*(batch for batch in BATCHES if batch < most), max(most, 1)})
    longer = sorted({min(size, context // 2) for size in CONTEXTS})
    return (
        [(1, min(short, 64))]
        + [(1, short)]
        + [(batch, short) for batch in batches]
        + [(1, size) for size in longer if size > short]
    )


async def _one(driver: Driver, lane: LiveLane, prompt: int) -> None:
    request = Synthetic(lane, prompt, REPLY_TOKENS, Priority.LOW)
    admission = await driver.desk.admit(Waiter(request.demand, time.monotonic()), MAX_WAIT)
    await request.run(driver.desk, admission, lane.timeouts.first_token)


def _result(lane: LiveLane) -> dict[str, Any]:
    curve, context = lane.profile.curve, min(512, lane.profile.curve.longest)
    rows = []
    for batch in range(1, min(max(curve.batches, default=0), lane.slots) + 1):
        if step := curve.predict(batch, batch * context):
            touched = lane.sparsity.touched(batch) if lane.sparsity else None
            measured = curve.evidence(batch) >= KNOWN
            rows.append(
                {
                    "streams": batch,
                    "speed": 1 / step[0],
                    "planned": 1 / step[1],
                    "touched": touched,
                    "measured": measured,
                }
            )
    prefill = lane.profile.prefill_seconds(1024)
    far = curve.predict(1, curve.longest)
    return {
        "lane": lane.name,
        "context": round(context),
        "rows": rows,
        "prefill": 1024 / prefill if prefill and any(lane.profile.prefills) else None,
        "longest": {"context": round(curve.longest), "speed": 1 / far[0]} if far else None,
    }
