"""Finds out what `pacelane init` can write about a server: from its API and, if it is on this machine, its process."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gateway.cli.trust import Untrusted, ca_file_needed
from gateway.config.addresses import host_of
from gateway.domain import Facts, State
from gateway.engines.faults import Fault
from gateway.engines.watcher import Address, Watcher
from gateway.hardware.agent import model_files, processes
from gateway.hardware.agent.model_files import ModelFile
from gateway.hardware.agent.processes import Process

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
        cards = await _cards(server) if found.here else {}
    finally:
        await server.connection.close()
    usable = (facts for facts in server.models if facts.model.isprintable() and 0 < len(facts.model) <= 256)
    found.models = [_model(facts, cards.get(facts.model, {}), process) for facts in usable]
    running = [facts.size_vram for facts in server.models if facts.loaded]
    if not found.gpus and running and all(size == 0 for size in running):
        found.gpus = []
    return found


def _is_here(url: str) -> bool:
    """Only one of this machine's own addresses can be bound."""
    if (host := host_of(url)) == "localhost":
        return True
    with suppress(OSError, UnicodeError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return True
    return False


def _process(found: Found, usage: Usage) -> Process:
    address = urlsplit(found.url)
    port = address.port or (443 if address.scheme == "https" else 80)
    process = processes.behind(port, found.engine or "") or Process()
    # A process on no GPU proves nothing, since it may be a proxy, a tunnel or a container's forwarder.
    found.gpus = [] if process.on_cpu and found.engine == "llama.cpp" else process.gpus(usage) or None
    slots = {"ollama": process.environment.get("OLLAMA_NUM_PARALLEL"), "vllm": process.option("--max-num-seqs")}
    with suppress(ValueError):
        found.slots = max(int(slots.get(found.engine or "") or ""), 0) or None
    return process


async def _cards(server: Watcher) -> dict[str, dict[str, Any]]:
    """The server's own entries by model. llama.cpp's get vLLM's key `root` for the model's path."""
    cards = {}
    with suppress(Fault, LookupError, TypeError):
        if server.engine.name in ("llama.cpp", "vllm") and server.models:
            cards = {card["id"]: card for card in await server.engine.cards()}
        if server.engine.name == "llama.cpp" and len(cards) == 1:
            next(iter(cards.values()))["root"] = (await server.connection.json("/props")).get("model_path")
    return cards


def _model(facts: Facts, card: dict[str, Any], process: Process) -> Model:
    own = (card.get("status") or {}).get("args")  # a router starts each model with its own flags
    process = process._replace(arguments=list(map(str, own))) if isinstance(own, list) else process
    name = str(process.option("--model", "-m") or "") if own else ""
    name = name or str(card.get("root") or "")
    file = _read(name, process) if name else None
    experts = facts.experts or (file and file.experts) or None
    dense = file is not None and not experts  # the flags then have nothing to move
    offloaded = not dense and process.offloads_experts(file.layers if file else None)
    return Model(facts, name if file else None, experts, offloaded, file.quantization if file else None)


def _read(name: str, process: Process) -> ModelFile | None:
    places = ((process.folder or Path()) / name, model_files.in_hub_cache(name, process.environment))
    files = (model_files.read(path, process.model_overrides) for path in places if path)
    return next((file for file in files if file is not None), None)
