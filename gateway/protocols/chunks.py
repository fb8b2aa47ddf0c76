"""What the gateway reads of a lane's event or reply. The rest stays as raw JSON, and passes through."""

import json
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.domain import Usage
from gateway.protocols.errors import BadReply, ErrorReply

Fields = dict[str, Any]  # an object whose values are msgspec.Raw until they are replaced
NULL, ERROR = Raw(b"null"), Raw(b'"error"')


class Written(Struct, gc=False):
    """The `delta` of a chat choice."""

    content: Any = None
    role: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Raw] | None = None
    function_call: dict[str, Raw] | None = None
    audio: dict[str, Raw] | None = None

    @property
    def beyond_text(self) -> bool:
        return bool(self.tool_calls or self.function_call or self.refusal or self.audio)


class Choice(Struct, gc=False):
    index: int | None = 0
    delta: Written | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        delta = self.delta
        if delta is None:
            return bool(self.text)
        return bool(delta.content or delta.reasoning_content or delta.reasoning or delta.beyond_text)


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Counts(Struct, gc=False):
    """The fields of every API's `usage`, and of llama.cpp's `timings`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None  # all that some servers give for embeddings and reranking
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None  # not part of input_tokens
    cache_creation_input_tokens: int | None = None  # nor is this
    prompt_n: int | None = None
    cache_n: int | None = None  # not part of prompt_n
    predicted_n: int | None = None

    @property
    def prompt(self) -> int:
        if self.prompt_tokens:  # it includes the cache, even where a proxy adds Messages' fields beside it
            return self.prompt_tokens
        messages = (self.input_tokens or 0) + (self.cache_read_input_tokens or 0)
        return messages + (self.cache_creation_input_tokens or 0) or (self.prompt_n or 0) + (self.cache_n or 0)

    @property
    def cached(self) -> int | None:
        if details := self.prompt_tokens_details or self.input_tokens_details:
            return details.cached_tokens
        return self.cache_n if self.prompt_n is not None else self.cache_read_input_tokens


_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_choices = msgspec.json.Decoder(list[Choice] | None).decode
_counts = msgspec.json.Decoder(_Counts, strict=False).decode  # 12.0 is a count too


def read_object(data: bytes, name: bytes = b"") -> Fields:
    """Raises an ErrorReply for an error in any form. What cannot be read may have been text, so it is a BadReply."""
    try:
        fields: Fields = _fields(data)
    except (ValueError, RecursionError):
        fields = _lenient(data, name)
    if name == b"error" or _is_error(fields):
        raise ErrorReply(data)
    return fields


def read_fields(raw: Raw | None) -> Fields | None:
    """The fields of an object inside an event, if it is one."""
    return _fields(raw) if raw and bytes(raw).startswith(b"{") else None


def holds_error(data: bytes) -> bool:
    try:
        return _is_error(_fields(data))
    except (ValueError, RecursionError):
        return False


def _is_error(fields: Fields) -> bool:
    if "error" in fields and fields["error"] != NULL:
        return True
    if "message" in fields:  # older vLLM and SGLang do not wrap their errors
        return "code" in fields or fields.get("object") == ERROR
    return len(fields) == 1 and "detail" in fields  # FastAPI's form


def read_choices(fields: Fields) -> list[Choice]:
    raw = fields.get("choices", NULL)
    try:
        return _choices(raw) or []
    except (ValueError, RecursionError):
        try:
            fields["choices"] = Raw(_repair(bytes(raw)))
            return _choices(fields["choices"]) or []
        except (ValueError, RecursionError):
            raise BadReply("sent choices that cannot be read") from None


def read_usage(raw: Raw | None) -> Usage | None:
    try:
        counts = _counts(raw or NULL)
    except ValueError:
        return None
    prompt, completion = counts.prompt, counts.completion_tokens or counts.output_tokens or counts.predicted_n
    if counts.total_tokens and (rest := counts.total_tokens - prompt - (completion or 0)) > 0:
        # What only the total has is the prompt, or else output that is counted apart, such as reasoning.
        prompt, completion = (prompt, (completion or 0) + rest) if prompt else (rest, completion)
    return Usage(prompt or None, completion, counts.cached)


def _lenient(data: bytes, name: bytes) -> Fields:
    try:
        return _fields(_repair(data))
    except (ValueError, RecursionError):
        raise (ErrorReply(data) if name == b"error" else BadReply("sent something that is not JSON")) from None


def _repair(data: bytes) -> bytes:
    """Engines have sent NaN, half a character and half a surrogate pair."""
    value = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
