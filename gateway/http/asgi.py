"""The types of the ASGI interface."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Any, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]


def path_as_sent(scope: Any) -> str:
    """litestar's router tidies slashes out of `path` and its parameters, but a model's name may hold any."""
    return unquote(scope["raw_path"])
