"""What the parts of jobs tell each other. Times are seconds since the epoch."""

import re
import secrets
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gateway.domain import Api, Refusal

MAX_FILE_BYTES = 200 * 2**20
MAX_LINES = 50_000
MAX_UNFINISHED_JOBS = 1000  # of one key
ENDPOINTS = {f"/v1/{api}": api for api in (Api.CHAT, Api.COMPLETIONS, Api.EMBEDDINGS, Api.RESPONSES)}
INPUT, OUTPUT = "batch", "batch_output"  # the purposes of files
ID = re.compile(r"[\w-]{1,64}", re.ASCII)

NOBODY = ""  # the owner on a gateway with no keys

Name = tuple[int, int]  # of a line: its part and its position
Held = Mapping[str, str]  # each key's owner, by the key's name, which is empty on a gateway with no keys


def new_id(prefix: str) -> str:
    """Ids sort by age, so that a list can go on after one that has been deleted."""
    return f"{prefix}{int(time.time() * 1e6):014x}{secrets.token_hex(8)}"


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


class Page(NamedTuple):
    limit: int
    after: str | None = None
    newest_first: bool = True


class File(Struct, kw_only=True):
    id: str
    owner: str  # an id, which `store.owners` gives out
    purpose: str
    filename: str
    bytes: int = 0
    chunks: int = 0  # of results, one for each line
    created_at: float
    expires_at: float | None = None  # None for the results of a job that has not ended


class Problem(Struct):
    """Why a file cannot be run."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Job(Struct, kw_only=True):
    id: str
    owner: str
    key: str  # that owner's name in routes.yaml, which may since have gone to another
    endpoint: str
    input_file: str
    output_file: str | None = None
    error_file: str | None = None
    completion_window: str
    labels: dict[str, str] | None = None  # the API's `metadata`
    status: Status = Status.VALIDATING
    problems: list[Problem] = []
    models: list[str] = []
    created_at: float
    due_at: float  # the end of its window, which orders its key's jobs
    expires_at: float
    keep_seconds: float  # for which it and its results are kept after its end
    started_at: float | None = None
    ended_at: float | None = None
    total: int = 0  # these four count lines
    completed: int = 0
    failed: int = 0
    expired: int = 0  # of those that failed
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Ended(NamedTuple):
    """The jobs that ended in some span of time."""

    total: int
    some: list[Job]  # those that went wrong come first


class Part(Struct, kw_only=True):
    """The lines of one job for one model."""

    number: int
    job: str
    owner: str
    key: str
    endpoint: str
    input_file: str
    labels: dict[str, str] | None = None  # its job's
    model: str
    lines_left: int
    bytes_left: int  # of prompts, without what each shares with the line before it
    # Its recent past, in which older work counts for less and less:
    lines_done: float
    bytes_done: float
    seconds: float
    progressed_at: float


class Line(Struct, kw_only=True, gc=False):
    """A line that has no result yet. Its text stays in the file."""

    part: int = 0
    position: int  # in its part's order
    run: int  # the position of the first line that it shares a long prefix with
    fork: int  # the bytes that its run shares
    new_bytes: int  # of its prompt, beyond what it shares with the line before it
    start: int  # these two are bytes of the file
    size: int
    tries: int = 0  # that a lane has failed under

    @property
    def name(self) -> Name:
        return self.part, self.position


class Tokens(NamedTuple):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class Result(NamedTuple):
    line: Line
    text: bytes  # its line in the job's output file, or else in its error file
    is_answer: bool
    tokens: Tokens = Tokens()
    seconds: float = 0  # that it took
    expired: bool = False


def file_too_large() -> Refusal:
    return Refusal(413, "request_too_large", f"A file may have {MAX_FILE_BYTES:,} bytes. Split it into several jobs.")
