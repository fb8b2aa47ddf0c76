"""One event of an answer, in terms that hold for every API."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Raw, Struct

from gateway.domain import Usage


class Part(Enum):
    """Where an event belongs, which decides when the client may have it."""

    BODY = auto()  # a token, or an event that leads up to one
    ENDING = auto()  # it closes the answer or its text, and would make a broken answer look whole
    PROGRESS = auto()  # news of the prefill, which the client asked for
    LOADING = auto()  # a proxy's news of a load, which is not for the client


class Delta(Struct, gc=False):
    """Each reader's subclass adds the lane's own event, which a writer of the same API passes on as it came.

    Any other delta is written from these values.
    """

    part: Part = Part.BODY
    token: bool = False  # the model wrote something
    text: str = ""  # these two only where the answer has one choice
    reasoning: str = ""
    calls: Sequence[Raw] = ()  # pieces of tool calls, in chat's form
    beyond_text: bool = False  # it holds a tool call, or anything else that `text` and `reasoning` leave out
    finish: str | None = None  # the reason, in chat's words
    usage: Usage | None = None  # the lane's counts so far, for this attempt
    count: int | None = None  # the lane's running count of the tokens written, this one included
    choice: int | None = 0
    reopens: bool = False  # the choice goes on, so whatever seemed to end it did not
    trimmed: bool = False  # `text` or `reasoning` is shorter than in the lane's event
