"""Reads a request's fields. Error messages name the field and never repeat its value, which may be a prompt."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.domain import Feature, invalid
from gateway.engines.openai import Body

T = TypeVar("T")
Limit = Annotated[float, Meta(multiple_of=1)]  # a float, since 64.0 is a whole number too; negative for none
Inputs = str | list[Any] | dict[str, Any]
Choices = Annotated[float, Meta(multiple_of=1, ge=1, le=128)]
RAW_FIELDS = dict[str, Raw]
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))

MEDIA = {
    "image_url": Feature.IMAGES, "image": Feature.IMAGES, "input_image": Feature.IMAGES,
    "input_audio": Feature.AUDIO, "audio_url": Feature.AUDIO,
}  # fmt: skip
NOT_TEXT = frozenset({"type", "id", "role", "status", "cache_control", "signature", "encrypted_content", "file_data"})


class Message(Struct, gc=False):
    role: str
    content: str | list[Any] | dict[str, Any] | None = None
    tool_calls: Raw = Raw()
    reasoning: Any = None


Conversation = Annotated[list[Message], Meta(min_length=1)]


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


def without_lone_surrogates(data: bytes) -> bytes:
    """JavaScript can cut a string between the halves of a pair. Ollama reads U+FFFD there, and so will every lane."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    mended, count = LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", b"\\u005c"))
    return mended if count else data


def read_body(data: bytes) -> Body:
    try:
        if not data.isascii():
            data.decode()  # raw fields are not checked, and llama.cpp would answer 500
    except UnicodeDecodeError as error:
        raise invalid(f"The body is not UTF-8, at byte {error.start}.") from None
    return read(data, RAW_FIELDS)


@dataclass(slots=True)
class Text:
    """What a prompt is made of, in template order."""

    pieces: list[str] = field(default_factory=list)
    messages: int = 0
    media: int = 0
    needs: set[Feature] = field(default_factory=set)
    tokens: list[int] = field(default_factory=list)  # the lengths of inputs that came as token ids
    batch: bool = False  # each piece is a prompt of its own

    def add_tools(self, tools: list[Raw] | None) -> None:
        if tools:
            self.needs.add(Feature.TOOLS)
            self.pieces.append(b"".join(tools).decode(errors="replace"))

    def add_messages(self, messages: list[Message]) -> None:
        """`reasoning_content` is left out: Ollama never reads it, and other engines refuse what is too long."""
        self.messages += len(messages)
        for message in messages:
            self.add(message.reasoning)
            self.add(message.content)
            if len(message.tool_calls) > len("null"):
                self.pieces.append(bytes(message.tool_calls).decode(errors="replace"))

    def add(self, content: Any) -> None:
        """Every string in it counts, whatever the API calls the part, except media and bookkeeping."""
        if isinstance(content, str):
            self.pieces.append(content)
        elif isinstance(content, list):
            for item in content:
                self.add(item)
        elif isinstance(content, dict):
            kind = str(content.get("type"))
            if kind.endswith("tool_use"):  # its arguments are the model's own, whatever they look like
                return self.add(msgspec.json.encode(content.get("input")).decode())
            if kind in MEDIA:
                self.needs.add(MEDIA[kind])
            if kind in MEDIA or kind in ("base64", "video_url", "input_video"):
                self.media += 1
            else:
                self.add([value for name, value in content.items() if name not in NOT_TEXT])
        return None

    def add_inputs(self, inputs: Inputs) -> None:
        """A string, token ids, or a list of either."""
        self.batch = True
        for item in inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]:
            if isinstance(item, list) and item and isinstance(item[0], int):
                self.tokens.append(len(item))
            else:
                self.add(item)
