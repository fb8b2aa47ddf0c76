"""Reads a request on Ollama's API, and writes the OpenAI request that asks the same."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gateway.domain import invalid
from gateway.protocols.chat.form import content_of, image_part, text_part
from gateway.protocols.chat.request import Chat
from gateway.protocols.completions.request import Completions
from gateway.protocols.fields import Body, encode, field, read, read_body, token_limit
from gateway.protocols.ollama.casing import in_usual_case
from gateway.protocols.ollama.native import SAMPLING, OllamaForm
from gateway.protocols.request import Request
from gateway.protocols.scores import Embeddings
from gateway.protocols.surrogates import without_lone_surrogates

# Only an Ollama lane honours these, and the answer would have another form without them.
ESSENTIAL = ("suffix", "template", "context", "logprobs")
# Of a request's fields, those that an Ollama lane is sent from the translation, or as the gateway sees fit.
TRANSLATED = ("model", "stream", "options", "format", "think", "messages", "tools", "throughput_floor", "shift")
MOST_CONTEXT = 2**31 - 1
NO_TIME = re.compile(r"[+-]?(0|((0+(\.0*)?|\.0+)([nuµμm]?s|m|h))+)")  # as Go writes durations
LEAST_PROMPT = "Hi"


class Translated(NamedTuple):
    protocol: type[Request]
    body: Body
    form: OllamaForm


class _ChatWithLevel(Chat):
    """Some engines give a template only what is in `chat_template_kwargs`, so the level of thinking goes there too."""

    def for_lane(self, model: str, stream: bool) -> Body:
        body = super().for_lane(model, stream)
        if level := field(body, "reasoning_effort"):  # by now the route's, if that overrides the client's
            body["chat_template_kwargs"] = {"reasoning_effort": level} | (field(body, "chat_template_kwargs") or {})
        return body


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Asking(Struct, kw_only=True):
    model: str
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None


class _Writing(_Asking):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    throughput_floor: Any = None


class _Chat(_Writing):
    messages: list[_Message] | None = None
    tools: list[dict[str, Any]] | None = None


class _Generate(_Writing):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None


class _Embed(_Asking):
    input: str | list[str] | None = None
    dimensions: int | None = None


class _OldEmbed(_Asking):
    prompt: str | None = None


def _chat(data: bytes) -> Translated:
    asked = read(data, _Chat)
    if not asked.messages:
        return _load(asked, data, "generate")
    tools = {"tools": asked.tools} if asked.tools else {}
    body = _settings(asked) | tools | {"messages": _conversation(asked.messages)}
    return Translated(_ChatWithLevel, body, _form("chat", data, asked.options))


def _generate(data: bytes) -> Translated:
    asked = read(data, _Generate)
    if not (asked.prompt or asked.images):
        return _load(asked, data, "generate")
    form = _form("generate", data, asked.options)
    if asked.raw:
        # OpenAI's completions take no image and no format, and write 16 tokens unless they are told otherwise.
        essential = form.essential or ("images" if asked.images else "format" if asked.format else "")
        body = {"max_tokens": None} | _settings(asked) | {"prompt": asked.prompt or ""}
        return Translated(Completions, body, replace(form, essential=essential))
    if asked.suffix or asked.template or asked.context:  # no chat has the same prompt, so none could continue it
        parts = "".join(filter(None, (asked.system, asked.prompt, asked.template)))
        return Translated(Completions, _settings(asked) | {"prompt": parts, "suffix": asked.suffix}, form)
    system = [_Message("system", asked.system)] if asked.system else []
    messages = _conversation([*system, _Message("user", asked.prompt, images=asked.images)])
    return Translated(_ChatWithLevel, _settings(asked) | {"messages": messages}, form)


def _embed(data: bytes) -> Translated:
    asked = read(data, _Embed)
    if not asked.input:
        return _load(asked, data, "embed")
    dimensions = {"dimensions": asked.dimensions} if asked.dimensions and asked.dimensions > 0 else {}
    body = {"model": asked.model, "input": asked.input} | dimensions
    return Translated(Embeddings, body, _form("embed", data, asked.options))


def _old_embed(data: bytes) -> Translated:
    asked = read(data, _OldEmbed)
    if not asked.prompt:
        return _load(asked, data, "embed")
    body = {"model": asked.model, "input": asked.prompt}
    return Translated(Embeddings, body, _form("embeddings", data, asked.options))


TRANSLATORS: dict[str, Callable[[bytes], Translated]] = {
    "chat": _chat,
    "generate": _generate,
    "embed": _embed,
    "embeddings": _old_embed,
}


def translate(endpoint: str, data: bytes) -> Translated:
    """`endpoint` is what follows /api/. Raises a Refusal for a request that no lane should see."""
    return TRANSLATORS[endpoint](in_usual_case(without_lone_surrogates(data)))


def _form(endpoint: str, data: bytes, options: dict[str, Any] | None) -> OllamaForm:
    fields = {name: value for name, value in read_body(data).items() if name not in TRANSLATED}
    options = {name: value for name, value in (options or {}).items() if value is not None}
    essential = next((name for name in ESSENTIAL if field(fields, name)), "")
    return OllamaForm(endpoint, fields, options, _context(options.get("num_ctx")), essential)


def _context(num_ctx: object) -> int | None:
    if num_ctx is None:
        return None
    if isinstance(num_ctx, bool) or not isinstance(num_ctx, int | float) or not 1 <= num_ctx <= MOST_CONTEXT:
        raise invalid("`num_ctx` must be a number of tokens, 1 or more.", "options.num_ctx")
    return int(num_ctx)


def _limit(num_predict: object) -> int | None:
    """To Ollama, any number under 1 means no limit."""
    if isinstance(num_predict, bool) or not isinstance(num_predict, int | float):
        raise invalid("`num_predict` must be a number of tokens, or -1 for no limit.", "options.num_predict")
    return token_limit(num_predict) or None


def _load(asked: _Asking, data: bytes, endpoint: str) -> Translated:
    """With no prompt, a client asks Ollama to load a model. Other engines load one only to answer."""
    if asked.keep_alive == 0 or NO_TIME.fullmatch(str(asked.keep_alive)):
        raise invalid("Pacelane does not unload models. Do that on the lane's own server.", "keep_alive")
    kept: Body = {} if asked.keep_alive is None else {"keep_alive": asked.keep_alive}
    form = replace(_form(endpoint, data, asked.options), fields=kept, essential="", only_loads=True)
    if endpoint == "embed":
        text = {"input": LEAST_PROMPT}
        return Translated(Embeddings, {"model": asked.model} | text, replace(form, fields=kept | text))
    messages = [{"role": "user", "content": LEAST_PROMPT}]
    return Translated(Chat, {"model": asked.model, "messages": messages, "max_tokens": 1}, form)


def _settings(asked: _Writing) -> Body:
    options = {name: value for name, value in (asked.options or {}).items() if value is not None}
    body: Body = {"model": asked.model} | {name: options[name] for name in SAMPLING if name in options}
    if asked.stream is not False:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if limit := _limit(options.get("num_predict", -1)):
        body["max_tokens"] = limit
    if "repeat_penalty" in options:
        body["repetition_penalty"] = options["repeat_penalty"]  # vLLM's name
    if asked.format == "json":
        body["response_format"] = {"type": "json_object"}
    elif asked.format:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": asked.format}}
    if asked.think is not None:
        body["chat_template_kwargs"] = {"enable_thinking": bool(asked.think)}
    if asked.think and isinstance(asked.think, str):
        body["reasoning_effort"] = asked.think
    if asked.logprobs:
        body["logprobs"] = True
    if asked.throughput_floor is not None:
        body["throughput_floor"] = asked.throughput_floor
    return body


def _conversation(messages: list[_Message]) -> list[Body]:
    """Ollama's clients need not give calls an id, nor different ones, which other engines insist on."""
    turns, open_calls = [], dict[str, _Call]()  # by the id that the lane gets
    for number, message in enumerate(messages):
        # Engines go by an image's bytes, whatever type it is said to have.
        images = [image_part(f"data:image/png;base64,{image}") for image in message.images or ()]
        role, text = message.role.lower(), message.content or ""
        turn: Body = {"role": role, "content": content_of([*images, text_part(text)]) if images else text}
        if message.thinking:
            turn |= {"reasoning_content": message.thinking, "reasoning": message.thinking}
        if message.tool_calls:
            open_calls = {}
            for index, call in enumerate(message.tool_calls):
                # Nine letters and digits, which Mistral's templates insist on.
                open_calls[call.id if call.id and call.id not in open_calls else f"c{number:05}{index:03}"] = call
            turn["tool_calls"] = [_call(call_id, call.function) for call_id, call in open_calls.items()]
        elif role == "tool":
            call_id = _call_answered(message, open_calls) or message.tool_call_id or f"c{number:05}000"
            turn["tool_call_id"] = call_id
            if open_calls.pop(call_id, None) is None and message.tool_name:
                turn["name"] = message.tool_name  # nothing else says whose result it is
        turns.append(turn)
    return turns


def _call_answered(result: _Message, open_calls: dict[str, _Call]) -> str | None:
    """The earliest open call that has the result's id and name, or failing that its id."""
    by_id = None
    for call_id, call in open_calls.items():
        if result.tool_call_id in (None, "", call.id):
            if result.tool_name in (None, "", call.function.name):
                return call_id
            by_id = by_id or (result.tool_call_id and call_id)
    return by_id


def _call(call_id: str, function: _Function) -> Body:
    arguments = encode(function.arguments or {}).decode()
    return {"id": call_id, "type": "function", "function": {"name": function.name, "arguments": arguments}}
