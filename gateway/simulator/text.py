"""The simulated model's tokenizer, chat template and vocabulary."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

TOOL_ARGUMENTS = '{"city": "Paris", "unit": "celsius"}'

# As with real tokenizers, prose costs about a token a word, while digits and other scripts cost one a character.
_TOKEN = re.compile(r"<\|im_\w+\|>| ?[wr]\d+| ?[A-Za-z]{1,8}| ?\S|\s+")
_WORD = re.compile(r"\s*\S+|\s+")


class Token(NamedTuple):
    kind: Literal["reasoning", "content", "tool"]
    text: str


class Turn(NamedTuple):
    role: str
    text: str
    reasoning: str = ""


def count_tokens(text: str) -> int:
    """What a text costs in a prompt."""
    return len(_TOKEN.findall(text))


def tokenize(text: str) -> list[int]:
    """A token's number is its bytes, so no vocabulary is kept."""
    return [int.from_bytes(b"\1" + token.encode()) for token in _TOKEN.findall(text)]


def detokenize(tokens: Sequence[int]) -> str:
    return b"".join(token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in tokens).decode()


def words(count: int, letter: str = "w") -> str:
    """The answer that is `count` tokens long. Reasoning uses the letter "r"."""
    return " ".join(f"{letter}{number}" for number in range(count))


def split_words(text: str) -> list[str]:
    """The tokens in which a text is generated."""
    return _WORD.findall(text)


def render(turns: Sequence[Turn], *, leave_open: bool) -> str:
    """ChatML. With `leave_open` the model carries on with the last turn, where otherwise it would start its own."""
    rendered = [f"<|im_start|>{turn.role}\n{_thinking(turn)}{turn.text}" for turn in turns]
    if not leave_open:
        rendered.append("<|im_start|>assistant\n")
    return "<|im_end|>\n".join(rendered)


def _thinking(turn: Turn) -> str:
    return f"<think>{turn.reasoning}{'</think>' if turn.text else ''}" if turn.reasoning else ""
