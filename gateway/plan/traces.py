"""Reads public request traces, in their publishers' formats."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from gateway.plan.errors import CannotPlan

T = TypeVar("T")

BLOCK = 512  # prompt tokens that one of Mooncake's `hash_ids` stands for
BAILIAN_BLOCK = 16
BLOCK_SIZES = [1 << power for power in range(14)]
PER_SECOND = {"timestamp_s": 1, "timestamp_ms": 1000}  # the names by which a trace can give its own unit
# Requests a second. Mooncake's traces have 3 to 7, and one that is read in the wrong unit is out by 1,000 times.
SLOWEST, FASTEST = 1 / 600, 15
ENOUGH_FOR_A_RATE = 10  # requests
EPOCH_SECONDS = range(10**9, 10**10)
MOST_TOKENS = 10_000_000  # in one prompt or reply
SEPARATORS = ",;\t"  # as spreadsheets save them
AZURE_COLUMNS = {name.lower(): name for name in ("TIMESTAMP", "ContextTokens", "GeneratedTokens")}
GROUPED = re.compile(r"\d{1,3}\.\d{3}")  # 12.000 may be twelve, or twelve thousand
NO_TIME_OF_DAY = re.compile(r"[\d.-]+")  # a date alone, or a number, whose digits could pass for a date
FORMATS = (
    "an Azure LLM inference trace (.csv, from github.com/Azure/AzurePublicDataset) "
    "or a Mooncake or Bailian trace (.jsonl, from github.com/kvcache-ai/Mooncake or "
    "github.com/alibaba-edu/qwen-bailian-usagetraces-anon)"
)


class BadTrace(CannotPlan):
    """A trace cannot be used."""


class Request(NamedTuple):
    at: float  # seconds
    prompt: int  # tokens
    reply: int  # tokens
    session: str
    blocks: tuple[str, ...] = ()
    """Names for the prompt's first blocks. Blocks with one name have one text; the rest of a prompt is new."""
    block: int = BLOCK  # tokens in each of those


class _Line(NamedTuple):
    """A request of a .jsonl file, whose units only the whole file shows."""

    name: str
    clock: str  # the field that has its time
    time: float
    prompt: int
    reply: int
    hashes: list[int]
    chat: tuple[str, str] | None  # Bailian's ids for this turn and the one before


def read(path: Path) -> list[Request]:
    """The requests of a trace file, in order of arrival."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".jsonl"):
        raise BadTrace(f"{path} ends in neither .csv nor .jsonl. Name {FORMATS}.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if suffix == ".csv":
                requests = list(_parsed(path, _csv_rows(file), _azure_request))
            else:
                lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                requests = _json_requests(path, list(_parsed(path, lines, _json_line)))
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise BadTrace(f"Cannot read {path}: {error}. Name {FORMATS}.") from None
    if not requests:
        raise BadTrace(f"{path} holds no requests. Name {FORMATS}.")
    return sorted(requests)


def _parsed(path: Path, rows: Iterable[tuple[int, Any]], parse: Callable[[Any, str], T]) -> Iterator[T]:
    for number, row in rows:
        try:
            yield parse(row, f"line {number}")
        except KeyError as error:
            raise BadTrace(f"{path}, line {number}: there is no {error}. Name {FORMATS}.") from None
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise BadTrace(f"{path}, line {number}: {error}. Name {FORMATS}.") from None


def _csv_rows(file: TextIO) -> Iterator[tuple[int, tuple[list[str], list[str]]]]:
    """Each line's number, with the heading and its own cells."""
    separator = max(SEPARATORS, key=file.readline().count)
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    rows = (row for row in stripped if any(row))
    heading = [AZURE_COLUMNS.get(name.lower(), name) for name in next(rows, [])]
    for row in rows:
        yield reader.line_num, (heading, row)


def _azure_request(heading_and_cells: tuple[list[str], list[str]], own_name: str) -> Request:
    """The format does not tell which requests belong together, so each is a session."""
    heading, cells = heading_and_cells
    row = dict.fromkeys(heading, "") | dict(zip(heading, cells, strict=False))
    if NO_TIME_OF_DAY.fullmatch(row["TIMESTAMP"]):
        raise ValueError(f"{row['TIMESTAMP']} is not a date with a time, such as 2024-05-13 10:00:00")
    arrival = datetime.fromisoformat(row["TIMESTAMP"])
    if any(cells[len(heading) :]):
        raise ValueError("it has more cells than the heading")
    at = arrival.replace(tzinfo=arrival.tzinfo or UTC).timestamp()
    return Request(at, _tokens(row["ContextTokens"]), _tokens(row["GeneratedTokens"]), own_name)


def _json_line(line: str, own_name: str) -> _Line:
    row = json.loads(line)
    if not isinstance(row, dict):
        raise ValueError("this is not a JSON object")
    clock = next((name for name in PER_SECOND if name in row), "timestamp")
    if not math.isfinite(time := float(row[clock])):
        raise ValueError(f"{row[clock]} is not a time")
    if not isinstance(row["hash_ids"], list):
        raise ValueError("`hash_ids` is not a list")
    chat = (str(row["chat_id"]), str(row["parent_chat_id"])) if "parent_chat_id" in row else None
    sizes = _tokens(row["input_length"]), _tokens(row["output_length"])
    return _Line(own_name, clock, time, *sizes, list(map(int, row["hash_ids"])), chat)


def _json_requests(path: Path, lines: list[_Line]) -> list[Request]:
    """Mooncake counts milliseconds and blocks of 512 tokens. Bailian has the same fields, for seconds and 16 tokens."""
    if not lines:
        return []
    first = lines[0]
    if odd := next((line for line in lines if (line.clock, not line.chat) != (first.clock, not first.chat)), None):
        raise BadTrace(f"{path}, {odd.name}: its fields are not those of {first.name}, so its units may differ too.")
    block = _block_size(path, lines, usual=BAILIAN_BLOCK if first.chat else BLOCK)
    per_second = PER_SECOND.get(first.clock) or (1 if first.chat else 1000)
    if first.clock == "timestamp" and (doubt := _doubt_about_unit(lines, block, per_second)):
        raise BadTrace(
            f"{path} does not look like a {'Bailian' if first.chat else 'Mooncake'} trace, whose `timestamp` is in "
            f"{'seconds' if first.chat else 'milliseconds'}: {doubt}. "
            "Give the unit by renaming that field to `timestamp_s` or `timestamp_ms`."
        )
    sessions: dict[str, str] = {}  # by chat id
    requests = []
    for line in sorted(lines, key=lambda line: line.time):
        if line.chat:
            session = sessions[line.chat[0]] = sessions.get(line.chat[1], line.name)
            # Its hashes are each of one block, so only a chain of them names a prefix.
            names: Iterable[int] = accumulate(line.hashes, lambda prefix, own: hash((prefix, own)))
        else:
            # Strangers share a system prompt. So it takes more than its block of 512 tokens to make a session.
            length = 2 * max(BLOCK // block, 1)
            session = "-".join(map(str, line.hashes[:length])) if len(line.hashes) >= length else line.name
            names = line.hashes
        requests.append(
            Request(line.time / per_second, line.prompt, line.reply, session, tuple(map(str, names)), block)
        )
    return requests


def _block_size(path: Path, lines: list[_Line], usual: int) -> int:
    """The size at which each prompt has as many blocks as `hash_ids`, with or without its last, partial one."""

    def misfit(size: int) -> _Line | None:
        return next((line for line in lines if line.hashes and abs(len(line.hashes) * size - line.prompt) > size), None)

    if not (odd := misfit(usual)):
        return usual
    if len(fitting := [size for size in BLOCK_SIZES if not misfit(size)]) == 1:
        return fitting[0]
    if all((len(line.hashes) - 1) * usual <= line.prompt for line in lines):
        return usual  # only the first blocks of some prompts are named
    raise BadTrace(
        f"{path}, {odd.name}: {len(odd.hashes)} `hash_ids` for {odd.prompt} tokens are not blocks of {usual}, "
        f"and the file shows no other size. Name {FORMATS}."
    )


def _doubt_about_unit(lines: list[_Line], block: int, per_second: int) -> str | None:
    is_bailian, times = bool(lines[0].chat), [line.time for line in lines]
    if block != (BAILIAN_BLOCK if is_bailian else BLOCK):
        return f"its blocks have {block} tokens"
    if not is_bailian and (odd := next((line for line in lines if not line.time.is_integer()), None)):
        return f"{odd.name} has a fraction, {odd.time}"
    if not is_bailian and int(min(times)) in EPOCH_SECONDS:
        return f"it begins at {min(times):.0f}, as seconds since 1970 would"
    seconds = (max(times) - min(times)) / per_second
    fastest = math.inf if is_bailian else FASTEST  # no trace counts in a longer unit than seconds
    if len(lines) >= ENOUGH_FOR_A_RATE and seconds and not SLOWEST <= len(lines) / seconds <= fastest:
        return f"{len(lines):,} requests would come in {seconds:,.1f} s"
    return None


def _tokens(field: str | float) -> int:
    """At least one, since a reply of none has no first token to time."""
    try:
        count = float(field)
    except (ValueError, TypeError):
        count = math.nan
    if not (0 <= count <= MOST_TOKENS and count.is_integer()) or GROUPED.fullmatch(str(field)):
        raise ValueError(f"{'an empty cell' if field == '' else field} is not a count of tokens")
    return max(int(count), 1)
