"""Other people's clients, through the gateway to real llama.cpp.

They are large downloads, so these files are named check_*.py, which only `make test-clients` collects.
"""

from contextlib import ExitStack

import pytest

from scripts import models
from scripts.testing import required


@pytest.fixture
def llama_cpp():
    """`llama_cpp(*arguments)` starts a server, which lasts until the test ends."""
    with ExitStack() as stack:

        def start(*arguments):
            with required():
                return stack.enter_context(models.smollm2().on_llama_cpp(*arguments))

        yield start
