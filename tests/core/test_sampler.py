"""What streams teach a profile, and what must not mislead it. The engine writes 100 tokens/s unless a test says."""

import pytest

from gateway.core.model.speed.sampler import SpeedSampler
from gateway.domain import Facts, Prompt, Usage
from tests.core.world import START, World, lane, lease, text

STEP = 0.01


class Engine:
    """Plays one lane's streams to a sampler. Neighbours share a clock."""

    def __init__(self, name="a", beside=None, **fields):
        self.lane, self.sampler = World(lane(name, **fields)).lanes[name], beside.sampler if beside else SpeedSampler()
        self.profile = self.lane.profile
        self.clock = beside.clock if beside else [START]
        for one, other in [(self, beside), (beside, self)] if beside else []:
            one.lane.neighbours = (other.lane,)

    def start(self, tokens=100, prompt=None, watched=True, step=0, stall=0, **terms):
        self.lane.leases.append(held := lease(at=self.clock[0], prompt=tokens, terms=terms, watched=watched, step=step))
        held.state.prefill = held.state.prefill._replace(stall=stall)
        return self.sampler.start(self.lane, held, prompt or Prompt(fixed=tokens), self.clock[0])

    def step(self, *streams, seconds=STEP, times=1):
        """Every so many seconds, an event for each stream."""
        for _ in range(times):
            self.clock[0] += seconds
            for progress in streams:
                first, state = not progress.events, progress.lease.state
                progress.add(1, None, self.clock[0])
                state.tokens, state.first_at = progress.tokens, progress.first_at
                self.sampler.advance(progress, first, self.clock[0])

    def finish(self, progress, completion=None, cached=0):
        self.sampler.finish(
            progress, Usage(progress.lease.prompt_tokens, completion or progress.events, cached), self.clock[0]
        )
        self.lane.leases.remove(progress.lease)

    def reply(self, events=100, seconds=STEP, per_event=1):
        progress = self.start()
        self.step(progress, seconds=seconds * per_event, times=events)
        self.finish(progress, 1 + (events - 1) * per_event)

    def speed(self, batch=1):
        step = self.profile.curve.predict(batch, 150 * batch)
        return step and 1 / step[0]

    def verdict(self):
        return self.profile.solo_speed(100, self.clock[0])


def near(speed, within=0.03):
    return pytest.approx(speed, rel=within)


@pytest.fixture
def engine():
    return Engine()


def test_one_reply_gives_a_speed_and_several_give_a_verdict(engine):
    engine.reply()
    assert engine.speed() == near(100)
    assert engine.verdict() == (near(100), False)
    engine.reply()
    engine.reply()
    assert engine.verdict() == (near(100), True)


def test_prefill_is_no_part_of_the_decode_speed(engine):
    progress = engine.start(2000)
    engine.step(progress, seconds=4)
    engine.step(progress, times=40)
    engine.finish(progress)
    assert engine.speed() == near(100, 0.05)
    assert engine.profile.prefill_seconds(2000) == near(4)


@pytest.mark.parametrize("seconds", [1e-5, 0.5], ids=["in a burst", "slowly"])
def test_short_replies_teach_nothing(engine, seconds):
    for _ in range(20):
        engine.reply(events=3, seconds=seconds)
    assert (engine.speed(), engine.verdict()) == (None, (None, False))


def test_events_are_not_tokens(engine):
    for _ in range(4):
        engine.reply(per_event=4)
        assert (engine.speed(), engine.verdict()[0]) == (near(100), near(100))


def test_nor_when_the_first_streams_that_a_lane_sees_run_together(engine):
    long, short = engine.start(), engine.start()
    engine.step(long, short, seconds=4 * STEP, times=80)
    engine.finish(short, 1 + 79 * 4)
    engine.step(long, seconds=4 * STEP, times=20)
    engine.finish(long, 1 + 99 * 4)
    assert (engine.speed(1), engine.speed(2)) == (near(100, 0.05), near(100, 0.05))


def test_a_running_count_is_believed(engine):
    progress = engine.start()
    for event in range(50):
        progress.add(1, 1 + 3 * event, now := START + 3 * STEP * event)
        progress.lease.state.first_at = progress.first_at
        engine.sampler.advance(progress, event == 0, now)
    assert (engine.speed(), progress.tokens) == (near(100), 148)


@pytest.mark.parametrize("bursts", [5, 30])
def test_speculative_bursts_are_averaged(engine, bursts):
    for _ in range(3):
        progress = engine.start()
        engine.step(progress)
        for _ in range(bursts):
            engine.step(progress, seconds=5 * STEP)
            engine.step(progress, seconds=1e-5, times=4)
        engine.finish(progress)
    assert (engine.speed(), engine.verdict()[0]) == (near(100, 0.1), near(100, 0.1))


def test_a_reply_that_comes_all_at_once_is_not_taken_for_a_speed(engine):
    engine.reply()
    for _ in range(5):
        progress = engine.start()
        engine.clock[0] += 0.6
        engine.step(progress, seconds=2e-5, times=60)
        engine.finish(progress)
    assert (engine.speed(), engine.verdict()[0]) == (near(100), near(100))


def test_nor_is_one_that_was_partly_written_in_silence(engine):
    progress = engine.start(watched=False)
    engine.step(progress, times=40)
    engine.step(progress, seconds=2)
    engine.finish(progress, 241)
    assert engine.speed() in (None, near(100, 0.1))


def test_each_batch_size_is_timed_apart_and_a_stall_is_left_out(engine):
    first = engine.start()
    engine.step(first, times=60)
    second = engine.start()
    engine.clock[0] += 3
    engine.step(first, second, seconds=0.016, times=60)
    engine.finish(second)
    engine.step(first, times=60)
    engine.finish(first)
    assert (engine.speed(1), engine.speed(2)) == (near(100), near(62.5))


def test_a_busy_neighbour_teaches_the_correction_and_not_the_curve(engine):
    other = Engine("b", beside=engine)
    engine.reply()
    other.reply()
    mine, theirs = engine.start(), other.start()
    engine.step(mine, theirs, seconds=2 * STEP * 1.3, times=200)
    engine.finish(mine)
    other.finish(theirs)
    assert (engine.speed(), engine.verdict()[0]) == (near(100), near(100))
    assert (engine.profile.correction, other.profile.correction) == (near(1.3), near(1.3))


def test_the_stall_factor_is_learned_from_a_frozen_stream(engine):
    stream = engine.start(step=STEP)
    engine.step(stream, times=5)
    for _ in range(12):
        newcomer = engine.start(1000, stall=engine.profile.stall_factor * 1.0)
        engine.step(newcomer, stream, seconds=2)
        engine.finish(newcomer)
    assert engine.profile.stall_factor == near(2)


def test_a_fivefold_slowdown_is_a_verdict_within_three_replies(engine):
    for _ in range(30):
        engine.reply()
    for _ in range(3):
        engine.reply(events=20, seconds=5 * STEP)
    assert (engine.speed(), engine.verdict()) == (near(20), (near(20), True))


def test_a_cached_prompt_or_a_model_that_loads_does_not_set_the_prefill_speed(engine):
    for loaded, cached, seconds in [(True, 1990, 0.02), (False, 0, 30)]:
        engine.lane.facts = Facts("m", loaded=loaded)
        progress = engine.start(2000)
        engine.step(progress, seconds=seconds)
        engine.finish(progress, cached=cached)
    assert engine.profile.prefill_seconds(2000) is None


def test_a_prompt_that_was_cut_does_not_shrink_later_estimates():
    engine, prompt = Engine(truncates=True, context=2048), text("word " * 1500)
    before = engine.profile.tokenizer.estimate(prompt)
    engine.sampler.finish(engine.start(before, prompt), Usage(200, 1), START)
    assert engine.profile.tokenizer.estimate(prompt) == before
