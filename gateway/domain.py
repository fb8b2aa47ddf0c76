"""The nouns that every layer shares. None of them holds prompt or answer text.

Times are seconds on the process's monotonic clock, and speeds are tokens per second.
"""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

OWN_ROUTE = "(probe)"  # what status shows as the route of the gateway's own requests
OUTSIDE_ROUTE = "(outside)"  # that of the leases which stand in for outside work
POOL_OUTPUT = 1024  # tokens of output set aside in a context pool when a request starts
FLOOR_TOKENS = 16  # a floor applies to replies of at least this many tokens
# OpenSSL's X509_V_ERR codes for an issuer that is unknown, and for a certificate that signed itself.
UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)


class Api(StrEnum):
    """A client API. The value is the end of its path."""

    CHAT = "chat/completions"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"
    RESPONSES = "responses"
    MESSAGES = "messages"
    COUNT_TOKENS = "messages/count_tokens"
    INFILL = "infill"
    TRANSCRIPTIONS = "audio/transcriptions"
    TRANSLATIONS = "audio/translations"
    SPEECH = "audio/speech"

    @property
    def path(self) -> str:
        return f"/{self}" if self is Api.INFILL else f"/v1/{self}"


GENERATING = frozenset({Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES, Api.INFILL})
HEARING = frozenset({Api.TRANSCRIPTIONS, Api.TRANSLATIONS})
# To admission, such a request is all prefill: it has the hardware until its last byte, and no floor of its own.
SOUND = HEARING | {Api.SPEECH}
SOUND_TOKENS = 10  # that a second of sound counts as, in admission and in usage


class Feature(StrEnum):
    """What a request may need of a lane besides its API."""

    IMAGES = "images"
    AUDIO = "audio"
    TOOLS = "tools"  # the model is shown them
    TOOL_CALL = "tool calls"  # it can answer with one, which a grammar may bring about even if it is not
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
    """Why a lane did not take a request."""

    UNSUPPORTED = "unsupported"  # the lane is not able
    CONTEXT = "context"
    TOO_SLOW = "too_slow"
    FAILED = "failed"
    DOWN = "down"
    RESTING = "resting"
    DRAINED = "drained"
    LOADING = "loading"
    SLOTS = "slots"  # it has no room
    EXCLUSIVE = "exclusive"
    POOL = "context_pool"
    SPARSITY = "sparsity"
    UNMEASURED = "unmeasured"  # a floor would break
    SPEED = "speed"
    STALL = "stall"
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


class Ending(NamedTuple):
    """A long piece of a prompt, known by its length and its last bytes whatever comes before it."""

    name: bytes
    start: int
    end: int


class Prompt(NamedTuple):
    """The size and identity of a prompt. The first three are tokens by a cautious count, per kind of text."""

    words: float = 0
    symbols: float = 0  # digits, capitals and punctuation
    foreign: float = 0  # bytes outside ASCII
    fixed: int = 0  # tokens for the template and for media
    length: int = 0  # bytes of text
    blocks: bytes = b""  # keyed hashes of its beginnings; see `core.model.prefixes`
    longest: float = 1  # the share of it that must fit one context; under 1 for a batch of inputs, 0 if any size fits
    unsure: int = 0  # tokens that are counted above and may not be there: media, and the last turn's thinking
    old_thinking: int = 0  # tokens that are not counted above, as most templates leave out earlier turns' thinking
    turns: tuple[bytes, ...] = ()  # those of its blocks that end its last pieces
    endings: tuple[Ending, ...] = ()
    messages: tuple[int, ...] = ()  # the byte at which each begins


class CachedPrompt(NamedTuple):
    blocks: bytes  # as far as it has been read
    group: str  # as `Demand.cache_group`
    tokens: int  # that it takes of the cache, with its answer
    size: tuple[int, int]  # of the whole prompt, in bytes and in tokens
    checkpoint: int = 0  # the bytes after which a model that cannot rewind has its state saved
    request: str = ""  # the id of its request, while that runs or is paused
    priority: int = Priority.NORMAL

    @property
    def room(self) -> int:
        """The tokens that it takes once all of it has been read."""
        return max(self.tokens, self.size[1])


class Lesson(NamedTuple):
    """What an engine's count shows of its cache."""

    share: float  # of a prefix that it had read, which it found
    depth: int | None  # of that prefix, if this says anything of the cache's capacity
    rewound: bool  # whether it shows how well the model rewinds


class CacheChange(Struct, frozen=True):
    """A request has taken a slot on a lane, which leaves `idle_slots`, or else has left its prompt there."""

    lane: str  # the lane's id
    lease: str  # its name
    prompt: CachedPrompt
    warm_for: float | None = None  # seconds for which its conversation has had the cache, if it is a turn of one
    idle_slots: int | None = None
    endings: tuple[bytes, ...] = ()  # the names of the prompt's
    lesson: Lesson | None = None


class MissCause(StrEnum):
    """Why a prompt was read again."""

    CHANGED = "changed"  # the client altered something before it
    EVICTED = "evicted"
    BUSY = "busy"  # another request had it in a slot
    MOVED = "moved"  # another lane had it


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


class Way(StrEnum):
    """How an attempt that has begun its answer gives way."""

    RESUME = "resume"  # it goes on from its text so far
    RESTART = "restart"  # it starts again, which its client cannot see
    RUN_ON = "run_on"


class Resume(NamedTuple):
    """What a paused request takes to its next attempt."""

    lane: str  # the id of the lane that has it cached
    paused_at: float
    read: int = 0  # tokens that were in that cache then, by estimate
    first_at: float | None = None  # when the answer's first token came, if it has
    had_floor: bool = False  # False also if it was served below its floor, or had lost it for good
    was_decoding: bool = False  # when it was last paused
    slice_tokens: int = 0  # the size that its slices had come to
    sliced_prompt: int = 0  # tokens by that lane's own count, if it was paused between those
    written: int = 0  # tokens, over all attempts
    checked: str = ""  # the id of the lane that wrote the last of them, which is known to go on from there
    waited: float = 0  # seconds in the queue between them
    wasted: float = 0  # prefills, each of its prompt and answer so far, that its pauses are expected to have lost
    restarts: int = 0
    asked_floor: float = 0  # for display, as the demand drops a floor that is lost
    cause: PauseCause | None = None  # of the last pause
    for_request: str = ""  # the id of the request that it then gave way to


class OwnRoute(NamedTuple):
    """The route that has one lane alone, for the gateway's own requests."""

    lane_id: str


RouteId = str | OwnRoute


class ModelTie(NamedTuple):
    """Keeps a request on one model: that which began its answer, or that of its route's embeddings."""

    name: str  # as `Lane.model_name`
    or_any_member: bool = False  # the route's `lanes` may have another, though no fallback may


class Run(NamedTuple):
    """What a job knows of a line's run: the lines that share a prefix with it, and are sent one after another."""

    began: float  # when the first was sent. The others wait as if they had come then, so no later run takes their slot.
    fork: int  # the bytes that they all share
    followers: int  # for the first, how many will come after it; 0 for the others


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
    pausable: bool = False  # its client, key and route let it be preempted after its first token
    why_not_resumed: Mapping[str, str] = field(default_factory=dict)  # by the name of each engine that could not
    restartable: bool = False  # it is `pausable`, and its client gets nothing before the end
    uses_cache: bool = True  # False if it tells the engine to read all of its prompt
    cache_group: str = ""  # it may use only what this group has cached; empty where all clients share
    run: Run | None = None  # for a line of a job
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
    user: str = ""  # who it takes turns as, among its key's users
    max_streams: int | None = None  # the key's limit
    set_aside: int = POOL_OUTPUT  # more once it has overflowed a pool
    only: frozenset[str] | None = None  # each a `Lane.kin`: the lanes that can honour all of it
    continues: bool = False  # it asks for the rest of an answer
    written_before: int = 0  # tokens of that answer, for display
    answer_began: float | None = None  # when the first of those came
    model: ModelTie | None = None
    counted: Mapping[str, int] = field(default_factory=dict)  # lane name -> the engine's own count of the prompt
    failed: Mapping[str, Reason] = field(default_factory=dict)  # lane name -> how that lane let it down

    @property
    def writes(self) -> bool:
        return self.max_tokens != 0

    @property
    def reuses_prefixes(self) -> bool:
        """It uses the cache, and its prompt's hashes tell what it would find there. No hash covers media."""
        return self.uses_cache and Feature.IMAGES not in self.needs and Feature.AUDIO not in self.needs

    @property
    def asked_floor(self) -> float:
        return self.resume.asked_floor if self.resume else self.floor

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


class Place(NamedTuple):
    """A waiter's order, as replicas compare it. Lower goes first."""

    rank: int
    has_not_preempted: bool
    due: float


class Reservation(NamedTuple):
    """A waiter's claim on a lane, which keeps later requests of other replicas off it."""

    lane: str  # the lane's id
    wide: bool  # whether it covers the lane's neighbours, exclusive partners and siblings too
    place: Place


class KeyReservation(NamedTuple):
    """A waiter's claim on its key's next stream."""

    key: str
    place: Place


class PauseRequest(NamedTuple):
    """Asks another replica to preempt one of its leases."""

    lease: str  # its name
    cause: PauseCause
    for_request: str  # the id of the request that needs it


class Wants(NamedTuple):
    """What replicas ask of each other."""

    lanes: Sequence[Reservation] = ()
    keys: Sequence[KeyReservation] = ()
    pauses: Sequence[PauseRequest] = ()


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
    offloaded: bool = False  # some of its experts are computed from host RAM, and the rest of it on a GPU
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


E = TypeVar("E", bound=BaseException)


def without_frames(error: E) -> E:
    """Makes an error that has been handled let go of the functions that it passed through.

    Their variables hold the request's body, and often lead back to the error. Only the collector would free such a
    cycle, and it goes by the number of objects, not their size.
    """
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
    return error


def same_model(name: str) -> str:
    """The spelling under which two servers' names for a model compare equal."""
    return name.lower().removesuffix(":latest")
