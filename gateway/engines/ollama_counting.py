"""Puts a request as the one on Ollama's own API that reads the same prompt, and refuses it if it is too long.

For /v1 it follows Ollama's own conversion, so that the count is exact and the request proper finds its prompt cached.
"""

from typing import Any

from gateway.domain import Api
from gateway.protocols.fields import Body, field
from gateway.protocols.ollama.conversation import messages_of, think_of

Json = dict[str, Any]

OWN_WRITING_PATHS = ("/api/chat", "/api/generate")
ONLY_READ: Json = {"stream": False, "truncate": False, "options": {"num_predict": 1}}


def counting_request(body: Body, api: Api, path: str) -> tuple[str, Json] | None:
    """The path and the body. None if the request has no such form."""
    if path in OWN_WRITING_PATHS:  # with other options, the model would be loaded again
        return path, body | ONLY_READ | {"options": body["options"] | ONLY_READ["options"]}
    common = ONLY_READ | {"model": body["model"]}
    if api is Api.COMPLETIONS and isinstance(prompt := field(body, "prompt"), str):
        return "/api/generate", common | {"prompt": prompt, "suffix": field(body, "suffix")}
    if api is not Api.CHAT:
        return None
    try:
        chat = {"messages": messages_of(body, parts_apart=True), "tools": field(body, "tools"), "think": think_of(body)}
    except (AttributeError, LookupError, TypeError, ValueError):  # parts that only pass through are unchecked
        return None
    return "/api/chat", common | chat
