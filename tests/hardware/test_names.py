"""What names tell about cards and models, and how names are written."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.config.loading import parse
from gateway.config.models import Gpu
from gateway.hardware import weights
from gateway.hardware.cards import by_name, describe
from gateway.hardware.writing import comment, scalar


@pytest.mark.parametrize(
    ("name", "capability", "gib"),
    [
        ("Tesla V100-SXM2-16GB", 7.0, 16),
        ("v100", 7.0, 32),
        ("Tesla V100S-PCIE-32GB", 7.0, 32),
        ("NVIDIA CMP 100-210", 7.0, 16),
        ("Tesla P100-PCIE-12GB", 6.0, 12),
        ("Tesla P40", 6.1, 24),
        ("Tesla T4", 7.5, 16),
        ("NVIDIA GeForce RTX 2080 Ti", 7.5, 11),
        ("RTX3090", 8.6, 24),
        ("NVIDIA A10", 8.6, 24),
        ("NVIDIA A100 80GB PCIe", 8.0, 80),
        ("NVIDIA RTX A4000", 8.6, 16),
        ("NVIDIA L40S", 8.9, 48),
        ("NVIDIA RTX 6000 Ada Generation", 8.9, 48),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 12.0, 96),
        ("NVIDIA GH200 480GB", 9.0, 96),
        ("NVIDIA GH200 120GB", 9.0, 96),
        ("NVIDIA GH200 144G HBM3e", 9.0, 144),
        ("GH200", 9.0, 144),
        ("NVIDIA H20", 9.0, 96),
        ("NVIDIA H20-3e", 9.0, 141),
        ("NVIDIA GeForce GTX 1660 Ti", 7.5, 6),
        ("NVIDIA GeForce RTX 3050", 8.6, 8),
        ("NVIDIA GeForce RTX 3080 Laptop GPU", 8.6, 16),
        ("Quadro RTX 4000", 7.5, 8),
        ("NVIDIA RTX 4000 Ada Generation", 8.9, 20),
        ("NVIDIA TITAN Xp", 6.1, 12),
        ("Quadro P5000", 6.1, 16),
        ("Radeon VII 16 GB", None, 16),
        ("", None, None),
    ],
)
def test_a_card_by_name(name, capability, gib):
    assert by_name(name) == (capability, gib)


def test_what_the_file_says_wins_over_the_name():
    assert describe(Gpu(name="RTX 2080 Ti", memory_gib=22)) == (7.5, 22)


@pytest.mark.parametrize(
    ("model", "sparse"),
    [
        ("Qwen3.6-35B-A3B-Q8_0.gguf", True),
        ("nemotron-3.5-bolt-74b-a9b", True),
        ("mixtral:8x7b", True),
        ("gpt-oss:20b", True),
        ("Phi-3.5-MoE-instruct", True),
        ("qwen3.8-27b", False),
        ("llama3.1:8b", False),
        ("llama3b", False),
        ("DeepSeek-R1-Distill-Qwen-32B", False),
    ],
)
def test_a_mixture_by_name(model, sparse):
    assert weights.looks_sparse(model) is sparse


@pytest.mark.parametrize(
    ("model", "quantization", "gigabytes"),
    [
        ("qwen3.5-122b-a10b", "q8_0", 122),
        ("Qwen3-30B-A3B-IQ4_XS.gguf", "", 15),
        ("Qwen/Qwen2.5-72B-Instruct-AWQ", "", 36),
        ("llama-70b", "BF16", 140),
        ("smol-0.5b-8bit", "", 0.5),
        ("llama-70b", "", None),
        ("drafter", "q8_0", None),
    ],
)
def test_the_least_size_by_name(model, quantization, gigabytes):
    assert weights.least_bytes(model, quantization) == (gigabytes and gigabytes * 1e9)


NAMES = st.text("an0 :#,{}[]$'\"\\-_./é😀", min_size=1, max_size=8)


@given(NAMES, st.text(max_size=5))
@example("null", "\nkeys: 1")
@example("${HOME}", "")
@example("${a", "")
@example("$${a}", "")
@example("a: b", "")
@example("qwen3:30b", "")
def test_any_name_reads_back_as_itself(name, remark):
    text = f"lanes:\n  a: {{url: 'http://h', model: {scalar(name)}}}  {comment(remark)}\n"

    assert parse(text.encode(), Path("routes.yaml"), {}).lanes["a"].model == name
