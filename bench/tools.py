"""Other people's Python programs, each in an environment of its own in the cache."""

import os
import sys
import venv
from pathlib import Path

from scripts import cache

VERSIONS = {"vllm-router": "0.1.17", "litellm": "1.108.22", "aiperf": "0.13.0"}
_EXTRAS = {"litellm": "[proxy]"}


def environment(name):
    """The environment that holds one of `VERSIONS`, installed on first use."""

    def fill(directory):
        print(f"Installing {name} from PyPI into {directory}", file=sys.stderr, flush=True)
        install(directory, f"{name}{_EXTRAS.get(name, '')}=={VERSIONS[name]}")

    return cache.entry(f"tools/{name}-{VERSIONS[name]}", fill)


def install(directory, *requirements):
    """Make an environment with no pip or setuptools of its own, so that all that it holds was required."""
    venv.create(directory, symlinks=True)
    cache.build_step([sys.executable, "-m", "pip", "--python", directory / "bin/python", "install", *requirements])


def installed_bytes(directory):
    """The size of an environment's packages: with bytecode, and without."""
    [packages] = directory.glob("lib/python*/site-packages")
    files = [path for path in packages.rglob("*") if path.is_file()]
    total = sum(path.stat().st_size for path in files)
    return total, total - sum(path.stat().st_size for path in files if path.suffix == ".pyc")


def bare_variables(home: Path):
    """Variables for a tool that must see none of the user's keys, proxies or settings."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "DO_NOT_TRACK": "1"}
