"""What commands share for printing."""

from collections.abc import Collection, Sequence
from typing import Any

import click
from rich.cells import cell_len
from rich.text import Text


def printable(value: object) -> str:
    """Names come from engines and clients, so control characters are spelt out."""
    words = str(value)
    return words if words.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


def text(value: object, style: str = "") -> Text:
    """For rich, which must never read a name as markup."""
    return Text(printable(value), style)


def print_columns(headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str] = ()) -> None:
    """A table for long lists, which rich lays out too slowly. A row is one line, so that `grep` finds all of it."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: Sequence[str]) -> str:
        cells = []
        for heading, width, cell in zip(headings, widths, line, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading in numbers else cell + padding)
        return "  ".join(cells).rstrip()

    click.secho(aligned(lines[0]), dim=True)
    click.echo("\n".join(map(aligned, lines[1:])))


def limited(lane: str, limit: dict[str, Any]) -> Text:
    """Says what limits a lane's streams, given the `limit` of its status."""
    streams = "1 stream" if limit["streams"] == 1 else f"{limit['streams']} streams"
    return text(f"{lane} is limited to {streams} by {limit['message']}.")
