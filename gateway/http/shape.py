"""Bounds the shape of a JSON body before it is parsed.

A parse is one C call, which holds the interpreter's lock even in a thread. Within these limits it stays short.
"""

from collections.abc import Iterator

from gateway.domain import invalid

MAX_DEPTH = 128  # engines parse by recursion, and some crash before they refuse
MAX_VALUES = 1_000_000
MAX_CONTAINERS = 400_000  # each costs time and memory far beyond its two bytes
MAX_FIELDS = 100_000  # of one object, since a large table is slow to fill
FEW_VALUES = 1000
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
    commas = containers = 0
    fields = [0]  # so far, of the top level and then of each container that is open
    for marks in _punctuation(body):
        commas += marks.count(b",")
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
        if containers > MAX_CONTAINERS:
            raise invalid(f"The body has over {MAX_CONTAINERS} objects and arrays.")
        if commas + containers > MAX_VALUES:  # a value is the first in its container, or follows a comma
            raise invalid(f"The body has over {MAX_VALUES} values. Send them in several requests.")
    return VALUE_WEIGHT * (commas + containers) + CONTAINER_WEIGHT * containers


def _punctuation(body: bytes) -> Iterator[bytes]:
    """The brackets, commas and colons outside strings, a slice of the body at a time."""
    in_string, open_escape = False, b""
    for start in range(0, len(body), SLICE):
        piece = open_escape + body[start : start + SLICE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_MARKS).replace(b'""', b"").split(b'"')  # outside and inside, by turns
        yield b"".join(parts[1::2] if in_string else parts[::2])
        if len(parts) % 2 == 0:
            in_string = not in_string
