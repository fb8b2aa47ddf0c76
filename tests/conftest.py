"""Fixtures for black-box tests.

A gateway takes about a second to start. Tests that leave its lanes healthy can share one: build it in a module-scoped
fixture on `module_rig`, and mark the module `pytest.mark.asyncio(loop_scope="module")`, since the engines answer only
while their event loop runs.
"""

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

from tests.harness import Rig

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
