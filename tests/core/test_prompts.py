"""Estimates of a prompt's size, and of how much of it a lane has cached."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.model.tokens import Tokenizer, measure
from tests.core.world import text

PROSE = "The harbour was quiet that winter, and the old ferry waited for its last passengers. " * 50  # 850 tokens or so
DIGITS = "3141592653" * 200
CHINESE = "那年冬天港口很安静" * 100


def test_prose_is_estimated_at_a_little_over_a_token_a_word():
    assert 1 < Tokenizer().estimate(text(PROSE)) / len(PROSE.split()) < 1.7


@pytest.mark.parametrize("content", [DIGITS, CHINESE], ids=["digits", "chinese"])
def test_the_upper_bound_allows_a_token_for_each_byte_of_digits_and_other_scripts(content):
    tokenizer = Tokenizer()
    for _ in range(20):
        tokenizer.learn(text(PROSE), 700)  # a thrifty vocabulary for prose says nothing about these
    assert tokenizer.at_most(text(content)) >= len(content.encode())


def test_each_kind_of_text_is_corrected_from_usage():
    tokenizer, truths = Tokenizer(), {PROSE: 850, DIGITS: 690, CHINESE: 2700}
    for _ in range(10):
        for content, tokens in truths.items():
            tokenizer.learn(text(content), tokens)
    for content, tokens in truths.items():
        assert tokenizer.estimate(text(content)) == pytest.approx(tokens, rel=0.05)
        assert tokenizer.at_most(text(content)) >= tokens


@given(st.lists(st.text("abc  1.é", max_size=60), min_size=2, max_size=4))
def test_a_further_message_never_lowers_the_estimate(messages):
    def estimate(texts):
        return Tokenizer().estimate(measure(texts, len(texts), 0, b"", starts=range(len(texts))))

    messages[0] += "unbroken" * 50
    assert estimate(messages) >= estimate(messages[:-1])


def test_a_long_template_on_a_short_prompt_is_not_learned_as_a_rate():
    tokenizer = Tokenizer()
    for _ in range(20):
        tokenizer.learn(text("Hello"), 400)
    assert tokenizer.estimate(text(PROSE)) == Tokenizer().estimate(text(PROSE))


def test_an_image_is_a_fixed_allowance():
    plain, one, two = (Tokenizer().estimate(measure(["What is this?"], 1, media, b"")) for media in range(3))
    assert 100 < one - plain == two - one < 3000


def test_only_the_longest_input_of_a_batch_must_fit_the_context():
    one, many = (measure([PROSE] * inputs, 0, 0, b"", batch=True) for inputs in (1, 30))
    assert Tokenizer().at_most(many) == pytest.approx(Tokenizer().at_most(one), rel=0.01)
    assert Tokenizer().estimate(many) == pytest.approx(30 * Tokenizer().estimate(one), rel=0.01)


@given(st.lists(st.text(st.characters() | st.sampled_from(" a1\n\ud800")), max_size=4), st.integers(0, 10**7))
def test_any_text_has_a_size_whatever_a_lane_reports(messages, reported):
    tokenizer, prompt = Tokenizer(), text(*(message * 30 for message in messages))
    tokenizer.learn(prompt, reported)
    assert tokenizer.estimate(prompt) > 0
    assert tokenizer.at_most(prompt) > 0
