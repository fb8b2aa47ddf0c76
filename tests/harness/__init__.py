"""What black-box tests are made of: a gateway process, a small client, and waiting without racing the clock."""

from scripts.engines import free_port
from tests.harness.captures import CHAT, capture, chunk, sse
from tests.harness.client import IMAGE, TOOLS, Client, Reply, user
from tests.harness.process import Gateway, Rig
from tests.harness.shared import Shared, chat_config
from tests.harness.waiting import leave, until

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
    "Shared",
    "capture",
    "chat_config",
    "chunk",
    "free_port",
    "leave",
    "sse",
    "until",
    "user",
]
