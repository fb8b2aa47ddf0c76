"""Where downloaded programs and models are kept, and how one process at a time fills an entry."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


class Unavailable(Exception):
    """A program, model or engine cannot be had on this machine. The message says why."""


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "pacelane"


def entry(name: str, fill: Callable[[Path], None]) -> Path:
    """Return the directory `name` in the cache, calling `fill` to create it if it is not there yet.

    A conda environment cannot be moved, so entries are built in place and not renamed into it. The marker file
    tells a finished entry from one whose builder was killed.
    """
    directory = root() / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    unfinished = directory.with_name(f"{directory.name}.unfinished")
    with directory.with_name(f"{directory.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if unfinished.exists() or not directory.exists():
            unfinished.touch()
            shutil.rmtree(directory, ignore_errors=True)
            fill(directory)
            unfinished.unlink()
    return directory


def build_step(command: Sequence[str | Path], *, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run one command that fills an entry, and return what it printed."""
    result = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        output = (result.stderr or result.stdout).strip()[-600:]
        raise Unavailable(f"{Path(command[0]).name} exited with status {result.returncode}: {output}")
    return result.stdout
