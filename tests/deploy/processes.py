"""Programs that a test starts on loopback, and that end with it."""

import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from scripts.testing import require
from tests.harness import free_port, until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "pacelane"


def run(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Process(subprocess.Popen):
    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        # A session of its own keeps Ctrl-C for pytest, which then stops these in order.
        with log_path.open("w") as log:
            super().__init__(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    async def listening(self, port):
        def connects():
            assert self.poll() is None, self.log
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                return True

        await until(connects, timeout=60, every=0.05, describe=lambda: f"it listens on {port}\n{self.log}")


class Processes:
    def __init__(self, directory):
        self.directory = directory
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self._started):
            process.kill()
            process.wait()

    def start(self, *command, **options):
        log_path = self.directory / f"{Path(command[0]).name}-{len(self._started)}.log"
        self._started.append(Process(command, log_path, **{"cwd": self.directory} | options))
        return self._started[-1]

    async def redis(self, *arguments):
        """Start a Redis, and return its port. Later arguments win, so the address is always the test's."""
        port = free_port()
        await self.start(require("redis-server"), *arguments, "--bind", "127.0.0.1", "--port", port).listening(port)
        return port
