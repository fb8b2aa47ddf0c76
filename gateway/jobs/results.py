"""The lines of a job's output file and error file."""

import secrets
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.domain import Api
from gateway.jobs.nouns import ENDPOINTS, Line, Result, Tokens
from gateway.jobs.reading import Envelope, envelope_of
from gateway.protocols.fields import encode
from gateway.protocols.responses.required import with_required_fields
from gateway.telemetry.record import Record, believable

# JSON allows these in a string, but clients split results with Python's `str.splitlines()`.
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\u2028\u2029\x85"}


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Reply(Struct):
    usage: _Usage | None = None


def replied(line: Line, request: Envelope, record: Record, body: bytes) -> Result:
    is_answer = record.error is None
    body = body.decode(errors="replace").encode()  # or one bad byte would make the whole file unreadable
    if is_answer and ENDPOINTS[request.url] is Api.RESPONSES:
        body = with_required_fields(body, bytes(request.body))  # clients validate results, as they do not live replies
    on_one_line = Raw(msgspec.json.format(body, indent=-1) if b"\n" in body or b"\r" in body else body)
    text = _text(request.custom_id, {"status_code": record.status, "request_id": record.id, "body": on_one_line}, None)
    return Result(line, text, is_answer, _tokens(record, body) if is_answer else Tokens(), record.seconds)


def expired(line: Line, request: bytes) -> Result:
    error = {"code": "batch_expired", "message": "The job expired before this line was run."}
    return Result(line, _text(envelope_of(request).custom_id, None, error), is_answer=False, expired=True)


def _text(custom_id: str, response: dict[str, Any] | None, error: dict[str, str] | None) -> bytes:
    text = encode(
        {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": custom_id, "response": response, "error": error}
    )
    for character, escape in LINE_BREAKS.items():
        text = text.replace(character, escape)
    return text + b"\n"


def _tokens(record: Record, body: bytes) -> Tokens:
    """The reply's cached tokens may be its own, from before a restart. The record's may be withheld from it."""
    try:
        usage = msgspec.json.decode(body, type=_Reply).usage or _Usage()
    except msgspec.ValidationError:
        usage = _Usage()
    read = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    written = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    prompt, completion = record.used_tokens
    cached = min(read.cached_tokens or 0, prompt if record.cached_tokens is None else record.cached_tokens)
    return Tokens(prompt, believable(cached), completion, believable(written.reasoning_tokens or 0))
