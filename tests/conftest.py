"""Fixtures for black-box tests.

A gateway takes over a second to start, so most tests borrow one: `configure` and `front` reload a running gateway with
the test's own engines. `serve` starts a process for a test that needs its own flags, variables, signals or counters.

To share engines too, build them in a module-scoped fixture on `module_rig`, and mark the module
`pytest.mark.asyncio(loop_scope="module")`, since they answer only while their event loop runs.

A test marked `virtual_clock` waits for nothing: time jumps to the next timer. Its gateway runs on the test's loop.
"""

import asyncio
from contextlib import AsyncExitStack, closing

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

from gateway.simulator.clock import VirtualLoop
from tests.cluster.servers import RedisServer
from tests.harness import Rig, Shared, chat_config
from tests.harness.dns import Dns
from tests.harness.inprocess import InProcessRig
from tests.harness.postgres import Postgres

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


def on_virtual_clock(test):
    return test.get_closest_marker("virtual_clock") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, so one worker runs them all. Real engines would starve each other of CPU."""
    for item in items:
        has_real_engines = item.path.parent.name in ("real", "scripts")
        item.add_marker(pytest.mark.xdist_group("real" if has_real_engines else item.nodeid.partition("::")[0]))


def pytest_asyncio_loop_factories(config, item):
    return {"virtual": VirtualLoop} if on_virtual_clock(item) else {"real": asyncio.new_event_loop}


@pytest.fixture
async def rig(request, tmp_path):
    async with (InProcessRig if on_virtual_clock(request.node) else Rig).open(tmp_path) as rig:
        yield rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def module_rig(tmp_path_factory):
    async with Rig.open(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.fixture
def engines(rig):
    """`await engines(**settings)` gives a running simulated engine."""
    return rig.engine


@pytest.fixture
def serve(rig):
    """`await serve(config, *flags)` gives a ready gateway."""
    return rig.serve


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    with closing(Shared(tmp_path_factory.mktemp("shared"))) as shared:
        yield shared


@pytest.fixture
async def configure(request, rig, shared):
    """`await configure(config)` gives the shared gateway with its lanes up. It must be idle when the test ends."""
    lender = rig if on_virtual_clock(request.node) else shared
    async with AsyncExitStack() as stack:
        yield lambda config, **options: stack.enter_async_context(lender.lend(config, **options))


@pytest.fixture
def front(configure):
    """`await front(*lanes, **settings)` is `configure` with a `chat_config`."""
    return lambda *lanes, **settings: configure(chat_config(*lanes, **settings))


@pytest.fixture
def stopped_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def redis(stopped_redis):
    return await stopped_redis.up()


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres.open() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A running PostgreSQL, with an empty database at `postgres.url`. A test may `stop()` and `start()` it."""
    with postgres_server.fresh_database() as server:
        yield server


@pytest.fixture
def dns(monkeypatch):
    """`dns.point(*addresses)` sets what `tests.harness.dns.NAME` resolves to."""
    monkeypatch.setattr("socket.getaddrinfo", (dns := Dns()).getaddrinfo)
    return dns
