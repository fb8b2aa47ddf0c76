"""`overflow: trim`: drops a conversation's oldest turns until the rest fits.

Where a conversation may be cut depends only on its start and on the context. So its next turns are cut at the same
place, by any replica, and find their prompt cached, until they have grown by another step.
"""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any, NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.core.model.tokens import MEDIA_TOKENS, TEMPLATE_TOKENS, Tokenizer
from gateway.domain import Api, Prompt, Refusal, State
from gateway.protocols.fields import field
from gateway.protocols.request import Request
from gateway.protocols.text import Text, has_tool_result
from gateway.relay.demand import prompt_of
from gateway.relay.offload import off_loop_if_large

HISTORY_FIELDS = {Api.CHAT: "messages", Api.MESSAGES: "messages", Api.RESPONSES: "input"}
KEPT_ROLES = ("system", "developer")
ANSWER_SHARE = 0.25  # of the context is left for the answer, unless its limit is less
STEP_SHARE = 0.25  # of the context is dropped at a time
FIXED_RATES = Tokenizer()  # it never learns, or the places to cut at would move

Message = dict[str, Any]


class Window(NamedTuple):
    """The largest context of a route, and how its lane counts."""

    context: int
    tokenizer: Tokenizer

    def holds(self, prompt_tokens: int, max_tokens: int | None) -> bool:
        answer = min(max_tokens or self.context, ANSWER_SHARE * self.context)
        return prompt_tokens + answer <= self.context


class Trimmed(NamedTuple):
    request: Request
    dropped: int = 0  # messages


class Turn(NamedTuple):
    """From one message of the user's to the next."""

    end: int  # the index of the message after it
    messages: int  # this and `prompt` are without its system messages
    prompt: Prompt


async def serve_trimmed(request: Request, route: Route, serve: Callable[[Trimmed], Awaitable[str]]) -> str:
    """Serves as much as fits by the estimate. Whenever the lanes find that too long, more is dropped."""
    whole = copy(request)  # serving a request caches things on it that a shorter one must not inherit
    size = sum(map(len, request.text.pieces))
    trimmed = Trimmed(request)

    async def shorter(least: int) -> Trimmed | None:
        window = _window_of(route, request)  # an attempt may have brought it to light
        return await off_loop_if_large(size, lambda: trim(whole, window, least))

    window = _window_of(route, request)
    all_known = all(lane.context for lane in _candidates(route))  # or one of them may hold it all, and is tried first
    if window and all_known and not await off_loop_if_large(size, lambda: _fits(request, window)):
        trimmed = await shorter(1) or trimmed
    while True:
        try:
            return await serve(trimmed)
        except Refusal as refusal:
            if refusal.code != "context_length_exceeded" or not (less := await shorter(trimmed.dropped + 1)):
                raise
            trimmed = less


def _candidates(route: Route) -> list[Lane]:
    return [lane for lane in route.all_lanes if lane.state is State.UP] or list(route.all_lanes)


def _window_of(route: Route, request: Request) -> Window | None:
    asked = request.native and request.native.context
    contexts = {lane: (lane.server.engine.heeds_context and asked) or lane.context for lane in _candidates(route)}
    windows = (Window(context, lane.profile.tokenizer) for lane, context in contexts.items() if context)
    return max(windows, key=lambda window: window.context, default=None)


def _fits(request: Request, window: Window) -> bool:
    """Media may be far smaller than its allowance, so it alone drops no turn unless a lane refuses the prompt."""
    tokens = window.tokenizer.estimate(prompt_of(request.text)) - MEDIA_TOKENS * request.text.media
    return window.holds(tokens, request.max_tokens)


def trim(request: Request, window: Window | None, least: int) -> Trimmed | None:
    """Drops at least `least` messages. None if there are not so many before the last turn."""
    name = HISTORY_FIELDS[request.api]
    messages = field(request.body, name)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    turns = _earlier_turns(messages)
    if sum(turn.messages for turn in turns) < least:
        return None

    def without(count: int) -> Trimmed:
        end = turns[count - 1].end
        kept = [message for message in messages[:end] if message.get("role") in KEPT_ROLES] + messages[end:]
        return Trimmed(request.with_fields({name: kept}), len(messages) - len(kept))

    if window is None:
        return without(_half_of_the_rest(turns, least))
    shortest = without(len(turns))
    sizes = [window.tokenizer.estimate(turn.prompt) for turn in turns]
    tokens = window.tokenizer.estimate(prompt_of(shortest.request.text)) + sum(sizes)
    places, dropped = _places_to_cut(turns, STEP_SHARE * window.context), 0
    for count, (turn, size) in enumerate(zip(turns, sizes, strict=True), start=1):
        tokens, dropped = tokens - size, dropped + turn.messages
        if count in places and dropped >= least and window.holds(tokens, request.max_tokens):
            return without(count)
    return shortest


def _places_to_cut(turns: list[Turn], step: float) -> set[int]:
    """Returns the places to cut at, as numbers of turns from the start, at least `step` tokens apart."""
    places, tokens = set(), 0
    for count, turn in enumerate(turns, start=1):
        tokens += FIXED_RATES.estimate(turn.prompt)
        if tokens >= step:
            places.add(count)
            tokens = 0
    return places


def _half_of_the_rest(turns: list[Turn], least: int) -> int:
    """How many turns to drop when all that is known is that dropping under `least` messages was not enough."""
    count = dropped = 0
    while dropped < least:
        dropped += turns[count].messages
        count += 1
    return (count + len(turns)) // 2


def _earlier_turns(messages: list[Message]) -> list[Turn]:
    """All but the last."""
    turns, start = [], 0
    for end in _turn_starts(messages):
        if own := [message for message in messages[start:end] if message.get("role") not in KEPT_ROLES]:
            text = Text(messages=len(own))
            text.add_items([message | {"reasoning": None, "reasoning_content": None} for message in own])
            text.end_turn()
            prompt = prompt_of(text)
            turns.append(Turn(end, len(own), prompt._replace(fixed=prompt.fixed - TEMPLATE_TOKENS)))
        start = end
    return turns


def _turn_starts(messages: list[Message]) -> list[int]:
    """The indices of the user's messages, except those that stand between a tool call and its result."""
    starts, result_follows = [], False
    for index, message in reversed(list(enumerate(messages))):
        if _is_tool_result(message):
            result_follows = True
        elif message.get("role") == "assistant" or str(message.get("type")).endswith("_call"):
            result_follows = False
        elif message.get("role") == "user" and not result_follows:
            starts.append(index)
    return starts[::-1]


def _is_tool_result(message: Message) -> bool:
    """Whether it is a tool's result: a role in chat, a type in Responses, and a user's block in Messages."""
    if message.get("role") in ("tool", "function") or str(message.get("type")).endswith("_call_output"):
        return True
    return has_tool_result(message.get("content"))
