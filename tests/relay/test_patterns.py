"""A step's `require` means what it does to `re`."""

import re

import pytest

from gateway.relay.steps import is_found

PATTERNS = ["x{e}", "a{d}", "PASS{e<=1}", "a{2}", "a{,1}b", "a{}", r"a\{e}", r"\\{e}", "[{]", "[:a]", r"\N{DIGIT ONE}"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_pattern_is_fuzzy(pattern):
    for text in ("nothing", "x{e}", "PAST", "aa", "b", "a{}", "a{e}", "\\{e}", ":", "1"):
        assert is_found(pattern, text) == bool(re.search(pattern, text)), text
