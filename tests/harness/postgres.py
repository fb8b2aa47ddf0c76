"""A real PostgreSQL on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from scripts.cache import Unavailable
from scripts.testing import required
from tests.harness.process import free_port

USER = "pacelane"


def programs():
    """The directory of the server's programs. Debian keeps them off PATH, in one directory for each version."""
    with required():
        if initdb := shutil.which("initdb"):
            return Path(initdb).resolve().parent
        if found := list(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
            return max(found, key=lambda path: float(path.parts[-3])).parent
        raise Unavailable("PostgreSQL's initdb is not on PATH; install postgresql with your system's package manager")


def _account():
    """Popen's arguments for a user other than root, as whom PostgreSQL refuses to run."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    """A server, and the database of the test that has it now. Its methods block."""

    def __init__(self, directory, password=None):
        self._programs = programs()
        self._directory = directory
        self._log_path = directory / "postgres.log"
        self._log_start = 0
        self._process = None
        self._names = (f"test_{number}" for number in count())
        self.data_dir = directory / "data"
        self.port = free_port()
        self.password = password or secrets.token_hex(16)
        self.database = "postgres"

    @classmethod
    @contextmanager
    def open(cls, **options):
        # Not under pytest's own temporary directory, which another user cannot enter.
        with tempfile.TemporaryDirectory(prefix="pacelane-postgres-") as directory:
            if account := _account():
                os.chown(directory, account["user"], account["group"])
            server = cls(Path(directory), **options)
            server._create()
            try:
                server.start()
                yield server
            finally:
                server.stop(crash=True)

    @property
    def url(self):
        return f"postgresql://{USER}:{self.password}@127.0.0.1:{self.port}/{self.database}"

    @property
    def log(self):
        """What the server has logged since this database was made."""
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")

    @contextmanager
    def fresh_database(self):
        self.start()
        self.sql(f"CREATE DATABASE {(name := next(self._names))}")
        self.database, self._log_start = name, self._log_path.stat().st_size
        try:
            yield self
        finally:
            self.database = "postgres"
            self.start()
            self.sql(f"DROP DATABASE {name} WITH (FORCE)")

    def sql(self, statement):
        """The rows of its result, each a list of strings."""
        url = self.url.replace(f":{self.password}", "")
        command = [self._programs / "psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", url]
        env = {"PGPASSWORD": self.password}
        result = subprocess.run([*command, "--command", statement], env=env, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return [line.split("|") for line in result.stdout.splitlines()]

    def start(self):
        """Start it unless it runs, on the same port and data, and wait until it takes connections."""
        if self._process:
            return
        # The tests end processes, never the machine, so nothing needs to reach the disk.
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off"]
        command = [self._programs / "postgres", "-D", self.data_dir, *(f"--{setting}" for setting in settings)]
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._options())
        deadline = time.monotonic() + 60
        ask = [
            self._programs / "pg_isready",
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            USER,
            "-d",
            "postgres",
        ]
        while subprocess.run(ask).returncode != 0:
            assert self._process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def stop(self, *, crash=False):
        """End every connection and exit. After a `crash`, the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def _create(self):
        password = self._directory / "password"
        password.write_text(self.password)
        password.chmod(0o644)  # for the server's user; the directory keeps others out
        command = [self._programs / "initdb", "-D", self.data_dir, "--username", USER, "--pwfile", password]
        command += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **self._options())
        assert result.returncode == 0, result.stdout + result.stderr

    def _options(self):
        return {"cwd": self._directory, "env": {"LC_ALL": "C"}, "stdin": subprocess.DEVNULL} | _account()
