"""What can be said about an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, Literal

from gateway.simulator.curve import Curve
from gateway.simulator.device import Device
from gateway.simulator.faults import Fault, Script

Json = dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Settings:
    """An engine's settings. Apart from the server's own, `device` and `seed`, they may change while it runs."""

    # The server
    dialect: Literal["llama.cpp", "ollama", "vllm", "openai"] = "llama.cpp"
    router: bool = False
    """llama.cpp's router mode."""
    version: Literal["old", "current", "new"] = "current"
    """`current` is llama.cpp b9222, Ollama 0.24 or vLLM 0.32."""
    address: str = "127.0.0.1"
    port: int = 0
    tls: SSLContext | None = None
    keep_alive: float = 5.0
    """Seconds until an idle connection is closed."""
    api_key: str | None = None

    # The models
    model: str = "m"
    models: Sequence[str] = ()
    """For a server with several models, all of them, in place of `model`. They share the slots and the curve."""
    preloaded: bool = True
    """On Ollama and a router, whether models are in memory from the start."""
    load_seconds: float = 0.0
    slots: int = 8
    context: int = 32768
    foreign_context: int | None = None
    """On Ollama, the `num_ctx` that another client has loaded the models with. The next request undoes it."""
    pool: int | None = None
    """Context tokens that all slots share."""
    quantization: str = "Q8_0"
    experts: tuple[int, int] | None = None
    """Total and active."""
    offloaded: bool = False
    abilities: frozenset[str] = frozenset({"tools", "thinking", "vision", "embeddings", "rerank"})
    continues: bool = True
    """Whether the chat template can leave a final assistant turn open."""

    # Speed
    curve: Curve = field(default_factory=lambda: Curve({1: 1000}))
    device: Device | None = None
    slowdown: float = 1.0
    """Multiplies the time of every step."""
    prefill_chunk: int = 512
    prompt_cache: bool = True
    cached_prompts: int | None = None
    """How many texts the cache keeps; one for each slot by default."""
    hybrid: bool = False
    """The model cannot rewind, so it reuses only a cached prompt that the new one contains whole."""
    tokens_per_event: int = 1
    jitter: float = 0.0
    """Each step's time varies by up to this fraction."""
    seed: int = 0

    # Replies
    length: int = 16
    """Tokens in an answer that has neither a marker nor a limit."""
    answer: str | Callable[[Json], str] | None = None
    """A fixed answer, or a function of the request's body, in place of numbered words."""
    extra: Json = field(default_factory=dict)
    """Fields added to every chat or completion reply and event."""
    fault: Fault | None = None
    scripts: dict[str, Script] = field(default_factory=dict)
    """Replies by path, in place of the engine's own."""
