"""The body of an error reply."""

import msgspec

from gateway.domain import Refusal
from gateway.engines.faults import LaneRefusal
from gateway.protocols.fields import encode
from gateway.protocols.request import Request


def error_body(refusal: Refusal, shape: type[Request]) -> bytes:
    if isinstance(refusal, LaneRefusal) and _has_shape(refusal, shape):
        return refusal.body
    return encode(shape.error(refusal))


def _has_shape(refusal: LaneRefusal, shape: type[Request]) -> bool:
    """Whether the lane's own error body will do for this API's clients."""
    try:
        body = msgspec.json.decode(refusal.body)
    except (ValueError, RecursionError):
        return False
    return isinstance(body, dict) and isinstance(body.get("error"), dict) and shape.error(refusal).keys() <= body.keys()
