"""Reads the matrix that `nvidia-smi topo -m` prints, as people save and paste it.

Only the GPU columns matter. They come first, so blank cells further right cannot shift them, and tabs and spaces
need not be told apart. Other output may come before and after, even tables with the same labels (`topo -p2p`).
"""

import re
from dataclasses import dataclass, field
from itertools import takewhile

from gateway.config.models import Gpu, Host
from gateway.hardware.links import groups
from gateway.hardware.readings import MAX_GPUS

UNDERLINE = re.compile(r"(?:\x1b|\^\[|\ufffd)?\[[\d;]*m")  # pasting can drop or mangle the escape itself
LABEL = re.compile(r"GPU(\d{1,4})")
CELL = re.compile(r"X|NV\d+|SYS|SOC|NODE|PHB|PXB|PIX|C2C")
LISTED = re.compile(r"GPU (\d{1,4}): (.{1,100}?) \(UUID: (GPU-[\w-]+)\)")  # a line of `nvidia-smi -L`


class NotAMatrix(ValueError):
    """The message says what is wrong with the text."""


@dataclass
class Table:
    """A header of GPU0, GPU1 and so on, and the lines below it that start with a GPU's label."""

    count: int
    has_affinity: bool  # of nvidia-smi's tables, only that of `topo -m` has these columns
    lines: list[tuple[int, list[str]]] = field(default_factory=list)  # each one's GPU, and its leading link cells

    @property
    def shows_links(self) -> bool:
        return bool(self.lines) and len(self.lines[0][1]) >= self.count


def parse(text: str) -> Host:
    """Lines of `nvidia-smi -L` in the same text give the cards their names and UUIDs."""
    rows = _rows(_matrix(_tables(text)))
    for a, row in rows.items():
        for b, cell in enumerate(row):
            if (cell == "X") != (a == b) or cell.startswith("NV") != rows[b][a].startswith("NV"):
                raise NotAMatrix(f"the cell in row GPU{a}, column GPU{b} does not fit the rest of the matrix")
    listed = {int(index): Gpu(name=name, uuid=uuid) for index, name, uuid in LISTED.findall(text)}
    return Host(
        gpus={str(index): listed.get(index, Gpu()) for index in sorted(rows)},
        nvlink=groups({a: {b for b, cell in enumerate(row) if cell.startswith("NV")} for a, row in rows.items()}),
    )


def _tables(text: str) -> list[Table]:
    tables: list[Table] = []
    for line in UNDERLINE.sub("", text).splitlines():
        words = re.sub(r"[|>`]", " ", line).split()  # Markdown's tables, quotes and code
        labels = [int(label[1]) for label in takewhile(bool, map(LABEL.fullmatch, words)) if label]
        cells = list(takewhile(CELL.fullmatch, words[1:]))
        if labels and not cells and labels == list(range(len(labels))):
            tables.append(Table(len(labels), "Affinity" in words))
        elif tables and len(labels) == 1:
            tables[-1].lines.append((labels[0], cells))
    return tables


def _matrix(tables: list[Table]) -> Table:
    if not tables:
        raise NotAMatrix("no line starts with the header GPU0, GPU1 and so on")
    matrices = [table for table in tables if table.has_affinity] or [table for table in tables if table.shows_links]
    if len(matrices) > 1:
        raise NotAMatrix(f"it has {len(matrices)} matrices; give one machine's matrix at a time")
    return (matrices or tables)[0]


def _rows(table: Table) -> dict[int, list[str]]:
    count = table.count
    if count > MAX_GPUS:
        raise NotAMatrix(f"it has more than {MAX_GPUS} GPUs")
    rows: dict[int, list[str]] = {}
    for gpu, cells in table.lines:
        if len(rows) == count and len(cells) < count:
            continue  # the matrix is whole, and this is another command's output
        if gpu in rows:
            raise NotAMatrix(f"GPU{gpu} has two rows; give one machine's matrix at a time")
        if len(cells) < count or gpu >= count:
            raise NotAMatrix(f"the row of GPU{gpu} does not fit a header of {count} GPUs")
        rows[gpu] = cells[:count]
    if missing := set(range(count)) - set(rows):
        raise NotAMatrix(f"the row of GPU{min(missing)} is missing")
    return rows
