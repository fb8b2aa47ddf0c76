"""Reads YAML into plain data, remembering the line of every key.

Scalars stay text, so that a model called `no` or `3.10` keeps its name. The models turn text into numbers and
booleans where a field wants them.
"""

import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader, ReaderError

from gateway.config import comments, slips
from gateway.config.mistakes import Mistake, Path

MAX_DEPTH = 20
MAX_NODES = 500_000  # anchors can multiply a small file without limit
VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
NAMED_SECTIONS = ("hosts", "lanes", "routes", "keys")
VERBATIM_KEYS = ("prompt", "require", "reply")  # templates and patterns, in which $ and braces mean something else
TEXT_KEYS = ("key", "second_key", "api_key", "agent_token", "model", "exclusive")
UNSET_URL = "http://variable-not-set.invalid"
NULL_TAG = "tag:yaml.org,2002:null"
FOREIGN_TAG = re.compile(r"!.|tag:yaml.org,2002:(?!(str|int|float|bool|null|timestamp|merge|value|yaml)$)")
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
CURLY_ADVICE = 'these are curly (smart) quotes, which YAML takes as part of the text; retype them as " or remove them'
END_OF_DOCUMENT = re.compile(r"^\.\.\.(\s|$)", re.MULTILINE)
DOS_END_OF_FILE = b"\x1a"
# The settings that restrict an API key, each with what its absence grants.
RESTRICTIONS = {
    "routes": "every route",
    "priority": "any priority",
    "max_streams": "any number of streams",
    "max_floor": "any floor",
    "quota": "any number of tokens",
    "expires": "no end",
}
UNSET_QUOTA = {"tokens": "1", "per": "day"}  # both are required, so offline an unset variable needs a stand-in


class Unreadable(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        self.mistake = Mistake((), message, line)


class Document:
    """With `offline`, a variable that is not set is no mistake: its value is left out or stood in for."""

    def __init__(self, raw: bytes, environment: Mapping[str, str], offline: bool = False) -> None:
        self.mistakes: list[Mistake] = []
        self.warnings: list[Mistake] = []  # likely mistakes that widen no access, with which the file still loads
        self.blank: list[Path] = []  # keys with no value, which count as absent
        self._sections: dict[str, tuple[Node, Node]] = {}  # the top level's keys and values
        self._text = _text_of(raw)
        self._lines: dict[Path, int] = {}
        self._environment = environment
        self._offline = offline
        self._nodes = 0
        self._root = _compose(self._text)
        self.data = self._value(self._root, ())

    def line_of(self, path: Path) -> int:
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def has_commented_entries(self, section: str) -> bool:
        """Whether a section is empty only because its entries are commented out."""
        if section not in self._sections or self.data.get(section):
            return False
        return comments.hide_entries(self._text.split("\n"), *self._sections[section])

    @property
    def ends_with_line_break(self) -> bool:
        return self._text.endswith("\n")

    def open_end(self) -> Path | None:
        """The last section and entry, as far as more text could go on in them. None if the file shows that it is whole.

        A closing brace shows it, and so does YAML's mark for the end of a document.
        """
        if not _is_block_mapping(self._root) or END_OF_DOCUMENT.search(self._text):
            return None
        path: Path = ()
        key, node = self._root.value[-1]
        while _is_block_mapping(node) and len(path) < 2:
            path = (*path, key.value)
            key, node = node.value[-1]
        return path

    def _value(self, node: Node, path: Path) -> Any:
        self._nodes += 1
        if len(path) > MAX_DEPTH or self._nodes > MAX_NODES:
            raise Unreadable("this nests or repeats too much; check its anchors", node.start_mark.line + 1)
        if isinstance(node, MappingNode):
            return self._mapping(node, path)
        if isinstance(node, SequenceNode):
            self._lines |= {(*path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)}
            items = [self._value(item, (*path, i)) for i, item in enumerate(node.value)]
            return [item for item in items if item is not None]
        return node.value if path and path[-1] in VERBATIM_KEYS else self._scalar(node, path)

    def _scalar(self, node: Node, path: Path) -> str | None:
        is_prose = path[-2:-1] == ("choices",)
        text = node.value if is_prose else self._without_curly_quotes(node, path)
        if FOREIGN_TAG.match(str(node.tag)) and not VARIABLE.search(text):
            fix = "write ${NAME} to read a variable, or put text that starts with ! in quotes"
            self.mistakes.append(Mistake(path, f"YAML tags such as !ENV and !secret are not supported; {fix}"))
        else:
            self._check_for_slips(text, path)
        expanded = self._expand(text, path)
        is_plain = isinstance(node, ScalarNode) and not node.style
        return _typed(expanded) if expanded and is_plain and _is_request_field(path) else expanded

    def _without_curly_quotes(self, node: Node, path: Path) -> str:
        """Reports them, and reads on without them so that one mistake does not look like several."""
        text: str = node.value
        is_quoted = isinstance(node, ScalarNode) and node.style
        if is_quoted or not text or text[0] not in CURLY_QUOTES:
            return text
        self.mistakes.append(Mistake(path, CURLY_ADVICE, node.start_mark.line + 1))
        return text.strip(CURLY_QUOTES)

    def _check_for_slips(self, text: str, path: Path) -> None:
        match path:
            case ("keys", _, "key" | "second_key"):
                if slip := self._empty_variables(text) or slips.in_client_key(self._as_written(text)):
                    self.mistakes.append(Mistake(path, slip))
            case ("keys", _, setting, *_) if setting in RESTRICTIONS:
                if slip := self._empty_variables(text):
                    self.mistakes.append(Mistake(path, slip))
            case ("lanes", _, "api_key") | ("hosts", _, "agent_token"):
                if slip := slips.in_server_key(self._as_written(text)):
                    self.warnings.append(Mistake(path, slip, self.line_of(path)))

    def _as_written(self, secret: str) -> str:
        """The part of a secret that comes from the file. What a variable holds is never judged, so 0 stands for it."""

        def stand_in(variable: re.Match[str]) -> str:
            escaped, name, default = variable.groups()
            uses_default = default and not escaped and not self._environment.get(name)
            return default if uses_default else "0"

        return VARIABLE.sub(stand_in, secret).strip()

    def _empty_variables(self, text: str) -> str | None:
        """`sk-${KEY}` with an empty KEY would be the key `sk-`."""
        variables = [match for match in VARIABLE.finditer(text) if not match[1]]
        if variables and not any(self._replacement(match).strip() for match in variables):
            return f"the variable {variables[0][2]} is empty; give it a value"
        return None

    def _mapping(self, node: MappingNode, path: Path) -> dict[str, Any]:
        mapping = {}
        entries = self._entries(node, path)
        if not path:
            self._sections = entries
        for name, (key, value) in entries.items():
            if not path and name.startswith("x-"):
                continue  # a home for anchors
            self._lines[*path, name] = key.start_mark.line + 1
            if str(value.tag) != NULL_TAG or (name == "model" and value.value not in ("", "~")):
                if (item := self._value(value, (*path, name))) is not None:
                    mapping[name] = item
            elif len(path) == 1 and path[0] in NAMED_SECTIONS and ":" not in name:
                mapping[name] = {}
            elif ":" in name:  # what follows the colon may be a secret
                line = self._lines[*path, name]
                self.mistakes.append(Mistake((*path, name.partition(":")[0]), "put a space after the colon", line))
            elif len(path) == 2 and path[0] == "keys" and _lifts_restriction(name, value):
                cause = f"this has no value, which would give the key {RESTRICTIONS[name]}"
                fix = "list its routes, write [] for none" if name == "routes" else "give it one"
                self.mistakes.append(Mistake((*path, name), f"{cause}; {fix}, or remove the line if you mean that"))
            else:
                self.blank.append((*path, name))
        return mapping

    def _entries(self, node: MappingNode, path: Path, depth: int = 0) -> dict[str, tuple[Node, Node]]:
        """The keys of a mapping, with those that `<<` merges in."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._nodes += 1
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise Unreadable('a key must be plain text; write a variable as "${NAME}", in quotes', line)
            name = self._without_curly_quotes(key, path)
            if key.value == "<<" and not key.style:
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode) or depth > MAX_DEPTH or self._nodes > MAX_NODES:
                        raise Unreadable("`<<` must name the anchor of another mapping", line)
                    merged = self._entries(source, path, depth + 1) | merged
            elif name in own:
                first = own[name][0].start_mark.line + 1
                self.mistakes.append(Mistake((*path, name), f"duplicate key, first on line {first}; keep one", line))
            else:
                own[name] = (key, value)
        return merged | own

    def _replacement(self, variable: re.Match[str]) -> str:
        """One that is not set stays as it is written."""
        escaped, name, default = variable.groups()
        if escaped:
            return variable[0][1:]
        if default is not None:
            return self._environment.get(name) or default
        return self._environment.get(name, variable[0])

    def _expand(self, text: str, path: Path) -> str | None:
        required = (match[2] for match in VARIABLE.finditer(text) if not match[1] and match[3] is None)
        unset = [name for name in required if name not in self._environment]
        if not unset:
            return VARIABLE.sub(self._replacement, text)
        if not self._offline:
            fix = f"export it, or give a default: ${{{unset[0]}:-value}}"
            self.mistakes.append(Mistake(path, f"the variable {unset[0]} is not set; {fix}"))
        if path and path[-1] in ("url", "agent"):
            return UNSET_URL
        if path[:1] == ("keys",) and path[2:-1] == ("quota",):
            return UNSET_QUOTA.get(str(path[-1]))
        is_name = bool(path) and isinstance(path[-1], int) and not {"gpus", "nvlink"} & set(path)
        # No variable can hold a list or a mapping, so offline these must fail as they would when served.
        is_structure = not path or path[-1] in ("routes", "keys", "quota") or path[:-1] == ("keys",)
        return f"${{{unset[0]}}}" if is_structure or path[-1] in TEXT_KEYS or is_name else None


def _is_block_mapping(node: Node) -> bool:
    return isinstance(node, MappingNode) and not node.flow_style


def _is_request_field(path: Path) -> bool:
    match path:
        case ("routes", _, "defaults" | "overrides", _, *_) | ("other_models", "defaults" | "overrides", _, *_):
            return True
    return False


def _typed(text: str) -> Any:
    """A request's fields have no model to convert them, so there an unquoted number or boolean is taken as one."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not NUMBER.fullmatch(text):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _lifts_restriction(name: str, null: Node) -> bool:
    """A written `null` plainly says "no limit", except under `routes`, where it could as well mean "none"."""
    return name == "routes" or (name in RESTRICTIONS and null.value == "")


def _text_of(raw: bytes) -> str:
    """YAML's own reader decodes the file. Every kind of line ending becomes \\n."""
    reader = Reader(None)
    try:
        reader.stream = raw.removesuffix(DOS_END_OF_FILE)
    except ReaderError as error:
        raise _character_error(error, raw, reader.encoding or "utf-8") from None
    text: str = reader.prefix(len(raw)).strip("\ufeff\0")  # it keeps a byte order mark, and marks the end with NUL
    return re.sub(r"\r+\n?", "\n", text)


def _character_error(error: ReaderError, raw: bytes, encoding: str) -> Unreadable:
    not_text = "this is not UTF-8, or UTF-16 with a byte order mark; save the file as UTF-8"
    if error.encoding != "unicode":  # it could not be decoded, and the position counts bytes
        return Unreadable(not_text, raw.count(b"\n", 0, error.position) + 1)
    line = raw.decode(encoding).count("\n", 0, error.position) + 1
    return Unreadable(not_text if error.character == 0 else "this line holds a control character; remove it", line)


def _compose(text: str) -> Node:
    try:
        root: Node | None = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n")) from None
    except RecursionError:
        raise Unreadable("this nests too deeply to be a routes file") from None
    if root is None:
        raise Unreadable("the file is empty; the smallest is `lanes: {local: {url: http://localhost:11434}}`", 1)
    return root


def _syntax_error(error: MarkedYAMLError, lines: list[str]) -> Unreadable:
    """Never quotes the line, which may hold a secret."""
    index = min((error.problem_mark or error.context_mark).line, len(lines) - 1)
    indentation = lines[index].removesuffix(lines[index].lstrip())
    if "\t" in indentation or ("\t" in lines[index] and "\\t" in str(error.problem)):
        return Unreadable("YAML does not allow a tab here; use spaces", index + 1)
    if re.search(rf"[:,\[{{]\s*[{CURLY_QUOTES}]", lines[index]):
        return Unreadable(CURLY_ADVICE, index + 1)
    if re.search(r":\s+([%@`]|\{\{|\{%)", lines[index]):
        fix = "write ${NAME} to read a variable, or put the text in quotes"
        return Unreadable(f"a value cannot start with %, @, ` or {{{{; {fix}", index + 1)
    if re.search(r"[{\[].*[^\"']\$\{", lines[index]):
        return Unreadable('inside { } or [ ], put the variable in quotes: "${NAME}"', index + 1)
    for number, line in enumerate(lines[: index + 1], start=1):
        if re.match(r"\s*[\w-]+:\u00a0|\s*\u00a0", line):
            return Unreadable("this line has a no-break space, as text copied from a page can; retype it", number)
    if lines[index].startswith("```"):
        return Unreadable("this is a Markdown code fence, not YAML; remove it", index + 1)
    if "undefined alias" in str(error.problem):
        return Unreadable("no anchor defines this alias; put a value that starts with * in quotes", index + 1)
    if "tag" in f"{error.context} {error.problem}":  # YAML's own message would quote it
        return Unreadable("this is read as a YAML tag; put a value that starts with ! in quotes", index + 1)
    opened = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return Unreadable(f"not valid YAML: {error.problem}{opened}; check indentation, quotes and brackets", index + 1)
