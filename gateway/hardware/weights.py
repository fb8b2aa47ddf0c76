"""What a model's name and quantization suggest. These guesses feed findings, never admission."""

import re
from functools import lru_cache

# (total, active) routed experts, from the publishers' config.json files. The first match counts.
EXPERTS = {
    r"gemma.?4.26b": (128, 8),
    r"qwen.?3\.[56].(35b|122b)": (256, 8),
    r"qwen.?3\.5.397b": (512, 10),
    r"qwen.?3.(30b|235b)": (128, 8),
    r"qwen.?3.coder.480b": (160, 8),
    r"gpt.oss.20b": (32, 4),
    r"gpt.oss.120b": (128, 4),
    r"deepseek.v3|glm.5|minimax.m2\.[57]": (256, 8),
    r"deepseek.v4.flash": (256, 6),
    r"deepseek.v4.pro": (384, 6),
    r"kimi.k2": (384, 8),
    r"kimi.k3": (896, 16),
    r"nemotron.3(.nano|\.5.lightning).30b": (128, 6),
    r"nemotron.3.super.120b": (512, 22),
    r"llama.?4.scout": (16, 1),
    r"llama.?4.maverick": (128, 1),
    r"mixtral": (8, 2),
    r"granite.3\.1.1b.a400m": (32, 8),
}
SPARSE = re.compile(r"\d[bt].a\d+(\.\d+)?[bm](?![a-z])|(?<![a-z0-9])\d+x\d+(\.\d+)?b|(?<![a-z])moe(?![a-z])|gpt.oss")
PARAMETERS = re.compile(r"(?<![a-z0-9.])(\d{1,4}(?:\.\d+)?)b(?![a-z0-9])")
BITS = re.compile(r"(?<![a-z0-9])(?:i?q|b?f|(?:mx|nv)?fp|int|w)([1-8]|16|32)(?!\d)|(?<![a-z0-9])([1-8]).?bit")
# vLLM's kernels, and the compute capability that each needs
KERNELS = {
    r"mxfp4": ("MXFP4", 8.0),
    r"awq": ("AWQ", 7.5),
    r"marlin": ("Marlin", 7.5),
    r"fp8": ("FP8", 7.5),
    r"w4a16|compressed.tensors": ("compressed-tensors", 7.5),
}


@lru_cache(maxsize=2048)
def known_experts(model: str) -> tuple[int, int] | None:
    return next((counts for pattern, counts in EXPERTS.items() if re.search(pattern, model.lower())), None)


def looks_sparse(model: str) -> bool:
    return bool(SPARSE.search(model.lower()) or known_experts(model))


def least_bytes(model: str, quantization: str) -> float | None:
    """A lower bound on the weights: parameters times nominal bits. Real formats add scales, so they are larger."""
    parameters = max(map(float, PARAMETERS.findall(model.lower())), default=0)
    bits = _bits(quantization.lower()) or _bits(model.lower())
    return parameters * 1e9 * bits / 8 if parameters and bits else None


def _bits(text: str) -> int | None:
    found = [int(first or second) for first, second in BITS.findall(text)]
    if re.search(r"awq|gptq", text) and 8 not in found:
        found.append(4)  # these formats have 4 bits unless they say 8
    return min(found, default=None)


def kernel(text: str) -> tuple[str, float] | None:
    return next((needs for pattern, needs in KERNELS.items() if re.search(pattern, text.lower())), None)
