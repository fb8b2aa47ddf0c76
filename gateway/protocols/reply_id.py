"""The id that a client finds in its reply, whatever the API."""

import re

import msgspec
from msgspec import Struct

LONGEST_ID = 200  # characters
FIRST_DATA = re.compile(rb"^data: (.*)", re.MULTILINE)  # the gateway writes an event's data on one line


class _Named(Struct, gc=False):
    id: str = ""


class _Opening(_Named):
    type: str = ""
    message: _Named | None = None  # a Messages stream has its id in this
    response: _Named | None = None  # and a Responses stream in this


_read = msgspec.json.Decoder(_Opening).decode


def id_of_stream(events: bytes) -> str | None:
    """From the first events of a stream. None if they are only heartbeats."""
    found = FIRST_DATA.search(events)
    return id_of_reply(found[1]) if found else None


def id_of_reply(data: bytes) -> str | None:
    """Empty if it has none."""
    try:
        opening = _read(data)
    except (ValueError, RecursionError):
        return ""
    return None if opening.type == "ping" else (opening.message or opening.response or opening).id[:LONGEST_ID]
