"""Ollama is written in Go, which reads a JSON field's name in any case. Of two that match, the later counts."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocols.fields import RAW_FIELDS, encode


class _Shape(NamedTuple):
    """Of an object, or of each object in an array. A field that `inner` lacks holds the client's own data."""

    inner: Mapping[str, "_Shape"] = {}
    spellings: Mapping[str, str] | None = None  # by lower-case name. None if all its names are Ollama's, in lower case
    each: "_Shape | None" = None  # of every value, where the client chooses the names


_KEYWORDS = ("type", "items", "required", "properties", "description", "enum", "anyOf", "$defs")
_in_schema: dict[str, _Shape] = {}
_SCHEMA = _Shape(_in_schema, {name.lower(): name for name in _KEYWORDS})
_in_schema.update(properties=_Shape(spellings={}, each=_SCHEMA), anyOf=_SCHEMA)
_REQUEST = _Shape(
    {
        "options": _Shape(),
        "messages": _Shape({"tool_calls": _Shape({"function": _Shape()})}),
        "tools": _Shape({"function": _Shape({"parameters": _SCHEMA})}),
    }
)
_decode = msgspec.json.Decoder(RAW_FIELDS | list[RAW_FIELDS]).decode


def in_usual_case(data: bytes) -> bytes:
    """A request with its fields' names as Ollama documents them. One that cannot be read is left for its parser."""
    changed = _respelled(data, _REQUEST)
    return data if changed is None else bytes(changed)


def _respelled(data: bytes | Raw, shape: _Shape) -> Raw | None:
    """None if there is nothing to change."""
    with suppress(ValueError, RecursionError):
        value = _decode(data)
        changes = [_respell(fields, shape) for fields in (value if isinstance(value, list) else [value])]
        if any(changes):
            return Raw(encode(value))
    return None


def _respell(fields: dict[str, Raw], shape: _Shape) -> bool:
    """Changes one object in place, and returns whether it had to."""
    usual, changed = {}, False
    for name, value in fields.items():
        proper = name.casefold() if shape.spellings is None else shape.spellings.get(name.casefold(), name)
        inner = shape.each or shape.inner.get(proper)
        new_value = _respelled(value, inner) if inner else None
        usual[proper] = value if new_value is None else new_value
        changed = changed or proper != name or new_value is not None
    if changed:
        fields.clear()
        fields.update(usual)
    return changed
