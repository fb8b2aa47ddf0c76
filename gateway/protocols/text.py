"""The text of a prompt, gathered from whatever parts its API has."""

from bisect import bisect, bisect_left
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
THINKING = ("thinking", "reasoning")  # the types of Messages' blocks and Responses' items
NOT_TEXT = frozenset({"type", "id", "role", "status", "cache_control", "signature", "encrypted_content", "file_data"})


class Message(Struct, gc=False):
    role: str
    content: str | list[Any] | dict[str, Any] | None = None
    tool_calls: Raw = Raw()
    reasoning: Any = None
    reasoning_content: Raw = Raw()


Conversation = Annotated[list[Message], Meta(min_length=1)]


def has_tool_result(content: Any) -> bool:
    """Whether a message's content has such a block. On Messages it comes as the user's, but starts no turn."""
    blocks = content if isinstance(content, list) else ()
    return any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)


@dataclass(slots=True)
class Text:
    """What a prompt is made of, in template order.

    Most templates keep the thinking that follows the user's last message, and leave out any before it.
    """

    pieces: list[str] = field(default_factory=list)
    messages: int = 0
    starts: list[int] = field(default_factory=list)  # the index of each message's first piece
    media: int = 0
    has_links: bool = False  # some of its media would have to be fetched
    needs: set[Feature] = field(default_factory=set)
    tokens: list[int] = field(default_factory=list)  # the lengths of inputs that came as token ids
    batch: bool = False  # each piece is a prompt of its own
    thinking_at: list[int] = field(default_factory=list)  # which of the pieces are thinking, in order
    old_thinking: list[str] = field(default_factory=list)  # it is not among the pieces
    unread_bytes: int = 0  # of `reasoning_content`, which only an engine's own count takes in
    sound_seconds: float = 0  # to be heard or spoken, in place of any pieces
    cut_to_fit: bool = False  # its API has the engine keep as much of it as fits

    @property
    def thinking(self) -> list[str]:
        return [self.pieces[index] for index in self.thinking_at]

    def add_tools(self, tools: list[Raw] | None, choice: object) -> None:
        if tools:
            self.needs.add(Feature.TOOLS)
            if _allows_call(choice):
                self.needs.add(Feature.TOOL_CALL)
            self.pieces.append(b"".join(tools).decode(errors="replace"))

    def add_messages(self, messages: list[Message]) -> None:
        """`reasoning_content` is no piece: Ollama never reads it, and other engines count or refuse a long prompt."""
        self.messages += len(messages)
        for message in messages:
            if self.thinking_at and message.role == "user" and not has_tool_result(message.content):
                self.end_turn()
            self.starts.append(len(self.pieces))
            if message.reasoning:
                self._add_thinking(message.reasoning)
            elif message.reasoning_content:
                self.unread_bytes += len(message.reasoning_content)
            self.add(message.content)
            if len(message.tool_calls) > len("null"):
                self.pieces.append(bytes(message.tool_calls).decode(errors="replace"))

    def add_items(self, items: list[Any]) -> None:
        """What Responses has in place of messages."""
        for item in items:
            self.starts.append(len(self.pieces))
            self.add(item)

    def end_turn(self) -> None:
        """Makes the thinking so far old."""
        self.old_thinking += (self.pieces.pop(index) for index in reversed(self.thinking_at))
        first = bisect(self.starts, self.thinking_at[0]) if self.thinking_at else len(self.starts)
        self.starts[first:] = (start - bisect_left(self.thinking_at, start) for start in self.starts[first:])
        self.thinking_at.clear()

    def _add_thinking(self, content: Any) -> None:
        inner = Text()
        inner.add(content)
        self.thinking_at += range(len(self.pieces), len(self.pieces) + len(inner.pieces))
        self.pieces += inner.pieces
        self.has_links = self.has_links or inner.has_links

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
        elif kind in THINKING:
            self._add_thinking([value for name, value in part.items() if name not in NOT_TEXT])
        elif urls:
            self.media += sum(bool(part[name]) for name in urls)
            self.add([value for name, value in part.items() if name not in NOT_TEXT and name not in urls])
        elif kind != "redacted_thinking":  # no engine can read it
            if self.thinking_at and part.get("role") == "user" and not has_tool_result(part.get("content")):
                self.end_turn()
            self.add([value for name, value in part.items() if name not in NOT_TEXT])

    def add_inputs(self, inputs: Inputs) -> None:
        """A string, token ids, or a list of either."""
        self.batch = True
        for item in inputs if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else [inputs]:
            if isinstance(item, list) and item and isinstance(item[0], int):
                self.tokens.append(len(item))
            else:
                self.add(item)


def _allows_call(choice: object) -> bool:
    """Whether a `tool_choice`, in any API's form, allows a tool call."""
    return (choice.get("type") if isinstance(choice, dict) else choice) != "none"
