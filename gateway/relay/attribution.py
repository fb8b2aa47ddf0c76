"""Who a request is for, and what for: its user and its tag. Both are the client's word, and neither is checked."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from gateway.protocols.fields import Body
from gateway.telemetry.names import kept_name

USER, TAG = "x-pacelane-user", "x-pacelane-tag"
# Open WebUI sends all three. An address is both readable and unique, which neither of the others is.
USER_HEADERS = (USER, "x-openwebui-user-email", "x-openwebui-user-id")
ENCODED_NAME = "x-openwebui-user-name"  # with percent signs
# Claude Code's two forms of `user_id`. Each has a device, which lasts, and a session, which would make a new user.
CLAUDE_CODE = re.compile(r'(?:user_|\{ ?"device_id": ?")([0-9a-f]{64})(?:_account_[\w-]*_session_|".*"session_id")')


class _Metadata(msgspec.Struct):
    user_id: str | int | None = None


_read_name = msgspec.json.Decoder(str | int | None).decode
_read_metadata = msgspec.json.Decoder(_Metadata).decode


def tag_in(headers: Mapping[str, str]) -> str | None:
    return kept_name(_text(headers[TAG])) if TAG in headers else None


def user_in_headers(headers: Mapping[str, str]) -> str | None:
    for header in USER_HEADERS:
        if header in headers and (user := kept_name(_text(headers[header]))):
            return user
    return kept_name(unquote(_text(headers[ENCODED_NAME]))) if ENCODED_NAME in headers else None


def user_in_body(body: Body) -> str | None:
    """A field of another shape names nobody. Whether that is an error is for the lane to say."""
    for name in ("safety_identifier", "user", "metadata"):
        if name not in body:
            continue
        with suppress(ValueError, RecursionError):
            value = msgspec.json.encode(body[name])
            sent = _read_metadata(value).user_id if name == "metadata" else _read_name(value)
            if sent is not None and (user := kept_name(_without_session(str(sent)))):
                return user
    return None


def as_header(name: str) -> str:
    """As a client's header would be read."""
    return name.encode().decode("latin-1")


def _text(header: str) -> str:
    """Headers are read as Latin-1, which some clients send. Most send UTF-8."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header


def _without_session(user: str) -> str:
    found = CLAUDE_CODE.match(user)
    return f"claude-code-{found[1][:16]}" if found else user
