"""vLLM. It tells neither its slots nor its abilities, but its metrics show its pool and whether requests wait."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from gateway.core.fleet.server import Naming
from gateway.domain import Api, Facts, Kind
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.engines.openai import ASLEEP, Card, Engine, OnClose, context_of, is_at_most, positive, release_of
from gateway.engines.wording import VLLM
from gateway.hardware.launches import Launch
from gateway.protocols.fields import Body, field

SLOTS_LIFE = 600  # seconds for which a lowered slot count stands, since a full pool makes requests wait too
STALE_AFTER = 2  # seconds with no step, after which its gauges are not believed: they stay up when a request is aborted
CACHE_METRIC = "vllm:cache_config_info"
SLEEP_METRIC = "vllm:engine_sleep_state"
WAITING_METRIC = "vllm:num_requests_waiting_by_reason"
DRAFTS_METRIC = "vllm:spec_decode_num_drafts_total"
LOAD_METRICS = (  # in the order of Load's fields
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:iteration_tokens_total_count",
    "vllm:generation_tokens_total",
)
PROMPT_FIELDS = (
    "model",
    "messages",
    "tools",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
    "prompt",
    "add_special_tokens",
)
TOKENIZES_TOOLS_FROM = (0, 9)  # the version; before it, /tokenize leaves them out without a word
# The first versions that are known to heed `cache_salt`. One that does not know the field ignores it.
SALTS_FROM = dict.fromkeys((Api.CHAT, Api.COMPLETIONS, Api.RESPONSES), (0, 11))
SALTS_EVERY_API_FROM = (0, 32)
SLEEP_PAGES = ("is_sleeping", "is_paused")  # each a path and the field of its reply; only development mode has them
# Its renderer always opens a new turn, which /tokenize does not show on every version.
NEVER_CONTINUES = re.compile("gpt[-_]?oss", re.IGNORECASE)
REASONING_TAIL = 32  # characters at the end of the reasoning that must be found in a resume's prompt
TEMPLATE_TOKENS = 64  # at most, between reasoning and text


class Load(NamedTuple):
    """One reading of its metrics. Engine steps and generated tokens are counted from its start."""

    running: int = 0
    waiting: int = 0
    steps: int = 0
    generated: int = 0  # with speculative decoding, the drafts instead: one for each request in a step

    def full_since(self, before: "Load") -> bool:
        """Requests also wait behind a long prefill. But then one of those that run generates nothing."""
        steps, generated = self.steps - before.steps, self.generated - before.generated
        steady = self.waiting > 0 and before.waiting > 0 and self.running == before.running > 0
        return steady and steps > 0 and abs(generated / steps - self.running) < 0.5


class Vllm(Engine):
    name = "vllm"
    naming = Naming.LISTED
    default_slots = 256
    wording = VLLM
    serves_pages_while_busy = True
    caches = shares_cache = keeps_prompts = counts = may_continue = True
    limit_must_fit = True
    census_page = "/metrics"
    counts_aborted_for = 2 * STALE_AFTER  # which counts only from the census that finds its last step
    steady_probe: Mapping[str, Any] = {"ignore_eos": True}

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._version: str | None = None
        self._pool: int | None = None
        self._load = Load()
        self._steps, self._stepped_at = 0, 0.0  # as the last census found them
        self._most_running = 0  # it has at least so many slots
        self._slots, self._slots_until = self.default_slots, 0.0
        self._sleep_pages: tuple[str, ...] = SLEEP_PAGES  # those that it may have
        self._weights: dict[str, str] = {}  # a model's name -> its own and its base's path

    async def survey(self) -> list[Facts]:
        await self.connection.fetch("/health")  # the model list outlives a dead engine
        await self.require_awake()
        cards = await self.cards()
        # Both pages can be switched off, or hidden by a proxy.
        with suppress(Fault):
            self._version = self._version or str((await self.connection.json("/version")).get("version"))
        metrics = None
        with suppress(Fault):
            metrics = await self.connection.fetch("/metrics")
        if metrics is not None:
            self._read_metrics(metrics.decode(errors="replace"))
        models = _by_weights(cards)
        bases = {card["id"]: names[0] for names in models for card in names}
        self._weights = {
            card["id"]: f"{card.get('root')} {bases.get(card.get('parent'), {}).get('root')}" for card in cards
        }
        roots = {card["id"]: bases.get(card.get("parent"), card).get("root") for card in cards}
        self.launches = {model: Launch(str(root)) for model, root in roots.items() if root}
        return [self._facts(card, others, bases.get(card.get("parent"), card)) for card, *others in models]

    async def require_awake(self) -> None:
        for page in self._sleep_pages:
            try:
                asleep = (await self.connection.json(f"/{page}")).get(page)
            except Fault as fault:
                if fault.kind is Kind.BUSY or not 200 <= fault.status < 500:
                    continue  # that says nothing of the page
                asleep = None
            if not isinstance(asleep, bool):
                self._sleep_pages = tuple(other for other in self._sleep_pages if other != page)
                continue
            self.may_sleep = True
            if asleep:
                raise Fault(Kind.UNREACHABLE, ASLEEP)

    def _facts(self, card: Card, other_names: list[Card], base: Card) -> Facts:
        """`base` is the card itself, unless that is a LoRA adapter's."""
        context = context_of(card) or context_of(base)
        # It does not start with a pool under its context. Such a figure comes from a hybrid model's larger blocks.
        pool = self._pool if (self._pool or 0) >= (context or 0) else None
        return Facts(
            card["id"],
            build=f"{self._version} {card.get('root')}",
            slots=self._slots if time.monotonic() < self._slots_until else self.default_slots,
            context=context,
            context_pool=pool,
            aliases=tuple(other["id"] for other in other_names),
            runner=base["id"],
        )

    def _read_metrics(self, text: str) -> None:
        """Raises a Fault if they say that it sleeps."""
        samples = _samples(text, (CACHE_METRIC, SLEEP_METRIC, DRAFTS_METRIC, *LOAD_METRICS))
        if any(each.labels.get("sleep_state") == "awake" and each.value == 0 for each in samples):
            raise Fault(Kind.UNREACHABLE, ASLEEP)
        if cache := next((sample for sample in samples if sample.name == CACHE_METRIC), None):
            self._pool = _pool_tokens(cache.labels)
        load = _load_in(samples)
        self._most_running = max(self._most_running, load.running)
        if load.running == self._most_running and load.full_since(self._load):
            self._slots, self._slots_until = load.running, time.monotonic() + SLOTS_LIFE
        elif load.running > self._slots:
            self._slots = self.default_slots
        self._load = load

    async def _count_requests(self, model: str, may_be_asleep: bool) -> int:
        page = (await self.connection.fetch(self.census_page)).decode(errors="replace")
        if LOAD_METRICS[0] not in page:  # with --disable-log-stats
            raise LookupError
        load = _load_in(_samples(page, LOAD_METRICS))
        if load.steps not in (self._steps, self._load.steps) or not load.steps:
            self._stepped_at = time.monotonic()
        self._steps = load.steps
        return load.running + load.waiting if time.monotonic() - self._stepped_at < STALE_AFTER else 0

    def forget(self) -> None:
        super().forget()
        self._load, self._most_running, self._slots = Load(), 0, self.default_slots
        self._version, self._sleep_pages, self.may_sleep = None, SLEEP_PAGES, False

    def ask_running_count(self, body: Body) -> None:
        ask_continuous_usage(body)

    def on_close(self, model: str) -> OnClose:
        return OnClose.STOPS

    def adapt(self, body: Body, api: Api) -> None:
        if "stream_options" in body and not field(body, "stream"):
            del body["stream_options"]  # a 400 here, and ignored by the other engines
        respell_sampling(body)

    def keep_apart(self, body: Body, api: Api, salt: str) -> None:
        body["cache_salt"] = salt

    def keeps_groups_apart(self, api: Api) -> bool:
        return (release_of(self._version) or (0, 0)) >= SALTS_FROM.get(api, SALTS_EVERY_API_FROM)

    async def count(self, body: Body, api: Api) -> int | None:
        if api is Api.MESSAGES:
            return positive((await self.connection.json("/v1/messages/count_tokens", body)).get("input_tokens"))
        if api not in (Api.CHAT, Api.COMPLETIONS) or (not self._tokenizes_tools and field(body, "tools")):
            return None
        return await count_at_tokenize(self.connection, body)

    @property
    def _tokenizes_tools(self) -> bool:
        release = release_of(self._version)
        return not release or release >= TOKENIZES_TOOLS_FROM

    async def count_text(self, model: str, text: str) -> int | None:
        return await count_at_tokenize(self.connection, {"model": model, "prompt": text, "add_special_tokens": False})

    async def continues(self, body: Body, prefix: str, reasoning: bool) -> bool:
        """Many renderers ignore the flags, refuse them or drop the reasoning, so the prompt's end is read back."""
        model = body["model"]
        if reasoning or NEVER_CONTINUES.search(f"{model} {self._weights.get(model)}"):
            return False
        text, thought = prefix.lstrip(), last_reasoning(body).strip()[-REASONING_TAIL:]  # templates trim both
        tokens = (await _tokenize(self.connection, body)).get("tokens")
        if not isinstance(tokens, list):
            return False
        tail = tokens[-len((thought + prefix).encode()) - TEMPLATE_TOKENS :]  # no token is less than a byte
        prompt = str((await self.connection.json("/detokenize", {"model": model, "tokens": tail})).get("prompt"))
        return prompt.endswith(text) and thought in prompt.removesuffix(text)


def last_reasoning(body: Body) -> str:
    """Of the answer that a chat request goes on with."""
    return str(field(body, "messages")[-1].get("reasoning") or "")


def respell_sampling(body: Body) -> None:
    """Puts values that llama.cpp and Ollama take, and that vLLM and SGLang refuse, into a form that means the same."""
    if is_at_most(body, "top_k", 0):
        body["top_k"] = -1
    if is_at_most(body, "top_p", 0):  # which leaves only the likeliest token
        body |= {"top_p": 1, "top_k": 1}
    for name, unset in (("seed", -1), ("repetition_penalty", 0)):
        if is_at_most(body, name, unset):
            del body[name]


def ask_continuous_usage(body: Body) -> None:
    body["stream_options"] = body["stream_options"] | {"continuous_usage_stats": True}


async def count_at_tokenize(connection: Connection, body: Body) -> int | None:
    return positive((await _tokenize(connection, body)).get("count"))


async def _tokenize(connection: Connection, body: Body) -> dict[str, Any]:
    return await connection.json("/tokenize", {name: body[name] for name in PROMPT_FIELDS if name in body})


def _by_weights(cards: list[Card]) -> list[list[Card]]:
    """Each name given to --served-model-name has a card, and they have one `root`."""
    models: dict[object, list[Card]] = {}
    for card in cards:
        models.setdefault((card.get("root") or card["id"], card.get("parent")), []).append(card)
    return list(models.values())


def _samples(page: str, prefixes: tuple[str, ...]) -> list[Sample]:
    """Parses only the lines that are needed. The parser is slow, and most of a page is histograms."""
    samples = []
    for line in page.splitlines():
        if line.startswith(prefixes):
            with suppress(ValueError, IndexError):  # one malformed line must not take the server down
                for family in text_string_to_metric_families(line):
                    samples += family.samples
    return samples


def _load_in(samples: list[Sample]) -> Load:
    load = Load(*(_total(samples, name) for name in LOAD_METRICS))
    deferred = [sample for sample in samples if sample.labels.get("reason") == "deferred"]  # these wait for no slot
    load = load._replace(waiting=load.waiting - _total(deferred, WAITING_METRIC))
    speculates = any(sample.name == DRAFTS_METRIC for sample in samples)
    return load._replace(generated=_total(samples, DRAFTS_METRIC)) if speculates else load


def _total(samples: list[Sample], name: str) -> int:
    """The sum over all labels: with data parallelism, each engine has its own series."""
    return round(sum(sample.value for sample in samples if sample.name == name and math.isfinite(sample.value)))


def _pool_tokens(labels: Mapping[str, str]) -> int | None:
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    in_blocks = numbers.get("block_size", 0) * numbers.get("num_gpu_blocks", 0)
    return numbers.get("kv_cache_size_tokens") or in_blocks or None
