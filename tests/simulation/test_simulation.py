"""A few of the seeds that `make simulate` plays."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.simulation import __main__ as simulate
from tests.simulation import judging
from tests.simulation.invariants import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play


@pytest.mark.parametrize("seed", [*range(12), 180, 274, 415, 556, 586, 613, 766, 831, 1015, 1075, 1284, 1497])
def test_the_invariants_hold(seed):
    assert breaches(play(draw(seed))) == [], f"replay it with `make simulate SEED={seed}`"


@pytest.mark.parametrize("seed", [1381, 1480, 1620])
def test_a_burst_on_two_replicas_never_stands_still(seed):
    """Waiters of two replicas that are due at the same moment must not each give way to the other."""
    burst = replace(draw(seed, 60), replicas=2, mishaps=[])
    assert burst.kind == "burst"
    assert breaches(play(burst)) == []


def simulated(*flags, hash_seed=0):
    command = [sys.executable, "-m", "tests.simulation", *map(str, flags)]
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    replay = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE, text=True)
    return replay.stdout.splitlines()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_seed_gives_the_same_decisions_in_another_process(replicas):
    seed = next(seed for seed in count() if draw(seed).replicas == replicas and draw(seed).mishaps)
    first = simulated("--seed", seed, hash_seed=1)
    assert sum("enters" in line for line in first) > 10
    assert simulated("--seed", seed, hash_seed=2) == first


def test_a_sweep_goes_on_past_a_failing_seed_and_lists_it(monkeypatch, capsys):
    monkeypatch.setattr(simulate, "ProcessPoolExecutor", lambda workers: SimpleNamespace(map=map, shutdown=Mock()))
    monkeypatch.setattr(judging, "breaches", lambda history: ["a breach"] * (history.scenario.seed == 3))
    monkeypatch.setattr(sys, "argv", ["simulation", "--requests=9", "--size=5", "--first=3"])

    assert not simulate.main()

    printed = capsys.readouterr().out
    assert "make simulate SEED=3 ARGS=--size=5" in printed
    assert "2 seeds from 3, 1 failed: [3]\n10 requests simulated" in printed
