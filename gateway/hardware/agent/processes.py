"""Finds the engine behind a local port, and reads its flags. Where it may not look, it finds nothing."""

import csv
import ipaddress
import json
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import regex

from gateway.config.addresses import is_loopback
from gateway.hardware.agent.model_files import merged

# By engine: its program's name, and its port when it has no --port. Ollama has no such flag, so any port may be its.
PROGRAMS = {"llama.cpp": ("llama-server", 8080), "vllm": ("vllm", 8000), "ollama": ("ollama", None)}
ENGINE_NAME = re.compile("llama|vllm|sglang", re.IGNORECASE)
# No other variables are kept, since they may hold secrets.
SETTINGS = re.compile(
    r"LLAMA_ARG_((N_)?CPU_MOE|OVERRIDE_TENSOR|N_GPU_LAYERS|DEVICE)|OLLAMA_NUM_PARALLEL|HF_HOME|HF_HUB_CACHE|HOME"
)
IDLE_CONTEXT = 512 * 2**20  # bytes; CUDA takes about this much on a card that a process sees and does not use
MOST_LAYERS = 128
PATTERN_TIMEOUT = 0.1  # seconds for one match, since a pattern comes from outside and may backtrack without end
EXPERT_TENSORS = {  # by llama.cpp's name, with its layer
    f"blk.{layer}.ffn_{part}_exps.weight": layer
    for layer in range(MOST_LAYERS)
    for part in ("up", "down", "gate", "gate_up")
}
EXPERT_PARTS = frozenset({"mlp", "experts", "w13_weight", "w2_weight"})  # of vLLM's names for the experts' weights
INTEGER = re.compile(r"int:\s*\+?([0-9]{1,9})")
HOST_BUFFER = re.compile(r"CPU\w*|\w+_Host")  # llama.cpp's names for buffers in host RAM


class Process(NamedTuple):
    arguments: Sequence[str] = ()
    environment: Mapping[str, str] = {}
    folder: Path | None = None  # its working directory
    family: frozenset[int] = frozenset()  # its id and those of its descendants

    def options(self, *names: str) -> list[str]:
        """Every value given under any of these names."""
        values = []
        for argument, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            name, equals, attached = argument.partition("=")
            if name.replace("_", "-") in names:
                values.append(attached if equals else following)
        return values

    def option(self, *names: str) -> str | None:
        """The last of them."""
        values = self.options(*names)
        return values[-1] if values else None

    def _words_after(self, name: str) -> list[str]:
        """The values of an option that takes several."""
        words = (word for argument in self.arguments for word in argument.split("=", 1))
        from_name = dropwhile(lambda word: word.replace("_", "-") != name, words)
        return list(takewhile(lambda word: not word.startswith("-"), islice(from_name, 1, None)))

    def _setting(self, variable: str, *names: str) -> str:
        """One of llama.cpp's, whose flag wins over its variable. Empty if there is neither."""
        return self.option(*names) or self.environment.get(f"LLAMA_ARG_{variable}", "")

    @property
    def _gpu_layers(self) -> float | None:
        return _number(self._setting("N_GPU_LAYERS", "--n-gpu-layers", "--gpu-layers", "-ngl"))

    @property
    def on_cpu(self) -> bool:
        """Whether llama.cpp's flags keep it off every GPU."""
        return self._setting("DEVICE", "--device", "-dev") == "none" or self._gpu_layers == 0

    @property
    def model_overrides(self) -> dict[str, Any]:
        """What its flags put in place of the values in its model's file, in that file's shape."""
        return self._gguf_overrides() or self._config_overrides()

    def _gguf_overrides(self) -> dict[str, Any]:
        """llama.cpp's KEY=TYPE:VALUE, of which counts must be `int`. A key's first wins, whatever its log says."""
        given: dict[str, str] = {}
        with suppress(csv.Error):
            for item in chain.from_iterable(csv.reader(self.options("--override-kv"))):
                key, _, typed = item.partition("=")
                given.setdefault(key, typed)
        return {key: int(match[1]) for key, typed in given.items() if (match := INTEGER.match(typed))}

    def _config_overrides(self) -> dict[str, Any]:
        """vLLM's, as one JSON object, or as --hf-overrides.KEY.KEY for each value."""
        whole = _json(self.option("--hf-overrides") or "")
        overrides = whole if isinstance(whole, dict) else {}
        for name in (argument.partition("=")[0] for argument in self.arguments):
            flag, *keys = name.split(".")
            if keys and flag.replace("_", "-") == "--hf-overrides":
                value = _json(self.option(name.replace("_", "-")) or "")
                for key in reversed(keys):
                    value = {key: value}
                overrides = merged(overrides, value)
        return overrides

    def offloads_experts(self, layers: int | None) -> bool:
        """Whether its flags keep any experts in host RAM. `layers` is how many its model has, if that is known."""
        return (
            bool(_number(self._setting("N_CPU_MOE", "--n-cpu-moe", "-ncmoe")))
            or self.option("--cpu-moe", "-cmoe") is not None
            or self.environment.get("LLAMA_ARG_CPU_MOE") in ("1", "true", "on", "enabled")
            or self._places_expert_tensors_on_host(layers)
            or self._offloads_expert_parameters()
        )

    def _places_expert_tensors_on_host(self, layers: int | None) -> bool:
        """Follows llama.cpp: the first PATTERN=BUFFER that matches a tensor decides, and else its layer's place."""
        given = [self.environment.get("LLAMA_ARG_OVERRIDE_TENSOR", ""), *self.options("--override-tensor", "-ot")]
        unplaced = {name for name, layer in EXPERT_TENSORS.items() if layers is None or layer < layers}
        for override in filter(None, ",".join(given).split(",")):
            pattern, _, buffer = override.partition("=")
            with suppress(regex.error, TimeoutError):
                matched = {name for name in unplaced if regex.search(pattern, name, timeout=PATTERN_TIMEOUT)}
                if matched and HOST_BUFFER.fullmatch(buffer.strip()):
                    return True
                unplaced -= matched
        if not (layers and (on_gpus := self._gpu_layers)):
            return False
        return any(EXPERT_TENSORS[name] < layers - on_gpus for name in unplaced)  # the GPUs get the last layers

    def _offloads_expert_parameters(self) -> bool:
        """vLLM offloads any weights up to a size, or only those with the given parts in their names."""
        parts = self._words_after("--cpu-offload-params")
        takes_experts = not parts or any(EXPERT_PARTS.intersection(part.split(".")) for part in parts)
        return takes_experts and bool(_number(self.option("--cpu-offload-gb") or ""))

    def gpus(self, usage: Mapping[int, Mapping[int, int | None]]) -> list[int]:
        """Those that hold its model, given the bytes in use by GPU and process."""
        held = {
            index: sum(size or 0 for pid, size in users.items() if pid in self.family)
            for index, users in usage.items()
            if self.family & users.keys()
        }
        least = min(IDLE_CONTEXT, max(held.values(), default=0) / 10)
        return [index for index, size in held.items() if size >= least]


def _number(text: str) -> float | None:
    """None for a word such as `auto`, and for a negative number, which means the same."""
    return float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_this_machine(host: str) -> bool:
    """Goes by the name or address alone, and looks nothing up."""
    if is_loopback(host) or host.lower() == socket.gethostname().lower():
        return True
    with suppress(OSError, ValueError):
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((host, 0))  # only one of its own addresses can be bound
            return True
    return False


def behind(port: int, engine: str, any_program: bool = True) -> Process | None:
    """Listing every process's sockets is slow. Without `any_program`, only those named like an engine are tried."""
    try:
        everyone = list(psutil.process_iter(["ppid", "cmdline"]))
    except OSError:
        return None  # /proc is not mounted
    parents = {each.pid: each.info["ppid"] for each in everyone}
    tried = (each for each in everyone if any_program or ENGINE_NAME.search(" ".join(each.info["cmdline"] or [])))
    found = _eldest([each for each in tried if port in listening_ports(each)])
    # Another user's sockets are hidden, but not their command lines.
    found = found or _eldest([each for each in everyone if _is_started_as(each.info["cmdline"] or [], engine, port)])
    if found is None:
        return None
    family = {found.pid}
    while children := {child for child, parent in parents.items() if parent in family} - family:
        family |= children
    folder = Path(f"/proc/{found.pid}/cwd")  # unlike the path that psutil gives, this link also leads into a container
    return Process(found.info["cmdline"] or [], _settings(found), folder, frozenset(family))


def listening_ports(process: psutil.Process) -> list[int]:
    try:
        sockets = process.net_connections("tcp")
    except (psutil.Error, OSError):  # it has ended, or is another user's
        return []
    return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]


def _is_started_as(arguments: Sequence[str], engine: str, port: int) -> bool:
    if engine not in PROGRAMS or (engine == "ollama" and "serve" not in arguments):
        return False
    program, default_port = PROGRAMS[engine]
    names = [Path(word).name.partition(".")[0] for word in arguments[:3]]  # an interpreter may come first
    its_port = Process(arguments).option("--port") or default_port or port
    return program in names and str(its_port) == str(port)


def _eldest(matches: list[psutil.Process]) -> psutil.Process | None:
    """Workers inherit their parent's socket and command line. Two unrelated matches say nothing."""
    pids = {each.pid for each in matches}
    roots = [each for each in matches if each.info["ppid"] not in pids]
    return roots[0] if len(roots) == 1 else None


def _settings(process: psutil.Process) -> dict[str, str]:
    try:
        return {name: value for name, value in process.environ().items() if SETTINGS.fullmatch(name)}
    except (psutil.Error, OSError):
        return {}
