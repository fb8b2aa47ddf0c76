"""One module for each engine: its pages, its refusals and its quirks on the wire."""

from gateway.simulator.dialects.llamacpp import LlamaCpp
from gateway.simulator.dialects.ollama import Ollama
from gateway.simulator.dialects.plain import Dialect
from gateway.simulator.dialects.vllm import Vllm

DIALECTS: dict[str, type[Dialect]] = {"llama.cpp": LlamaCpp, "ollama": Ollama, "vllm": Vllm, "openai": Dialect}

__all__ = ["DIALECTS", "Dialect"]
