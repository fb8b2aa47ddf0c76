"""Finds out what `pacelane init` can write about a server: from its API and, if it is on this machine, its process."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from gateway.cli.trust import Untrusted, ca_file_needed
from gateway.config.addresses import host_of, port_of
from gateway.domain import Facts, State
from gateway.engines.watcher import Address, Watcher
from gateway.hardware.agent import mixtures, processes
from gateway.hardware.agent.processes import Process
from gateway.hardware.launches import Launch

CONNECT_TIMEOUT = 3  # seconds

Usage = Mapping[int, Mapping[int, int | None]]


@dataclass
class Model:
    facts: Facts
    file: str | None = None
    experts: tuple[int, int] | None = None
    offloaded: bool = False
    quantization: str | None = None  # where the engine does not tell


@dataclass
class Found:
    url: str
    problem: str = ""  # why it cannot be a lane
    engine: str | None = None
    ca_file: str | None = None  # where the system's CAs do not do
    here: bool = False
    gpus: list[int] | None = None
    slots: int | None = None  # where the engine does not tell
    models: list[Model] = field(default_factory=list)  # none while it loads, or if it has none yet


async def survey(url: str, api_key: str | None, ca_file: str | None, usage: Usage) -> Found:
    """Loads and wakes no model. `usage` is NVML's list of this machine's processes."""
    try:
        ca_file = await asyncio.to_thread(ca_file_needed, url, ca_file)
    except Untrusted as error:
        return Found(url, error.message)
    server = Watcher(Address(url, None, api_key, ca_file, CONNECT_TIMEOUT))
    try:
        await server.check()
        if server.state is State.DOWN:
            return Found(url, server.detail.replace("check the lane's `api_key`", "give --key-variable"))
        if server.state is State.UP and server.engine.name == "openai" and not server.models:
            return Found(url, "it lists no models at /v1/models")
        engine = server.engine.name if server.identified else None
        found = Found(url, engine=engine, ca_file=ca_file, here=_is_here(url))
        process = _process(found, usage) if found.here else Process()
        launches = server.engine.launches if found.here else {}
    finally:
        await server.connection.close()
    usable = (facts for facts in server.models if facts.model.isprintable() and 0 < len(facts.model) <= 256)
    found.models = [_model(facts, launches.get(facts.model, Launch()), process) for facts in usable]
    running = [facts.size_vram for facts in server.models if facts.loaded]
    if not found.gpus and running and all(size == 0 for size in running):
        found.gpus = []
    return found


def _is_here(url: str) -> bool:
    host = host_of(url)
    with suppress(OSError, UnicodeError):
        return processes.is_this_machine(host) or processes.is_this_machine(socket.gethostbyname(host))
    return False


def _process(found: Found, usage: Usage) -> Process:
    process = processes.behind(port_of(found.url), found.engine or "") or Process()
    # A process on no GPU proves nothing, since it may be a proxy, a tunnel or a container's forwarder.
    found.gpus = [] if process.on_cpu and found.engine == "llama.cpp" else process.gpus(usage) or None
    slots = {"ollama": process.environment.get("OLLAMA_NUM_PARALLEL"), "vllm": process.option("--max-num-seqs")}
    with suppress(ValueError):
        found.slots = max(int(slots.get(found.engine or "") or ""), 0) or None
    return process


def _model(facts: Facts, launch: Launch, process: Process) -> Model:
    path, file, mixture = mixtures.inspect(launch, process)
    quantization = file.quantization if file else None
    return Model(facts, path if file else None, facts.experts or mixture.experts, mixture.offloaded, quantization)
