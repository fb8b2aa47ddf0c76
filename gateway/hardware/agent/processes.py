"""Finds the engine behind a local port. Where it may not look, it finds nothing."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# By engine: its program's name, and its port when it has no --port. Ollama has no such flag, so any port may be its.
PROGRAMS = {"llama.cpp": ("llama-server", 8080), "vllm": ("vllm", 8000), "ollama": ("ollama", None)}
# No other variables are kept, since they may hold secrets.
SETTINGS = re.compile(r"LLAMA_ARG_((N_)?CPU_MOE|OVERRIDE_TENSOR)|OLLAMA_NUM_PARALLEL|HF_HOME|HF_HUB_CACHE|HOME")
IDLE_CONTEXT = 512 * 2**20  # bytes; CUDA takes about this much on a card that a process sees and does not use
MOST_LAYERS = 128
EXPERT_TENSORS = [
    f"blk.{layer}.ffn_{part}_exps.weight" for layer in range(MOST_LAYERS) for part in ("up", "down", "gate", "gate_up")
]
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

    @property
    def offloads_experts(self) -> bool:
        """Whether llama.cpp's flags keep any experts in host RAM."""
        layers = self.option("--n-cpu-moe", "-ncmoe") or self.environment.get("LLAMA_ARG_N_CPU_MOE") or "0"
        return (
            layers != "0"
            or self.option("--cpu-moe", "-cmoe") is not None
            or self.environment.get("LLAMA_ARG_CPU_MOE") in ("1", "true", "on", "enabled")
            or self._overrides_experts_to_host()
        )

    def _overrides_experts_to_host(self) -> bool:
        """Tries each PATTERN=BUFFER on the experts' tensor names. As in llama.cpp, the first that matches decides."""
        given = [self.environment.get("LLAMA_ARG_OVERRIDE_TENSOR", ""), *self.options("--override-tensor", "-ot")]
        unplaced = set(EXPERT_TENSORS)
        for override in filter(None, ",".join(given).split(",")):
            pattern, _, buffer = override.partition("=")
            with suppress(re.error):
                matched = set(filter(re.compile(pattern).search, unplaced))
                if matched and HOST_BUFFER.fullmatch(buffer.strip()):
                    return True
                unplaced -= matched
        return False

    def gpus(self, usage: Mapping[int, Mapping[int, int | None]]) -> list[int]:
        """Those that hold its model, given the bytes in use by GPU and process."""
        held = {
            index: sum(size or 0 for pid, size in users.items() if pid in self.family)
            for index, users in usage.items()
            if self.family & users.keys()
        }
        least = min(IDLE_CONTEXT, max(held.values(), default=0) / 10)
        return [index for index, size in held.items() if size >= least]


def behind(port: int, engine: str) -> Process | None:
    try:
        everyone = list(psutil.process_iter(["ppid", "cmdline"]))
    except OSError:
        return None  # /proc is not mounted
    parents = {each.pid: each.info["ppid"] for each in everyone}
    found = _eldest([each for each in everyone if _listens(each, port)])
    # Another user's sockets are hidden, but not their command lines.
    found = found or _eldest([each for each in everyone if _is_started_as(each.info["cmdline"] or [], engine, port)])
    if found is None:
        return None
    family = {found.pid}
    while children := {child for child, parent in parents.items() if parent in family} - family:
        family |= children
    folder = Path(f"/proc/{found.pid}/cwd")  # unlike the path that psutil gives, this link also leads into a container
    return Process(found.info["cmdline"] or [], _settings(found), folder, frozenset(family))


def _listens(process: psutil.Process, port: int) -> bool:
    try:
        sockets = process.net_connections("tcp")
    except (psutil.Error, OSError):  # it has ended, or is another user's
        return False
    return any(socket.status == psutil.CONN_LISTEN and socket.laddr.port == port for socket in sockets)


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
