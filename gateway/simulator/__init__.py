"""Simulated llama.cpp, Ollama, vLLM and plain OpenAI servers, for tests, benchmarks and demonstrations.

An `Engine` listens on loopback and speaks one dialect. Its `Curve` says how fast it decodes at each batch size, and
engines that share a `Device` take turns on it. A `Fault` breaks its replies, and a `Script` replaces them.

Answers are numbered words, "w0 w1 w2", so a lost or repeated token shows. Markers in a prompt shape them:
`[[tokens=40]]` ends the answer after 40 words, and `[[reasoning=5]]` puts "r0 ... r4" before it. With no marker an
answer runs to its token limit, or else to `Engine.length`. A request that offers tools gets a call to the first one.
"""

from gateway.simulator.curve import Curve
from gateway.simulator.device import Device
from gateway.simulator.engine import Engine
from gateway.simulator.faults import Fault, Script
from gateway.simulator.state import Received
from gateway.simulator.text import TOOL_ARGUMENTS, count_tokens, words

__all__ = ["TOOL_ARGUMENTS", "Curve", "Device", "Engine", "Fault", "Received", "Script", "count_tokens", "words"]
