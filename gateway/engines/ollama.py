"""Ollama. It is up with nothing loaded, cuts long prompts without a word, and has no tokenizer to ask."""

import asyncio
import re
from typing import Any

from tenacity import retry, retry_if_result, stop_after_attempt, wait_chain, wait_fixed

from gateway.core.fleet.server import Naming
from gateway.domain import GENERATING, Api, Facts, Feature, Kind
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.engines.ollama_counting import OWN_WRITING_PATHS, counting_request
from gateway.engines.ollama_parsers import joins_exactly
from gateway.engines.openai import OnClose, positive
from gateway.engines.truncating import TruncatingEngine
from gateway.engines.wording import OLLAMA
from gateway.protocols.fields import Body, field

OLD_DEFAULT_CONTEXT = 2048  # of the versions that are too old to tell theirs
REFUSES_SINCE = (0, 13)  # an older version may ignore `truncate: false`, and count what is left of a cut prompt
# It then runs models in llama.cpp's server, which keeps prompts in RAM and takes `shift` as a flag at its start. So a
# request for the other value loads the model again, and /v1 can only ask for the default.
ON_LLAMA_SERVER_SINCE = (0, 30)
PATHS_THAT_REFUSE = (*OWN_WRITING_PATHS, "/api/embed")  # /api/embeddings has no `truncate`
MOST_LOADS = 4  # to learn one context
# Architectures that Ollama runs with one slot whatever OLLAMA_NUM_PARALLEL is, as it does embedding models.
ONE_SLOT_FAMILIES = re.compile("(mllama|qwen3vl|qwen35|qwen3next|lfm2|nemotron_h)(_?moe)?|nemotron_h_omni")
NEVER_SERVED: frozenset[Api | Feature] = frozenset({Api.RERANK, Api.COUNT_TOKENS, Api.INFILL, Feature.CHOICES})
CAPABILITIES: dict[str, frozenset[Api | Feature]] = {
    "completion": frozenset(GENERATING),
    "vision": frozenset({Feature.IMAGES}),
    "audio": frozenset({Feature.AUDIO}),
    "tools": frozenset({Feature.TOOLS}),
}


class Ollama(TruncatingEngine):
    name = "ollama"
    naming = Naming.LISTED
    default_slots = 1
    wording = OLLAMA
    counts_by_prefill = caches = True
    to_raise_context = "OLLAMA_CONTEXT_LENGTH or `num_ctx` in a Modelfile or request"
    serves_pages_while_busy = True
    read_step = 512
    buffers_tools = True
    evicts_idle_first = True
    heeds_context = True
    unique_ids = False
    may_continue = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._tags: list[dict[str, Any]] = []  # as last surveyed
        self._shown: dict[str, dict[str, Any]] = {}  # by digest
        self._contexts: dict[str, int] = {}  # by digest, as seen just after a load of our own
        self._version: tuple[int, ...] = ()
        self._foreign: set[str] = set()  # the models that run with another context than the one known to be ours

    async def survey(self) -> list[Facts]:
        version = (await self.connection.json("/api/version")).get("version")
        self._version = tuple(map(int, re.findall(r"\d+", str(version))[:2]))
        self.keeps_prompts = self._version >= ON_LLAMA_SERVER_SINCE
        # A cloud model would send prompts off the user's hardware.
        tags = [tag for tag in (await self.connection.json("/api/tags"))["models"] or () if not tag.get("remote_host")]
        self._tags = tags
        for known in (self._shown, self._contexts):
            for gone in known.keys() - set(map(_identity, tags)):
                del known[gone]
        await asyncio.gather(*(self._show(tag) for tag in tags if _identity(tag) not in self._shown))
        running = await self._running(tags)
        models = [self._facts(tag, running[tag["name"]], str(version)) for tag in tags]
        self._foreign = {facts.model for facts in models if running[facts.model] and not facts.loaded}
        return models

    async def _running(self, tags: list[dict[str, Any]]) -> dict[str, dict[str, Any] | None]:
        """Each model's entry in /api/ps."""
        loaded = {entry["name"]: entry for entry in (await self.connection.json("/api/ps"))["models"] or ()}
        # Models with the same weights and context share a runner, which is listed under only one of their names.
        runners = {self._runner(tag): loaded[tag["name"]] for tag in tags if tag["name"] in loaded}
        return {tag["name"]: loaded.get(tag["name"]) or runners.get(self._runner(tag)) for tag in tags}

    def _runner(self, tag: dict[str, Any]) -> object:
        shown = self._shown.get(_identity(tag), {})
        return shown.get("weights") or tag["name"], shown.get("context")

    async def _show(self, tag: dict[str, Any]) -> None:
        try:
            shown = await self.connection.json("/api/show", {"model": tag["name"]}, timeout=10)
        except Fault:
            return  # one unreadable model must not take the others down; it is asked about again
        info = shown.get("model_info") or {}
        family = info.get("general.architecture")
        parameter = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE)
        context = int(parameter[1]) if parameter else None
        trained = positive(info.get(f"{family}.context_length"))
        if context and trained:
            context = min(context, trained)
        self._shown[_identity(tag)] = {
            "family": family,
            "capabilities": shown.get("capabilities"),
            "weights": tuple(
                re.findall(r"^(?:FROM|ADAPTER) .*sha256.(\w+)", shown.get("modelfile") or "", re.MULTILINE)
            ),
            "context": context,
            "trained_context": trained,
            "has_projector": bool(shown.get("projector_info")),
            "joins_exactly": joins_exactly(shown),
            "template": str(shown.get("template") or ""),
            "width": positive(info.get(f"{family}.embedding_length")),
            "experts": (
                positive(info.get(f"{family}.expert_count")),
                positive(info.get(f"{family}.expert_used_count")),
            ),
        }

    def _facts(self, tag: dict[str, Any], running: dict[str, Any] | None, version: str) -> Facts:
        identity = _identity(tag)
        shown = self._shown.get(identity, {})
        ours = self._contexts.get(identity) or shown.get("context")
        in_force = self._context_in(running, tag) if running else None
        lacks: set[Api | Feature] = set(NEVER_SERVED)
        if capabilities := shown.get("capabilities"):
            lacks.update(*(needs for name, needs in CAPABILITIES.items() if name not in capabilities))
        total, active = shown.get("experts") or (None, None)
        size, size_vram = positive((running or tag).get("size")), running.get("size_vram") if running else None
        return Facts(
            tag["name"],
            build=f"{version} {tag.get('digest')}",
            slots=self.default_slots,
            one_slot=Api.CHAT in lacks or bool(ONE_SLOT_FAMILIES.fullmatch(str(shown.get("family")))),
            context=ours or in_force,
            context_is_ours=bool(ours or not running),
            quantization=(tag.get("details") or {}).get("quantization_level") or None,
            experts=(total, active) if total and active and active <= total else None,
            offloaded=bool(total and 0 < (positive(size_vram) or 0) < (size or 0)),
            lacks=frozenset(lacks),
            loaded_context=in_force,
            loaded=running is not None and ours in (None, in_force),  # under another's `num_ctx`, we would reload it
            runner=str(self._runner(tag)),
            size=size,
            size_vram=size_vram,
            abilities=frozenset(capabilities or ()),
            template=shown.get("template", ""),
            width=shown.get("width"),
        )

    def _context_in(self, running: dict[str, Any], tag: dict[str, Any]) -> int:
        declared = self._shown.get(_identity(tag), {}).get("context")
        return positive(running.get("context_length")) or declared or OLD_DEFAULT_CONTEXT

    def runs_with_another_context(self, model: str) -> bool:
        """Either another client has set `num_ctx`, or the server's settings have changed."""
        return model in self._foreign

    def context_seen(self, model: str) -> int | None:
        return self._contexts.get(self._identity_of(model))

    def context_granted(self, model: str, asked: int) -> int:
        return min(asked, self._shown_of(model).get("trained_context") or asked)

    def reserves_for_images(self, model: str) -> bool:
        return bool(self._shown_of(model).get("has_projector"))

    def _shown_of(self, model: str) -> dict[str, Any]:
        return self._shown.get(self._identity_of(model), {})

    def _identity_of(self, model: str) -> str:
        return next((_identity(tag) for tag in self._tags if tag["name"] == model), "")

    def refuses_long_prompt(self, path: str) -> bool:
        return self._can_refuse and path in PATHS_THAT_REFUSE

    @property
    def _can_refuse(self) -> bool:
        """Whether it heeds `truncate: false` and `shift: false` on its own API."""
        return self._version >= REFUSES_SINCE

    def end_at_context(self, body: Body, path: str) -> bool:
        if able := path in OWN_WRITING_PATHS and self._can_refuse and self._version < ON_LLAMA_SERVER_SINCE:
            body["shift"] = False
        return able

    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        """Not on Responses, where it reports an answer that a limit has ended as complete."""
        if path in OWN_WRITING_PATHS:
            body["options"] = body["options"] | {"num_predict": tokens}
        elif path != f"/v1/{Api.RESPONSES}":
            body["max_tokens"] = tokens

    async def count_by_reading(self, body: Body, api: Api, path: str, timeout: float) -> int | None:
        if not self._can_refuse or not (request := counting_request(body, api, path)):
            return None
        try:
            reply = await self.connection.json(*request, timeout)
        except Fault as fault:
            # A proxy may hide the path. And what is wrong with a request is for its own API to say.
            if fault.kind in (Kind.UNSUPPORTED, Kind.REFUSED) or fault.status in (200, 403, 404):
                return None
            raise
        return positive(reply.get("prompt_eval_count"))

    def forget(self) -> None:
        self._contexts.clear()

    def on_close(self, model: str) -> OnClose:
        return OnClose.STOPS

    def adapt(self, body: Body, api: Api) -> None:
        # Ollama reads a name in any case, so a client's `Model` or `Max_Tokens` would undo what the route has set.
        for name in [name for name in body if name != name.casefold()]:
            if name.casefold() in body or name.casefold() == "stream":
                del body[name]
        turns = {Api.CHAT: "messages", Api.RESPONSES: "input"}.get(api)
        if turns and b'"developer"' in bytes(body[turns]) and isinstance(messages := field(body, turns), list):
            for message in messages:
                if isinstance(message, dict) and message.get("role") == "developer":
                    message["role"] = "system"  # or it would reach the template unchanged
            body[turns] = messages
        if api is not Api.CHAT:
            return
        if (limit := field(body, "max_completion_tokens")) is not None:
            body["max_tokens"] = limit  # the newer name is ignored
        if isinstance(options := field(body, "chat_template_kwargs"), dict):  # the other engines' way, and ignored
            if options.get("enable_thinking") is False:
                body.setdefault("reasoning_effort", "none")
            elif options.get("reasoning_effort") and self._thinks(body["model"]):  # or it would refuse the request
                body.setdefault("reasoning_effort", options["reasoning_effort"])

    def _thinks(self, model: str) -> bool:
        return "thinking" in (self._shown_of(model).get("capabilities") or ())

    async def continues(self, body: Body, prefix: str, reasoning: bool) -> bool:
        rendered = await self._render("/v1/chat/completions", body | {"stream_options": None, "max_tokens": 1})
        return rendered.endswith(prefix)

    async def continues_natively(self, body: Body, prefix: str) -> bool:
        """Asked on /v1, it would load the model again without the request's options."""
        rendered = await self._render("/api/chat", body | {"options": body["options"] | {"num_predict": 1}})
        return rendered.endswith(prefix)

    async def _render(self, path: str, body: Body) -> str:
        """`body` has a limit, for a version that does not know the debug field, and so would answer."""
        if not self._shown_of(body["model"]).get("joins_exactly"):
            return ""
        reply = await self.connection.json(path, body | {"_debug_render_only": True, "stream": False}, timeout=300)
        return str((reply.get("_debug_info") or {}).get("rendered_template") or "")

    async def load(self, model: str, timeout: float) -> None:
        """Loads it as /v1 would, with no `num_ctx`. Only the context seen straight afterwards is known to be ours."""
        embeds = any(facts.model == model and Api.CHAT in facts.lacks for facts in await self.survey())
        path, tags = "/api/embed" if embeds else "/api/generate", self._tags
        tag = next((tag for tag in tags if tag["name"] == model), {"name": model})
        seen = self._contexts.get(_identity(tag))
        # Another client can load it again before we look, so a new figure must be seen twice.
        for _ in range(MOST_LOADS):
            try:
                await self.connection.json(path, {"model": model, "stream": False}, timeout)
            except Fault as fault:
                # Behind a proxy that hides this path, what is loaded already is all that can be known.
                if fault.status not in (403, 404, 405) or not (await self._running(tags)).get(model):
                    raise
            before, seen = seen, await self._context_once_listed(tag, tags)
            if seen is None:
                return
            if seen == before:
                self._contexts[_identity(tag)] = seen
                return
        raise Fault(Kind.BUSY, "is being loaded with other contexts by another client")

    @retry(
        retry=retry_if_result(lambda context: context is None),
        wait=wait_chain(wait_fixed(0.05), wait_fixed(0.2), wait_fixed(1)),
        stop=stop_after_attempt(4),
        retry_error_callback=lambda _: None,
    )
    async def _context_once_listed(self, tag: dict[str, Any], tags: list[dict[str, Any]]) -> int | None:
        """Ollama may list a model only a moment after saying that it has loaded it."""
        running = (await self._running(tags)).get(tag["name"])
        return self._context_in(running, tag) if running else None


def _identity(tag: dict[str, Any]) -> str:
    return f"{tag['name']} {tag.get('digest')}"
