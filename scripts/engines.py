"""Start and stop real llama.cpp, Ollama and whisper.cpp servers, each on a free loopback port."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from scripts import programs

LOOPBACK = "127.0.0.1"
START_SECONDS = 90

# Threads of these engines spin while they wait for each other, so one too many for the cores costs far more than
# one too few. Half the cores leaves room for a second engine and the gateway.
THREADS = min(4, max(1, (os.cpu_count() or 2) // 2))


class StartFailed(Exception):
    """An engine exited, or never answered, while starting. The message ends with its log."""


class EngineProcess:
    """An engine that is up and answering. As a context manager, it is stopped on exit."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], port: int, ready_path: str) -> None:
        self.port, self.url = port, f"http://{LOOPBACK}:{port}"
        self.env = env
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (open until `stop`)
        # Ollama and llama.cpp's router run models in child processes. A process group lets one signal end them
        # all, and keeps Ctrl-C away from the engine until the gateway in front of it has finished its streams.
        self._process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True
        )
        self.pid = self._process.pid
        try:
            self._wait_until_ready(Path(command[0]).name, port, ready_path)
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the engine and its children at once, as a crash would. They hold nothing worth saving."""
        if self._log.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def log(self) -> str:
        # Opened anew, since the engine writes at the offset of the file that it was given.
        return Path(self._log.name).read_text(errors="replace")

    def _wait_until_ready(self, name: str, port: int, path: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not answers(port, path):
            if (status := self._process.poll()) is not None:
                raise StartFailed(f"{name} exited with status {status}:\n{self.log()[-1500:]}")
            if time.monotonic() > deadline:
                raise StartFailed(f"{name} did not answer within {START_SECONDS} s:\n{self.log()[-1500:]}")
            time.sleep(0.05)


def llama_cpp(*arguments: str | Path, context: int = 2048, slots: int = 2) -> EngineProcess:
    """Start llama-server. `arguments` name the model (`--model FILE`) or a router's models (`--models-dir DIR`).

    `context` is in tokens per request.
    """
    program, port = programs.find("llama-server"), free_port()
    address = ["--host", LOOPBACK, "--port", str(port)]
    size = ["--ctx-size", str(context * slots), "--parallel", str(slots), "--threads", str(THREADS)]
    with tempfile.TemporaryDirectory() as empty:
        # A router also offers every model in these two caches, which would be the user's own.
        env = _environment_without("LLAMA_") | {"LLAMA_CACHE": empty, "HF_HUB_CACHE": empty}
        return EngineProcess([program, *address, *size, "--metrics", "--offline", *arguments], env, port, "/health")


def ollama(home: Path, *, context: int = 2048, max_loaded: int | None = None) -> EngineProcess:
    """Start an Ollama with nothing loaded, whose key pair and model store are under `home`.

    It shares nothing with an Ollama that the user may have. Its `env` aims the `ollama` command at it.
    """
    program, port = programs.find("ollama"), free_port()
    env = _environment_without("OLLAMA_") | {
        "HOME": str(home),
        "OLLAMA_HOST": f"{LOOPBACK}:{port}",
        "OLLAMA_MODELS": str(home / "store"),
        "OLLAMA_CONTEXT_LENGTH": str(context),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",  # several servers read one store
    }
    if max_loaded:
        env["OLLAMA_MAX_LOADED_MODELS"] = str(max_loaded)
    return EngineProcess([program, "serve"], env, port, "/api/version")


def whisper_cpp(model: Path, *arguments: str) -> EngineProcess:
    program, port = programs.find("whisper-server"), free_port()
    address = ["--host", LOOPBACK, "--port", str(port)]
    command = [program, *address, "--model", model, "--threads", str(THREADS), *arguments]
    return EngineProcess(command, os.environ, port, "/health")


def free_port() -> int:
    """A port that the kernel gives to nobody else for a minute, in which a server that names it can take it.

    A connection that the listening side closes first leaves it in TIME_WAIT. Servers bind past that by SO_REUSEADDR
    or, as some builds of llama.cpp do, by SO_REUSEPORT.
    """
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with socket.create_connection(address := listener.getsockname()) as client:
            listener.accept()[0].close()
            client.recv(1)  # which returns once that close has arrived
    return int(address[1])


def answers(port: int, path: str) -> bool:
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=2)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _environment_without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
