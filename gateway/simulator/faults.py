"""Ways to make an engine misbehave."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Fault:
    """A failure of inference requests. Health pages stay green, except while `loading`.

    cut      The socket closes in mid-reply, as when the process is killed.
    hang     Nothing more is sent, and the slot stays taken until the client leaves.
    pause    Nothing more is sent until `release`, and then the reply goes on unharmed.
    error    The stream ends as this dialect's does when its model crashes. A whole reply is a 500.
    vanish   The HTTP body ends cleanly, with no finish reason and no error.
    status   The reply is an HTTP error.
    loading  The engine acts as it does before its model is ready.
    stale    A reused connection closes on its next request, as when it races the keep-alive timeout.
    """

    kind: Literal["cut", "hang", "pause", "error", "vanish", "status", "loading", "stale"]
    after: int = 0
    """Tokens generated first. A reply that is shorter fails at its end."""
    status: int = 500
    message: str = "Compute error."
    marker: str | None = None
    """Only prompts that hold this text fail."""
    times: int | None = None
    """How many more requests fail; all of them by default."""
    opened: bool = True
    """Whether a stream that fails at 0 tokens first gets its headers and role-only event."""
    released: asyncio.Event = field(default_factory=asyncio.Event, init=False, repr=False, compare=False)

    def release(self) -> None:
        """End a pause, for the requests in it and for all later ones."""
        self.released.set()

    def strikes(self, prompt: str) -> bool:
        """Whether this request fails, counting it if so."""
        if self.times == 0 or (self.marker is not None and self.marker not in prompt):
            return False
        if self.times is not None:
            self.times -= 1
        return True


@dataclass(frozen=True)
class Script:
    """A reply given byte for byte."""

    chunks: Sequence[bytes | float]
    """Bytes are written one chunk at a time; a number is a pause in seconds."""
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict[str, str] = field(default_factory=dict)
    cut: bool = False
    """Close the socket in place of the last HTTP chunk."""
