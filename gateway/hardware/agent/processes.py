"""Finds the engine behind a local port in Linux's /proc. Elsewhere, and where it may not look, it finds nothing."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
LISTENING = "0A"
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


def behind(port: int, engine: str, proc: Path = PROC) -> Process | None:
    parents = dict(_parents(proc))
    pid = _owner(port, parents, proc) or _by_arguments(port, engine, parents, proc)
    if pid is None:
        return None
    family = {pid}
    while children := {child for child, parent in parents.items() if parent in family} - family:
        family |= children
    variables = (entry.partition("=") for entry in _strings(proc / str(pid) / "environ"))
    environment = {name: value for name, _, value in variables if SETTINGS.fullmatch(name)}
    return Process(_strings(proc / str(pid) / "cmdline"), environment, proc / str(pid) / "cwd", frozenset(family))


def _parents(proc: Path) -> Iterator[tuple[int, int]]:
    for folder in proc.glob("[0-9]*"):
        with suppress(OSError, ValueError, IndexError):  # it may end at any moment
            yield int(folder.name), int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])


def _owner(port: int, parents: Mapping[int, int], proc: Path) -> int | None:
    sockets = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = map(str.split, (proc / "net" / table).read_text().splitlines()[1:])
            sockets |= {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == LISTENING}
    owners = {pid for pid in parents if sockets and not sockets.isdisjoint(_open_files(proc / str(pid) / "fd"))}
    return _eldest(owners, parents)


def _open_files(folder: Path) -> Iterator[str]:
    with suppress(OSError):
        for entry in os.listdir(folder):
            with suppress(OSError):
                yield os.readlink(folder / entry)


def _by_arguments(port: int, engine: str, parents: Mapping[int, int], proc: Path) -> int | None:
    """Another user's sockets are hidden, but not their command lines."""
    program, default = {"llama.cpp": ("llama-server", 8080), "vllm": ("vllm", 8000), "ollama": ("ollama", port)}.get(
        engine, (None, None)
    )
    matches = set()
    for pid in parents if program else ():
        process = Process(_strings(proc / str(pid) / "cmdline"))
        named = any(Path(word).name.partition(".")[0] == program for word in process.arguments[:3])
        serves = engine != "ollama" or "serve" in process.arguments
        if named and serves and (process.option("--port") or str(default)) == str(port):
            matches.add(pid)
    return _eldest(matches, parents)


def _eldest(pids: set[int], parents: Mapping[int, int]) -> int | None:
    """Workers inherit their parent's socket and command line. Two unrelated matches say nothing."""
    roots = [pid for pid in pids if parents[pid] not in pids]
    return roots[0] if len(roots) == 1 else None


def _strings(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).rstrip("\0").split("\0")
    except OSError:
        return []
