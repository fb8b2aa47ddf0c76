"""The demo's job, against a real gateway and a fast engine."""

import asyncio

from openai import AsyncOpenAI

from gateway.simulator import review
from tests.harness import until


async def test_a_job_that_is_cancelled_or_ends_is_followed_by_another_and_leaves_no_file(rig):
    config = {"lanes": {"only": {"url": await rig.engine()}}, "routes": {review.ROUTE: {"lanes": ["only"]}}}
    gateway = await rig.serve(config)
    await gateway.post("/admin/lanes/only/drain")

    async with AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:

        async def jobs(least):
            async def found():
                oldest_first = (await gateway.get("/v1/batches?limit=100")).json["data"][::-1]
                return len(oldest_first) >= least and oldest_first

            return await until(found, timeout=60)

        visitors = await client.files.create(file=("mine.jsonl", b"{}\n"), purpose="batch")
        running = asyncio.create_task(review.run(gateway.url, documents=2, pause=0.4))
        try:
            await client.batches.cancel((await jobs(1))[0]["id"])
            await gateway.post("/admin/lanes/only/resume")
            cancelled, completed, *_ = await jobs(3)
        finally:
            running.cancel()
            await asyncio.wait([running])
        kept = {file.id async for file in client.files.list()}

    assert (cancelled["status"], completed["status"]) == ("cancelled", "completed")
    assert completed["request_counts"] == {"total": 16, "completed": 16, "failed": 0}
    assert visitors.id in kept
    assert not kept & {job[name] for job in (cancelled, completed) for name in ("input_file_id", "output_file_id")}
