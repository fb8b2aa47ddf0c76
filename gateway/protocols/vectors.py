"""Shortens embeddings to the `dimensions` that were asked for, which most engines ignore."""

import base64
import math
import struct

import msgspec
from msgspec import Raw

from gateway.protocols.errors import BadReply
from gateway.protocols.fields import RAW_FIELDS, encode

FLOAT_BYTES = 4  # in base64, where they are little-endian

_items = msgspec.json.Decoder(list[RAW_FIELDS]).decode
_vector = msgspec.json.Decoder(list[float] | str).decode


def width_of(data: Raw) -> int:
    """Of the vectors in a reply's `data`."""
    try:
        return len(_numbers(_vector(_items(data)[0]["embedding"])))
    except (ValueError, LookupError):
        raise BadReply("sent embeddings that are not one vector for each input") from None


def shortened(data: Raw, dimensions: int) -> Raw:
    """Each vector is cut and scaled to length 1 again, as OpenAI and Ollama do, and keeps its encoding."""
    items = _items(data)
    for item in items:
        vector = _vector(item["embedding"])
        start = _numbers(vector)[:dimensions]
        length = math.hypot(*start) or 1
        scaled = [number / length for number in start]
        # msgspec writes bytes as base64.
        item["embedding"] = Raw(encode(struct.pack(f"<{len(scaled)}f", *scaled) if isinstance(vector, str) else scaled))
    return Raw(encode(items))


def _numbers(vector: list[float] | str) -> list[float]:
    if isinstance(vector, list):
        return vector
    packed = base64.b64decode(vector)
    return list(struct.unpack_from(f"<{len(packed) // FLOAT_BYTES}f", packed))
