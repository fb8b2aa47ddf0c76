"""What a curve predicts from its samples."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.model.speed.curve import Curve, Sample
from gateway.core.model.speed.profile import Profile


def teach(curve, steps, times=4, context=100):
    for _ in range(times):
        for batch, step in steps.items():
            curve.add(Sample(batch, context * batch, step, 64))
    return curve


def likely(curve, batch, context=100):
    return curve.predict(batch, context * batch)[0]


def planned(curve, batch):
    return curve.predict(batch, 100 * batch)[1]


def test_a_declared_speed_is_a_hypothesis_until_the_first_sample():
    curve = Curve()
    assert curve.predict(1, 0) is None
    curve.declared = 0.01
    assert likely(curve, 1) == 0.01
    assert likely(teach(curve, {1: 0.03}, times=1), 1) == pytest.approx(0.03)


def test_batches_between_those_seen_are_interpolated():
    assert likely(teach(Curve(), {1: 0.010, 5: 0.018}), 3) == pytest.approx(0.014, rel=0.02)


@pytest.mark.parametrize("batch", [2, 3, 8])
def test_the_worst_case_past_the_largest_batch_takes_only_the_ordinary_margin(batch):
    curve = teach(Curve(), {1: 0.01}, times=12)
    assert likely(curve, batch) <= 0.01 * batch * 1.001
    assert planned(curve, batch) / likely(curve, batch) == pytest.approx(planned(curve, 1) / likely(curve, 1))
    assert 1 < planned(curve, 1) / likely(curve, 1) < 1.1


def test_a_hopeful_slope_goes_one_step_at_a_time_with_a_wider_margin():
    curve = teach(Curve(), {1: 0.010, 2: 0.011})
    assert likely(curve, 3) == pytest.approx(0.012, rel=0.02)
    assert 0.012 * 1.1 < planned(curve, 3) < 0.011 * 3 / 2
    assert likely(curve, 4) == pytest.approx(0.011 * 4 / 2, rel=0.02)


def test_exploring_reaches_the_largest_batch_that_a_floor_allows_and_never_breaks_it():
    def truth(batch):
        return 0.009 + 0.001 * batch

    curve, floor, batch = teach(Curve(), {1: truth(1)}), 40, 1
    while batch < 50 and planned(curve, batch + 1) * floor <= 1:
        batch += 1
        teach(curve, {batch: truth(batch)})
    assert 13 <= batch <= 16  # at 16 the floor is met exactly


def test_one_hiccup_in_a_known_batch_changes_nothing():
    curve = teach(Curve(), {1: 0.01, 2: 0.012})
    teach(curve, {2: 0.2}, times=1)
    assert (likely(curve, 1), likely(curve, 2)) == pytest.approx((0.01, 0.012), rel=0.02)


def test_one_hiccup_in_a_new_batch_does_not_rule_it_out_for_good():
    """A floor keeps the lane from running that batch again, so no later sample could correct it."""
    curve = teach(Curve(), {1: 0.01})
    curve.add(Sample(2, 200, 0.08, 9))
    teach(curve, {1: 0.01}, times=500)
    assert likely(curve, 2) <= 2 * 0.01 * 1.001


def test_a_bad_spell_is_forgotten_at_every_batch_that_it_spoilt():
    curve = teach(Curve(), {1: 0.01, 2: 0.012, 3: 0.04, 4: 0.05})
    teach(curve, {1: 0.01, 2: 0.012}, times=15)
    assert curve.batches == [1, 2]


def test_an_old_figure_that_is_plausible_is_kept():
    curve = teach(Curve(), {1: 0.01, 4: 0.03})
    assert likely(teach(curve, {1: 0.01}, times=500), 4) == pytest.approx(0.03, rel=0.02)


def test_a_batch_that_really_is_worse_than_taking_turns_is_tried_ever_less_often():
    curve, trials = teach(Curve(), {1: 0.01}), 0
    for _ in range(1000):
        if 2 not in curve.batches:
            trials += 1
            teach(curve, {2: 0.03})
        teach(curve, {1: 0.01}, times=1)
    assert trials == 4


def test_a_correction_that_keeps_neighbours_apart_expires():
    profile, corrections = Profile(), []
    profile.add_sharing(5, 64)
    for _ in range(300):
        profile.add_step(Sample(1, 100, 0.01, 64))
        corrections.append(profile.correction)
    assert (corrections[200], corrections[-1]) == (5, 1)


def test_a_lane_that_recovers_reads_long_prompts_quickly_again():
    profile = Profile()
    profile.add_step(Sample(1, 100, 0.05, 64))
    profile.add_prefill(4000, 20)
    profile.add_step(Sample(1, 100, 0.01, 23), trusted=True)
    assert profile.prefill_seconds(4000) == pytest.approx(4)


@pytest.mark.parametrize("factor", [5, 1 / 5])
def test_a_lane_that_changes_is_relearned_at_every_batch_within_three_samples(factor):
    curve = teach(Curve(), {1: 0.01, 4: 0.02}, times=50)
    teach(curve, {1: 0.01 * factor}, times=3)
    assert (likely(curve, 1), likely(curve, 4)) == pytest.approx((0.01 * factor, 0.02 * factor), rel=0.05)


def test_a_slow_drift_is_followed():
    curve = teach(Curve(), {1: 0.01}, times=500)
    assert likely(teach(curve, {1: 0.012}, times=30), 1) == pytest.approx(0.012, rel=0.02)


def test_one_good_probe_restores_a_lane():
    curve = teach(Curve(), {1: 0.05, 4: 0.1}, times=20)
    curve.add(Sample(1, 100, 0.01, 23), trusted=True)
    assert (likely(curve, 1), likely(curve, 4)) == pytest.approx((0.01, 0.02), rel=0.05)


def test_the_cost_of_context_is_learned_apart_from_the_batch():
    def truth(batch, context):
        return 0.01 + 0.002 * batch + 4e-7 * context * batch

    curve, chance = Curve(), random.Random(1)
    for _ in range(40):
        batch, context = chance.randint(1, 3), chance.randint(100, 8000)
        curve.add(Sample(batch, batch * context, truth(batch, context) * chance.uniform(0.98, 1.02), 64))
    for batch, context in [(1, 200), (3, 200), (2, 12_000)]:
        assert likely(curve, batch, context) == pytest.approx(truth(batch, context), rel=0.07)


def test_a_noisy_lane_gets_a_wider_margin():
    steady, noisy, chance = teach(Curve(), {1: 0.01}, times=40), Curve(), random.Random(1)
    for _ in range(40):
        teach(noisy, {1: 0.01 * chance.uniform(0.8, 1.2)}, times=1)
    assert planned(noisy, 1) / likely(noisy, 1) > 1.05 * planned(steady, 1) / likely(steady, 1)


samples = st.builds(Sample, st.integers(1, 12), st.floats(0, 1e6), st.floats(1e-5, 10), st.floats(1, 64))


@given(st.lists(st.tuples(samples, st.booleans()), min_size=1, max_size=40))
def test_whatever_was_seen_a_larger_batch_is_never_predicted_to_be_faster(history):
    curve = Curve()
    for sample, trusted in history:
        curve.add(sample, trusted)
    steps = [curve.predict(batch, 1000) for batch in range(1, 16)]
    assert all(0 < step <= with_margin < float("inf") for step, with_margin in steps)
    assert all(steps[i][0] <= steps[i + 1][0] * (1 + 1e-9) for i in range(14))


def test_prefill_is_timed_by_size_of_prompt():
    profile = Profile()
    assert profile.prefill_seconds(1000) is None
    for tokens, seconds in [(100, 0.2), (1000, 1.0), (1000, 30.0), (1000, 1.0), (5, 9.0)]:
        profile.add_prefill(tokens, seconds)
    assert [profile.prefill_seconds(tokens) for tokens in (120, 1200)] == pytest.approx([0.24, 1.2])


def test_a_context_cost_far_past_the_published_tables_is_learned_and_outlasts_its_samples():
    curve = Curve()

    def step(context):
        return 0.018 + 7e-5 * context  # as measured for a small model on one CPU core

    for number, context in enumerate([80, 110, 260, 290] * 3 + [80, 110] * 8):
        curve.add(Sample(1, context, step(context) * (1.05 if number % 3 else 0.95), 32))
    assert curve.predict(1, 280)[0] == pytest.approx(step(280), rel=0.1)
