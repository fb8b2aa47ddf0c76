"""Reads the matrix that `nvidia-smi topo -m` prints, as people save and paste it.

Only the GPU columns matter. They come first, so blank cells further right cannot shift them, and tabs and spaces
need not be told apart.
"""

import re
from itertools import takewhile

from gateway.config.models import Gpu, Host
from gateway.topology.links import groups
from gateway.topology.readings import MAX_GPUS

UNDERLINE = re.compile(r"(?:\x1b|\^\[|\ufffd)?\[[\d;]*m")  # pasting can drop or mangle the escape itself
LABEL = re.compile(r"GPU(\d{1,4})")
CELL = re.compile(r"X|NV\d+|SYS|SOC|NODE|PHB|PXB|PIX|C2C")
LISTED = re.compile(r"GPU (\d{1,4}): (.{1,100}?) \(UUID: (GPU-[\w-]+)\)")  # a line of `nvidia-smi -L`


class NotAMatrix(ValueError):
    """The message says what is wrong with the text."""


def parse(text: str) -> Host:
    """Lines of `nvidia-smi -L` in the same text give the cards their names and UUIDs."""
    rows = _rows(text)
    for a, row in rows.items():
        for b, cell in enumerate(row):
            if (cell == "X") != (a == b) or cell.startswith("NV") != rows[b][a].startswith("NV"):
                raise NotAMatrix(f"the cell in row GPU{a}, column GPU{b} does not fit the rest of the matrix")
    listed = {int(index): Gpu(name=name, uuid=uuid) for index, name, uuid in LISTED.findall(text)}
    return Host(
        gpus={str(index): listed.get(index, Gpu()) for index in sorted(rows)},
        nvlink=groups({a: {b for b, cell in enumerate(row) if cell.startswith("NV")} for a, row in rows.items()}),
    )


def _rows(text: str) -> dict[int, list[str]]:
    count, rows = 0, {}
    for line in UNDERLINE.sub("", text).splitlines():
        words = re.sub(r"[|>`]", " ", line).split()  # Markdown's tables, quotes and code
        labels = [int(label[1]) for label in takewhile(bool, map(LABEL.fullmatch, words)) if label]
        cells = list(takewhile(CELL.fullmatch, words[1:]))
        if not count:
            count = len(labels) if not cells and labels == list(range(len(labels))) else 0
        elif len(labels) == 1 and labels[0] in rows:
            raise NotAMatrix(f"GPU{labels[0]} has two rows; give one machine's matrix at a time")
        elif len(labels) == 1:
            if len(cells) < count or labels[0] >= count:
                raise NotAMatrix(f"the row of GPU{labels[0]} does not fit a header of {count} GPUs")
            rows[labels[0]] = cells[:count]
    if not count:
        raise NotAMatrix("no line starts with the header GPU0, GPU1 and so on")
    if count > MAX_GPUS:
        raise NotAMatrix(f"it has more than {MAX_GPUS} GPUs")
    if missing := set(range(count)) - set(rows):
        raise NotAMatrix(f"the row of GPU{min(missing)} is missing")
    return rows
