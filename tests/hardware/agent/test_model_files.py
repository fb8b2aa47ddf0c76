"""Expert counts from model files."""

import json
import os
import struct

import pytest

from gateway.hardware.agent import model_files
from gateway.hardware.agent.model_files import ModelFile
from gateway.hardware.agent.processes import Process
from tests.hardware.agent.gguf import gguf

MOE = {"general.architecture": "qwen3moe", "qwen3moe.expert_count": 128, "qwen3moe.expert_used_count": 8}
CLUTTER = {"tokens": ["a", "é" * 300], "scores": [1, 2, 3], "nested": [["a"], ["b"]], "scale": 0.5, "text": "x" * 9000}


@pytest.mark.parametrize(
    ("values", "experts"),
    [
        (MOE, (128, 8)),
        (CLUTTER | dict(reversed(MOE.items())), (128, 8)),
        ({"general.architecture": "llama"} | CLUTTER, None),
        (MOE | {"qwen3moe.expert_count": 0, "qwen3moe.expert_used_count": 0}, None),
        (MOE | {"general.architecture": "llama"}, None),
    ],
)
def test_a_gguf_header(tmp_path, values, experts):
    (tmp_path / "m").write_bytes(gguf(values))

    assert model_files.read(tmp_path / "m") == ModelFile(experts)


@pytest.mark.parametrize(
    ("flags", "experts"),
    [
        (["--hf-overrides", '{"text_config": {"top_k_experts": 4}}'], (128, 4)),
        (["--hf_overrides.text_config.top_k_experts=2", "--hf-overrides.text_config.num_experts", "64"], (64, 2)),
        (["--hf-overrides", "{"], (128, 8)),
        (["--hf-overrides", "[4]", "--hf-overrides.model_type", "x"], (128, 8)),
    ],
)
def test_vllms_flags_override_a_config_json(tmp_path, flags, experts):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"num_experts": 128, "top_k_experts": 8}}))

    assert model_files.read(tmp_path, Process(flags).model_overrides).experts == experts


def test_a_damaged_header_says_nothing(tmp_path):
    whole, start = gguf({"tokens": ["a", "b"]} | MOE), b"GGUF" + struct.pack("<IQQ", 3, 0, 1)
    endless = [
        start + struct.pack("<Q", 2**64 - 1),
        start + struct.pack("<QIIQ", 0, 9, 8, 2**62),
        start + struct.pack("<QI", 0, 77),
        start + struct.pack("<QI", 0, 9) + struct.pack("<IQ", 9, 1) * 5000,
    ]
    for data in [*(whole[:length] for length in range(len(whole))), *endless, b"GGML" + whole[4:]]:
        (tmp_path / "m").write_bytes(data)
        assert model_files.read(tmp_path / "m") is None


def test_only_plain_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")  # opening it would block

    assert [model_files.read(tmp_path / name) for name in ("pipe", "absent", ".", "nul\0", "x" * 5000)] == [None] * 5


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_local_experts": 8, "num_experts_per_tok": 2}, ModelFile((8, 2))),
        ({"num_experts": None, "text_config": {"num_experts": 128, "top_k_experts": 8}}, ModelFile((128, 8))),
        ({"n_routed_experts": 896, "num_experts_per_token": 16, "text_config": None}, ModelFile((896, 16))),
        (
            {"moe_num_experts": 64, "moe_k": 6, "quantization_config": {"quant_method": "awq"}},
            ModelFile((64, 6), "awq"),
        ),
        ({"text_config": {"num_experts": None, "top_k_experts": None}}, ModelFile()),
        ({"num_experts": 64, "moe_topk": [8, 8]}, ModelFile()),
        ([], None),
    ],
)
def test_a_config_json(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert model_files.read(tmp_path) == expected


def test_a_repository_is_found_in_the_hub_cache(tmp_path):
    snapshot = tmp_path / "hub/models--Qwen--Qwen3-30B-A3B/snapshots/0a1b"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")

    assert model_files.in_hub_cache("Qwen/Qwen3-30B-A3B", {"HF_HOME": str(tmp_path)}) == snapshot
    assert model_files.in_hub_cache("Qwen/Other", {"HF_HOME": str(tmp_path)}) is None
