"""Replies given byte for byte: recorded from real engines, or written in a test."""

import json
from pathlib import Path

from gateway.simulator import Script

CHAT = "/v1/chat/completions"

_CAPTURES = Path(__file__).parent.parent / "fixtures" / "captures"


def capture(name):
    """A recorded reply, such as "vllm/chat". Its file has `#` notes, then the HTTP reply without chunk framing."""
    head, _, body = (_CAPTURES / f"{name}.txt").read_bytes().partition(b"\n\n")
    lines = head.decode().splitlines()
    status, *fields = (line for line in lines if not line.startswith("#"))
    headers = {name.lower(): value.strip() for name, _, value in (field.partition(":") for field in fields)}
    return Script(
        [body],
        status=int(status.split()[1]),
        content_type=headers.get("content-type", "text/plain"),
        cut=any("EOF without" in line for line in lines),
    )


def chunk(finish=None, **delta):
    """A chat event."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def sse(*events):
    """The bytes of these events. A string, such as "[DONE]", is sent as it is."""
    texts = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()
