"""A route whose steps answer in order. No step holds a lease while another runs, so steps cannot deadlock."""

import asyncio
from functools import partial

import regex

from gateway.config import models
from gateway.config.templates import around, fill
from gateway.domain import Refusal, invalid
from gateway.engines.openai import Body, field
from gateway.protocols.adapter import encode
from gateway.protocols.chat import Chat, Surround
from gateway.relay.aside import Answer, Aside, Said, text_of
from gateway.relay.call import Call, Outlet

# These shape the client's answer. On an earlier step they would replace the text that the next one needs.
FOR_THE_LAST = ("tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs")
MATCH_SECONDS = 2  # a pattern can backtrack for ever on a model's answer


async def run_steps(
    answer: Answer, call: Call, chat: Chat, route: models.Route, outlet: Outlet, part: str | None, heartbeat: float
) -> bytes:
    """`part` names this route, if it is itself a step."""
    if chat.choices > 1:
        raise invalid("A route of steps gives one choice; leave `n` out.", "n")
    values = {"input": text_of(next((message for message in reversed(chat.messages) if message.role == "user"), None))}
    last, outer = route.steps[-1], chat.surround or Surround()
    edges = around(route.reply, last.name or "") if route.reply else ("", "")
    direct = edges is not None and not last.require  # else the last answer must be seen whole, too
    author = route.author
    headers: dict[str, str] = {}
    earlier: list[Said] = []
    cut_short = outer.cut_short
    for number, step in enumerate(route.steps[:-1] if direct else route.steps, 1):
        label = step.name or f"step {number}"
        final = number - 1 == author
        call.last_step = label if final and not part else call.last_step
        aside = Aside(partial(outlet.admitted, heartbeat))
        said = await aside.ask(answer, call, step.route, _request(chat, step, values, final), part if final else label)
        if step.require and not await asyncio.to_thread(_passes, step.require, said.text.strip()):
            raise Refusal(422, "step_rejected", f"The answer of {label} (route `{step.route}`) did not pass its check.")
        values[step.name or ""] = said.text
        cut_short = cut_short or (said.cut_short and not (step.max_tokens or step.require))
        earlier.append(said)
        headers = aside.headers if final else headers
    prompt = outer.prompt_tokens + sum(said.tokens("prompt_tokens") for said in earlier)
    completion = outer.completion_tokens + sum(said.tokens("completion_tokens") for said in earlier)
    if direct and edges:
        before, after = (fill(edge, values) for edge in edges)
        call.last_step = call.last_step if part else last.name or f"step {len(route.steps)}"
        chat = Chat(encode(_request(chat, last, values, final=True)))
        chat.surround = Surround(outer.before + before, after + outer.after, prompt, completion, cut_short)
        return await answer(call, chat, last.route, outlet, part)
    outlet.headers |= headers
    reply = earlier[author].reply
    choice = reply["choices"][0] | ({"finish_reason": "length"} if cut_short else {})
    content = fill(route.reply, values) if route.reply else earlier[-1].text
    choice["message"] = choice.get("message", {}) | {"content": outer.before + content + outer.after}
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return chat.replay(reply | {"choices": [choice], "usage": usage})


def _passes(pattern: str, text: str) -> bool:
    """Unlike `re`, `regex` can give up, and lets other threads run meanwhile."""
    try:
        return regex.search(pattern, text, timeout=MATCH_SECONDS, concurrent=True) is not None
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
