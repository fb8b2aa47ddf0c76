"""What a protocol raises, besides a Refusal for a bad request."""


class BadReply(Exception):
    """A lane's reply breaks its API. The one argument says how, in words that are safe to log."""


class ErrorReply(Exception):
    """A lane reported an error under status 200. What it means is for the engine to say."""

    def __init__(self, body: bytes) -> None:
        super().__init__("sent an error")
        self.body = body  # may quote the prompt


class NoChatForm(Exception):
    """A request cannot be put as a chat request without loss. The one argument names the part, and holds no value."""
