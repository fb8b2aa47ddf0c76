"""How an engine has started its models, and what their files say of their experts. The agent's wire format too."""

from typing import Annotated

from msgspec import Meta, Struct

PATH = "/experts"
MAX_EXPERTS = 2**20

Count = Annotated[int, Meta(ge=1, le=MAX_EXPERTS)]


class Launch(Struct, frozen=True):
    """What an engine tells of where a model comes from."""

    path: str = ""  # a file, a folder or a Hugging Face repository
    arguments: tuple[str, ...] | None = None  # where they are not the server's own, as with a router's models


class Question(Struct, frozen=True):
    """Asks about the models of the engine that listens on a port of the machine."""

    engine: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    launches: tuple[Launch, ...]


class Mixture(Struct, frozen=True):
    experts: tuple[Count, Count] | None = None  # (total, active); None if the model is dense or cannot be read
    offloaded: bool = False

    def __post_init__(self) -> None:
        if self.experts and self.experts[1] > self.experts[0]:
            raise ValueError("more experts are active than there are")


class Answer(Struct, frozen=True):
    mixtures: tuple[Mixture, ...]  # one for each launch
