"""A small real model for whisper.cpp: Whisper tiny, converted once and kept in the cache.

Its publisher offers no file in whisper.cpp's format, and whisper.cpp's converter needs PyTorch.
"""

import json
import struct
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf.vocab import bytes_to_unicode

from scripts import cache, models, programs
from scripts.safetensors import tensors

REPOSITORY = "openai/whisper-tiny"
FILE = "ggml-tiny.bin"
MAGIC = 0x67676D6C
SETTINGS = (  # in the order of the file's header
    "vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers",
    "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins",
)  # fmt: skip
RENAMES = {  # applied in order
    "model.": "", ".layers.": ".blocks.", "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding", "encoder.layer_norm": "encoder.ln_post", "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln", "layer_norm": "ln", "self_attn": "attn", "encoder_attn": "cross_attn", "q_proj": "query",
    "k_proj": "key", "v_proj": "value", "out_proj": "out", "fc1": "mlp.0", "fc2": "mlp.2",
}  # fmt: skip


def tiny() -> Path:
    """Return the file of 75 MB, downloading 150 MB and converting them on first use."""
    return cache.entry("models/whisper", _build) / FILE


def _build(directory: Path) -> None:
    directory.mkdir(parents=True)
    print(f"Downloading {REPOSITORY} into {directory}, and converting it", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch, (directory / FILE).open("wb") as target:
        models.download(REPOSITORY, Path(scratch))
        convert(Path(scratch), target)


def convert(source: Path, target: BinaryIO) -> None:
    config, preprocessor, vocabulary = (
        json.loads((source / f"{name}.json").read_bytes()) for name in ("config", "preprocessor_config", "vocab")
    )
    target.write(_integers(MAGIC, *(config[name] for name in SETTINGS), True))  # the last says that it has float16
    filters = np.array(preprocessor["mel_filters"], "<f4")
    target.write(_integers(*filters.shape) + filters.tobytes())
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    target.write(_integers(len(vocabulary)))
    for token in sorted(vocabulary, key=vocabulary.get):
        target.write(_integers(len(token)) + bytes(map(byte_of.get, token)))
    for name, weights in tensors(source / "model.safetensors"):
        target.write(_tensor(name, weights))


def _tensor(name: str, weights: np.ndarray) -> bytes:
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    is_half = weights.ndim > 1 and "positional" not in name
    shape = (len(weights), 1) if "conv" in name and weights.ndim == 1 else weights.shape
    header = _integers(len(shape), len(name), is_half, *reversed(shape))
    return header + name.encode() + weights.astype("<f2" if is_half else "<f4").tobytes()


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


if __name__ == "__main__":
    programs.find("whisper-server")
    print(tiny())
