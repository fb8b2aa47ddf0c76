"""A translated request in Ollama's own form again, for an Ollama lane, whose /v1 lacks most options.

It is written from the translation and not kept as it came, so that a route's settings, a trimmed history and the start
of a continued answer are all in it.
"""

from dataclasses import dataclass
from typing import Any

from gateway.protocols.fields import Body, field
from gateway.protocols.ollama.conversation import messages_of, think_of
from gateway.protocols.ollama.lines import LineReader, as_openai_reply
from gateway.protocols.request import Request, Source, WholeReply
from gateway.protocols.stream import Reader

ENGINE = "ollama"
# Options that have the same name and meaning on llama.cpp and, most of them, on vLLM.
SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "presence_penalty", "frequency_penalty",
    "repeat_penalty", "repeat_last_n", "mirostat", "mirostat_tau", "mirostat_eta",
)  # fmt: skip

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class OllamaForm:
    """What the translation of a request leaves out."""

    endpoint: str  # what follows /api/
    fields: Body
    options: Json
    context: int | None = None
    essential: str = ""
    engine: str = ENGINE
    only_loads: bool = False  # it has no prompt; the translation has a token of one, to load other engines' models

    def request(self, translated: Request) -> Request:
        return _Native(translated, self)


class _Native(Request):
    is_native = True

    def __init__(self, translated: Request, form: OllamaForm) -> None:
        self.__dict__.update(translated.__dict__, api=translated.api, limit_fields=translated.limit_fields)
        self._translated, self._form = translated, form
        self._endpoint = form.endpoint
        self.plain_stream = self.plain_stream and not form.only_loads

    @property
    def path(self) -> str:
        return f"/api/{self._endpoint}"

    def for_lane(self, model: str, stream: bool) -> Body:
        body = self._form.fields | {"model": model, "options": self._options()}
        if self._endpoint.startswith("embed"):
            return body | {"truncate": field(body, "truncate") or False}  # to Ollama, a null means true
        if self._form.only_loads:
            return body | {"stream": False}
        if self._endpoint == "chat":
            body["messages"] = messages_of(self.body, parts_apart=False)
            body["tools"] = self.body.get("tools")
        body |= {"format": _format(field(self.body, "response_format")), "think": _think(self.body)}
        asked = {name: value for name, value in body.items() if value is not None}
        # Left to itself, Ollama would drop the start of a long conversation, and not say so.
        return asked | {"stream": stream, "truncate": False}

    def _options(self) -> Json:
        options = self._form.options | {name: field(self.body, name) for name in SAMPLING if name in self.body}
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        return options | {"num_predict": self.max_tokens} if self.max_tokens else options

    def reader(self, source: Source) -> Reader:
        return LineReader(self.api)

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        return self._translated.read_whole(as_openai_reply(data, self.api), source)


def _think(body: Body) -> bool | str | None:
    """A route may have set the switch and the client the level, or the reverse. The switch wins."""
    switched_off = (field(body, "chat_template_kwargs") or {}).get("enable_thinking") is False
    return False if switched_off else think_of(body)


def _format(response_format: Json | None) -> str | Json | None:
    match response_format:
        case {"json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return "json"
    return None
