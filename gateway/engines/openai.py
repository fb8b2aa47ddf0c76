"""A plain OpenAI-compatible server, and the base that the other engines refine."""

import re
from collections import deque
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import msgspec

from gateway.core.fleet.server import Naming, Traits
from gateway.domain import HEARING, Api, Facts, Kind, Prompt
from gateway.engines.connection import Connection
from gateway.engines.faults import PAGE_IS_CLOSED, Fault
from gateway.engines.wording import ANY_SERVER
from gateway.hardware.launches import Launch
from gateway.protocols.fields import Body, field
from gateway.protocols.request import Request

# Assembling a stream could lose or change what these ask for.
NOT_ASSEMBLED = ("logprobs", "prompt_logprobs", "n_probs", "return_token_ids", "echo", "audio", "use_beam_search")
ASLEEP = "is asleep"
PAUSED_PROMPTS = 64  # more than an engine that must be kept from them has in its cache

TASKS = {"automatic-speech-recognition": HEARING, "text-to-speech": {Api.SPEECH}}  # as speaches lists them

Card = dict[str, Any]  # a model's entry in /v1/models


def positive(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def release_of(version: object) -> tuple[int, int] | None:
    """The first two numbers of a version."""
    found = re.match(r"(\d+)\.(\d+)\.\d", str(version))
    return (int(found[1]), int(found[2])) if found else None


def is_at_most(body: Body, name: str, limit: float) -> bool:
    """Whether the request has this field, and it is a number that is no higher."""
    return name in body and isinstance(value := field(body, name), int | float) and value <= limit


class OnClose(Enum):
    """What an engine does with a request that it does not stream, when the socket closes."""

    STOPS = auto()
    STOPS_WHEN_QUIET = auto()  # it looks at the socket only after a second in which it has streamed no token
    UNKNOWN = auto()


class Engine:
    name = "openai"  # in routes.yaml, status and profiles; a variant keeps the name of the engine that it refines
    naming = Naming.PERHAPS_UNLISTED
    default_slots = 4
    wording = ANY_SERVER
    truncates = False  # it cuts a long prompt instead of refusing it
    is_proxy = False  # each of its models may be on another engine, which `engine_behind` tells
    buffers_tools = False  # it is silent while it writes a tool call
    caches = False  # a slot is known to keep its last prompt
    skips_cache = False  # a request can turn the cache off, which is all that keeps cache groups apart
    shares_cache = False  # one request's cached prompt serves others at the same time
    keeps_prompts = False  # a prompt stays cached after its slot has gone to another
    read_step = 2048  # prompt tokens that it reads before it notices that a client has left
    slices = False  # it can be sent a prefix of a prompt's exact tokens
    evicts_idle_first = False  # to load a model, it never evicts one that is answering while another is idle
    heeds_context = False  # a request may say with what context its model is to be loaded
    infills = False  # it is known to have /infill
    unique_ids = True
    counts_by_prefill = False
    to_raise_context = ""
    serves_pages_while_busy = False  # an unknown server may have one thread
    counts = False  # it has a tokenizer to ask
    may_continue = False  # whether `continues` can ever be true
    may_sleep = False  # it can be put to sleep between two surveys, and a request would then hang or kill it
    census_page = ""  # where it tells how many requests it has
    census_keeps_awake = False  # to ask counts as work, and so puts off its model's sleep
    counts_aborted_for: float = 0  # seconds for which its census may have an aborted request, if nothing else runs
    limit_must_fit = False  # it refuses a token limit that the context has no room for
    counts_each_choice = False  # with `n` choices, its usage is that of one
    steady_probe: Mapping[str, Any] = {}  # request fields that keep a speed probe from ending early

    def __init__(self, connection: Connection) -> None:
        self.attach(connection)
        self.launches: dict[str, Launch] = {}  # by model, as of the last survey; for those whose file it names
        self._no_census: set[str] = set()  # the models for which that page is closed
        self.failed_resumes: set[tuple[str, str]] = set()  # each a model and its build
        self.paused_prompts: deque[Prompt] = deque(maxlen=PAUSED_PROMPTS)  # unless it `survives_repeats`

    def attach(self, connection: Connection) -> None:
        self.connection = connection
        connection.wording, connection.mender_for = self.wording, None

    @property
    def traits(self) -> Traits:
        return Traits(**{name: getattr(self, name) for name in Traits._fields})

    async def survey(self) -> list[Facts]:
        """Lists the models without loading or waking any. Raises a Fault if the server is not up."""
        return [
            Facts(
                card["id"],
                slots=self.default_slots,
                context=context_of(card),
                lacks=_lacks(card),
                loaded=self.is_loaded(card),
            )
            for card in await self.cards()
        ]

    async def optional_page(self, path: str) -> dict[str, Any]:
        """Empty if the server has no such page."""
        try:
            return await self.connection.json(path)
        except Fault as fault:
            if fault.may_pass:
                raise  # no answer is not a no: taking a server for a plain one could let it cut prompts
            return {}

    async def identify(self, model: str, timeout: float) -> bool:
        """Has a proxy find out a model's engine, which may load it. Whether there was anything left to find."""
        return False

    async def wait_until_loaded(self, model: str, may_be_unloaded: bool, timeout: float) -> None:
        """Precedes each request, for a server whose loads must not be left to requests that come together."""

    async def can_call_tools(self, model: str, timeout: float) -> bool:
        """Of a model that is not loaded, which this may load. True unless it is seen not to."""
        return True

    def engine_behind(self, model: str) -> "Engine":
        return self

    async def require_awake(self) -> None:
        """Raises a Fault if an engine that `may_sleep` is asleep now."""

    def has_census(self, model: str) -> bool:
        return bool(self.census_page) and model not in self._no_census

    async def census(self, model: str, may_be_asleep: bool) -> int:
        """The requests that it runs or queues in the model's batch, whoever sent them. It wakes no model."""
        try:
            return await self._count_requests(model, may_be_asleep)
        except (Fault, msgspec.DecodeError, LookupError) as error:
            if isinstance(error, Fault) and error.status not in PAGE_IS_CLOSED:
                raise
            self._no_census.add(model)
            raise Fault(Kind.UNSUPPORTED, f"does not count its requests at {self.census_page}") from None

    async def _count_requests(self, model: str, may_be_asleep: bool) -> int:
        raise NotImplementedError

    def is_loaded(self, card: Card) -> bool:
        """A model whose state is unknown counts as loaded: only a loaded one is measured and held to a floor."""
        status = card.get("status")
        return not isinstance(status, dict) or status.get("value") in (None, "loaded", "ready")

    async def cards(self) -> list[Card]:
        return [card for card in (await self.connection.json("/v1/models"))["data"] if isinstance(card["id"], str)]

    def path_of(self, request: Request) -> str:
        return request.path

    def check(self, request: Request) -> None:
        """Raises a Fault for a request that it is not safe to send."""

    def adapt(self, body: Body, api: Api) -> None:
        """Changes a request, in place, to work around this engine's quirks."""

    def ask_running_count(self, body: Body) -> None:
        """Asks for a token count on every event of a chat stream, where the engine can give one."""

    def can_assemble(self, body: Body, prefilled: bool) -> bool:
        """Whether a streamed chat reply, put together, equals the reply that is not streamed."""
        if field(body, "tools"):
            return False  # streaming tool parsers are separate code, which can fail where the whole reply would not
        return not any(name in body and field(body, name) not in (None, False, 0) for name in NOT_ASSEMBLED)

    def on_close(self, model: str) -> OnClose:
        return OnClose.UNKNOWN

    async def count(self, body: Body, api: Api) -> int | None:
        """The engine's own count of a request's prompt, if it has a tokenizer."""
        return None

    async def count_text(self, model: str, text: str) -> int | None:
        return None

    async def tokens_of(self, body: Body, api: Api) -> list[int]:
        """The prompt's exact tokens, on an engine that `slices`. Empty if they cannot be had."""
        return []

    async def tokens_up_to(self, body: Body, api: Api, text: str) -> list[int]:
        """The same, as far as the end of the last place where the prompt has this text."""
        return []

    async def read_prefix(self, model: str, tokens: list[int], timeout: float, afresh: bool) -> int | None:
        """Has these tokens cached, and returns how many had to be read, if the engine says. `afresh` reads all."""
        raise NotImplementedError

    def note_slice(self, model: str, kept: bool) -> None:
        """A slice has found the one before it cached, or has not."""

    def stop_slicing(self, model: str) -> None:
        """The paths that slices need are closed."""

    def survives_repeats(self, model: str) -> bool:
        """Whether it is known to be safe to send a prompt that is cached to its last token."""
        return True

    async def try_repeats(self, model: str, timeout: float) -> None:
        """Finds out `survives_repeats`, at no risk. It needs a slot."""

    def can_skip_cache(self, api: Api) -> bool:
        return False

    def skip_cache(self, body: Body, api: Api) -> None:
        """Changes a request, in place, so that all of its prompt is read."""

    def keep_apart(self, body: Body, api: Api, salt: str) -> None:
        """Changes a request, in place, to keep it from other cache groups' prompts. `salt` stands for its own group."""

    def keeps_groups_apart(self, api: Api) -> bool:
        """Whether it is known to heed `keep_apart` and `skip_cache`. If not, clients are not told its cache counts."""
        return False

    async def continues(self, body: Body, prefix: str, reasoning: bool) -> bool:
        """Whether this chat request would carry on from `prefix`, the end of its last message."""
        return False

    async def continues_natively(self, body: Body, prefix: str) -> bool:
        """The same, for a request on the engine's own API."""
        return False

    def forget(self) -> None:
        """The server has been down, and may be back with other settings."""
        self._no_census.clear()


def _lacks(card: Card) -> frozenset[Api]:
    """All else, for a model that its card shows only to transcribe or to speak."""
    task = "text-to-speech" if card.get("owned_by") == "kokoro" else str(card.get("task"))
    return frozenset(Api).difference(TASKS[task]) if task in TASKS else frozenset()


def context_of(card: Mapping[str, Any]) -> int | None:
    meta = card.get("meta")
    in_meta = meta.get("n_ctx") if isinstance(meta, dict) else None  # TabbyAPI
    return positive(card.get("max_model_len")) or positive(card.get("context_length")) or positive(in_meta)
