"""What is known of a card from its name."""

import re
from functools import lru_cache
from typing import NamedTuple

from gateway.config.models import Gpu


class Card(NamedTuple):
    compute_capability: float | None = None
    memory_gib: float | None = None


# The first match counts. A card sold in several sizes has its largest, so that a guess never raises a false alarm.
# Compute capabilities follow NVIDIA's table of CUDA GPUs, for the cards that it lists.
KNOWN: dict[str, Card] = {
    r"k80": Card(3.7, 12),
    r"m40": Card(5.2, 24),
    r"g?p100": Card(6.0, 16),
    r"p40|p6000": Card(6.1, 24),
    r"p5000": Card(6.1, 16),
    r"titan xp": Card(6.1, 12),
    r"p4|p4000": Card(6.1, 8),
    r"p102": Card(6.1, 10),
    r"1080 ?ti": Card(6.1, 11),
    r"10[678]0(ti)?|p104": Card(6.1, 8),
    r"g?v100s?|pg50[03]": Card(7.0, 32),
    r"cmp ?100(hx)?": Card(7.0, 16),
    r"titan v": Card(7.0, 12),
    r"t4|quadro rtx 5000": Card(7.5, 16),
    r"titan rtx|quadro rtx 6000": Card(7.5, 24),
    r"rtx 8000": Card(7.5, 48),
    r"2080 ?ti": Card(7.5, 11),
    r"2060": Card(7.5, 12),
    r"20[78]0|quadro rtx 4000": Card(7.5, 8),
    r"1660(ti)?": Card(7.5, 6),
    r"a[18]00": Card(8.0, 80),
    r"a30": Card(8.0, 24),
    r"a40|a6000": Card(8.6, 48),
    r"a10g?|a5000|3090(ti)?": Card(8.6, 24),
    r"a4500": Card(8.6, 20),
    r"a4000|a2|a16|3080 ?(ti )?laptop": Card(8.6, 16),
    r"30[68]0(ti)?|a2000": Card(8.6, 12),
    r"30[57]0(ti)?": Card(8.6, 8),
    r"l40s?|l20|6000 ada": Card(8.9, 48),
    r"5000 ada": Card(8.9, 32),
    r"l4|4090d?": Card(8.9, 24),
    r"4000 (sff )?ada": Card(8.9, 20),
    r"4080|40[67]0 ?ti": Card(8.9, 16),
    r"4070": Card(8.9, 12),
    r"4060": Card(8.9, 8),
    r"h100 nvl": Card(9.0, 94),
    r"h[18]00": Card(9.0, 80),
    r"h200|h20 3e": Card(9.0, 141),
    r"h20": Card(9.0, 96),
    r"gh200": Card(9.0, 144),
    r"b200": Card(10.0, 192),
    r"pro 6000": Card(12.0, 96),
    r"5090d?": Card(12.0, 32),
    r"5080|50[67]0 ?ti": Card(12.0, 16),
    r"5070": Card(12.0, 12),
    r"5060": Card(12.0, 8),
}


@lru_cache(maxsize=256)
def by_name(name: str) -> Card:
    words = re.sub(r"([gr]tx)(?=\w)", r"\1 ", re.sub(r"[^a-z0-9]+", " ", name.lower()))
    # These sizes in a GH200's name are its CPU's memory. The GPU beside it has 96 GB.
    words = re.sub(r"\bgh200 (120|240|480) ?gb\b", "gh200 96gb", words)
    card = next((card for pattern, card in KNOWN.items() if re.search(rf"\b({pattern})\b", words)), Card())
    size = re.search(r"\b([1-9]\d{0,2}) ?gi?b\b", words)
    return card._replace(memory_gib=int(size[1])) if size else card


def describe(gpu: Gpu) -> Card:
    """What the entry says wins over what its name suggests."""
    known = by_name(gpu.name)
    return Card(gpu.compute_capability or known.compute_capability, gpu.memory_gib or known.memory_gib)


def spans(indices: frozenset[int] | list[int]) -> list[str]:
    """Indices as routes.yaml may write them: 0-3, 6."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def named(indices: frozenset[int] | list[int]) -> str:
    return f"GPU{'s' * (len(indices) > 1)} {', '.join(spans(indices))}"
