"""The templates of steps. Only {name} is special, so JSON in a prompt needs no escaping; {{name}} gives {name}."""

import re
from collections.abc import Mapping

PLACEHOLDER_NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_TOKEN = re.compile(rf"\{{(\{{{PLACEHOLDER_NAME}\}})\}}|\{{({PLACEHOLDER_NAME})\}}")


def placeholders(template: str) -> list[str]:
    return [match[2] for match in _TOKEN.finditer(template) if match[2]]


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a value stay text."""
    return _TOKEN.sub(lambda match: match[1] or values[match[2]], template)


def around(template: str, name: str) -> tuple[str, str] | None:
    """The templates before and after a placeholder, if it occurs exactly once."""
    matches = [match for match in _TOKEN.finditer(template) if match[2] == name]
    return (template[: matches[0].start()], template[matches[0].end() :]) if len(matches) == 1 else None
