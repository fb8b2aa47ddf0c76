"""Reads a safetensors file without PyTorch."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each as float32. It may be stored as that, or as bfloat16, which is a float32's upper half."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, about in header.items():
        kind = {"F32": "<f4", "BF16": "<u2"}[about["dtype"]]
        stored = np.memmap(path, kind, "r", 8 + length + about["data_offsets"][0], tuple(about["shape"]))
        yield name, stored if kind == "<f4" else (np.asarray(stored, np.uint32) << 16).view(np.float32)
