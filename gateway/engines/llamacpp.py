"""llama.cpp's llama-server, with one model or in router mode.

Health checks poll only /props and /v1/models. /slots waits for the running batch, and wakes a sleeping model.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any
from urllib.parse import quote

import msgspec

from gateway.core.fleet.server import Naming
from gateway.domain import GENERATING, SOUND, Api, Facts, Feature, Kind
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.engines.llamacpp_cache import Cache
from gateway.engines.llamacpp_tools import ToolTrials, has_tool_calls, has_tools
from gateway.engines.openai import Engine, OnClose, is_at_most, positive
from gateway.engines.wording import LLAMA_CPP
from gateway.hardware.launches import Launch
from gateway.protocols.fields import EXTRA_PARAMS, Body, field

AUTOMATIC_SLOTS = 4  # without -np there are four, and each reports the whole context that they share
PER_SLOT = "--kv-unified-per-slot"  # caps each slot's context, and without --ctx-size sizes the pool for all of them
USUAL_CONTEXT = 32768  # tokens, for a router's model that has not told its own yet
EFFORT_FIELDS = {Api.CHAT: "reasoning_effort", Api.RESPONSES: "reasoning", Api.MESSAGES: "output_config"}
THINKING_TEMPLATE = re.compile(r"<think>|\[THINK]|enable_thinking|reasoning_content|reasoning_effort")
QUANTIZATION = re.compile(r"(?<![a-z0-9])(i?q\d(?:_[a-z0-9]+)*|b?f16|f32|mxfp4)(?![a-z0-9])", re.IGNORECASE)


class Slot(msgspec.Struct):
    is_processing: bool = False
    state: int = 0  # in its place, in ik_llama.cpp; 0 is idle


class LlamaCpp(Engine):
    name = "llama.cpp"
    naming = Naming.LISTED
    default_slots = 1
    wording = LLAMA_CPP
    serves_pages_while_busy = True
    counts = may_continue = caches = skips_cache = keeps_prompts = slices = True
    counts_each_choice = infills = True
    census_page, census_keeps_awake = "/slots", True
    steady_probe: Mapping[str, Any] = {"ignore_eos": True}

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._router = False
        self._last_loaded: dict[str, dict[str, Any]] = {}  # a router's models -> their /props
        self._caches: dict[str, Cache] = {}  # by model
        self._contexts: dict[str, int | None] = {}  # by model
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by a router's model
        self._tool_trials = ToolTrials()

    async def survey(self) -> list[Facts]:
        props, cards = await self.connection.json("/props"), await self.cards()
        self._router = props.get("role") == "router"
        self.naming = Naming.LISTED if self._router else Naming.ANY_FOR_ITS_ONE
        if not self._router:
            self.launches = {card["id"]: _launch(card, props) for card in cards[:1]}
            props = await self._with_tools_tried(props, cards[0]["id"]) if cards else props
            return [self._facts(card, props, not props.get("is_sleeping")) for card in cards[:1]]
        self._last_loaded = {card["id"]: known for card in cards if (known := self._last_loaded.get(card["id"]))}
        models = [await self._routed(card, props) for card in cards]
        self.launches = {card["id"]: _launch(card, self._last_loaded.get(card["id"], {})) for card in cards}
        return models

    async def _routed(self, card: dict[str, Any], router: dict[str, Any]) -> Facts:
        model, status = card["id"], card.get("status") or {}
        loaded = status.get("value") == "loaded"
        if loaded:
            try:
                page = await self.connection.json(self._page_of(model, "/props"))
                self._last_loaded[model] = await self._with_tools_tried(page, model)
            except Fault as fault:
                loaded = fault.kind in (Kind.TIMEOUT, Kind.BUSY, Kind.LOCAL)
        arguments = status.get("args") or []
        props = self._last_loaded.get(model) or _from_arguments(arguments, router)
        facts = self._facts(card, props, loaded and not props.get("is_sleeping"))
        facts = replace(facts, context_pool=_pool(facts, arguments))
        evicts = router.get("models_autoload") is not False  # or else no request loads a model
        room = positive(router.get("max_instances")) if evicts else None
        return replace(facts, max_loaded=room, aliases=tuple(card.get("aliases") or ()), runner=model)

    async def wait_until_loaded(self, model: str, may_be_unloaded: bool, timeout: float) -> None:
        """Of two requests that find a router's model unloaded, the second can evict the load of the first."""
        if self._router:
            is_under_way = self._loading[model].locked()
            async with self._loading[model]:
                if may_be_unloaded and not is_under_way:
                    await self._props_once_loaded(model, timeout)

    async def can_call_tools(self, model: str, timeout: float) -> bool:
        if has_tool_calls(self._last_loaded.get(model, {})):
            return True
        if (props := await self._props_once_loaded(model, timeout)) is None:
            return True
        awake = props | {"is_sleeping": False}  # as this request would have it anyway
        return has_tool_calls(await self._with_tools_tried(awake, model, timeout)) is not False

    async def _props_once_loaded(self, model: str, timeout: float) -> dict[str, Any] | None:
        """None after an error, since the request itself will show what is wrong."""
        page = f"/props?model={quote(model, safe='')}" if self._router else "/props"
        try:
            return await self.connection.json(page, timeout=timeout)
        except Fault as fault:
            if fault.may_pass:
                raise
            return None

    async def _with_tools_tried(self, props: dict[str, Any], model: str, timeout: float = 5) -> dict[str, Any]:
        path = self._page_of(model, "/apply-template")
        return await self._tool_trials.corrected(props, self.connection, path, model, timeout)

    def _facts(self, card: dict[str, Any], props: dict[str, Any], loaded: bool) -> Facts:
        model, path, meta = card["id"], str(props.get("model_path") or ""), card.get("meta") or {}
        in_file_name = QUANTIZATION.findall(path.rsplit("/", 1)[-1])
        quantization = props.get("model_ftype") or meta.get("ftype") or (in_file_name and in_file_name[-1].upper())
        # Builds do not always number themselves, so the file counts too.
        build = f"{props.get('build_info')} {path} {'' if self._router else meta.get('size')}"
        if self._cache_of(model).build != build:
            self._caches[self._key(model)] = Cache(build, survives_repeats=False)
        cache = self._cache_of(model)
        cache.survives_repeats |= "model_ftype" in props  # the builds that report it no longer abort
        facts = Facts(
            model,
            build=build,
            slices=cache.slices,
            slots=self.default_slots,
            context=positive(meta.get("n_ctx")),
            quantization=str(quantization) if quantization else None,
            loaded=loaded,
            size=positive(meta.get("size")),
            width=positive(meta.get("n_embd")),
        )
        facts = with_props(facts, props)
        self._contexts[self._key(model)] = facts.context
        return facts

    def _page_of(self, model: str, path: str) -> str:
        """A router would load the model to answer, unless it is told not to."""
        return f"{path}?model={quote(model, safe='')}&autoload=false" if self._router else path

    async def _count_requests(self, model: str, may_be_asleep: bool) -> int:
        if may_be_asleep and (await self.connection.json(self._page_of(model, "/props"))).get("is_sleeping"):
            return 0
        page = await self.connection.fetch(self._page_of(model, self.census_page))
        return sum(slot.is_processing or slot.state != 0 for slot in msgspec.json.decode(page, type=list[Slot]))

    def _key(self, model: str) -> str:
        return model if self._router else ""  # a lone model answers to any name

    def _cache_of(self, model: str) -> Cache:
        return self._caches.setdefault(self._key(model), Cache("", survives_repeats=False))

    def forget(self) -> None:
        super().forget()
        self._caches.clear()

    def on_close(self, model: str) -> OnClose:
        return OnClose.STOPS_WHEN_QUIET

    def adapt(self, body: Body, api: Api) -> None:
        respell_for_llama_cpp(body, self._contexts.get(self._key(body["model"])))
        _give_template_the_effort(body, api)

    def ask_running_count(self, body: Body) -> None:
        body["timings_per_token"] = True

    def can_assemble(self, body: Body, prefilled: bool) -> bool:
        return not prefilled and super().can_assemble(body, prefilled)  # only a whole reply repeats the prefill

    async def count(self, body: Body, api: Api) -> int | None:
        if api is Api.MESSAGES:
            return positive((await self.connection.json("/v1/messages/count_tokens", body)).get("input_tokens"))
        return len(await self.tokens_of(body, api)) or None

    async def count_text(self, model: str, text: str) -> int | None:
        return len(await self._tokenize(model, text, special=False)) or None

    async def tokens_of(self, body: Body, api: Api) -> list[int]:
        return await self.tokens_up_to(body, api, "")

    async def tokens_up_to(self, body: Body, api: Api, text: str) -> list[int]:
        if api not in (Api.CHAT, Api.COMPLETIONS):
            return []
        prompt = await self._render(body) if api is Api.CHAT else field(body, "prompt")
        if not isinstance(prompt, str) or (start := prompt.rfind(text)) < 0:
            return []
        return await self._tokenize(body["model"], prompt[: start + len(text)], special=True)

    async def _tokenize(self, model: str, text: str, special: bool) -> list[int]:
        request = {"model": model, "content": text, "add_special": special, "parse_special": True}
        return list((await self.connection.json("/tokenize", request)).get("tokens") or ())

    async def read_prefix(self, model: str, tokens: list[int], timeout: float, afresh: bool) -> int | None:
        return _tokens_read(await self._read(model, tokens, timeout, afresh))

    async def _read(self, model: str, prompt: str | list[int], timeout: float, afresh: bool = False) -> dict[str, Any]:
        """Unless `afresh`, `cache_prompt` is left to the server's setting, as it is in the request that follows."""
        body: Body = {"model": model, "prompt": prompt, "n_predict": 0}
        if afresh:
            self.skip_cache(body, Api.COMPLETIONS)
        return await self.connection.json("/completion", body, timeout)

    def note_slice(self, model: str, kept: bool) -> None:
        cache = self._cache_of(model)
        cache.missed_slices = 0 if kept else cache.missed_slices + 1

    def stop_slicing(self, model: str) -> None:
        self._cache_of(model).refuses_slices = True

    def survives_repeats(self, model: str) -> bool:
        return self._cache_of(model).survives_repeats

    async def try_repeats(self, model: str, timeout: float) -> None:
        async def reused_of(prompt: str) -> int:
            reply = await self._read(model, prompt, timeout)
            total, read = positive(reply.get("tokens_evaluated")), _tokens_read(reply)
            return total - read if total and read else 0

        await self._cache_of(model).try_rewinding(reused_of)

    def can_skip_cache(self, api: Api) -> bool:
        # Messages drops unknown fields, and only newer builds know `extra_params`. A form carries only strings.
        return api is not Api.MESSAGES and api not in SOUND

    def skip_cache(self, body: Body, api: Api) -> None:
        if api not in SOUND:
            _insist(body, api, {"cache_prompt": False})

    def keep_apart(self, body: Body, api: Api, salt: str) -> None:
        if api in GENERATING:  # it would find pieces from anywhere in the slot's last prompt, whoever's that was
            _insist(body, api, {"n_cache_reuse": 0})

    def keeps_groups_apart(self, api: Api) -> bool:
        return self.can_skip_cache(api)

    async def continues(self, body: Body, prefix: str, reasoning: bool) -> bool:
        return (await self._render(body, timeout=60)).endswith(prefix)

    async def _render(self, body: Body, timeout: float = 5) -> str:
        prompt = (await self.connection.json("/apply-template", body, timeout)).get("prompt")
        if not isinstance(prompt, str):
            raise Fault(Kind.ERROR, "did not render the prompt")
        return prompt


def _insist(body: Body, api: Api, settings: Body) -> None:
    """Sets these so that the client's `extra_params` cannot replace them. On Messages, only that can carry them."""
    body |= settings
    if api is Api.MESSAGES or EXTRA_PARAMS in body:
        extra = field(body, EXTRA_PARAMS)
        body[EXTRA_PARAMS] = (extra if isinstance(extra, dict) else {}) | settings


def respell_for_llama_cpp(body: Body, context: int | None) -> None:
    """To Ollama and older builds, -1 means the whole context, or no limit. New builds refuse it."""
    _offer_only_the_chosen_tool(body)
    if is_at_most(body, "repeat_last_n", -1):
        body["repeat_last_n"] = context or USUAL_CONTEXT
    if is_at_most(body, "top_k", -1):
        body["top_k"] = 0


def _offer_only_the_chosen_tool(body: Body) -> None:
    """It ignores the name in a `tool_choice`, and takes OpenAI's form of one for `auto`."""
    choice = field(body, "tool_choice")
    if not (name := _tool_name(choice)) or not isinstance(tools := field(body, "tools"), list):
        return
    if chosen := [tool for tool in tools if _tool_name(tool) == name]:
        body["tools"] = chosen
        if choice.get("type") == "function":
            body["tool_choice"] = "required"


def _tool_name(tool_or_choice: object) -> str | None:
    match tool_or_choice:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _give_template_the_effort(body: Body, api: Api) -> None:
    """Older builds give it only `chat_template_kwargs`. Every API gets it, so that a resume has the same prompt."""
    name = EFFORT_FIELDS.get(api)
    if name is None or name not in body:
        return
    asked, given = field(body, name), field(body, "chat_template_kwargs") or {}
    level = asked.get("effort") if isinstance(asked, dict) else asked
    if isinstance(level, str) and level not in ("", "none") and isinstance(given, dict):
        body["chat_template_kwargs"] = {"reasoning_effort": level} | given


def with_props(facts: Facts, props: dict[str, Any]) -> Facts:
    """Adds the slots, context and abilities that a /props page tells.

    No page tells whether slots share their context. Four are taken to, since an overflow would kill all their streams.
    """
    slots = positive(props.get("total_slots"))
    context = positive((props.get("default_generation_settings") or {}).get("n_ctx")) or facts.context
    modalities = props.get("modalities") or {}
    abilities = {
        Feature.IMAGES: modalities.get("vision"),
        Feature.AUDIO: modalities.get("audio"),
        Feature.TOOLS: has_tools(props),
        # A model may come back with another template, and a lack that is remembered would keep it from loading.
        Feature.TOOL_CALL: has_tool_calls(props) if facts.loaded else None,
    }
    source = str(props.get("chat_template") or "")
    return replace(
        facts,
        template=source,
        abilities=frozenset({"thinking"} if THINKING_TEMPLATE.search(source) else ()),
        slots=slots or facts.slots,
        context=context,
        context_pool=context if slots == AUTOMATIC_SLOTS else None,
        lacks=frozenset(feature for feature, able in abilities.items() if able is False),
    )


def _launch(card: dict[str, Any], props: dict[str, Any]) -> Launch:
    """A router lists the arguments that it starts each model with."""
    own = (card.get("status") or {}).get("args")
    return Launch(str(props.get("model_path") or ""), tuple(map(str, own)) if isinstance(own, list) else None)


def _tokens_read(reply: dict[str, Any]) -> int | None:
    return positive((reply.get("timings") or {}).get("prompt_n"))


def _pool(facts: Facts, arguments: Sequence[str]) -> int | None:
    """The tokens that the slots of a router's model share, by the arguments that the router starts it with."""
    if facts.slots == 1 or not facts.context:
        return None
    total, slots = _number_after("--ctx-size", arguments), _number_after("--parallel", arguments)
    if not total and _number_after(PER_SLOT, arguments):
        return facts.slots * facts.context
    # LLAMA_ARG_KV_UNIFIED is not among the arguments, but shows in a slot that has the whole context.
    is_unified = "--kv-unified" in arguments or 0 < total <= facts.context
    is_shared = is_unified if slots else facts.slots == AUTOMATIC_SLOTS
    # A slot's context stops at the model's training length, so the pool can be larger.
    return max(total, facts.context) if is_shared else None


def _from_arguments(arguments: list[str], router: dict[str, Any]) -> dict[str, Any]:
    """What /props would say of a router's model that has not been loaded yet."""
    context, slots = _number_after("--ctx-size", arguments), _number_after("--parallel", arguments)
    is_split = slots > 0 and "--kv-unified" not in arguments
    per_slot = context // slots if is_split else context
    per_slot = min(filter(None, (per_slot, _number_after(PER_SLOT, arguments))), default=0)
    settings = {"default_generation_settings": {"n_ctx": per_slot}, "total_slots": slots}
    return settings | {"build_info": router.get("build_info"), "model_path": dict(pairwise(arguments)).get("--model")}


def _number_after(flag: str, arguments: Sequence[str]) -> int:
    """0 if the flag is absent or leaves the number to the server."""
    text = dict(pairwise(arguments)).get(flag, "")
    return int(text) if text.isdecimal() else 0
