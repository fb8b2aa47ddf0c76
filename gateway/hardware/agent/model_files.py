"""Reads expert counts from a GGUF header or a config.json, without touching the weights."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gateway.hardware.launches import MAX_EXPERTS

TOTAL_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
ACTIVE_KEYS = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k")
MAX_CONFIG_BYTES = 16 * 2**20

# GGUF's value types: struct codes for the numbers, then the two that have a length
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
MAX_KEYS, MAX_ITEMS, MAX_TEXT = 10_000, 4_000_000, 256  # what a sound header stays under; longer text is skipped


class ModelFile(NamedTuple):
    experts: tuple[int, int] | None = None  # (total, active); None for a dense model
    quantization: str | None = None  # only from a config.json, since the engines that read GGUF report it
    layers: int | None = None  # only of a mixture in a GGUF file


def read(path: Path, overrides: Mapping[str, Any] = {}) -> ModelFile | None:
    """`path` is a GGUF file or a folder with a config.json. None if it is neither, or cannot be read.

    `overrides` take the place of the file's own values.
    """
    try:
        if (config := path / "config.json").is_file():
            with config.open("rb") as file:
                values = json.loads(file.read(MAX_CONFIG_BYTES))
            return _from_config(merged(values, overrides)) if isinstance(values, dict) else None
        if path.is_file():
            with path.open("rb") as file:
                return _from_gguf(file, overrides)
    except (OSError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, struct.error):
        pass
    return None


def in_hub_cache(repository: str, environment: Mapping[str, str]) -> Path | None:
    """The folder of a Hugging Face repository that has been downloaded."""
    home = environment.get("HF_HOME") or f"{environment.get('HOME') or os.path.expanduser('~')}/.cache/huggingface"
    folder = Path(environment.get("HF_HUB_CACHE") or f"{home}/hub") / f"models--{repository.replace('/', '--')}"
    try:
        return max(folder.glob("snapshots/*/config.json"), key=os.path.getmtime).parent
    except (OSError, ValueError):
        return None


def merged(values: Any, overrides: Any) -> Any:
    """Objects are merged key by key, and anything else is replaced."""
    if isinstance(values, Mapping) and isinstance(overrides, Mapping):
        return {**values, **{key: merged(values.get(key), value) for key, value in overrides.items()}}
    return overrides


def _counts(total: object, active: object) -> tuple[int, int] | None:
    if isinstance(total, int) and isinstance(active, int) and 1 < total <= MAX_EXPERTS and 0 < active <= total:
        return total, active
    return None


def _from_config(config: dict[str, Any]) -> ModelFile:
    sections = (config.get("text_config") or {}, config)

    def first(*keys: str) -> Any:
        return next((section[key] for section in sections for key in keys if section.get(key)), None)

    method = (first("quantization_config") or {}).get("quant_method")
    return ModelFile(_counts(first(*TOTAL_KEYS), first(*ACTIVE_KEYS)), method if isinstance(method, str) else None)


def _from_gguf(file: BinaryIO, overrides: Mapping[str, Any]) -> ModelFile | None:
    magic, version, _tensors, count = struct.unpack("<4sIQQ", file.read(24))
    if magic != b"GGUF" or version not in (2, 3) or count > MAX_KEYS:
        return None
    values: dict[Any, object] = dict(overrides)
    model = ModelFile()
    for _ in range(count):
        values.setdefault(_value(file, STRING), _value(file, _number(file, "I")))
        family = values.get("general.architecture")
        if experts := _counts(values.get(f"{family}.expert_count"), values.get(f"{family}.expert_used_count")):
            layers = values.get(f"{family}.block_count")
            model = ModelFile(experts, layers=layers if isinstance(layers, int) else None)
            if model.layers:
                break  # the vocabulary usually follows, and is long
    return model if "general.architecture" in values else None


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(f"<{code}")))[0]


def _value(file: BinaryIO, kind: int) -> object:
    """Arrays and long strings are skipped, and read as None."""
    if kind == STRING:
        if (length := _number(file, "Q")) <= MAX_TEXT:
            return file.read(length).decode(errors="replace")
        file.seek(length, os.SEEK_CUR)
    elif kind == ARRAY:
        item, count = _number(file, "I"), _number(file, "Q")
        if count > MAX_ITEMS:
            raise ValueError("not a GGUF header")
        if item in NUMBERS:
            file.seek(count * struct.calcsize(f"<{NUMBERS[item]}"), os.SEEK_CUR)
        else:
            for _ in range(count):
                _value(file, item)
    else:
        return _number(file, NUMBERS[kind])
    return None
