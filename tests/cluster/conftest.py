from contextlib import AsyncExitStack

import pytest

from gateway.cluster.redis import RedisLedger, connect
from tests.cluster.servers import Path
from tests.harness import until
from tests.runtime.replica import Replica


@pytest.fixture
async def path(redis):
    async with Path(redis.port) as path:
        yield path


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine a healthy Redis can be late, and replicas would rightly stop agreeing.

    Waiters get no second look either, so that only a message from another replica can wake them.
    """
    monkeypatch.setattr("gateway.core.scheduler.LOOK_AGAIN", 600)
    monkeypatch.setattr("gateway.cluster.link.PATIENCE", 20)
    monkeypatch.setattr("gateway.cluster.link.CONNECTING", 20)


@pytest.fixture
async def join(rig, stopped_redis, caplog):
    """`await join(config)` gives a replica that has found the others."""
    async with AsyncExitStack() as stack:

        async def join(config, url=None, *, password=None, expected=None, refuse=False, wait=True):
            ledger = RedisLedger(connect(url or stopped_redis.url, password), expected, refuse)
            replica = await stack.enter_async_context(Replica.open(config, ledger))
            if wait:
                await until(lambda: ledger.connected and ledger.sharers is None, every=0.005)
            return replica

        yield join
    assert not [record for record in caplog.get_records("call") if record.exc_info]
