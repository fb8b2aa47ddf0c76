"""Reads a job's file: splits it into lines, checks each, and notes what is needed to order them. It does no I/O."""

import codecs
import hashlib
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gateway.core.model import prefixes
from gateway.domain import Refusal
from gateway.jobs.nouns import ENDPOINTS, MAX_LINES, Problem
from gateway.protocols import PROTOCOLS
from gateway.protocols.json_limits import check_shape
from gateway.protocols.surrogates import without_lone_surrogates

MOST_PROBLEMS = 20
MOST_MODELS = 1000
MOST_NUMBERED = 10 * MAX_LINES  # lines, with the blank ones
LONGEST_MODEL = 256  # characters
JSONL = "A job's file is JSON Lines: one request on each line, as a JSON object."
# What a file that is something else begins with.
OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{"): "The file is UTF-16. Save it as UTF-8.",
    (b"\x1f\x8b", b"PK\x03\x04"): f"The file is compressed, or a spreadsheet. {JSONL}",
    (b"[",): f"The file is a JSON array. {JSONL}",
}


class Envelope(Struct):
    custom_id: str
    url: str
    body: Raw
    method: str = "POST"


class _Body(Struct):
    model: str
    stream: Any = None


class Entry(NamedTuple):
    """A line that has passed."""

    blocks: bytes  # of its prompt; see `prefixes`
    length: int  # of its prompt, in bytes
    start: int  # these two are bytes of the file
    size: int


class _Bad(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.problem = Problem(code, message, param=param)


def envelope_of(text: bytes) -> Envelope:
    return msgspec.json.decode(without_lone_surrogates(text), type=Envelope)


class Reading:
    """Takes a file a piece at a time. It keeps no text but that of the line which it is in."""

    def __init__(self, endpoint: str, max_line_bytes: int) -> None:
        self.problems: list[Problem] = []
        self.by_model: dict[str, list[Entry]] = defaultdict(list)
        self.first_line: dict[str, int] = {}  # of each model
        self.has_given_up = False
        self._endpoint = endpoint
        self._max_line_bytes = max_line_bytes
        self._line_of_id: dict[bytes, int] = {}  # by a hash, since an id may be long
        self._open_line = bytearray()
        self._start = 0  # of that line
        self._number = 0  # of the line before it

    def feed(self, data: bytes) -> None:
        for piece in data.splitlines(keepends=True):
            if self._open_line.endswith(b"\n") or (self._open_line.endswith(b"\r") and piece != b"\n"):
                self._end_line()
            self._open_line += piece
        if len(self._open_line) > self._max_line_bytes + len(b"\r\n"):
            self._end_line()

    def close(self) -> None:
        self._end_line()
        if not (self.problems or self.by_model):
            self.problems.append(Problem("empty_file", f"The file has no requests. {JSONL}"))

    def _end_line(self) -> None:
        whole, start = bytes(self._open_line), self._start
        self._open_line.clear()
        self._start, self._number = start + len(whole), self._number + 1
        text = whole.removeprefix(codecs.BOM_UTF8)  # of any line, as files get joined
        if self.has_given_up or not (text.strip() or self._number > MOST_NUMBERED):
            return
        try:
            self._check_limits(text)
            self._add(text, start + len(whole) - len(text))
        except _Bad as bad:
            bad.problem.line = self._number
            self.problems.append(bad.problem)
            self.has_given_up |= len(self.problems) >= MOST_PROBLEMS

    def _check_limits(self, text: bytes) -> None:
        """What is found here is wrong with the whole file, so no later line is looked at."""
        is_first = not (self._line_of_id or self.problems)
        if is_first and (what := _other_format(text.strip())):
            code, message = "invalid_json_line", what
        elif len(text.rstrip(b"\r\n")) > self._max_line_bytes:
            code, message = "invalid_request", f"The line is over the limit of {self._max_line_bytes} bytes."
        elif len(self._line_of_id) >= MAX_LINES or self._number > MOST_NUMBERED:
            code, message = "invalid_request", f"A file may have {MAX_LINES:,} requests, and few blank lines. Split it."
        elif len(self.by_model) > MOST_MODELS:
            code, message = "invalid_request", f"A file may name {MOST_MODELS:,} models. Split it."
        else:
            return
        self.has_given_up = True
        raise _Bad(code, message)

    def _add(self, text: bytes, start: int) -> None:
        envelope, body = _parse(text)
        name = hashlib.blake2b(envelope.custom_id.encode(), digest_size=16).digest()
        if (earlier := self._line_of_id.setdefault(name, self._number)) != self._number:
            raise _Bad("duplicate_custom_id", f"Line {earlier} has the same `custom_id`.", "custom_id")
        if envelope.method.upper() != "POST":
            raise _Bad("invalid_request", "`method` must be POST.", "method")
        if envelope.url != self._endpoint:
            raise _Bad("invalid_url", f"`url` must be the job's endpoint, {self._endpoint}.", "url")
        if body.stream:
            raise _Bad("streaming_unsupported", "A line of a job cannot stream.", "body.stream")
        if len(body.model) > LONGEST_MODEL or not body.model.isprintable():
            raise _Bad("model_not_found", "No model can have this name.", "body.model")
        pieces = self._prompt_of(envelope)
        self.first_line.setdefault(body.model, self._number)
        self.by_model[body.model].append(Entry(prefixes.chain(pieces, b"")[0], sum(map(len, pieces)), start, len(text)))

    def _prompt_of(self, envelope: Envelope) -> list[bytes]:
        try:
            request = PROTOCOLS[ENDPOINTS[self._endpoint]](bytes(envelope.body))
        except Refusal:
            return []  # it will fail alone, with the same error as it would get by itself
        return [piece.encode(errors="replace") for piece in request.text.pieces]


def _parse(text: bytes) -> tuple[Envelope, _Body]:
    within = ""
    try:
        check_shape(text)
        text.decode()
        envelope, within = envelope_of(text), "body."
        return envelope, msgspec.json.decode(envelope.body, type=_Body)
    except UnicodeDecodeError:
        raise _Bad("invalid_json_line", "The line is not UTF-8. Save the file as UTF-8.") from None
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if "missing required" in problem:
            name = within + problem.split("`")[1]
            raise _Bad("missing_required_parameter", f"The line has no `{name}`.", name) from None
        name = (within + path.rstrip("`")).rstrip(".")
        raise _Bad("invalid_request", f"{problem}{f' at `{name}`' if name else ''}.", name or None) from None
    except (ValueError, Refusal) as error:
        raise _Bad("invalid_json_line", f"The line is not one JSON object: {str(error).rstrip('.')}.") from None


def _other_format(first_line: bytes) -> str | None:
    if known := next((what for starts, what in OTHER_FORMATS.items() if first_line.startswith(starts)), None):
        return known
    if first_line == b"{":
        return f"The file's JSON is spread over several lines. {JSONL}"
    if not first_line.startswith(b"{") and any(mark in first_line for mark in b",;\t"):
        return f"The file looks like a CSV. {JSONL}"
    return None
