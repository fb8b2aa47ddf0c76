"""A plain OpenAI-compatible server. The other dialects say only how they differ from it."""

import json
from collections.abc import Awaitable, Callable

from gateway.simulator.answer import Answer
from gateway.simulator.ask import Ask, Refusal
from gateway.simulator.settings import Json
from gateway.simulator.state import Received, State
from gateway.simulator.text import Turn, render

Page = Callable[[Received], Awaitable[Json | list[Json] | str]]

CREATED = 1_800_000_000
DONE = b"data: [DONE]\n\n"


def event(data: Json, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()


class Dialect:
    server = "simulator"
    fingerprint = "fp_simulated"
    reasoning_field = "reasoning_content"
    headers_at_once = False
    """Whether a stream's headers come before its queueing and prefill, or with its first token."""
    text_in_finish_event = False
    whole_tool_calls = False
    stops_at_context = True
    bad_json_status = 400
    missing_paths: frozenset[str] = frozenset()

    def __init__(self, state: State) -> None:
        self.state = state

    def is_own_inference(self, request: Received) -> bool:
        """Whether it asks for an answer on an API outside /v1."""
        return False

    def pages(self) -> dict[str, Page]:
        return {"/v1/models": self.models}

    async def models(self, request: Received) -> Json:
        return {"object": "list", "data": [self.model_entry(name) for name in self.state.names]}

    def model_entry(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": CREATED, "owned_by": "simulator"}

    def needs_key(self, path: str) -> bool:
        return True

    def while_loading(self) -> None:
        """Refuse a request that comes before the model is ready, or let it through."""
        raise Refusal(503, "Loading model")

    def error(self, refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": None, **refusal.details}}

    def not_found(self) -> Json | str:
        return self.error(Refusal(404, "File Not Found"))

    def resolve(self, body: Json) -> str:
        """The listed name of the model that a request asks for."""
        name = self.state.listed_name(str(body.get("model")))
        if name not in self.state.names:
            raise Refusal(404, f"model '{body.get('model')}' not found")
        return name

    def reply_name(self, body: Json) -> str:
        return self.resolve(body)

    def lacks(self, ability: str) -> Refusal:
        """The answer to embeddings or rerank from a model that has no such ability."""
        return Refusal(404, "Not Found")

    def vet(self, ask: Ask) -> None:
        """Refuse what this engine refuses."""
        if not isinstance(ask.body.get("temperature") or 0, int | float):
            raise Refusal(400, "temperature must be a number")

    def limit(self, ask: Ask) -> int | None:
        limits = (ask.body.get(key) for key in ("max_completion_tokens", "max_output_tokens", "max_tokens"))
        return next((limit for limit in limits if isinstance(limit, int) and limit >= 0), None)

    def choices(self, ask: Ask) -> int:
        return int(ask.body.get("n") or 1)

    def cache_salt(self, ask: Ask) -> str:
        return ""

    def uses_cache(self, ask: Ask) -> bool:
        return True

    def continues(self, ask: Ask) -> bool:
        """Whether the model carries on with the last turn."""
        return False

    def prompt(self, ask: Ask) -> str:
        if ask.api == "completions":
            return ask.turns[-1].text
        tools = [Turn("system", ask.tools_text)] if ask.tools_text else []
        return render(tools + ask.turns, leave_open=self.continues(ask))

    def fit(self, ask: Ask, prompt_tokens: int) -> int:
        """How many of the prompt's tokens are read."""
        if prompt_tokens >= self.state.context:
            message = (
                f"This model's maximum context length is {self.state.context} tokens. "
                f"However, your messages resulted in {prompt_tokens} tokens."
            )
            raise Refusal(400, message, code="context_length_exceeded", param="messages")
        return prompt_tokens

    def echo(self, ask: Ask) -> str:
        return ""

    def preview(self, ask: Ask) -> Json | None:
        """The reply to a request that asks to see its prompt and generate nothing."""
        return None

    def reply_id(self, serial: int) -> str:
        return f"chatcmpl-{self.state.port:05d}{serial:011d}"

    def opening_delta(self) -> Json | None:
        return {"role": "assistant", "content": ""}

    def dress(self, delta: Json, *, first: bool) -> Json:
        """A chat delta as this engine writes it. That of the finish event comes in empty."""
        return delta

    def usage(self, answer: Answer, tokens: int) -> Json:
        prompt, completion = answer.job.prompt_tokens, tokens * answer.job.choices
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def progress(self, answer: Answer, tokens: int) -> Json:
        """Fields added to the event that brings the answer to this many tokens."""
        return {}

    def summary(self, answer: Answer) -> Json:
        """Fields added to a whole reply, and to a stream's last event."""
        return {}

    def crash(self, answer: Answer, message: str) -> bytes:
        """How a chat or completion stream ends when the model fails."""
        return event(self.error(Refusal(500, message)))
