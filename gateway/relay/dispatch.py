"""A route whose small model picks another route."""

import asyncio
import hashlib
import re
import secrets
import time
from dataclasses import replace
from weakref import WeakKeyDictionary

import msgspec
from cachetools import LRUCache

from gateway.config.models import Dispatch
from gateway.core.fleet.route import Route
from gateway.domain import Refusal
from gateway.protocols.chat.request import Chat
from gateway.protocols.fields import Body
from gateway.relay.call import Call, Sink
from gateway.relay.subrequest import Serve, SubRequest, text_of

SECRET = secrets.token_bytes(16)  # keys the hashes of conversations, which never leave this process
REMEMBERED = 20_000  # hashes, two for each conversation
GIVE_UP_AFTER = 3  # timeouts in a row
LONGEST_EXCERPT = 2000  # bytes; more would only slow the choice
ANSWER_TOKENS, TEMPLATE_TOKENS = 48, 64
INSTRUCTION = 'Choose the route that suits the user\'s request. Answer only with JSON: {"route": NAME}. The routes are:'


class NoChoice(Exception):
    """The small model chose no route. The one argument says why, for the record: timeout, refused or invalid."""


class Dispatcher:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._chosen: LRUCache[bytes, str] = LRUCache(REMEMBERED)  # by a keyed hash of how a conversation began
        # How many in a row, and when the last was:
        self._timeouts: WeakKeyDictionary[Route, tuple[int, float]] = WeakKeyDictionary()

    async def run(
        self, call: Call, chat: Chat, name: str, dispatch: Dispatch, ask: Route, sink: Sink, part: str | None
    ) -> str:
        """Serves the chat on the route that was chosen for its conversation, asking the small model if none was.

        The choice rests on the first user message alone, so another replica is likely to make the same one.
        """
        roles = [message.role for message in chat.messages]
        first = roles.index("user") if "user" in roles else 0
        opening = [call.key_name, name, *(text_of(message) for message in chat.messages[: first + 1])]
        reply = next((text_of(message) for message in chat.messages[first:] if message.role == "assistant"), None)
        # Many conversations open alike, and the first reply tells them apart.
        chosen = None if reply is None else self._chosen.get(_hash(opening, reply)) or self._chosen.get(_hash(opening))
        if chosen is None or chosen not in (*dispatch.choices, dispatch.default):
            try:
                chosen = await self._ask(replace(call, limited=False), dispatch, opening[-1], ask)
            except NoChoice as cause:
                chosen, call.record.defaulted = dispatch.default, str(cause)
        self._chosen[_hash(opening, reply)] = chosen
        call.record.chosen = sink.headers["x-pacelane-route"] = chosen
        text = await self._serve(call, chat, chosen, sink, part)
        if reply is None:
            self._chosen[_hash(opening, text)] = chosen
        return text

    async def _ask(self, call: Call, dispatch: Dispatch, request: str, ask: Route) -> str:
        timeouts, last = self._timeouts.get(ask, (0, 0))
        if timeouts >= GIVE_UP_AFTER and time.monotonic() < last + 2 * dispatch.timeout:
            raise NoChoice("timeout")  # or every request would sit out the deadline of a model that hangs
        question = _question(dispatch, request, ask)
        try:
            async with asyncio.timeout(dispatch.timeout):
                reply = await SubRequest().ask(self._serve, call, dispatch.ask, question, "dispatch")
            found = re.search(r"\{.*}", reply.text, re.DOTALL)  # a lane that ignores the schema may add a code fence
            chosen = msgspec.json.decode(found[0] if found else "{}").get("route")
        except TimeoutError:
            self._timeouts[ask] = self._timeouts.get(ask, (0, 0))[0] + 1, time.monotonic()
            raise NoChoice("timeout") from None
        except Refusal:
            raise NoChoice("refused") from None
        except (ValueError, RecursionError):
            chosen = None
        self._timeouts.pop(ask, None)
        if not (isinstance(chosen, str) and chosen in dispatch.choices):
            raise NoChoice("invalid")
        return chosen


def _question(dispatch: Dispatch, request: str, ask: Route) -> Body:
    system = "\n".join([INSTRUCTION, *(f"- {name}: {use}" for name, use in dispatch.choices.items())])
    # A byte is at most a token, so this fits whatever the text is.
    room = int(min(LONGEST_EXCERPT, ask.least_context - len(system.encode()) / 2 - ANSWER_TOKENS - TEMPLATE_TOKENS))
    route = {"type": "string", "enum": list(dispatch.choices)}
    schema = {
        "type": "object",
        "properties": {"route": route},
        "required": ["route"],
        "additionalProperties": False,
    }
    return {
        "model": dispatch.ask,
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": _excerpt(request, room)}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "route", "strict": True, "schema": schema},
        },
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "max_tokens": ANSWER_TOKENS,
    }


def _hash(opening: list[str], reply: str | None = None) -> bytes:
    return hashlib.blake2b(msgspec.json.encode([opening, reply and reply.strip()]), key=SECRET, digest_size=16).digest()


def _excerpt(text: str, size: int) -> str:
    """Cuts the text to `size` bytes. It keeps both ends, since the task stands before a pasted document or after it."""
    data, half = text.encode(), max(size // 2 - 3, 16)
    return text if len(data) <= size else (data[:half] + b"\n...\n" + data[-half:]).decode(errors="ignore")
