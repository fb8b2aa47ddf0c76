"""The text of a prompt, gathered from whatever parts its API has."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.domain import Feature
from gateway.protocols.fields import Inputs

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
