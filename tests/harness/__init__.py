"""What black-box tests are made of: a gateway process, a small client, and waiting without racing the clock."""

from tests.harness.captures import CHAT, capture, chunk, sse
from tests.harness.client import IMAGE, TOOLS, Client, Reply, user
from tests.harness.process import Gateway, Rig, free_port
from tests.harness.waiting import until

DIALECTS = ["llama.cpp", "ollama", "vllm", "openai"]

__all__ = [
    "CHAT",
    "DIALECTS",
    "IMAGE",
    "TOOLS",
    "Client",
    "Gateway",
    "Reply",
    "Rig",
    "capture",
    "chunk",
    "free_port",
    "sse",
    "until",
    "user",
]
