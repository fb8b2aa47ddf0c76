"""The ways in which a lane fails a request, each with its own blame and remedy."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from gateway.domain import Refusal


class Kind(Enum):
    REFUSED = auto()  # the request is bad: the caller gets the lane's answer, and the lane is not blamed
    CONTEXT = auto()  # the prompt is too long for this lane
    UNSUPPORTED = auto()  # this lane does not serve the API or the media
    LOADING = auto()
    BUSY = auto()  # the lane's own queue is full, which is no fault
    LOCAL = auto()  # the gateway is out of descriptors, ports or memory, or stood still; it says nothing of the lane
    POOL = auto()  # the slots share one context, and it ran out
    UNREACHABLE = auto()
    BROKEN = auto()  # the connection died
    TIMEOUT = auto()
    ERROR = auto()  # the lane or the request may be at fault


class Fault(Exception):
    """`summary` is safe to log. `text` and `body` are the lane's own words, which can quote a prompt."""

    def __init__(self, kind: Kind, summary: str, status: int = 0, text: str = "", body: bytes = b"") -> None:
        super().__init__(summary)
        self.kind = kind
        self.summary = summary
        self.status = status
        self.text = text
        self.body = body


class LaneRefusal(Refusal):
    """A lane's own answer to a bad request. It may quote the prompt, so only the caller sees it."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.status, "invalid_request", fault.text or fault.summary)
        self.body = fault.body


TOO_LONG = re.compile(
    r"exceed_context_size_error|exceeds the available context|maximum context length|exceeds the context length"
    r"|longer than the (maximum model|context) length|larger than the max context size|too large to process"
)
NO_MEDIA = re.compile(r"(image|audio) input is not supported|is not a multimodal model")
QUEUE_FULL = re.compile(r"server busy|.*queue is full", re.IGNORECASE)
NO_MODEL = re.compile(r"\bmodel\b.*\b(not found|does not exist)", re.IGNORECASE)


def classify(status: int | None, body: bytes, path: str = "this API") -> Fault:
    """Reads an error reply, or with no status an error event, in any of the forms that engines have used."""
    error = _error_object(body)
    text, code = str(error.get("message") or ""), error.get("code")
    summary = f"answered HTTP {status}" if status else "sent an error event"
    status = status or (code if isinstance(code, int) and 400 <= code < 600 else 500)
    clues = f"{error.get('type')} {text[:300]}"
    if "Context size has been exceeded" in clues:
        kind, summary = Kind.POOL, "ran out of the context that its slots share"
    elif TOO_LONG.search(clues):
        kind, summary = Kind.CONTEXT, _too_long(error)
    elif NO_MEDIA.search(clues):
        kind, summary = Kind.UNSUPPORTED, "does not serve this request's media"
    elif status == 503 and "loading" in clues.lower():
        kind, summary = Kind.LOADING, "is loading its model"
    elif status == 429 or (status == 503 and QUEUE_FULL.match(text)):
        kind, summary = Kind.BUSY, "is busy"
    elif status in (401, 403):
        kind, summary = Kind.ERROR, f"{summary}; check the lane's `api_key`"
    elif status in (400, 404) and NO_MODEL.search(clues):
        kind, summary = Kind.ERROR, "does not have the model"
    elif status in (405, 501) or (status == 404 and re.fullmatch(r"(404 page |file )?not found\s*", text.lower())):
        kind, summary = Kind.UNSUPPORTED, f"does not serve {path}"
    else:
        kind = Kind.REFUSED if 400 <= status < 500 and status != 408 else Kind.ERROR
    return Fault(kind, summary, status, text, body)


def _error_object(body: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {"message": body[:2000].decode(errors="replace")}
    if isinstance(value, dict) and isinstance(value.get("response"), dict):
        value = value["response"]
    if isinstance(value, dict):
        value = value.get("error") or value.get("detail") or value
    return value if isinstance(value, dict) else {"message": str(value)}


def _too_long(error: dict[str, Any]) -> str:
    """Takes only numbers from the lane's message."""
    message = str(error.get("message"))
    limit = re.search(r"maximum context length is (\d+)", message)
    count = re.search(r"(\d+) (?:input )?tokens(?! *\.)", message[limit.end() :] if limit else "")
    context, tokens = error.get("n_ctx") or (limit and int(limit[1])), error.get("n_prompt_tokens")
    tokens = tokens or (count and int(count[1]))
    if not isinstance(context, int):
        return "the prompt is over its maximum context length"
    return f"maximum context length is {context} tokens, the prompt has {tokens if isinstance(tokens, int) else 'more'}"
