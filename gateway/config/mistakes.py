"""A mistake in routes.yaml, in the words that an admin is shown."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

Path = tuple[str | int, ...]


class Mistake(NamedTuple):
    path: Path
    message: str
    line: int | None = None  # looked up from the path if absent

    def describe(self, source: str) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path).lstrip(".")
        place = f"{source}:{self.line}" if self.line else source
        return f"{place}: {key}: {self.message}" if key else f"{place}: {self.message}"


class ConfigError(Exception):
    def __init__(self, source: str, mistakes: Iterable[Mistake]) -> None:
        self.mistakes = sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake.line or 0)
        super().__init__("\n".join(mistake.describe(source) for mistake in self.mistakes))


def suggest(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1) or difflib.get_close_matches(word, names, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(names[:20])}" if names else "none is defined"
