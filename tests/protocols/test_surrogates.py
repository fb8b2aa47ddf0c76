"""Half a surrogate pair is mended wherever it lies, and never in one long call."""

import json
import sys
import time
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocols import surrogates
from gateway.protocols.surrogates import without_lone_surrogates


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", "u005c", "a", "\n"])), st.integers(1, 20))
def test_slices_may_end_anywhere(pieces, size):
    text = "".join(pieces)
    with patch.object(surrogates, "SLICE", size):
        mended = json.loads(without_lone_surrogates(json.dumps(text).encode()))
    assert mended == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@pytest.mark.parametrize("text", ["\ud83d" * 500_000, "\\" * 1_500_000 + "\ud83d"], ids=["halves", "backslashes"])
def test_no_one_call_does_most_of_the_work(text):
    """Other threads can run only between calls."""
    data, marks = json.dumps(text).encode(), []
    sys.setprofile(lambda *_: marks.append(time.thread_time()))
    try:
        without_lone_surrogates(data)
    finally:
        sys.setprofile(None)
    assert max(after - before for before, after in pairwise(marks)) < (marks[-1] - marks[0]) / 3
