"""The fields that OpenAI's schema requires of a whole response, and that engines leave out."""

from gateway.protocols.chunks import read_fields, read_object
from gateway.protocols.fields import encode, read_body

# A response repeats these from its request. The values are OpenAI's defaults.
REPEATED = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
COUNTS = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def with_required_fields(reply: bytes, request: bytes) -> bytes:
    """Nothing that the engine gave is changed."""
    response, asked = read_object(reply), read_body(request)
    for name, default in REPEATED.items():
        given = asked.get(name)
        response.setdefault(name, default if given is None or bytes(given) == b"null" else given)
    if usage := read_fields(response.get("usage")):
        details = {name: zeros | (read_fields(usage.get(name)) or {}) for name, zeros in COUNTS.items()}
        response["usage"] = usage | details
    return encode(response)
