"""Puts the gateway's own OpenAI reply into Ollama's form: one JSON object, or for a stream one on each line."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from gateway.domain import Refusal
from gateway.protocols.chat.assembly import Assembly
from gateway.protocols.fields import RAW_FIELDS, encode
from gateway.protocols.ollama.lines import UNTRANSLATED
from gateway.protocols.sse import DONE, EventReader

Json = dict[str, Any]


class Reply:
    """Times are seconds since the epoch."""

    def __init__(self, endpoint: str, model: str, began: float) -> None:
        self._endpoint, self._model, self._began = endpoint, model, began
        self._events = EventReader()
        self._calls = Assembly()  # Ollama sends a call only once it is whole
        self._first_at: float | None = None
        self._finish = "stop"
        self._usage: Json = {}
        self._lanes_own: Json = {}  # what an Ollama lane said at the end

    def stream(self, data: bytes, now: float) -> bytes:
        """Ollama's streams have no comments, so what says nothing, as a heartbeat, becomes a line with no text."""
        lines = [line for _, event in self._events.feed(data) for line in self._lines(event, now)]
        return b"".join(encode(line) + b"\n" for line in lines or [self._says({}, now)])

    def whole(self, data: bytes, now: float) -> bytes:
        reply = msgspec.json.decode(data)
        self._take_counts(reply)
        if self._endpoint == "embeddings":
            return encode({"embedding": reply["data"][0]["embedding"]})
        if self._endpoint == "embed":
            vectors = [each["embedding"] for each in sorted(reply["data"], key=lambda each: each.get("index", 0))]
            return encode({"model": self._model, "embeddings": vectors} | self._counts(now) | self._lanes_own)
        choice = reply["choices"][0]
        self._finish = choice.get("finish_reason") or "stop"
        return encode(self._says(choice.get("message") or {"content": choice.get("text")}, now) | self._done(now))

    def loaded(self, now: float) -> bytes:
        if self._endpoint == "embeddings":
            return encode({"embedding": []})
        if self._endpoint == "embed":
            return encode({"model": self._model, "embeddings": []})
        return encode(self._says({}, now) | {"done": True, "done_reason": "load"})

    def _lines(self, data: bytes, now: float) -> list[Json]:
        if data == DONE:
            calls = self._calls.reply()["choices"][0]["message"].get("tool_calls")
            last = self._says({}, now) | self._done(now)
            return [self._says({"tool_calls": calls}, now), last] if calls else [last]
        event = msgspec.json.decode(data)
        if "error" in event:
            return [error_of(event)]
        if event.get("usage"):
            self._take_counts(event)
        if not event.get("choices"):
            return []
        choice = event["choices"][0]
        self._finish = choice.get("finish_reason") or self._finish
        self._first_at = self._first_at or now
        written = choice.get("delta") or {"content": choice.get("text")}
        if written.pop("tool_calls", None):
            self._calls.add(msgspec.json.decode(data, type=RAW_FIELDS))
        return [self._says(written, now) | event.get(UNTRANSLATED, {})] if any(written.values()) else []

    def _take_counts(self, reply: Json) -> None:
        self._usage, own = reply.get("usage") or {}, reply.get(UNTRANSLATED, {})
        is_of_whole_answer = own.get("eval_count") == self._usage.get("completion_tokens")
        self._lanes_own = own if is_of_whole_answer else {}

    def _says(self, written: Json, now: float) -> Json:
        text = written.get("content") or written.get("refusal") or ""
        more: Json = {}
        if thinking := written.get("reasoning_content") or written.get("reasoning"):
            more["thinking"] = thinking
        if calls := written.get("tool_calls"):
            whole = calls[:-1] if self._finish == "length" else calls  # the limit may have cut the last
            more["tool_calls"] = [_call(call, index) for index, call in enumerate(whole)]
        said = {"message": {"role": "assistant", "content": text} | more} if self._endpoint == "chat" else None
        head = {"model": self._model, "created_at": timestamp(now)}
        return head | (said or {"response": text} | more) | {"done": False}

    def _done(self, now: float) -> Json:
        reason = self._finish if self._finish in ("length", "content_filter") else "stop"
        first_at = self._first_at or self._began
        measured = {
            "prompt_eval_duration": _nanoseconds(first_at - self._began),
            "eval_count": self._usage.get("completion_tokens") or 0,
            "eval_duration": _nanoseconds(now - first_at),
        }
        return {"done": True, "done_reason": reason} | self._counts(now) | measured | self._lanes_own

    def _counts(self, now: float) -> Json:
        read = self._usage.get("prompt_tokens") or 0
        return {"total_duration": _nanoseconds(now - self._began), "load_duration": 0, "prompt_eval_count": read}


def error_of(openai_body: Json) -> Json:
    error = openai_body["error"]
    return {"error": str(error.get("message")), "code": error.get("code")}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by them


def _call(call: Json, index: int) -> Json:
    function = call["function"]
    try:
        arguments = msgspec.json.decode(function.get("arguments") or "{}", type=dict)
    except ValueError:
        raise Refusal(
            502, "lane_failed", "The model wrote a tool call whose arguments are not a JSON object."
        ) from None
    return {"id": call.get("id"), "function": {"index": index, "name": function.get("name"), "arguments": arguments}}
