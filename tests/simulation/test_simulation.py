"""A few of the seeds that `make simulate` plays."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.invariants import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play


@pytest.mark.parametrize("seed", range(20))
def test_the_invariants_hold(seed):
    assert breaches(play(draw(seed))) == [], f"replay it with `make simulate SEED={seed}`"


def replayed(seed, hash_seed):
    command = [sys.executable, "-m", "tests.simulation", "--seed", str(seed)]
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True).splitlines()


@pytest.mark.parametrize("seed", [0, 5])
def test_a_seed_gives_the_same_decisions_in_another_process(seed):
    first = replayed(seed, hash_seed=1)
    assert sum("enters" in line for line in first) > 10
    assert replayed(seed, hash_seed=2) == first
