"""The value types of routes.yaml, each with the message for a value that is wrong."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, GetJsonSchemaHandler, SecretStr
from pydantic_core import CoreSchema

from gateway.config.addresses import base_url, is_web_address
from gateway.config.units import (
    BYTES,
    CARD_GIB,
    QUOTA_TOKENS,
    SECONDS,
    TOKENS,
    TOKENS_PER_SECOND,
    any_case,
    refuse_grouped_digits,
)

MAX_GPU_INDEX = 1023

# By each spelling in lower case, without its punctuation.
ENGINE_SPELLINGS = {
    "llamacpp": "llama.cpp",
    "llamaserver": "llama.cpp",
    "llamacppserver": "llama.cpp",
    "ollama": "ollama",
    "vllm": "vllm",
    "openai": "openai",
    "openaicompatible": "openai",
    "openaicompat": "openai",
}
PUNCTUATION = "[-_. ]"
PRIORITIES = ("high", "normal", "low")
PERIODS = ("hour", "day", "month")


@dataclass(frozen=True)
class OrText:
    """Tells the JSON Schema of the text that a field's validator also reads."""

    pattern: str

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # A list of types is one that `schema` does not widen to numbers.
        return {"anyOf": [handler(core), {"type": ["string"], "pattern": self.pattern}]}


def _gpu_range(text: object) -> range:
    match = re.fullmatch(r"(\d{1,6})(?:\s*-\s*(\d{1,6}))?", str(text).strip(), re.ASCII)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_GPU_INDEX:
        raise ValueError(f"`{text}` is not a GPU index or range; write one such as 0 or 0-3")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def gpu_indices(value: object) -> list[int]:
    """From indices and ranges in a list, or in one text as CUDA_VISIBLE_DEVICES has them."""
    if isinstance(value, list):
        return sorted({index for item in value for index in gpu_indices(str(item))})
    if not str(value).strip():
        raise ValueError("this is empty; write indices such as 0,1, or [] for the CPU")
    spans = re.split(r"\s*,\s*|(?<=\d)\s+(?=\d)", str(value).strip().removesuffix(","))
    return sorted({index for span in spans for index in _gpu_range(span)})


def _expand_gpus(value: Any) -> Any:
    return gpu_indices(value) if isinstance(value, list | str) else value


def _expand_link_group(value: Any) -> Any:
    if isinstance(value, str) and len(gpu_indices(value)) == 1:
        raise ValueError("one GPU is no group; write a list for each group, such as [[0, 1], [2, 3]]")
    return _expand_gpus(value)


def _engine_name(value: Any) -> Any:
    return ENGINE_SPELLINGS.get(re.sub(PUNCTUATION, "", value.lower()), value) if isinstance(value, str) else value


def _engine_pattern() -> str:
    gap = f"{PUNCTUATION}*"
    return f"^{gap}(?:{'|'.join(gap.join(map(any_case, spelling)) for spelling in ENGINE_SPELLINGS)}){gap}$"


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("remove the control characters from this name")
    return text


def _header_safe(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()  # a secret read from a file often ends in a newline
    if not (text.isascii() and text.isprintable()):
        raise ValueError("use printable ASCII only, since it travels in a header")
    return SecretStr(text)


def _web_address(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not (text.isprintable() and is_web_address(text)):
        raise ValueError("write a whole address, such as https://chat.example.com/hooks/abc")
    return SecretStr(text)


def _compiles(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}; escape special characters with \\") from None
    return text


Pattern = Annotated[str, AfterValidator(_compiles)]
Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
Url = Annotated[str, AfterValidator(base_url)]
Secret = Annotated[SecretStr, AfterValidator(_header_safe)]
SecretUrl = Annotated[SecretStr, AfterValidator(_web_address)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1), BeforeValidator(refuse_grouped_digits)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(refuse_grouped_digits)]
Seconds = Annotated[Positive, BeforeValidator(SECONDS.read), OrText(SECONDS.pattern)]
SecondsOrZero = Annotated[NotNegative, BeforeValidator(SECONDS.read), OrText(SECONDS.pattern)]
Tokens = Annotated[int, Field(ge=1), BeforeValidator(TOKENS.read), OrText(TOKENS.pattern)]
QuotaTokens = Annotated[int, Field(ge=1), BeforeValidator(QUOTA_TOKENS.read), OrText(QUOTA_TOKENS.pattern)]
Bytes = Annotated[int, Field(ge=1), BeforeValidator(BYTES.read), OrText(BYTES.pattern)]
CardGib = Annotated[Positive, BeforeValidator(CARD_GIB.read), OrText(CARD_GIB.pattern)]
Rate = Annotated[Positive, BeforeValidator(TOKENS_PER_SECOND.read), OrText(TOKENS_PER_SECOND.pattern)]
Floor = Annotated[NotNegative, BeforeValidator(TOKENS_PER_SECOND.read), OrText(TOKENS_PER_SECOND.pattern)]
Gpus = Annotated[list[int], BeforeValidator(_expand_gpus, json_schema_input_type=list[int | str] | int | str)]
LinkGroup = Annotated[list[int], BeforeValidator(_expand_link_group, json_schema_input_type=list[int | str] | str)]
EngineName = Annotated[
    Literal["llama.cpp", "ollama", "vllm", "openai"], BeforeValidator(_engine_name), OrText(_engine_pattern())
]
PeriodName = Annotated[
    Literal["hour", "day", "month"], BeforeValidator(_lower_case), OrText(f"^(?:{'|'.join(map(any_case, PERIODS))})$")
]
PriorityName = Annotated[
    Literal["high", "normal", "low"],
    BeforeValidator(_lower_case),
    OrText(f"^(?:{'|'.join(map(any_case, PRIORITIES))})$"),
]
