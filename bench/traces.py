"""Request traces: reading the public ones, making one up, and thinning either to what a small fleet can serve."""

import csv
import json
import math
import random
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

BLOCK = 512  # prompt tokens that one of Mooncake's `hash_ids` stands for
FORMATS = (
    "an Azure LLM inference trace (.csv, from github.com/Azure/AzurePublicDataset) "
    "or a Mooncake trace (.jsonl, from github.com/kvcache-ai/Mooncake)"
)


class BadTrace(Exception):
    """A trace cannot be used. The message is for the user."""


class Request(NamedTuple):
    at: float  # seconds
    prompt: int  # tokens
    reply: int  # tokens
    session: str
    blocks: tuple[str, ...] = ()
    """Names for the prompt's first blocks. Blocks with one name have one text; the rest of a prompt is new."""


def read(path):
    """The requests of a trace file in its publisher's format, in order of arrival."""
    if path.suffix not in (".csv", ".jsonl"):
        raise BadTrace(f"{path} ends in neither .csv nor .jsonl. Name {FORMATS}.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise BadTrace(f"Cannot read {path}: {error}. Name {FORMATS}.") from None

    if path.suffix == ".csv":
        heading = lines[0] if lines else ""
        rows = [(number, [heading, line]) for number, line in enumerate(lines[1:], 2) if line.strip()]
        parse = _azure_request
    else:
        rows = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        parse = _mooncake_request

    requests = []
    for number, row in rows:
        try:
            requests.append(parse(row, f"line {number}"))
        except KeyError as error:
            raise BadTrace(f"{path}, line {number}: there is no {error}. Name {FORMATS}.") from None
        except (ValueError, TypeError, OverflowError, csv.Error) as error:
            raise BadTrace(f"{path}, line {number}: {error}. Name {FORMATS}.") from None
    if not requests:
        raise BadTrace(f"{path} holds no requests. Name {FORMATS}.")
    return sorted(requests)


def _azure_request(heading_and_line, own_name):
    """The format does not tell which requests belong together, so each is a session."""
    [row] = csv.DictReader(heading_and_line, restval="")
    arrival = datetime.fromisoformat(row["TIMESTAMP"]).replace(tzinfo=UTC)
    return Request(arrival.timestamp(), _tokens(row["ContextTokens"]), _tokens(row["GeneratedTokens"]), own_name)


def _mooncake_request(line, own_name):
    """Strangers share the first block, a system prompt. So it takes two equal blocks to make a session."""
    row = json.loads(line)
    if not isinstance(row, dict):
        raise ValueError("this is not a JSON object")
    seconds = row["timestamp"] / 1000
    if not math.isfinite(seconds):
        raise ValueError(f"{row['timestamp']} is not a time")
    blocks = tuple(str(int(block)) for block in row["hash_ids"])
    session = "-".join(blocks[:2]) if len(blocks) >= 2 else own_name
    return Request(seconds, _tokens(row["input_length"]), _tokens(row["output_length"]), session, blocks)


def _tokens(field):
    """At least one, since a reply of none has no first token to time."""
    count = int(field)
    if count < 0:
        raise ValueError(f"{count} is not a count of tokens")
    return max(count, 1)


def synthetic_chats(seed):
    """An hour of conversations of one to four turns. Each turn repeats the whole blocks of the one before."""
    dice, requests = random.Random(f"chats {seed}"), []
    for session in range(3600):
        at, prompt = dice.uniform(0, 3600), 0
        for _ in range(dice.randint(1, 4)):
            prompt += dice.randint(100, 1200)
            reply = round(math.exp(dice.uniform(math.log(24), math.log(600))))
            blocks = tuple(f"{session}.{block}" for block in range(prompt // BLOCK))
            requests.append(Request(at, prompt, reply, str(session), blocks))
            at += dice.uniform(20, 60)
    return sorted(requests)


def synthetic_documents(seed):
    dice = random.Random(f"documents {seed}")
    return [Request(0, dice.randint(2000, 14_000), dice.randint(100, 600), str(number)) for number in range(1000)]


def thin(requests, seconds, per_minute, dice):
    """Random sessions from a random stretch, until they come to `per_minute`. Times then start at 0, unscaled."""
    starts = [request.at for request in requests if request.at + seconds <= requests[-1].at]
    start = dice.choice(starts) if starts else requests[0].at

    by_session = defaultdict(list)
    for request in requests:
        if start <= request.at < start + seconds:
            by_session[request.session].append(request._replace(at=request.at - start))
    sessions = list(by_session.values())
    dice.shuffle(sessions)

    chosen = []
    while sessions and len(chosen) < per_minute * seconds / 60:
        chosen += sessions.pop()
    return sorted(chosen)
