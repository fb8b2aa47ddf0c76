"""Marks inside strings never count towards a body's shape, wherever the body is sliced."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.domain import Refusal
from gateway.protocols import json_limits


@given(st.lists(st.text('\\"[]{},:a', max_size=12), max_size=6), st.integers(1, 9))
def test_the_depth_limit_is_exact_after_any_text(texts, size):
    def nested(depth):
        return json.dumps([*texts, json.loads("[" * (depth - 1) + "]" * (depth - 1)), []]).encode()

    with patch.object(json_limits, "SLICE", size):
        json_limits.check_shape(nested(json_limits.MAX_DEPTH))
        with pytest.raises(Refusal, match="deeper"):
            json_limits.check_shape(nested(json_limits.MAX_DEPTH + 1))
