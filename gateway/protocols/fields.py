"""Reads a request's fields. Error messages name the field and never repeat its value, which may be a prompt."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw

from gateway.domain import invalid

T = TypeVar("T")
Body = dict[str, Any]  # a request's fields; those that only pass through are msgspec.Raw
Limit = Annotated[float, Meta(multiple_of=1)]  # a float, since 64.0 is a whole number too; negative for none
Inputs = str | list[Any] | dict[str, Any]
Choices = Annotated[float, Meta(multiple_of=1, ge=1, le=128)]
RAW_FIELDS = dict[str, Raw]
EXTRA_PARAMS = "extra_params"  # on Messages and Responses, llama.cpp lays this object's fields over the request's

encode = msgspec.json.Encoder().encode


def field(body: Mapping[str, Any], name: str) -> Any:
    value = body.get(name)
    try:
        return msgspec.json.decode(value) if isinstance(value, Raw) else value
    except ValueError:
        raise invalid(f"`{name}` holds a number or a character that is out of range.", name) from None


def any_set(body: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether one of these fields is there, and is not null, false or empty."""
    return any(field(body, name) for name in body.keys() & names)


def read(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        name = path.rstrip("`") or (problem.split("`")[1] if "missing required" in problem else None)
        raise invalid(f"{problem}{f' at `{name}`' if path else ''}.", name) from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"The body cannot be read: {error}.") from None


def token_limit(limit: float | None) -> int | None:
    return int(min(limit, 2**31)) if limit and limit > 0 else None


def read_body(data: bytes) -> Body:
    try:
        if not data.isascii():
            data.decode()  # raw fields are not checked, and llama.cpp would answer 500
    except UnicodeDecodeError as error:
        raise invalid(f"The body is not UTF-8, at byte {error.start}.") from None
    return read(data, RAW_FIELDS)
