"""The ways in which a lane fails a request, each with its own blame and remedy."""

import re
from typing import Any

import msgspec

from gateway.domain import Kind, Refusal
from gateway.engines.wording import (
    ANY_SERVER,
    CANNOT,
    NO_MODEL,
    NO_PATH,
    NO_ROOM,
    NOT_SET_UP,
    REFUSED_FIELD,
    TOO_LONG,
    TOO_LONG_CODES,
    Wording,
    own_words,
    unwrapped,
)
from gateway.protocols.errors import BadReply, ErrorReply
from gateway.protocols.sse import PROXY_ERROR

PAGE_IS_CLOSED = (200, 401, 403, 404, 405, 501)  # as a proxy answers; a fault with 200 is a page that is not JSON


class Fault(Exception):
    """`summary` is safe to log. `text` and `body` are the lane's own words, which can quote a prompt."""

    def __init__(self, kind: Kind, summary: str, status: int = 0, text: str = "", body: bytes = b"") -> None:
        super().__init__(summary)
        self.kind = kind
        self.summary = summary
        self.status = status
        self.text = text
        self.body = body
        self.hung_up_first = False  # on the same request, a moment before. If it is unreachable now, it died then.

    @property
    def may_pass(self) -> bool:
        """Whether the server gave no answer to the question itself, so that it is worth asking again."""
        return not self.status or self.kind in (Kind.BUSY, Kind.LOADING)


class LaneRefusal(Refusal):
    """A lane's own answer to a bad request. It may quote the prompt, so only the caller sees it."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.status, "invalid_request", fault.text or fault.summary)
        self.body = fault.body


STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 429}


class ReadingReply:
    """A context that turns what a protocol finds wrong with a reply into a Fault."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, ErrorReply):
            raise classify(None, error.body) from None
        if isinstance(error, BadReply):
            raise Fault(Kind.ERROR, str(error)) from None


def classify(status: int | None, body: bytes, path: str = "this API", wording: Wording = ANY_SERVER) -> Fault:
    """Reads an error reply, or with no status an error event, in any of the forms that engines have used."""
    error = _error_object(body)
    text = str(error.get("message") or error.get("msg") or "")
    if status is None and body.startswith(PROXY_ERROR):
        return Fault(Kind.BROKEN, "lost its model in mid-reply", 502, text, body)
    summary = f"answered HTTP {status}" if status else "sent an error event"
    status = status or _status_in(error)
    if status in (401, 403):
        return Fault(Kind.ERROR, f"{summary}; check the lane's `api_key`", status, text, body)
    if status == 500 and wording.bad_request.match(text):
        return Fault(Kind.REFUSED, "found the request invalid", 400, text, body)
    if understood := _state_of_lane(status, text, wording) or _limit_of_lane(status, error, text, path):
        kind, summary = understood
    elif 400 <= status < 500 and status != 408:
        kind = Kind.REFUSED
    else:
        kind = Kind.ERROR
    return Fault(kind, summary, status, text, body)


def _status_in(error: dict[str, Any]) -> int:
    """For an error that came under a 200."""
    code = str(error.get("code"))
    return int(code) if re.fullmatch("[45][0-9][0-9]", code) else STATUS_OF_TYPE.get(str(error.get("type")), 500)


def _state_of_lane(status: int, text: str, wording: Wording) -> tuple[Kind, str] | None:
    if status == 429 or (status == 503 and wording.busy.match(text)):
        return Kind.BUSY, f"is busy (HTTP {status})"
    if status == 503 and wording.loading.match(text):
        return Kind.LOADING, "is loading its model"
    if status == 500 and wording.pool.match(text):
        return Kind.POOL, "ran out of the context that its slots share"
    return None


def _limit_of_lane(status: int, error: dict[str, Any], text: str, path: str) -> tuple[Kind, str] | None:
    words = own_words(text)
    if _is_overflow(status, error, text):
        return Kind.CONTEXT, _overflow_summary(error)
    if status in (405, 501) or (status == 404 and NO_PATH.match(text)):
        return Kind.UNSUPPORTED, f"does not serve {path}"
    for summary, pattern in CANNOT.items():
        if pattern.search(words):
            return Kind.UNSUPPORTED, summary
    if REFUSED_FIELD.match(text) or (status < 500 and NOT_SET_UP.search(words)):
        return Kind.UNSUPPORTED, "does not take one of this request's fields"
    if status in (400, 404) and (error.get("code") == "model_not_found" or NO_MODEL.match(words)):
        return Kind.ERROR, "does not have the model"
    return None


def _is_overflow(status: int, error: dict[str, Any], text: str) -> bool:
    if error.get("type") in TOO_LONG_CODES or error.get("code") in TOO_LONG_CODES:
        return True
    message = unwrapped(text)
    if status < 500 and NO_ROOM.match(message):
        return True
    return any(TOO_LONG.search(own_words(each)) for each in (text, message))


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


def _overflow_summary(error: dict[str, Any]) -> str:
    """Takes only numbers from the lane's error: llama.cpp has fields for them, and vLLM has them in its message."""
    context, tokens = error.get("n_ctx"), error.get("n_prompt_tokens")
    message = str(error.get("message"))
    if limit := re.search(r"maximum context length is (\d+)", message):
        context = context or int(limit[1])
        if count := re.search(r"(\d+) (?:input )?tokens(?! *\.)", message[limit.end() :]):
            tokens = tokens or int(count[1])
    if not isinstance(context, int):
        return "the prompt is over its maximum context length"
    return f"maximum context length is {context} tokens, the prompt has {tokens if isinstance(tokens, int) else 'more'}"
