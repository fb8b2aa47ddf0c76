"""A client is treated alike by whichever replica it reaches."""

import asyncio

from gateway.domain import Code
from tests.harness import chat_config, until
from tests.runtime.replica import config_of


async def test_a_keys_next_stream_goes_to_its_earliest_waiter_on_any_replica(engines, redis, join, patient):
    config, limited = config_of(a={"url": await engines()}), {"key": "k", "max_streams": 1}
    busy, quiet = await join(config), await join(config)
    running = await busy.ask(**limited)
    await until(quiet.leases, every=0.005)
    earlier = await quiet.waits(Code.KEY_LIMIT, **limited)
    await until(lambda: busy.scheduler.book.key_reservations.get("k"), every=0.005)
    later = await busy.waits(Code.KEY_LIMIT, **limited)
    busy.release(running)
    done, _ = await asyncio.wait([earlier, later], timeout=30, return_when=asyncio.FIRST_COMPLETED)
    assert done == {earlier}
    quiet.release(await earlier)
    await asyncio.wait_for(later, 30)


async def test_a_record_is_found_at_once_on_another_replica(engines, serve, redis):
    config = chat_config(await engines())
    one, other = await asyncio.gather(*(serve(config, "--redis", redis.url) for _ in range(2)))
    for gateway in (one, other):
        await gateway.until_status(lambda now: now["ledger"]["connected"])
    reply = await one.chat("chat")
    found = await other.get(f"/admin/requests/{reply.headers['x-request-id']}")
    assert (found.status, found.json.get("lane")) == (200, "a"), found
