"""Which of Ollama's built-in output parsers leave the first words after a prefill as the model wrote them.

Others take them for the start of a message, and trim the space or file them as reasoning.
"""

import re
from collections.abc import Mapping
from typing import Any

EXACT_PARSERS = frozenset({
    "passthrough", "cogito", "deepseek3", "functiongemma", "gemma4", "gemma4-no-thinking", "lfm2", "lfm2-thinking",
    "ministral", "nemotron-3-nano", "nemotron-3.5-nano", "olmo3", "olmo3-think", "ornith", "qwen3-coder",
    "qwen3-vl-instruct", "qwen3-vl-thinking", "qwen3.5",
})  # fmt: skip
PARSED_BY_DEFAULT = ("gptoss", "gpt-oss", "laguna")  # families whose parser is not exact, if the Modelfile names none


def joins_exactly(shown: Mapping[str, Any]) -> bool:
    """`shown` is a model's /api/show."""
    if named := re.search(r"^PARSER\s+(\S+)", shown.get("modelfile") or "", re.MULTILINE):
        return named[1] in EXACT_PARSERS
    families = (shown.get("model_info") or {}).get("general.architecture"), (shown.get("details") or {}).get("family")
    return not any(family in PARSED_BY_DEFAULT for family in families)
