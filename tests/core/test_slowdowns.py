"""A lane that slows is noticed soon, and is not shut out for good."""

import pytest

from gateway.core.model.speed.profile import Solo
from tests.core.world import START, lane


def test_a_slowdown_beside_a_busy_neighbour_is_noticed_in_two_samples():
    profile, corrections = lane(speeds={1: 100}).profile, []
    for ratio in [1] * 16 + [5, 1, 5, 5]:
        profile.add_sharing(ratio, 32)
        corrections.append(profile.correction)
    assert corrections[-4:] == [1, 1, 1, 5]


@pytest.mark.parametrize(("earlier", "stands"), [(100, False), (20, True)], ids=["slowed", "always slow"])
def test_only_a_slowed_lanes_verdict_lapses_after_25_s(earlier, stands):
    profile = lane(speeds={1: earlier}).profile
    for _ in range(3):
        profile.add_solo(Solo(START + 1, 1 / 20, 0))
    assert profile.solo_speed(0, START + 25) == (pytest.approx(20), True)
    assert profile.solo_speed(0, START + 27) == (pytest.approx(20), stands)
