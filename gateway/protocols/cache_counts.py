"""Takes out of a reply whatever tells how much of its prompt the engine had cached. The totals stay right."""

import re
from typing import Any

import msgspec

from gateway.domain import Api
from gateway.protocols.chunks import Fields, read_fields
from gateway.protocols.fields import EXTRA_PARAMS, RAW_FIELDS, Body, encode, field
from gateway.protocols.ollama.lines import UNTRANSLATED

# Requests for reports that tell of the cache throughout, even by the number of their events.
ASKING = ("return_progress", "return_meta_info", "return_cached_tokens_details")
DROPPED = ("prompt_progress", "__verbose", "metrics", "stats")  # llama.cpp's two, vLLM's and LM Studio's
# What may stay of each object. Unknown servers have their own names for the rest.
KEPT = {
    "usage": re.compile(r"(prompt|input|total)_tokens|(completion|output|reasoning)_tokens(_details)?|type|seconds"),
    "timings": re.compile(r"(predicted|draft)_\w+"),
    UNTRANSLATED: re.compile(r"(?!prompt_eval_(?!count$)|total_duration$).*"),
}
HOLDERS = ("message", "response")  # of `usage`, in the events of Messages and Responses
PROMPT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")  # Messages has no total
# Inside a string the quotation marks would be escaped, so an answer's text cannot match.
HAS_COUNTS = re.compile(rb'"(?:%b)"\s*:\s*\{\s*"|"timings/\w+":' % "|".join((*DROPPED, *KEPT)).encode())
DATA = b"data: "


def ask_for_no_counts(body: Body) -> None:
    """Changes a request, in place."""
    for name in ASKING:
        body.pop(name, None)
    if EXTRA_PARAMS in body and isinstance(extra := field(body, EXTRA_PARAMS), dict):
        body[EXTRA_PARAMS] = {name: value for name, value in extra.items() if name not in ASKING}


class CountFilter:
    """For one client's reply, as it has been written. An event with no counts is not parsed."""

    def __init__(self, api: Api, stream: bool) -> None:
        self._api, self._stream = api, stream
        self._prompt_parts: dict[str, int] = {}  # the latest of each

    def apply(self, data: bytes) -> bytes:
        """`data` is whole events, or all of a reply that is not streamed."""
        if not HAS_COUNTS.search(data):
            return data
        if not self._stream:
            return self._object(data)
        lines = data.split(b"\n")
        return b"\n".join(DATA + self._object(line[len(DATA) :]) if _has_counts(line) else line for line in lines)

    def _object(self, data: bytes) -> bytes:
        if not data.lstrip().startswith(b"{"):  # a rerank may be a bare array
            return data
        return encode(self._without_counts(msgspec.json.decode(data, type=RAW_FIELDS)))

    def _without_counts(self, fields: Fields) -> Fields:
        for name in DROPPED:
            fields.pop(name, None)
        for path in [name for name in fields if name.startswith("timings/")]:  # as `response_fields` gives them
            if not KEPT["timings"].fullmatch(path.removeprefix("timings/")):
                del fields[path]
        for name in HOLDERS:
            if inner := read_fields(fields.get(name)):
                fields[name] = self._without_counts(inner)
        for name, kept in KEPT.items():
            if counts := read_fields(fields.get(name)):
                fields[name] = {each: value for each, value in counts.items() if kept.fullmatch(each)}
                if name == "usage":
                    fields[name] |= self._as_if_uncached(counts)
        return fields

    def _as_if_uncached(self, usage: Fields) -> dict[str, Any]:
        if self._api is Api.RESPONSES:
            return {"input_tokens_details": {"cached_tokens": 0}}  # its clients require the field
        given = {name: int(count) for name in PROMPT_PARTS if isinstance(count := field(usage, name), int | float)}
        if self._api is not Api.MESSAGES or not given:
            return {}
        # A later event may give the same total in other parts, or only some of the parts.
        if sum(given.values()) not in (0, sum(self._prompt_parts.values())):
            self._prompt_parts |= given
        # The zeros replace what an earlier lane may have told, since a client sums the latest of each part.
        return dict.fromkeys(PROMPT_PARTS, 0) | {"input_tokens": sum(self._prompt_parts.values())}


def _has_counts(line: bytes) -> bool:
    return line.startswith(DATA) and HAS_COUNTS.search(line) is not None
