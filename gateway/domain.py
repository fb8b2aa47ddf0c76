"""The nouns that every layer shares. None of them holds prompt or answer text.

Times are seconds on the process's monotonic clock, and speeds are tokens per second.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, auto
from typing import ClassVar, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

OWN_ROUTE = "(probe)"  # what status shows as the route of the gateway's own requests
POOL_OUTPUT = 1024  # tokens of output set aside in a context pool when a request starts
OVERDUE, OVERDUE_GRACE = 1.1, 0.25  # a read is overdue after so many times its predicted time, and so many seconds more
FLOOR_TOKENS = 16  # a floor applies to replies of at least this many tokens
# OpenSSL's X509_V_ERR codes for an issuer that is unknown, and for a certificate that signed itself.
UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)


class Api(StrEnum):
    """A client API. The value is its path below /v1."""

    CHAT = "chat/completions"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"
    RESPONSES = "responses"
    MESSAGES = "messages"
    COUNT_TOKENS = "messages/count_tokens"


GENERATING = frozenset({Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES})


class Feature(StrEnum):
    """What a request may need of a lane besides its API."""

    IMAGES = "images"
    AUDIO = "audio"
    TOOLS = "tools"
    CHOICES = "several choices"


class Priority(IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2


class State(StrEnum):
    UP = "up"
    LOADING = "loading"
    DOWN = "down"
    RESTING = "resting"
    DRAINED = "drained"


class Code(StrEnum):
    """Why a lane did not take a request, grouped by admission rule."""

    UNSUPPORTED = "unsupported"  # rule 1
    CONTEXT = "context"
    TOO_SLOW = "too_slow"
    FAILED = "failed"
    DOWN = "down"
    RESTING = "resting"
    DRAINED = "drained"
    LOADING = "loading"
    SLOTS = "slots"  # rule 2
    EXCLUSIVE = "exclusive"
    POOL = "context_pool"
    SPARSITY = "sparsity"  # rule 3
    UNMEASURED = "unmeasured"  # rule 4
    SPEED = "speed"
    STALL = "stall"  # rule 5
    HELD = "held"  # the queue
    KEY_LIMIT = "key_limit"
    CACHE = "cache"
    RESIDENCY = "residency"  # another model has the server's room, or another lane has this one loaded
    PAUSING = "pausing"  # other work is making way for it
    NOT_CHOSEN = "not_chosen"


class Kind(Enum):
    """The ways in which an attempt fails, each with its own blame and remedy."""

    REFUSED = auto()  # the request is bad: the caller gets the lane's answer, and the lane is not blamed
    CONTEXT = auto()  # the prompt is too long for this lane
    UNSUPPORTED = auto()  # this lane cannot do what is asked, and another may
    LOADING = auto()
    BUSY = auto()  # the lane's own queue is full, which is no fault
    LOCAL = auto()  # the gateway is out of descriptors, ports or memory, or stood still; it says nothing of the lane
    POOL = auto()  # the slots share one context, and it ran out
    UNREACHABLE = auto()
    BROKEN = auto()  # the connection died
    TIMEOUT = auto()
    ERROR = auto()  # the lane or the request may be at fault
    UNREADABLE = auto()  # reading the reply raised an exception, and the bug may be the gateway's


class Reason(NamedTuple):
    code: Code
    lane: str
    message: str
    retry_in: float | None = None  # seconds until it may clear with no lease ending

    def __str__(self) -> str:
        return f"{self.lane}: {self.message}"


class Prompt(NamedTuple):
    """The size and identity of a prompt. The first three are tokens by a cautious count, per kind of text."""

    words: float = 0
    symbols: float = 0  # digits, capitals and punctuation
    foreign: float = 0  # bytes outside ASCII
    fixed: int = 0  # tokens for the template and for media
    length: int = 0  # bytes of text
    prefixes: tuple[tuple[int, bytes], ...] = ()  # (bytes covered, keyed hash), shortest first
    longest: float = 1  # the share of it that must fit one context; under 1 for a batch of inputs
    unsure: int = 0  # tokens that are counted above and may not be there: media, and the last turn's thinking
    old_thinking: int = 0  # tokens that are not counted above, as most templates leave out earlier turns' thinking


class CacheChange(Struct, frozen=True):
    """A request has taken a slot on a lane or, with `tokens`, has left its prompt there."""

    lane: str  # the lane's id
    prefixes: tuple[tuple[int, bytes], ...]  # these two as in Prompt
    length: int
    idle_slots: int = 0
    tokens: int | None = None


class Usage(NamedTuple):
    """The engine's own counts."""

    prompt: int | None = None
    completion: int | None = None
    cached: int | None = None


NO_USAGE = Usage()


class Purpose(Enum):
    CLIENT = auto()
    SPEED_PROBE = auto()
    CANARY = auto()  # shows whether a lane that has failed requests fails a good one too
    CALIBRATION = auto()


class PauseCause(StrEnum):
    PRIORITY = "priority"  # a more urgent request needs its place
    START = "start"  # a long read gives way to an equal's start target
    FLOOR = "floor"  # it spends a reserve that is running out, or keeps a floor from being reached


class Resume(NamedTuple):
    """What a paused request takes to its next attempt."""

    lane: str  # the id of the lane that has it cached
    paused_at: float
    read: int = 0  # tokens that were in that cache then, by estimate
    first_at: float | None = None  # when the answer's first token came, if it has
    was_writing: bool = False  # when it was last paused
    slice_tokens: int = 0  # the size that its slices had come to
    written: int = 0  # tokens, over all attempts
    checked: str = ""  # the id of the lane that wrote the last of them, which is known to go on from there
    waited: float = 0  # seconds in the queue, before and between them
    wasted: float = 0  # prompts' worth of reading that its pauses are expected to have lost


class OwnRoute(NamedTuple):
    """The route that has one lane alone, for the gateway's own requests."""

    lane_id: str


RouteId = str | OwnRoute


class ModelTie(NamedTuple):
    """Keeps a request on one model: that which began its answer, or that of its route's embeddings."""

    name: str  # as `Lane.model_name`
    or_any_member: bool = False  # the route's `lanes` may have another, though no fallback may


class Demand(Struct, frozen=True, eq=False):  # a frozen dataclass this wide takes 2% of a request's CPU to build
    """What a request asks of a lane for one attempt."""

    id: str
    route: RouteId
    arrived: float = 0  # the request, before its first attempt
    deadline: float = math.inf  # when it is refused, if it still waits
    max_wait: float = math.inf  # the setting behind that
    retry: bool = False  # it has had a lease before
    has_queued: bool = False  # before an earlier attempt
    resume: Resume | None = None  # it has been paused, so that at its deadline it goes first instead
    start_within: float | None = None  # seconds from `arrived` to its first token
    refuse_late: bool = False
    pausable: bool = False  # after its first token, as far as the request itself can tell
    uses_cache: bool = True  # False if it tells the engine to read all of its prompt
    purpose: Purpose = Purpose.CLIENT
    api: Api = Api.CHAT
    prompt: Prompt = field(default_factory=Prompt)
    max_tokens: int | None = None  # 0 for an API that only reads
    context: int | None = None  # tokens that it has its model loaded with, on an engine that lets a request say
    on_ollamas_api: bool = False  # where Ollama can be told to refuse an input that is too long
    choices: int = 1
    batch: bool = False  # its choices are separate prompts, which an engine with fewer slots takes in turn
    needs: frozenset[Feature] = frozenset()
    floor: float = 0
    own_floor: bool = False  # set by the request itself, and so always strict
    priority: Priority = Priority.NORMAL
    key: str = ""
    max_streams: int | None = None  # the key's limit
    set_aside: int = POOL_OUTPUT  # more once it has overflowed a pool
    only: frozenset[str] | None = None  # each a `Lane.kin`: the lanes that can honour all of it
    continues: bool = False  # it asks for the rest of an answer
    model: ModelTie | None = None
    counted: Mapping[str, int] = field(default_factory=dict)  # lane name -> the engine's own count of the prompt
    failed: Mapping[str, Reason] = field(default_factory=dict)  # lane name -> how that lane let it down

    @property
    def writes(self) -> bool:
        return self.max_tokens != 0

    def again(self) -> "Demand":
        return replace(self, retry=True)

    @property
    def synthetic(self) -> bool:
        return self.purpose is not Purpose.CLIENT

    @property
    def own_lane(self) -> str:
        """The id of the lane that a request of the gateway's own is for."""
        assert isinstance(self.route, OwnRoute)
        return self.route.lane_id


@dataclass(slots=True, eq=False)
class Lease:
    """One request's place on a lane, from admission to the engine's last byte."""

    id: str
    lane: str  # the lane's id, which outlives a change of name
    admitted_at: float
    key: str = ""
    route: str = ""
    floor: float = 0  # 0 when it has none, or is served below it
    slots: int = 1
    prompt_tokens: int = 0
    max_tokens: int | None = None
    uncached: int = 0  # prompt tokens that the lane is expected to read
    stall: float = 0  # seconds for which reading them is expected to freeze other streams
    step: float = 0  # predicted seconds per token; 0 if unknown
    watched: bool = True  # False while its tokens cannot be seen, so that they are credited instead
    first_at: float | None = None  # when its first token came
    tokens: float = 0  # how many it had at `counted_at`
    counted_at: float = 0
    request: str = ""  # the id of its request
    set_aside: int = POOL_OUTPUT
    context: int | None = None  # as in Demand, if its lane heeds it
    # For pausing. By default a lease cannot be paused.
    priority: int = Priority.NORMAL
    stoppable: bool = False  # it may be paused before its first token
    pausable: bool = False  # and after it
    protected_for: float = 0  # seconds from `admitted_at` in which only a floor's defence may pause it
    start_by: float | None = None  # seconds from `admitted_at` within which its first token is due
    carried: float | None = None  # its reserve at `admitted_at`, if it resumes an answer that has a floor
    read_from: float | None = None  # seconds from `admitted_at` after which `stall` runs down
    whole_stall: float = 0  # `stall` if nothing is cached
    read_step: float = 0  # seconds of its read that cannot be stopped once begun
    sliced: bool = False
    slice_tokens: int = 0  # the size of its next slice
    loss: float = 1  # the share of its work so far that a pause is expected to lose

    @property
    def name(self) -> str:
        """Unique among replicas."""
        return f"{self.request} {self.id}"

    def stall_left(self, now: float) -> float:
        """Seconds of its read that are still to come. One that is overdue has probably missed the cache."""
        if not self.reading(now):
            return 0
        if self.whole_stall <= OVERDUE_GRACE:  # too short to count down
            return self.stall
        elapsed = 0 if self.read_from is None else now - self.admitted_at - self.read_from
        if elapsed > OVERDUE * self.stall + OVERDUE_GRACE:
            return max(self.whole_stall - elapsed, min(2 * self.read_step, self.whole_stall))
        if self.sliced:  # the end of each slice is reported
            elapsed = min(elapsed, self.read_step)
        return max(self.stall - max(elapsed, 0), min(self.stall, OVERDUE_GRACE))

    @property
    def writes(self) -> bool:
        return self.max_tokens != 0

    def reading(self, now: float) -> bool:
        """Whether the engine is still on its prompt. An unwatched lease's first token is a prediction."""
        return self.first_at is None or self.first_at > now

    def tokens_at(self, now: float) -> float:
        if self.watched or not self.step:
            return self.tokens
        return self.tokens + max(now - self.counted_at, 0) / self.step


@dataclass(frozen=True, slots=True)
class Hold:
    """A waiter's claim on a lane, which keeps later requests off it."""

    KEY: ClassVar[str] = "key "  # with a key's name, what a hold or a claim covers in place of a lane

    lane: str  # the lane's id, or a key
    wide: bool  # whether it covers the lane's neighbours and exclusive partners too
    priority: int
    since: float
    pause: str = ""  # instead of a claim: the name of a lease that its replica is asked to pause
    cause: str = ""  # of that


@dataclass(frozen=True, slots=True)
class Facts:
    """What an engine says about one of its models. None means that it does not say."""

    model: str
    build: str = ""  # changes when the engine or the weights do
    slots: int = 1
    one_slot: bool = False  # the engine gives this model no more, however it is set up
    context: int | None = None
    context_pool: int | None = None
    quantization: str | None = None
    experts: tuple[int, int] | None = None  # (total, active)
    lacks: frozenset[Api | Feature] = frozenset()
    loaded: bool = True  # False if a request might load or wake it
    loaded_context: int | None = None  # that it is loaded with now, on an engine that lets a request say
    max_loaded: int | None = None  # how many models its server keeps loaded
    size: int | None = None  # bytes
    size_vram: int | None = None
    aliases: tuple[str, ...] = ()  # other names that its server takes for it
    runner: str = ""  # a server's models that agree in this load as one and run in one batch, as LoRA adapters do
    context_is_ours: bool = True  # False if another client may have loaded it, so that our requests get another
    slices: bool = True  # False once slices of a prompt have turned out not to work, on an engine that has them
    abilities: frozenset[str] = frozenset()  # for clients, in Ollama's words, such as `thinking` and `insert`
    template: str = ""  # the model's own, which holds no client's text
    width: int | None = None  # the length of its embeddings
    remote: bool = False  # its server passes requests on to another, so it takes none of this one's room for models


class Refusal(Exception):
    """An error for the client. `code` and `status` are the public contract."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_request", message, param=param)


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "This gateway is shutting down.", retry_after=1)


def same_model(name: str) -> str:
    """The spelling under which two servers' names for a model compare equal."""
    return name.lower().removesuffix(":latest")
