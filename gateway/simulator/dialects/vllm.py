"""vLLM: strict about requests, and quick with its headers."""

from gateway.simulator.answer import Answer
from gateway.simulator.ask import Ask, Refusal, read_ask
from gateway.simulator.dialects.plain import DONE, Dialect, Page, event
from gateway.simulator.settings import Json
from gateway.simulator.state import Received, State
from gateway.simulator.text import detokenize, tokenize

_VERSIONS = {"old": "0.10.2", "current": "0.32.0", "new": "0.35.0"}
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "Service Unavailable"}
_BLOCK_SIZE = 16


class Vllm(Dialect):
    server = "uvicorn"
    headers_at_once = True
    text_in_finish_event = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._old = state.version == "old"
        self.fingerprint = f"vllm-{_VERSIONS[state.version]}"
        self.reasoning_field = "reasoning_content" if self._old else "reasoning"

    def pages(self) -> dict[str, Page]:
        return {
            "/health": self.health,
            "/ping": self.health,
            "/version": self.version,
            "/v1/models": self.models,
            "/metrics": self.metrics,
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
        }

    async def health(self, request: Received) -> str:
        return ""

    async def version(self, request: Received) -> Json:
        return {"version": _VERSIONS[self.state.version]}

    async def metrics(self, request: Received) -> str:
        state, batch = self.state, self.state.batch
        pool = state.pool or state.slots * state.context
        gauges = {
            "num_requests_running": len(batch.running),
            "num_requests_waiting": len(batch.waiting),
            "iteration_tokens_total_count": batch.steps,
            "generation_tokens_total": batch.written,
            f"{'gpu' if self._old else 'kv'}_cache_usage_perc": sum(job.context_tokens for job in batch.running) / pool,
        }
        labels = f'engine="0",model_name="{state.names[0]}"'
        cache = f'block_size="{_BLOCK_SIZE}",engine="0",num_gpu_blocks="{pool // _BLOCK_SIZE}"'
        samples = [(name, labels, value) for name, value in gauges.items()] + [("cache_config_info", cache, 1)]
        return "".join(f"# TYPE vllm:{name} gauge\nvllm:{name}{{{tags}}} {float(n)}\n" for name, tags, n in samples)

    async def tokenize(self, request: Received) -> Json:
        self.resolve(request.body)
        tokens = tokenize(self.prompt(read_ask("chat" if "messages" in request.body else "completions", request.body)))
        return {"count": len(tokens), "max_model_len": self.state.context, "tokens": tokens, "token_strs": None}

    async def detokenize(self, request: Received) -> Json:
        self.resolve(request.body)
        return {"prompt": detokenize(request.body["tokens"])}

    def model_entry(self, name: str) -> Json:
        return super().model_entry(name) | {"owned_by": "vllm", "root": name, "max_model_len": self.state.context}

    def needs_key(self, path: str) -> bool:
        return path.startswith("/v1")

    def while_loading(self) -> None:
        """The port is not yet open, which a reset comes closest to."""
        raise ConnectionResetError

    def error(self, refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "InternalServerError")
        error = {"message": refusal.message, "type": kind, "param": None, "code": refusal.status, **refusal.details}
        return {"object": "error", **error} if self._old else {"error": error}

    def not_found(self) -> Json:
        return {"detail": "Not Found"}

    def resolve(self, body: Json) -> str:
        name = body.get("model") or self.state.names[0]
        if name not in self.state.names:
            raise Refusal(404, f"The model `{name}` does not exist.", param="model")
        return str(name)

    def vet(self, ask: Ask) -> None:
        super().vet(ask)
        state, body = self.state, ask.body
        if body.get("stream_options") and not ask.stream:
            raise Refusal(400, "Stream options can only be defined when `stream=True`.", param="stream_options")
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise Refusal(400, "continue_final_message and add_generation_prompt are not compatible.")
        if ask.images and "vision" not in state.abilities:
            raise Refusal(400, f"{state.names[0]} is not a multimodal model")
        if body.get("tools") and "tools" not in state.abilities:
            raise Refusal(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        if (limit := self.limit(ask) or 0) > state.context:
            message = f"max_tokens={limit} cannot be greater than max_model_len={state.context}."
            raise Refusal(400, f"{message} Please request fewer output tokens.", param="max_tokens")

    def cache_salt(self, ask: Ask) -> str:
        return "" if self._old else str(ask.body.get("cache_salt") or "")

    def continues(self, ask: Ask) -> bool:
        return self.state.continues and ask.ends_with_assistant and bool(ask.body.get("continue_final_message"))

    def fit(self, ask: Ask, prompt_tokens: int) -> int:
        context, limit = self.state.context, self.limit(ask) or 0
        preface = f"This model's maximum context length is {context} tokens. However,"
        if prompt_tokens >= context:
            message = f"{preface} your prompt contains at least {context + 1} input tokens."
            raise Refusal(400, message, param="input_tokens")
        if self._old and prompt_tokens + limit > context:
            parts = f"{prompt_tokens} in the messages, {limit} in the completion"
            raise Refusal(400, f"{preface} you requested {prompt_tokens + limit} tokens ({parts}).")
        return prompt_tokens

    def progress(self, answer: Answer, tokens: int) -> Json:
        wanted = answer.ask.stream_option("include_usage") and answer.ask.stream_option("continuous_usage_stats")
        return {"usage": self.usage(answer, tokens)} if wanted else {}

    def crash(self, answer: Answer, message: str) -> bytes:
        return event(self.error(Refusal(500, message))) + DONE
