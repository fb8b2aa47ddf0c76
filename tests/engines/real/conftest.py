"""Real engines behind a real gateway.

The model writes about 15 tokens a second on one core, so answers here are short and engines are shared by a module.
"""

from contextlib import ExitStack

import pytest
import pytest_asyncio

from scripts import models
from scripts.testing import require, required


@pytest.fixture(scope="session")
def model():
    require("llama-server")
    require("ollama")
    with required():
        return models.smollm2()


@pytest.fixture
def own():
    """`own(engine)` stops an engine when the test ends, for tests that kill one or need it fresh."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="module")
def llama_cpp(model):
    with model.on_llama_cpp() as engine:
        yield engine


@pytest.fixture(scope="module")
def ollama(model):
    with model.on_ollama() as engine:
        yield engine


@pytest.fixture(params=["llama-cpp", "ollama"])
def route(request):
    """The name of a route of `gateway`, and of its only lane."""
    return request.param


@pytest.fixture
def engine(route, llama_cpp, ollama):
    """The engine behind `route`."""
    return {"llama-cpp": llama_cpp, "ollama": ollama}[route]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(module_rig, llama_cpp, ollama):
    lanes = {"llama-cpp": {"url": llama_cpp.url}, "ollama": {"url": ollama.url, "model": models.NAME}}
    return await module_rig.serve({"lanes": lanes, "routes": {name: {"lanes": [name]} for name in lanes}})
