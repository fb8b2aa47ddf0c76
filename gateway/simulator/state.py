"""What an engine holds and has seen."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gateway.simulator.batch import Batch
from gateway.simulator.settings import Json, Settings


@dataclass(eq=False)
class Received:
    """One HTTP request. Times are on the monotonic clock."""

    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    """Names are in lower case."""
    body: Json
    at: float
    token_times: list[float] = field(default_factory=list)
    outcome: Literal["running", "finished", "refused", "failed", "cancelled"] = "running"
    form: bytes = b""
    """The body, if it is a multipart form."""

    @property
    def speed(self) -> float:
        """Decode speed in tokens a second, as a floor is measured. Needs two tokens."""
        return (len(self.token_times) - 1) / (self.token_times[-1] - self.token_times[0])


@dataclass(kw_only=True, eq=False)
class State(Settings):
    requests: list[Received] = field(default_factory=list, init=False, repr=False)
    """The latest inference requests, oldest first."""
    probes: list[Received] = field(default_factory=list, init=False, repr=False)
    """The latest of all other requests."""
    loaded: set[str] = field(default_factory=set, init=False)
    loads: list[str] = field(default_factory=list, init=False)
    """The models that requests have caused to load, in order."""
    batch: Batch = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.batch = Batch(self)

    @property
    def names(self) -> list[str]:
        """The models as the server lists them."""
        return [self.listed_name(name) for name in self.models or [self.model]]

    @property
    def loading(self) -> bool:
        return self.fault is not None and self.fault.kind == "loading"

    @property
    def active(self) -> int:
        """Requests that hold a slot or wait for one."""
        return len(self.batch.running) + len(self.batch.waiting)

    @property
    def peak(self) -> int:
        """The most slots ever asked for at once. Above `slots`, requests queued inside the engine."""
        return self.batch.peak

    def batch_of(self, model: str) -> Batch:
        """The batch that runs this model's requests. All models share one, unless a subclass gives each its own."""
        return self.batch

    def listed_name(self, name: str) -> str:
        return f"{name}:latest" if self.dialect == "ollama" and ":" not in name else name

    async def load(self, name: str, context: int | None = None) -> None:
        """With a `context` other than the one in force, Ollama loads the model again."""
        while self.loading:
            await asyncio.sleep(0.02)
        foreign = None if context == self.context else context
        if foreign != self.foreign_context:
            self.loaded.discard(name)
        self.foreign_context = foreign
        if name not in self.loaded:
            self.loads.append(name)
            await asyncio.sleep(self.load_seconds)
            self.loaded.add(name)

    def unload(self, *names: str) -> None:
        """Drop these models from memory, or all of them."""
        self.loaded -= {self.listed_name(name) for name in names or self.names}
