"""Bounds the shape of a JSON body before it is parsed.

A parse is one C call, which holds the interpreter's lock even in a thread. Within these limits it stays short.
"""

from collections.abc import Iterator

from gateway.domain import invalid

MAX_DEPTH = 128  # engines parse by recursion, and some crash before they refuse
MAX_FIELDS = 100_000  # of one object, since a large table is slow to fill
FEW_VALUES = 1000
# What each part adds to a parse, in points of about a nanosecond. A string is a value too, or the name of a field.
VALUE_POINTS, STRING_POINTS, FIELD_POINTS, CONTAINER_POINTS = 42, 30, 60, 75
MAX_POINTS = 125_000_000
# What a parsed part counts as, in bytes of body. Like those, it takes about four times as much memory.
VALUE_WEIGHT, CONTAINER_WEIGHT = 16, 48
SLICE = 128 * 1024  # bytes scanned by one C call

_NOT_MARKS = bytes(set(range(256)) - set(b'[{]}",:'))
_OPENING = frozenset(b"[{")
_COLON = ord(":")


def check_shape(body: bytes) -> int:
    """Returns the weight of the body's parts, or raises a Refusal."""
    if len(body) <= MAX_FIELDS and body.count(b"[") + body.count(b"{") <= MAX_DEPTH and body.count(b",") <= FEW_VALUES:
        return 0
    commas = containers = points = 0
    fields = [0]  # so far, of the top level and then of each container that is open
    for marks, quotes in _punctuation(body):
        commas += marks.count(b",")
        points += STRING_POINTS * quotes // 2 + FIELD_POINTS * marks.count(b":")
        for mark in marks.replace(b",", b""):
            if mark == _COLON:
                fields[-1] += 1
                if fields[-1] > MAX_FIELDS:
                    raise invalid(f"An object in the body has over {MAX_FIELDS} fields.")
            elif mark in _OPENING:
                containers += 1
                if len(fields) > MAX_DEPTH:
                    raise invalid(f"The body nests deeper than {MAX_DEPTH} levels.")
                fields.append(0)
            elif len(fields) > 1:
                fields.pop()
            else:
                raise invalid("The body cannot be read: it closes a bracket that was never opened.")
        if points + VALUE_POINTS * commas + CONTAINER_POINTS * containers > MAX_POINTS:
            raise invalid(
                "The body has too many values. There is room for about 2,900,000 numbers, 1,700,000 strings or "
                "1,000,000 arrays. Send them in several requests."
            )
    return VALUE_WEIGHT * (commas + containers) + CONTAINER_WEIGHT * containers


def _punctuation(body: bytes) -> Iterator[tuple[bytes, int]]:
    """The brackets, commas and colons outside strings, and the number of quotes, a slice of the body at a time."""
    in_string, open_escape = False, b""
    for start in range(0, len(body), SLICE):
        piece = open_escape + body[start : start + SLICE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        marks = piece.translate(None, _NOT_MARKS)
        parts = marks.replace(b'""', b"").split(b'"')  # outside and inside, by turns
        yield b"".join(parts[1::2] if in_string else parts[::2]), marks.count(b'"')
        if len(parts) % 2 == 0:
            in_string = not in_string
