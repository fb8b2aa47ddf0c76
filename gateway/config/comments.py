"""Tells a section whose entries are all commented out from one that was left empty on purpose."""

import re
from itertools import takewhile

from ruamel.yaml.nodes import MappingNode, Node

_INDENTED = re.compile(r"\s|#+\s\s")
# Where indentation or braces put a comment inside the section: `# ops:`, or any line with `key:` or `lanes:`.
_ENTRY = re.compile(r"""\s*#[#\s]*[^\s:]+\s*:\s*($|[{&#])|\s*#.*\b(key|lanes)["']?\s*:""")
# Any other comment may be prose or the next section, so only `# ops: {key: ...}` or `# key: ...` counts.
_PLAIN_ENTRY = re.compile(
    r"""#.*[{,]\s*["']?(key|lanes|steps|dispatch)["']?\s*:|#+\s*(key:\s*\S+\s*(#|$)|lanes:\s*\[)"""
)


def hide_entries(lines: list[str], name: Node, value: Node) -> bool:
    """Whether the section that `name` starts has no entries, and comments that look like some."""
    first = name.start_mark.line
    if isinstance(value, MappingNode):
        between_braces = [] if value.value else lines[first : value.end_mark.line]
        return any(_ENTRY.match(_comment_in(line)) for line in between_braces)
    below = list(takewhile(_is_blank_or_comment, lines[first + 1 :]))
    if any(_ENTRY.match(line) for line in below if _INDENTED.match(line)):
        return True
    return any(_PLAIN_ENTRY.match(_comment_in(line)) for line in [lines[first], *below])


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _comment_in(line: str) -> str:
    _, mark, comment = line.partition("#")
    return mark + comment
