"""A route whose steps answer in order. No step holds a lease while another runs, so steps cannot deadlock."""

import asyncio
import re
from functools import partial
from typing import Any

import regex

from gateway.config import models
from gateway.config.templates import around, fill
from gateway.domain import Refusal, Usage, invalid
from gateway.protocols.chat.request import Chat
from gateway.protocols.chat.surround import Surround, usage_fields
from gateway.protocols.fields import Body, encode, field
from gateway.relay.call import Call, Sink
from gateway.relay.subrequest import Serve, SubReply, SubRequest, text_of

# These shape the client's answer. On an earlier step they would replace the text that the next one needs.
FOR_THE_LAST = ("tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs")
MATCH_SECONDS = 2  # a pattern can backtrack for ever
# An escape, or else what is plain text to `re` and syntax to `regex`: fuzzy matching, x{e}, and classes, [[:alpha:]].
EXTENSION = re.compile(r"\\N\{[^}]*}|\\.|(\{(?!(?:\d+|\d*,\d*)})|(?<=\[):)", re.DOTALL)


class Steps:
    """One request on such a route. `part` names the route, if it is itself a step."""

    def __init__(self, serve: Serve, call: Call, chat: Chat, route: models.Route, sink: Sink, part: str | None) -> None:
        self._serve = serve
        self._call = call
        self._chat = chat
        self._route = route
        self._sink = sink
        self._part = part
        question = next((message for message in reversed(chat.messages) if message.role == "user"), None)
        self._values = {"input": text_of(question)}  # for templates
        self._replies: list[SubReply] = []
        self._surround = chat.surround or Surround()  # what an outer route adds, and the usage of the steps so far
        self._headers: dict[str, str] = {}  # of the step whose answer counts as the route's

    async def run(self, heartbeat: float) -> str:
        """Returns the text of the route's answer."""
        if self._chat.choices > 1:
            raise invalid("A route of steps gives one choice; leave `n` out.", "n")
        route, last = self._route, self._route.steps[-1]
        edges = around(route.reply, last.name or "") if route.reply else ("", "")
        for index in range(len(route.steps) - 1):
            await self._ask(index, heartbeat)
        if edges is not None and not last.require:
            return await self._relay_last(*(fill(edge, self._values) for edge in edges))
        await self._ask(len(route.steps) - 1, heartbeat)  # the last answer must be seen whole, too
        return self._compose()

    async def _ask(self, index: int, heartbeat: float) -> None:
        step, label, final = self._route.steps[index], self._label(index), index == self._route.author
        if final and not self._part:
            self._call.last_step = label
        question = SubRequest(partial(self._sink.admitted, heartbeat))
        body = _request(self._chat, step, self._values, final)
        reply = await question.ask(self._serve, self._call, step.route, body, self._part if final else label)
        if step.require and not await asyncio.to_thread(is_found, step.require, reply.text.strip()):
            raise Refusal(422, "step_rejected", f"The answer of {label} (route `{step.route}`) did not pass its check.")
        if final:
            self._headers = question.headers
        self._keep(step, reply)

    def _keep(self, step: models.Step, reply: SubReply) -> None:
        self._values[step.name or ""] = reply.text
        self._replies.append(reply)
        so_far = self._surround
        self._surround = so_far._replace(
            prompt_tokens=so_far.prompt_tokens + reply.tokens("prompt_tokens"),
            completion_tokens=so_far.completion_tokens + reply.tokens("completion_tokens"),
            cut_short=so_far.cut_short or (reply.cut_short and not (step.max_tokens or step.require)),
        )

    async def _relay_last(self, before: str, after: str) -> str:
        """Has the last step answer the client itself, with the rest of the `reply` template round it."""
        last, outer = self._route.steps[-1], self._surround
        if not self._part:
            self._call.last_step = self._label(len(self._route.steps) - 1)
        surround = outer._replace(before=outer.before + before, after=after + outer.after)
        chat = Chat(encode(_request(self._chat, last, self._values, final=True)), surround)
        return before + await self._serve(self._call, chat, last.route, self._sink, self._part) + after

    def _compose(self) -> str:
        """Makes the client's reply from the answers of all the steps."""
        route, surround = self._route, self._surround
        text = fill(route.reply, self._values) if route.reply else self._replies[-1].text
        reply = self._replies[route.author].reply
        choice: dict[str, Any] = reply["choices"][0]
        choice["message"] = choice.get("message", {}) | {"content": surround.before + text + surround.after}
        if surround.cut_short:
            choice["finish_reason"] = "length"
        usage = usage_fields(Usage(surround.prompt_tokens, surround.completion_tokens))
        self._sink.headers |= self._headers
        self._sink.end_with(self._chat.replay(reply | {"choices": [choice], "usage": usage}))
        return text

    def _label(self, index: int) -> str:
        return self._route.steps[index].name or f"step {index + 1}"


def is_found(pattern: str, text: str) -> bool:
    """Searches for a step's `require`, in the syntax of `re`. `regex` can give up, and lets other threads run."""
    plain = EXTENSION.sub(lambda found: "\\" + found[1] if found[1] else found[0], pattern)
    try:
        return regex.search(plain, text, timeout=MATCH_SECONDS, concurrent=True) is not None
    except TimeoutError:
        return False


def _request(chat: Chat, step: models.Step, values: dict[str, str], final: bool) -> Body:
    if final:
        body = dict(chat.body)
    elif step.prompt is None and not step.require:
        body = {name: value for name, value in chat.body.items() if name not in FOR_THE_LAST}
    else:
        body = {"model": chat.model, "messages": chat.body["messages"]}  # a client's sampling must not steer a gate
    if final and step.require:
        body = {name: body[name] for name in ("model", "messages", *chat.limit_fields) if name in body}
    if step.prompt is not None:
        body["messages"] = [{"role": "user", "content": fill(step.prompt, values)}]
    elif step.require:
        # A lane would continue a final assistant message, and so let the client write the gate's answer.
        messages = field(body, "messages")
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        body["messages"] = [messages[0] | {"role": "user"}] if len(messages) == 1 else messages
    if step.max_tokens:
        body = {name: value for name, value in body.items() if name not in chat.limit_fields}
        body["max_tokens"] = min(step.max_tokens, chat.max_tokens or step.max_tokens) if final else step.max_tokens
    return body
