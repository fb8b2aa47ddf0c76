"""Says what the processes on a GPU are. Command lines may hold secrets, so only a program's name leaves here."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from cachetools import TTLCache, cached

from gateway.hardware.agent.processes import listening_ports
from gateway.hardware.readings import LONGEST_NAME, MOST_PORTS

ENGINE_PROGRAM = re.compile(r"(llama-(server|swap)|ollama|vllm|sglang|whisper-server)([.:_].*)?", re.IGNORECASE)
REMEMBERED_SECONDS = 10  # since listing sockets is slow


class Identity(NamedTuple):
    name: str | None = None
    like_engine: bool = False
    ports: tuple[int, ...] = ()


@cached(TTLCache(1024, REMEMBERED_SECONDS))
def identify(pid: int) -> Identity:
    """NVML gives the host's ids, which lead nowhere from inside a container."""
    try:
        process = psutil.Process(pid)
        name, lineage = process.name(), [process, *process.parents()]
    except (psutil.Error, OSError, ValueError, OverflowError):
        return Identity()
    ports = list(dict.fromkeys(port for each in lineage for port in listening_ports(each)))
    word = re.sub(r"[^\w.:+-].*", "", name, flags=re.DOTALL)  # a program may have put its arguments in its title
    return Identity(word[:LONGEST_NAME] or None, any(map(_is_like_engine, lineage)), tuple(ports[:MOST_PORTS]))


def _is_like_engine(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        words = [process.name(), *process.cmdline()[:3]]  # an interpreter and its -m may come first
        return any(ENGINE_PROGRAM.fullmatch(Path(word).name) for word in words)
    return False
