"""What a test does when something it needs cannot be had: skip with the reason, or fail under CI=true."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from scripts import programs
from scripts.cache import Unavailable


@contextmanager
def required() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        # A skip in CI would let a whole group of tests stop running unnoticed.
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI=true allows no skipping: {error}", pytrace=False)
        pytest.skip(str(error))


def require(name: str) -> Path:
    """Return the path of a program in `programs.PROGRAMS`."""
    with required():
        return programs.find(name)
