"""A step's `require`: a pattern in the syntax of `re`, searched for in a model's answer."""

import re

import regex

MATCH_SECONDS = 2  # a pattern can backtrack for ever
# An escape, or else what is plain text to `re` and syntax to `regex`: fuzzy matching, x{e}, and classes, [[:alpha:]].
EXTENSION = re.compile(r"\\N\{[^}]*}|\\.|(\{(?!(?:\d+|\d*,\d*)})|(?<=\[):)", re.DOTALL)


def is_found(pattern: str, text: str) -> bool:
    """Unlike `re`, `regex` can give up, and lets other threads run meanwhile."""
    plain = EXTENSION.sub(lambda found: "\\" + found[1] if found[1] else found[0], pattern)
    try:
        return regex.search(plain, text, timeout=MATCH_SECONDS, concurrent=True) is not None
    except TimeoutError:
        return False
