import pytest

from gateway.hardware.other_programs import Tenant, find
from gateway.hardware.readings import Program, Reading

GIB = 2**30
LANE = Tenant("a", 8080, frozenset({0}), loaded=True)
ENGINE = Program("llama-server", 9 * GIB, 0.9, like_engine=True, ports=(8080,))
HIDDEN = Program("llama-server", 9 * GIB, 0.9, like_engine=True)
TRAINING = Program("python", 20 * GIB, 0.6)


@pytest.mark.parametrize(
    ("lane", "programs", "warnings"),
    [
        (LANE, [ENGINE, Program("Xorg", 4 * 2**20, 0)], []),
        (LANE, [ENGINE, Program("Xorg", 300 * 2**20)], []),
        (LANE, [ENGINE, TRAINING], [True]),
        (LANE, [HIDDEN, HIDDEN, TRAINING], [True]),
        (LANE, [HIDDEN, HIDDEN], []),
        (LANE, [ENGINE, HIDDEN], [True]),  # a second engine, which is no lane's
        (LANE, [ENGINE, Program("python", 2 * GIB, 0)], [False]),
        (LANE, [ENGINE, Program("python", 2 * GIB)], [True]),  # a card that tells no utilization
        (LANE, [TRAINING], []),  # it may be the engine
        (LANE._replace(loaded=False), [TRAINING], [True]),
        (LANE, [Program(None, 9 * GIB, 0.9)] * 2, []),  # an agent in a container
        (LANE._replace(gpus=frozenset({1})), [ENGINE, TRAINING], []),
        (LANE._replace(gpus=None), [ENGINE, TRAINING], [True]),
    ],
)
def test_only_what_loads_a_lanes_gpu_and_is_not_its_engine_is_found(lane, programs, warnings):
    readings = {0: Reading(0, programs=tuple(programs)), 1: Reading(1)}
    assert [finding.warning for finding in find([lane], readings)] == warnings
