"""Fixtures for black-box tests.

A gateway takes over a second to start, so most tests borrow one: `configure` and `front` reload a running gateway with
the test's own engines. `serve` starts a process for a test that needs its own flags, variables, signals or counters.

To share engines too, build them in a module-scoped fixture on `module_rig`, and mark the module
`pytest.mark.asyncio(loop_scope="module")`, since they answer only while their event loop runs.
"""

from contextlib import AsyncExitStack, closing

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

from tests.harness import Rig, Shared, chat_config

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


@pytest.fixture
async def rig(tmp_path):
    async with Rig.open(tmp_path) as rig:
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
async def configure(rig, shared):
    """`await configure(config)` gives the shared gateway with its lanes up. It must be idle when the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda config, **options: stack.enter_async_context(shared.lend(config, **options))


@pytest.fixture
def front(configure):
    """`await front(*lanes, **settings)` is `configure` with a `chat_config`."""
    return lambda *lanes, **settings: configure(chat_config(*lanes, **settings))
