"""Reads the few fields that the command needs from a file of requests or results. The gateway judges the rest."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO

import msgspec


class Line(msgspec.Struct):
    custom_id: str | None = None
    url: str | None = None


def numbered(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, from the file's start, with its number as an editor shows it."""
    file.seek(0)
    for number, line in enumerate(file, 1):
        if line := line.removeprefix(BOM_UTF8).strip():
            yield number, line


def read(line: bytes) -> Line:
    """A line that cannot be read has no fields."""
    try:
        return msgspec.json.decode(line, type=Line)
    except (ValueError, RecursionError):
        return Line()


def first(file: IO[bytes]) -> tuple[int, Line]:
    number, line = next(numbered(file), (1, b""))
    return number, read(line)
