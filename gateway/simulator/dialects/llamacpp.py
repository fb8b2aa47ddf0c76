"""llama.cpp's server, alone or as a router."""

import json

from gateway.simulator.answer import Answer
from gateway.simulator.ask import Ask, Refusal, read_ask
from gateway.simulator.batch import Job
from gateway.simulator.dialects.plain import Dialect, Page
from gateway.simulator.settings import Json
from gateway.simulator.state import Received, State
from gateway.simulator.text import Turn, count_tokens, detokenize, render, tokenize

_BUILDS = {"old": "b6000-simulated", "current": "b9222-simulated", "new": "b12000-simulated"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class LlamaCpp(Dialect):
    server = "llama.cpp"

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._new = state.version == "new"
        self.fingerprint = _BUILDS[state.version]
        self.headers_at_once = self._new
        self.bad_json_status = 400 if self._new else 500

    def pages(self) -> dict[str, Page]:
        return {
            "/health": self.health,
            "/v1/health": self.health,
            "/props": self.props,
            "/models": self.models,
            "/v1/models": self.models,
            "/slots": self.slots,
            "/metrics": self.metrics,
            "/tokenize": self.tokenize,
            "/apply-template": self.apply_template,
            "/completion": self.read_prompt,
        }

    async def health(self, request: Received) -> Json:
        return {"status": "ok"}

    async def props(self, request: Received) -> Json:
        state = self.state
        if state.router and "model" not in request.query:
            return {
                "role": "router",
                "models_autoload": True,
                "model_alias": "llama-server",
                "model_path": "none",
                "default_generation_settings": {"params": None, "n_ctx": 0},
                "build_info": self.fingerprint,
            }
        name = await self._wake(request)
        return {
            "default_generation_settings": {"params": {}, "n_ctx": state.context},
            "total_slots": state.slots,
            "model_alias": name,
            "model_path": f"{name}.gguf",
            "modalities": {"vision": "vision" in state.abilities, "audio": False},
            "chat_template_caps": dict.fromkeys(("supports_tools", "supports_tool_calls"), "tools" in state.abilities),
            "build_info": self.fingerprint,
            "is_sleeping": name not in state.loaded,
        } | ({"model_ftype": state.quantization} if self._new else {})

    async def models(self, request: Received) -> Json:
        listing = await super().models(request)
        if not self.state.router:
            listing["models"] = [{"name": name, "model": name, "type": "model"} for name in self.state.names]
        return listing

    def model_entry(self, name: str) -> Json:
        state = self.state
        entry: Json = super().model_entry(name) | {"owned_by": "llamacpp", "aliases": [], "tags": []}
        if state.router:
            arguments = ["llama-server", "--alias", name, "--ctx-size", str(state.context)]
            entry["status"] = {"value": "loaded" if name in state.loaded else "unloaded", "args": arguments}
            media = ["text", "image"] if "vision" in state.abilities else ["text"]
            entry["architecture"] = {"input_modalities": media, "output_modalities": ["text"]}
        if name in state.loaded or not state.router:
            entry["meta"] = {"n_ctx": state.context, "n_ctx_train": 4 * state.context, "n_params": 134_515_008}
            entry["meta"] |= {"size": 143_025_408} | ({"ftype": state.quantization} if self._new else {})
        return entry

    async def slots(self, request: Received) -> list[Json]:
        await self.state.load(await self._wake(request))
        busy = len(self.state.batch.running)
        return [{"id": n, "n_ctx": self.state.context, "is_processing": n < busy} for n in range(self.state.slots)]

    async def metrics(self, request: Received) -> str:
        raise Refusal(501, "This server does not support metrics endpoint. Start it with `--metrics`")

    async def tokenize(self, request: Received) -> Json:
        await self.state.load(self.resolve(request.body))
        return {"tokens": tokenize(str(request.body.get("content", "")))}

    async def read_prompt(self, request: Received) -> Json:
        """/completion, as far as it is used to have a prompt cached. It writes nothing."""
        await self.state.load(self.resolve(request.body))
        prompt = request.body.get("prompt") or ""
        text = prompt if isinstance(prompt, str) else detokenize(prompt)
        job = Job(text, count_tokens(text), length=0, uses_cache=request.body.get("cache_prompt") is not False)
        with self.state.batch.hold(job, ""):
            await job.reach(0)
        timings = {"cache_n": job.cached, "prompt_n": job.prompt_tokens - job.cached}
        return {"content": "", "tokens_evaluated": job.prompt_tokens, "timings": timings}

    async def apply_template(self, request: Received) -> Json:
        await self.state.load(self.resolve(request.body))
        ask = read_ask("chat", request.body)
        self.vet(ask)
        return {"prompt": self.prompt(ask)}

    async def _wake(self, request: Received) -> str:
        """The model that a page is about. A router loads it to answer, unless told not to."""
        name = self.resolve(dict(request.query))
        if self.state.router:
            if name not in self.state.loaded and request.query.get("autoload") == "false":
                raise Refusal(400, "model is not loaded")
            await self.state.load(name)
        return name

    def needs_key(self, path: str) -> bool:
        return not (path.endswith("/health") or (path.endswith("/models") and not self._new))

    def error(self, refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "server_error")
        return {"error": {"code": refusal.status, "message": refusal.message, "type": kind, **refusal.details}}

    def resolve(self, body: Json) -> str:
        if not self.state.router:
            return self.state.names[0]
        if body.get("model") not in self.state.names:
            raise Refusal(400, f"model '{body.get('model')}' not found")
        return str(body["model"])

    def lacks(self, ability: str) -> Refusal:
        feature = "reranking" if ability == "rerank" else ability
        return Refusal(501, f"This server does not support {feature}. Start it with `--{feature}`")

    def vet(self, ask: Ask) -> None:
        if ask.images and "vision" not in self.state.abilities:
            hint = "hint: if this is unexpected, you may need to provide the mmproj"
            raise Refusal(500, f"image input is not supported - {hint}")
        if self.choices(ask) > self.state.slots:
            raise Refusal(400, "n_cmpl cannot be greater than the number of slots, please increase -np")
        if ask.body.get("continue_final_message") and ask.body.get("add_generation_prompt", True):
            raise Refusal(400, "Cannot set both add_generation_prompt and continue_final_message to true.")
        if self.state.version == "old" and "thinking" in self.state.abilities and ask.ends_with_assistant:
            raise Refusal(400, "Assistant response prefill is incompatible with enable_thinking.")

    def continues(self, ask: Ask) -> bool:
        return self.state.continues and ask.ends_with_assistant

    def prompt(self, ask: Ask) -> str:
        """A template without tools leaves them out. Old builds then ask for JSON, which a grammar makes a call."""
        if not ask.tools_text or "tools" in self.state.abilities:
            return super().prompt(ask)
        generic = [Turn("system", "Respond in JSON format.")] if self.state.version == "old" else []
        return render(generic + ask.turns, leave_open=self.continues(ask))

    def fit(self, ask: Ask, prompt_tokens: int) -> int:
        context = self.state.context
        if prompt_tokens >= context:
            message = f"request ({prompt_tokens} tokens) exceeds the available context size ({context} tokens)"
            details = {"type": "exceed_context_size_error", "n_prompt_tokens": prompt_tokens, "n_ctx": context}
            raise Refusal(400, f"{message}, try increasing it", **details)
        return prompt_tokens

    def echo(self, ask: Ask) -> str:
        return ask.turns[-1].text if self.continues(ask) else ""

    def opening_delta(self) -> Json:
        return {"role": "assistant", "content": None}

    def uses_cache(self, ask: Ask) -> bool:
        """Messages drops the fields that it does not know. New builds lay `extra_params` over the request."""
        fields = {} if ask.api == "messages" else ask.body
        if self._new and ask.api in ("messages", "responses"):
            fields = fields | (ask.body.get("extra_params") or {})
        return fields.get("cache_prompt") is not False

    def usage(self, answer: Answer, tokens: int) -> Json:
        prompt = answer.job.prompt_tokens
        return {
            "completion_tokens": tokens,  # of one choice, however many there are
            "prompt_tokens": prompt,
            "total_tokens": prompt + tokens,
            "prompt_tokens_details": {"cached_tokens": answer.job.cached},
        }

    def progress(self, answer: Answer, tokens: int) -> Json:
        return self._timings(answer, tokens) if tokens and answer.ask.body.get("timings_per_token") else {}

    def summary(self, answer: Answer) -> Json:
        return self._timings(answer, len(answer.tokens)) if answer.tokens else {}

    def _timings(self, answer: Answer, tokens: int) -> Json:
        job = answer.job
        first, read = job.token_times[0], job.prompt_tokens - job.cached
        reading = max(first - (job.started_at or first), 1e-6)
        decoding = max(job.token_times[tokens - 1] - first, 1e-6)
        timings = {
            "cache_n": job.cached,
            "prompt_n": read,
            "prompt_ms": 1000 * reading,
            "prompt_per_second": read / reading,
            "predicted_n": tokens,
            "predicted_ms": 1000 * decoding,
            # Until recently n tokens were divided by the time of n - 1 steps.
            "predicted_per_second": (tokens - 1 if self._new else tokens) / decoding,
        }
        return {"timings": timings}

    def crash(self, answer: Answer, message: str) -> bytes:
        if self.state.router:
            return b"proxy error: Failed to read connection"
        if self.state.version == "old":
            return f"error: {json.dumps(self.error(Refusal(500, message))['error'])}\n\n".encode()
        return super().crash(answer, message)
