"""Reads a request on Ollama's API, and writes the OpenAI request that asks the same."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gateway.domain import invalid
from gateway.protocols.chat.form import content_of, image_part, text_part
from gateway.protocols.chat.request import Chat
from gateway.protocols.fields import Body, encode, read
from gateway.protocols.request import Request
from gateway.protocols.scores import Embeddings
from gateway.protocols.surrogates import without_lone_surrogates

# Ollama's other options, such as `num_ctx` and `num_gpu`, say how to load a model, which is the lane's own affair.
SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop",
    "presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n",
)  # fmt: skip


class Translated(NamedTuple):
    protocol: type[Request]
    body: Body
    only_loads: bool = False  # it has no prompt, which is how a client asks Ollama to load a model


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


class _Writing(Struct, kw_only=True):
    model: str
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    options: dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    keep_alive: float | str | None = None
    throughput_floor: Any = None


class _Chat(_Writing):
    messages: list[_Message] | None = None
    tools: list[Any] | None = None


class _Generate(_Writing):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None


class _Embed(Struct):
    model: str
    input: str | list[str]
    dimensions: int | None = None


class _OldEmbed(Struct):
    model: str
    prompt: str


def _chat(data: bytes) -> Translated:
    asked = read(data, _Chat)
    if not asked.messages:
        return _load(asked)
    tools = {"tools": asked.tools} if asked.tools else {}
    return Translated(Chat, _settings(asked) | tools | {"messages": _conversation(asked.messages)})


def _generate(data: bytes) -> Translated:
    asked = read(data, _Generate)
    for name in ("suffix", "template", "context", "raw"):
        if getattr(asked, name):
            raise invalid(
                f"`{name}` cannot be honoured through Pacelane, and the answer would differ without it.", name
            )
    if not (asked.prompt or asked.images):
        return _load(asked)
    system = [_Message("system", asked.system)] if asked.system else []
    messages = _conversation([*system, _Message("user", asked.prompt, images=asked.images)])
    return Translated(Chat, _settings(asked) | {"messages": messages})


def _embed(data: bytes) -> Translated:
    asked = read(data, _Embed)
    dimensions = {"dimensions": asked.dimensions} if asked.dimensions else {}
    return Translated(Embeddings, {"model": asked.model, "input": asked.input} | dimensions)


def _old_embed(data: bytes) -> Translated:
    asked = read(data, _OldEmbed)
    return Translated(Embeddings, {"model": asked.model, "input": asked.prompt})


TRANSLATORS: dict[str, Callable[[bytes], Translated]] = {
    "chat": _chat,
    "generate": _generate,
    "embed": _embed,
    "embeddings": _old_embed,
}


def translate(endpoint: str, data: bytes) -> Translated:
    """`endpoint` is what follows /api/. Raises a Refusal for what has no OpenAI form."""
    return TRANSLATORS[endpoint](without_lone_surrogates(data))


def _load(asked: _Writing) -> Translated:
    if asked.keep_alive in (0, "0", "0s"):
        raise invalid("Pacelane does not unload models. Do that on the lane's own server.", "keep_alive")
    return Translated(Chat, {"model": asked.model, "messages": [{"role": "user", "content": ""}]}, only_loads=True)


def _settings(asked: _Writing) -> Body:
    if asked.logprobs:
        raise invalid("`logprobs` are served only on /v1.", "logprobs")
    options = {name: value for name, value in (asked.options or {}).items() if value is not None}
    body: Body = {"model": asked.model} | {name: options[name] for name in SAMPLING if name in options}
    if asked.stream is not False:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if (limit := options.get("num_predict", -1)) not in (-1, -2):  # both mean no limit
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
    if asked.throughput_floor is not None:
        body["throughput_floor"] = asked.throughput_floor
    return body


def _conversation(messages: list[_Message]) -> list[Body]:
    """Ollama's clients need not give calls an id, so a result goes with the earliest open call of its name."""
    turns, open_calls = [], dict[str, str]()  # id -> the function's name
    for number, message in enumerate(messages):
        # Engines go by an image's bytes, whatever type it is said to have.
        images = [image_part(f"data:image/png;base64,{image}") for image in message.images or ()]
        text = message.content or ""
        turn: Body = {"role": message.role, "content": content_of([*images, text_part(text)]) if images else text}
        if message.thinking:
            turn |= {"reasoning_content": message.thinking, "reasoning": message.thinking}
        if message.tool_calls:
            # Nine letters and digits, which Mistral's templates insist on.
            calls = {call.id or f"c{number:05}{i:03}": call.function for i, call in enumerate(message.tool_calls)}
            open_calls = {call_id: function.name for call_id, function in calls.items()}
            turn["tool_calls"] = [_call(call_id, function) for call_id, function in calls.items()]
        elif message.role == "tool":
            named = (call_id for call_id, name in open_calls.items() if message.tool_name in (None, "", name))
            turn["tool_call_id"] = call_id = message.tool_call_id or next(named, f"c{number:05}000")
            open_calls.pop(call_id, None)
        turns.append(turn)
    return turns


def _call(call_id: str, function: _Function) -> Body:
    arguments = encode(function.arguments or {}).decode()
    return {"id": call_id, "type": "function", "function": {"name": function.name, "arguments": arguments}}
