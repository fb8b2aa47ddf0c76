"""Ollama: models load on demand, and much is silently ignored."""

from gateway.simulator.answer import Answer
from gateway.simulator.ask import Ask, Refusal
from gateway.simulator.dialects.plain import CREATED, Dialect, Page, event
from gateway.simulator.settings import Json
from gateway.simulator.state import Received

_VERSIONS = {"old": "0.12.0", "current": "0.24.0", "new": "0.33.0"}
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}
_CAPABILITIES = {"tools": "tools", "thinking": "thinking", "vision": "vision", "embeddings": "embedding"}
_SIZE = 271_082_910
_WIDTH = 8


class Ollama(Dialect):
    fingerprint = "fp_ollama"
    reasoning_field = "reasoning"
    whole_tool_calls = True
    stops_at_context = False
    missing_paths = frozenset({"/v1/rerank", "/v1/messages/count_tokens"})

    def pages(self) -> dict[str, Page]:
        return {
            "/": self.root,
            "/api/version": self.version,
            "/api/tags": self.tags,
            "/api/ps": self.ps,
            "/api/show": self.show,
            "/api/generate": self.generate,
            "/v1/models": self.models,
        }

    def is_own_inference(self, request: Received) -> bool:
        prompt_field = {"/api/chat": "messages", "/api/generate": "prompt", "/api/embed": "input"}.get(request.path)
        return bool(prompt_field and request.body.get(prompt_field))

    async def root(self, request: Received) -> str:
        return "Ollama is running"

    async def version(self, request: Received) -> Json:
        return {"version": _VERSIONS[self.state.version]}

    async def tags(self, request: Received) -> Json:
        entries = [self._entry(name) for name in self.state.names]
        if self.state.version == "new":
            for entry in entries:
                entry["capabilities"] = self._capabilities()
                entry["details"]["context_length"] = self._training_context()
        return {"models": entries}

    async def ps(self, request: Received) -> Json:
        state = self.state
        context = state.foreign_context or state.context
        placed = {"size_vram": _SIZE // 2 if state.offloaded else _SIZE, "context_length": context}
        return {"models": [] if state.loading else [self._entry(name) | placed for name in sorted(state.loaded)]}

    async def show(self, request: Received) -> Json:
        name = self.resolve({"model": request.body.get("model") or request.body.get("name")})
        info: Json = {"general.architecture": "llama", "llama.context_length": self._training_context()}
        info["llama.embedding_length"] = _WIDTH
        if self.state.experts:
            info["llama.expert_count"], info["llama.expert_used_count"] = self.state.experts
        return {
            "parameters": 'stop                           "<|im_end|>"',
            "details": self._entry(name)["details"],
            "model_info": info,
            "template": "{{ .Prompt }}",
            "capabilities": self._capabilities(),
        }

    async def generate(self, request: Received) -> Json:
        """The form with no prompt, which loads or unloads a model."""
        name = self.resolve(request.body)
        unload = request.body.get("keep_alive") in (0, "0", "0s")
        if unload:
            self.state.unload(name)
        else:
            await self.state.load(name, (request.body.get("options") or {}).get("num_ctx"))
        return {"model": name, "response": "", "done": True, "done_reason": "unload" if unload else "load"}

    def _entry(self, name: str) -> Json:
        details = {"format": "gguf", "family": "llama", "quantization_level": self.state.quantization}
        return {"name": name, "model": name, "size": _SIZE, "digest": name.encode().hex(), "details": details}

    def _capabilities(self) -> list[str]:
        return ["completion", *(name for ability, name in _CAPABILITIES.items() if ability in self.state.abilities)]

    def _training_context(self) -> int:
        """Larger than the context in force, as it usually is."""
        return 4 * self.state.context

    def model_entry(self, name: str) -> Json:
        return super().model_entry(name) | {"owned_by": "library"}

    def while_loading(self) -> None:
        """Pages answer as usual, and inference waits for the load."""

    def error(self, refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "api_error")
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": None}}

    def not_found(self) -> str:
        return "404 page not found"

    def reply_name(self, body: Json) -> str:
        return str(body["model"])

    def lacks(self, ability: str) -> Refusal:
        return Refusal(501, f"this model does not support {ability}")

    def vet(self, ask: Ask) -> None:
        super().vet(ask)
        for field, ability in (("tools", "tools"), ("reasoning_effort", "thinking")):
            if ask.body.get(field) not in (None, [], "none") and ability not in self.state.abilities:
                raise Refusal(400, f'"{ask.body["model"]}" does not support {ability}')

    def limit(self, ask: Ask) -> int | None:
        limit = ask.body.get("max_output_tokens" if ask.api == "responses" else "max_tokens")
        if ask.is_ollamas:
            limit = ask.options.get("num_predict")
        return limit if isinstance(limit, int) and limit >= 0 else None

    def choices(self, ask: Ask) -> int:
        return 1

    def continues(self, ask: Ask) -> bool:
        return self.state.continues and ask.ends_with_assistant

    def fit(self, ask: Ask, prompt_tokens: int) -> int:
        context: int = ask.options.get("num_ctx") or self.state.context
        if prompt_tokens <= context:
            return prompt_tokens
        if ask.is_ollamas and ask.body.get("truncate") is False and self.state.version != "old":
            raise Refusal(400, "the input length exceeds the context length")
        return context * 3 // 5  # the only trace of the cut is a count that can be well under the limit

    def preview(self, ask: Ask) -> Json | None:
        if not ask.body.get("_debug_render_only"):
            return None
        return {
            "object": "chat.completion",
            "model": ask.body["model"],
            "choices": [{"index": 0, "message": {"role": "", "content": ""}, "finish_reason": None}],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
            "_debug_info": {"rendered_template": self.prompt(ask)},
        }

    def reply_id(self, serial: int) -> str:
        return f"chatcmpl-{serial % 1000}"

    def opening_delta(self) -> None:
        return None

    def dress(self, delta: Json, *, first: bool) -> Json:
        if self.state.version == "new" and not first:
            return delta
        return {"role": "assistant", "content": ""} | delta

    def crash(self, answer: Answer, message: str) -> bytes:
        """The error's text is lost: all that shows is an empty delta from a model with no name."""
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        head = {"id": answer.id, "object": "chat.completion.chunk", "created": CREATED, "model": ""}
        return event(head | {"system_fingerprint": self.fingerprint, "choices": [choice]})
