"""The shape of routes.yaml. The docstrings under fields become the JSON Schema's descriptions."""

import hashlib
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from gateway.config import slips
from gateway.config.addresses import host_of
from gateway.config.expiry import Expiry
from gateway.config.fields import (
    Bytes,
    CardGib,
    Count,
    CountOrZero,
    EngineName,
    Floor,
    Gpus,
    LinkGroup,
    Name,
    Pattern,
    PeriodName,
    Positive,
    PriorityName,
    QuotaTokens,
    Rate,
    Seconds,
    SecondsOrZero,
    Secret,
    SecretUrl,
    Tokens,
    Url,
    gpu_indices,
)
from gateway.config.templates import PLACEHOLDER_NAME, placeholders

FORMAT_VERSION = 1
HASH_PREFIX = slips.HASH_PREFIX
# What `echo -n "$UNSET" | sha256sum` prints, and the same without -n.
HASHES_OF_NOTHING = [HASH_PREFIX + hashlib.sha256(nothing).hexdigest() for nothing in (b"", b"\n")]

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
CLIENTS_OWN_FIELDS = ("model", "messages", "input", "prompt", "n", "stream", "stream_options", "timings_per_token")

PauseName = Literal["auto", "never"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Gpu(Section):
    name: str = ""
    """The card's name, such as V100-SXM2-32GB."""
    uuid: str | None = None
    """Identifies the card when indices change."""
    memory_gib: CardGib | None = None
    """For a card that is not known by name."""
    compute_capability: Positive | None = None
    """For a card that is not known by name."""


def _gpu_entry(value: Any) -> Any:
    if isinstance(value, str):
        return {"uuid" if value.startswith("GPU-") else "name": value}
    return value


class Host(Section):
    gpus: dict[str, Annotated[Gpu, BeforeValidator(_gpu_entry, json_schema_input_type=str | Gpu)]] = {}
    """The inventory, by index or range."""
    nvlink: list[LinkGroup] = []
    """Groups of GPUs in which every pair has a direct link."""
    agent: Url | None = None
    """The address of this host's `pacelane agent`."""
    agent_token: Secret | None = None
    """The agent's token, if it has one."""

    @field_validator("gpus")
    @classmethod
    def _each_index_once(cls, gpus: dict[str, Gpu]) -> dict[str, Gpu]:
        indices = [index for span in gpus for index in gpu_indices(span)]
        if len(indices) != len(set(indices)):
            raise ValueError("the ranges overlap; list each GPU once")
        return gpus

    @property
    def inventory(self) -> dict[int, Gpu]:
        return {index: gpu for span, gpu in self.gpus.items() for index in gpu_indices(span)}


class Experts(Section):
    total: Count | None = None
    """Routed experts per layer. Found by itself where the engine or the agent can tell."""
    active: Count | None = None
    """Experts that one token uses."""
    offloaded: bool = False
    """Whether experts are computed from host RAM, as with --n-cpu-moe."""
    max_touched: Annotated[float, Field(gt=0, le=1)] | None = None
    """A hard cap on the share of experts that a batch may touch. Without it, measured speed limits the batch."""

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if (self.total is None) != (self.active is None):
            raise ValueError("give both `total` and `active`, or neither")
        if self.total and self.active and self.active > self.total:
            raise ValueError(f"`active` ({self.active}) cannot be more than `total` ({self.total})")
        return self


class Speed(Section):
    decode: Rate | None = None
    """Tokens/s written, for one stream."""
    prefill: Rate | None = None
    """Prompt tokens/s read."""


class LaneTimeouts(Section):
    connect: Seconds = 3
    """Seconds to open a connection."""
    first_token: Seconds = 600
    """Seconds from sending a request to its first token."""
    idle: Seconds = 120
    """Seconds of silence after the first token."""


class Timeouts(LaneTimeouts):
    heartbeat: Seconds = 30
    """Seconds of silence before an admitted stream is sent a comment."""
    shutdown: SecondsOrZero = 600
    """Seconds that streams get to finish after SIGTERM."""
    upload: Seconds = 10
    """Seconds that a client may stall while sending its request."""


class Lane(Section):
    url: Url
    """The server's address, with or without /v1 or an endpoint's path."""
    discover: Literal["dns"] | None = None
    """With `dns`, each address of the URL's host name is a server of its own."""
    engine: EngineName | None = None
    """Detected if absent."""
    model: Name | None = None
    """The server's name for the model. If absent, each model that it lists is a lane."""
    api_key: Secret | None = None
    """Sent to the server as a bearer token."""
    ca_file: str | None = None
    """A private CA's certificate in PEM form, relative to this file."""
    host: Name | None = None
    """The machine that it runs on. Default: the URL's host."""
    gpus: Gpus | None = None
    """Its GPUs. Absent: unknown, so a neighbour of every lane on the host. Empty: a CPU lane."""
    exclusive: Name | None = None
    """Lanes with the same name here never run together."""
    quantization: str | None = None
    """Detected where the engine tells."""
    slots: Count | None = None
    """Requests at once. Detected on llama.cpp; otherwise Ollama 1, vLLM 256, others 4."""
    context: Tokens | None = None
    """Tokens per request. Detected."""
    context_pool: Tokens | None = None
    """Tokens shared by all slots."""
    max_loaded: Count | None = None
    """Models that its server keeps loaded at once. Reported by the server, or learned from an eviction."""
    experts: Experts | None = None
    """The model's mixture of experts."""
    speed: Speed = Speed()
    """A hypothesis for one stream, until measured."""
    continues: bool | None = None
    """Whether it continues a partial assistant turn. Found out on llama.cpp, Ollama and vLLM."""
    speech_only: bool = False
    """Whether it only transcribes or speaks, and so is sent no text request. Detected on some servers."""
    timeouts: LaneTimeouts = LaneTimeouts()
    """Overrides of the file's timeouts."""

    @property
    def host_name(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def machine(self) -> str:
        return self.host or host_of(self.url)


class Dispatch(Section):
    ask: Name
    """The route of the small model that chooses."""
    choices: Annotated[dict[Name, str], Field(min_length=1)]
    """Route names, each with what it is good for."""
    default: Name
    """The route for any other answer, or none."""
    timeout: Seconds = 5
    """Seconds that the choice may take, waiting included."""


class Step(Section):
    route: Name
    """The route that answers this step."""
    name: Annotated[str, Field(pattern=f"^{PLACEHOLDER_NAME}$")] | None = None
    """The placeholder under which later steps and `reply` get its answer."""
    prompt: str | None = None
    """Its one message, with {input} and earlier {names}. Absent: the client's own messages."""
    require: Pattern | None = None
    """A regular expression that its answer must match."""
    max_tokens: Tokens | None = None
    """The longest answer."""


class Terms(Section):
    """What a route's lanes serve its requests on."""

    floor: Floor = 0
    """The least decode speed, in tokens/s."""
    below_floor: Literal["serve", "refuse"] = "serve"
    """What happens when no lane can reach the floor."""
    priority: PriorityName = "normal"
    """The default priority of its requests."""
    max_wait: SecondsOrZero = 240
    """Seconds that a request may wait in the queue."""
    start_within: Seconds | None = None
    """The start target: seconds from a request's arrival to its first token."""
    late: Literal["serve", "refuse"] = "serve"
    """What happens to a request that is predicted to miss its start target."""
    pause: PauseName = "auto"
    """With `never`, an answer is not paused once it has begun."""
    continuation: Literal["same-model", "any", "never"] = "same-model"
    """Which of `lanes` may finish a broken stream."""
    defaults: dict[str, Any] = {}
    """Request fields, where the client gave none."""
    overrides: dict[str, Any] = {}
    """Request fields, whatever the client gave."""
    max_tokens: Tokens | None = None
    """A ceiling on the tokens written, on every API."""
    overflow: Literal["refuse", "trim"] = "refuse"
    """With `trim`, a conversation that is too long loses its oldest turns."""
    media_urls: bool = False
    """Whether a client with a key may give media by a URL other than data:, which the engine then fetches."""

    @field_validator("defaults", "overrides")
    @classmethod
    def _settable(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if name := next((name for name in CLIENTS_OWN_FIELDS if name in fields), None):
            raise ValueError(f"`{name}` is the client's to choose, as it reads the reply by it; remove it")
        for name in LIMIT_FIELDS:
            if type(limit := fields.get(name, 1)) is not int or limit < 1:
                raise ValueError(f"`{name}` must be a whole number of tokens, 1 or more")
        return fields


class Route(Terms):
    lanes: list[Name] = []
    """Lanes that may serve it, as equals."""
    fallback: list[Name] = []
    """Used only when none of `lanes` is able; never because they are busy."""
    aliases: list[Name] = []
    """Other model names for this route."""
    dispatch: Dispatch | None = None
    """Instead of `lanes`: a small model picks another route."""
    steps: list[Step] = []
    """Instead of `lanes`: other routes answer in order."""
    reply: str | None = None
    """With `steps`: a template for the reply, with the steps' {names}. Default: the last answer."""

    @property
    def kind(self) -> Literal["lanes", "dispatch", "steps"]:
        return "dispatch" if self.dispatch else "steps" if self.steps else "lanes"

    @property
    def author(self) -> int:
        """The index of the step that writes the reply: the last that `reply` names. Later ones are only gates."""
        named = placeholders(self.reply or "")
        return max((i for i, step in enumerate(self.steps) if step.name in named), default=len(self.steps) - 1)

    def parts(self, asked: bool) -> list[str]:
        """The routes that it is made of. With `asked`, a dispatch route's small model comes first."""
        if self.dispatch:
            return [self.dispatch.ask] * asked + list(dict.fromkeys([*self.dispatch.choices, self.dispatch.default]))
        return [step.route for step in self.steps]


class Limits(Section):
    max_body_bytes: Bytes = 32 * 2**20
    """The largest request, before and after decompression."""
    max_queue: CountOrZero = 1000
    """Requests that may wait, per replica."""
    max_held_bytes: Bytes = 128 * 2**20
    """The bodies of all requests that wait or run, together."""
    max_buffer_bytes: Bytes = 4 * 2**20
    """How much of a stream may wait for a slow client."""
    history_days: Annotated[CountOrZero, Field(le=36_500)] = 30
    """How long the history keeps each request's record. With 0, it keeps only totals."""
    usage_days: Annotated[CountOrZero, Field(ge=62, le=36_500)] = 400
    """How long it keeps totals, with the names of users and tags, and outages. Never less than `history_days`."""
    history_bytes: Bytes = 2 * 2**30
    """The size of the history, beyond which the oldest records go."""


class Jobs(Section):
    enabled: bool = True
    """Whether clients may store files and run them as jobs."""
    keep: Seconds = 30 * 86400
    """How long a file is kept after its upload, and a job and its results after its end."""
    expire_after: Seconds = 7 * 86400
    """How long a job may take, unless its `completion_window` is longer."""
    max_stored_bytes: Bytes = 10 * 2**30
    """The size of a key's files, beyond which it can add neither a file nor a job."""


class Alerts(Section):
    webhook: SecretUrl | None = None
    """The address to which alerts are posted, which is a secret. Absent: no alerts."""
    about: list[Literal["lanes", "jobs", "quotas", "promises"]] = ["lanes", "jobs", "quotas", "promises"]
    """What to tell of."""
    ca_file: str | None = None
    """A private CA's certificate in PEM form, relative to this file."""


class Quota(Section):
    tokens: QuotaTokens
    """Prompt and completion tokens together."""
    per: PeriodName
    """The calendar period, in UTC, at whose start it renews."""


class Key(Section):
    key: Secret
    """The secret, or sha256: and its hex digest."""
    second_key: Secret | None = None
    """Another secret for the same key, while clients move from one to the other."""
    expires: Expiry | None = None
    """The last day on which it works, or the time at which it stops. In UTC, unless it has a zone."""
    quota: Quota | None = None
    """The tokens that it may use in each hour, day or month."""
    routes: list[Name] | None = None
    """The routes that it may use. Default: all."""
    priority: PriorityName | None = None
    """Both its default priority and its ceiling."""
    floor: Floor | None = None
    """Replaces the route's floor."""
    max_floor: Floor | None = None
    """The highest floor that its requests may ask for. A higher one is lowered to it."""
    start_within: Seconds | None = None
    """Replaces the route's start target."""
    pause: PauseName = "auto"
    """With `never`, its answers are not paused once they have begun."""
    max_streams: Count | None = None
    """Requests that it may have running; more wait."""
    cache_group: Name | None = None
    """Keys with the same one share cached prompts. Default: it shares with no other key."""
    admin: bool = False
    """Whether it may use /admin and the dashboard."""

    @field_validator("key", "second_key")
    @classmethod
    def _usable(cls, key: Secret | None) -> Secret | None:
        if key is None:
            return None
        text = key.get_secret_value()
        if not text:
            raise ValueError("the key is empty; give it a secret")
        if slip := slips.in_hash(text):
            raise ValueError(slip)
        if text.lower() in HASHES_OF_NOTHING:
            raise ValueError("this is the digest of an empty secret; make a key with `pacelane key`")
        return key

    @property
    def digest(self) -> bytes:
        return _digest_of(self.key)

    @property
    def digests(self) -> list[bytes]:
        """Of each secret that it takes."""
        return [_digest_of(secret) for secret in (self.key, self.second_key) if secret]

    def has_expired(self, now: float) -> bool:
        """`now` is in seconds since the epoch."""
        return self.expires is not None and now >= self.expires.timestamp()


def _cache_group(name: str, key: Key | None) -> str:
    """The prefixes keep a key out of a group that happens to have its name."""
    if key is None:
        return "keyless"
    return f"group:{key.cache_group}" if key.cache_group else f"key:{name}"


def _digest_of(secret: Secret) -> bytes:
    text = secret.get_secret_value()
    if text.startswith(HASH_PREFIX):
        return bytes.fromhex(text.removeprefix(HASH_PREFIX))
    return hashlib.sha256(text.encode()).digest()


class Access(Section):
    origins: list[str] = []
    """Web origins that may call the gateway (CORS), such as https://chat.example.com, or *."""
    host_names: list[str] = []
    """Names besides localhost under which a keyless gateway on loopback may be reached."""


class Config(Section):
    """Pacelane's routes.yaml."""

    model_config = ConfigDict(title="routes.yaml", json_schema_extra={"patternProperties": {"^x-": {}}})

    version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    """The version of this file's format."""
    hosts: dict[Name, Host] = {}
    """Machines and their GPUs. When present, a lane's `host` must be listed."""
    lanes: Annotated[dict[Name, Lane], Field(min_length=1)]
    """Each is one model on one engine process."""
    routes: dict[Name, Route] = {}
    """Model names that clients ask for. Absent: every model under its own name."""
    other_models: Terms | None = None
    """Also offer, on these terms, every model that no route names."""
    timeouts: Timeouts = Timeouts()
    """In seconds, or with a unit, such as 2m."""
    limits: Limits = Limits()
    """Bounds on memory."""
    jobs: Jobs = Jobs()
    """The Files and Batch APIs."""
    alerts: Alerts = Alerts()
    """A webhook for outages, ended jobs, spent quotas and missed promises."""
    keys: dict[Name, Key] = {}
    """API keys by name. Absent: no authentication."""
    access: Access = Access()
    """What web pages may reach the gateway."""

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"this Pacelane reads format {FORMAT_VERSION}; upgrade it to read format {version}")
        return version

    def cache_group_of(self, name: str, key: Key | None) -> str:
        """Whose cached prompts a client may use. Empty where all clients are in one group."""
        group = _cache_group(name, key)
        return group if any(_cache_group(*each) != group for each in self.keys.items()) else ""

    def timeouts_of(self, lane: Lane) -> Timeouts:
        return self.timeouts.model_copy(update=lane.timeouts.model_dump(exclude_unset=True))
