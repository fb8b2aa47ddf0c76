"""A small real mixture of experts, with 8 of 32 active: Granite 3.1 1B-A400M, converted once and kept in the cache.

Its publisher offers no GGUF file. Ollama cannot convert it, and llama.cpp's converter needs PyTorch.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from scripts import cache, models
from scripts.safetensors import tensors

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILE = "granite-3.1-1b-a400m-Q8_0.gguf"
ARCHITECTURE = gguf.MODEL_ARCH.GRANITE_MOE
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def granite() -> Path:
    """Return the Q8_0 file of 1.4 GB, downloading 2.7 GB and converting them on first use."""
    return cache.entry("models/granite", _build) / FILE


def _build(directory: Path) -> None:
    directory.mkdir(parents=True)
    print(f"Downloading {REPOSITORY} into {directory}, and converting it", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        models.download(REPOSITORY, Path(scratch))
        convert(Path(scratch), directory / FILE)


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    _add_settings(writer, config)
    _add_tokenizer(writer, source)
    for name, weights in _in_llama_cpps_layout(source / "model.safetensors", config):
        if weights.ndim == 1 or "ffn_gate_inp" in name:  # norms and routers stay exact
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def _in_llama_cpps_layout(path: Path, config: dict) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in tensors(path):
        parts = name.split(".")
        if parts[-2] == "input_linear":  # each expert's gate and up matrices, one above the other
            for half, matrices in zip(("gate", "up"), np.split(weights, 2, axis=1), strict=True):
                yield f"blk.{parts[2]}.ffn_{half}_exps.weight", matrices
            continue
        if count := heads.get(parts[-2]):  # llama.cpp rotates neighbouring rows, and not a head's two halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        yield names.get_name(name, try_suffixes=(".weight",)), weights


if __name__ == "__main__":
    print(granite())
