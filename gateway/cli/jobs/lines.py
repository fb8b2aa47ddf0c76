"""Reads the few fields that the command needs from a file of requests or results. The gateway judges the rest."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO

import msgspec

from gateway.protocols.surrogates import without_lone_surrogates


class Line(msgspec.Struct):
    custom_id: str | None = None
    url: str | None = None


def numbered(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, from the file's start, with its number as an editor shows it."""
    file.seek(0)
    split = (line for piece in file for line in piece.splitlines())  # as the gateway does, at a lone CR too
    for number, line in enumerate(split, 1):
        if line := line.removeprefix(BOM_UTF8).strip():
            yield number, line


def read(line: bytes) -> Line:
    """A line that cannot be read has no fields."""
    try:
        return msgspec.json.decode(without_lone_surrogates(line), type=Line)
    except (ValueError, RecursionError):
        return Line()


def first(file: IO[bytes]) -> tuple[int, Line]:
    number, line = next(numbered(file), (1, b""))
    return number, read(line)
