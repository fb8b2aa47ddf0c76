"""A route whose small model picks another route."""

import asyncio
import hashlib
import re
from collections import OrderedDict

import msgspec

from gateway.config.models import Dispatch
from gateway.domain import Refusal
from gateway.relay.apis.chat import Chat
from gateway.relay.aside import Answer, Aside, text_of
from gateway.relay.call import Call
from gateway.relay.life import SECRET

REMEMBERED = 10_000  # conversations
LONGEST_EXCERPT = 2000  # bytes; more would only slow the choice
ANSWER_TOKENS, TEMPLATE_TOKENS = 48, 64
INSTRUCTION = 'Choose the route that suits the user\'s request. Answer only with JSON: {"route": NAME}. The routes are:'


class Dispatcher:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._chosen: OrderedDict[bytes, str] = OrderedDict()  # by a keyed hash of a conversation's opening

    async def choose(self, call: Call, chat: Chat, name: str, dispatch: Dispatch, context: float) -> str:
        """The choice rests on the first user message alone, so another replica is likely to make the same one."""
        roles = [message.role for message in chat.messages]
        first = roles.index("user") if "user" in roles else 0
        opening = [text_of(message) for message in chat.messages[: first + 1]]
        conversation = hashlib.blake2b(msgspec.json.encode([call.key_name, name, opening]), key=SECRET).digest()[:16]
        chosen = self._chosen.get(conversation) if "assistant" in roles[first:] else None
        if chosen not in (*dispatch.choices, dispatch.default):
            chosen = await self._ask(call, dispatch, opening[-1], context)
        assert chosen
        self._chosen[conversation] = chosen
        self._chosen.move_to_end(conversation)
        if len(self._chosen) > REMEMBERED:
            self._chosen.popitem(last=False)
        return chosen

    async def _ask(self, call: Call, dispatch: Dispatch, request: str, context: float) -> str:
        system = "\n".join([INSTRUCTION, *(f"- {name}: {use}" for name, use in dispatch.choices.items())])
        # A byte is at most a token, so this fits whatever the text is.
        room = int(min(LONGEST_EXCERPT, context - len(system.encode()) / 2 - ANSWER_TOKENS - TEMPLATE_TOKENS))
        route = {"type": "string", "enum": list(dispatch.choices)}
        schema = {
            "type": "object",
            "properties": {"route": route},
            "required": ["route"],
            "additionalProperties": False,
        }
        body = {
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
        try:
            async with asyncio.timeout(dispatch.timeout):
                said = await Aside().ask(self._answer, call, dispatch.ask, body, "dispatch")
            found = re.search(r"\{.*}", said.text, re.DOTALL)  # a lane that ignores the schema may add a code fence
            chosen = msgspec.json.decode(found[0] if found else "{}").get("route")
        except (Refusal, TimeoutError, ValueError, RecursionError):
            return dispatch.default
        return chosen if isinstance(chosen, str) and chosen in dispatch.choices else dispatch.default


def _excerpt(text: str, size: int) -> str:
    """Both ends, since the task stands before a pasted document or after it."""
    data, half = text.encode(), max(size // 2 - 3, 16)
    return text if len(data) <= size else (data[:half] + b"\n...\n" + data[-half:]).decode(errors="ignore")
