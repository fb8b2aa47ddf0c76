"""Measures a lane across batch sizes and context lengths. Every request goes through admission, at low priority."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Failed
from gateway.domain import Api, Demand, OwnRoute, Priority, Prompt, Purpose, Refusal, invalid
from gateway.runtime import synthetic
from gateway.runtime.bottleneck import bottleneck
from gateway.runtime.driver import Driver

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
SHORT, CONTEXTS = 128, (1024, 4096)  # prompt tokens
REPLY_TOKENS = 64
MAX_WAIT = 600  # seconds


async def calibrate(driver: Driver, lane: Lane) -> AsyncIterator[dict[str, Any]]:
    """Yields progress, and then the result."""
    if Api.CHAT in lane.limits.lacks:
        raise invalid(f"{lane.name} writes no text, so it has no speed to measure.")
    rounds = _plan(lane)
    for done, (batch, prompt) in enumerate(rounds):
        yield {"done": done, "total": len(rounds), "streams": batch, "prompt_tokens": prompt}
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(batch):
                    group.create_task(_one(driver, lane, prompt))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if not lane.loaded:
            await driver.discovery.watcher_of(lane).check()
            rounds[:] = _plan(lane)  # its context is known only now
    yield {"saved": await driver.save() and driver.store.folder is not None, "result": _result(lane)}


def _plan(lane: Lane) -> list[tuple[int, int]]:
    """(streams, prompt tokens). The first round loads the model, if need be."""
    context = lane.context or 2048
    short = min(SHORT, context // 4)
    most = min(lane.most_streams, BATCHES[-1], (lane.limits.context_pool or 10**9) // (2 * short + REPLY_TOKENS))
    batches = sorted({*(batch for batch in BATCHES if batch < most), max(most, 1)})
    longer = sorted({min(size, context // 2) for size in CONTEXTS})
    return (
        [(1, min(short, 64))]
        + [(1, short)]
        + [(batch, short) for batch in batches]
        + [(1, size) for size in longer if size > short]
    )


async def _one(driver: Driver, lane: Lane, prompt: int) -> None:
    now = time.monotonic()
    demand = Demand(
        "probe",
        OwnRoute(lane.id),
        arrived=now,
        deadline=now + MAX_WAIT,
        max_wait=MAX_WAIT,
        purpose=Purpose.CALIBRATION,
        prompt=Prompt(fixed=prompt),
        max_tokens=REPLY_TOKENS,
        priority=Priority.LOW,
    )
    async with driver.lease(demand) as held:
        await synthetic.send(held)
    if isinstance(held.outcome, Failed):
        raise Refusal(502, "lane_failed", f"{lane.name} {held.outcome.summary}.")


def _result(lane: Lane) -> dict[str, Any]:
    curve, context = lane.profile.curve, min(512, lane.profile.curve.longest)
    rows = []
    for batch in range(1, min(max(curve.batches, default=0), lane.slots) + 1):
        if step := curve.predict(batch, batch * context):
            touched = lane.limits.sparsity.touched(batch) if lane.limits.sparsity else None
            measured = curve.is_measured(batch)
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
        "limit": bottleneck(lane, 0, context)._asdict(),
        "prefill": 1024 / prefill if prefill and any(lane.profile.prefills) else None,
        "longest": {"context": round(curve.longest), "speed": 1 / far[0]} if far else None,
    }
