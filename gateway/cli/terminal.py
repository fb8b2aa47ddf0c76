"""What commands share for printing."""

from rich.text import Text


def text(value: object, style: str = "") -> Text:
    """Names come from engines and clients, so they are never markup, and control characters are spelt out."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)), style)
