"""The text of a prompt, gathered from whatever parts its API has."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.domain import Feature
from gateway.protocols.fields import Inputs
from gateway.protocols.media import MEDIA_FIELDS, links_to_media, url_fields

MEDIA = {
    "image_url": Feature.IMAGES, "image": Feature.IMAGES, "input_image": Feature.IMAGES,
    "input_audio": Feature.AUDIO, "audio_url": Feature.AUDIO,
}  # fmt: skip
OTHER_MEDIA = ("base64", "video_url", "input_video", "image_embeds", "audio_embeds")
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
    has_links: bool = False  # some of its media would have to be fetched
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
            self._add_part(content)

    def _add_part(self, part: dict[str, Any]) -> None:
        kind, urls = str(part.get("type")), None
        if not MEDIA_FIELDS.isdisjoint(part):
            self.has_links = self.has_links or links_to_media(part, self.batch)
            urls = url_fields(part, self.batch)
        if kind.endswith("tool_use"):  # its arguments are the model's own, whatever they look like
            self.add(msgspec.json.encode(part.get("input")).decode())
        elif kind in MEDIA or kind in OTHER_MEDIA:
            self.media += 1
            if kind in MEDIA:
                self.needs.add(MEDIA[kind])
        elif urls:
            self.media += sum(bool(part[name]) for name in urls)
            self.add([value for name, value in part.items() if name not in NOT_TEXT and name not in urls])
        else:
            self.add([value for name, value in part.items() if name not in NOT_TEXT])

    def add_inputs(self, inputs: Inputs) -> None:
        """A string, token ids, or a list of either."""
        self.batch = True
        for item in inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]:
            if isinstance(item, list) and item and isinstance(item[0], int):
                self.tokens.append(len(item))
            else:
                self.add(item)
