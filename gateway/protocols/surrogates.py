"""JavaScript can cut a string between the halves of a pair. Ollama reads U+FFFD there, and so will every lane."""

import re
from collections.abc import Iterator

SLICE = 2**16  # bytes mended in one call, during which no other thread can run
ESCAPE = len(rb"\u0000")
# In the first spelling a backslash could be taken for the start of an escape.
BACKSLASH, PLAIN_BACKSLASH = rb"\\", rb"\u005c"

_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
HIGH_SURROGATE = re.compile(rb"\\u" + _HIGH)
LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def without_lone_surrogates(data: bytes) -> bytes:
    """`data` is JSON, and comes back untouched if it has none."""
    if rb"\ud" not in data and rb"\uD" not in data:
        return data
    pieces, found = [], 0
    for piece in _slices(data):
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", piece)
        pieces.append(mended.replace(PLAIN_BACKSLASH, BACKSLASH))
        found += count
    return b"".join(pieces) if found else data


def _slices(data: bytes) -> Iterator[bytes]:
    """In each, every backslash starts an escape. None ends inside an escape or a pair."""
    carried = b""
    for start in range(0, len(data), SLICE):
        piece = (carried + data[start : start + SLICE]).replace(BACKSLASH, PLAIN_BACKSLASH)
        cut = piece.rfind(b"\\", -ESCAPE)
        if cut < 0:
            cut = len(piece)
        elif HIGH_SURROGATE.fullmatch(piece, cut - ESCAPE, cut):
            cut -= ESCAPE
        yield piece[:cut]
        carried = piece[cut:]
    yield carried
