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
from scripts.engines import free_port
from scripts.testing import required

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

    def __init__(self, directory, settings=()):
        self._programs = programs()
        self._settings = settings
        self._log_path = directory / "postgres.log"
        self._log_start = 0
        self._process = None
        self._names = (f"test_{number}" for number in count())
        self.directory = directory  # has its socket, which needs no password
        self.data_dir = directory / "data"
        self.port = free_port()
        self.password = secrets.token_hex(16)
        self.database = "postgres"

    @classmethod
    @contextmanager
    def open(cls, *settings):
        """A running server. `settings` are its arguments, such as `--work_mem=1MB`."""
        # Not under pytest's own temporary directory, which another user cannot enter.
        with tempfile.TemporaryDirectory(prefix="pacelane-postgres-") as directory:
            if account := _account():
                os.chown(directory, account["user"], account["group"])
            server = cls(Path(directory), settings)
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
        psql = "psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--username", USER, self.database
        result = self.beside(*psql, "--command", statement)
        assert result.returncode == 0, result.stderr
        return [line.split("|") for line in result.stdout.splitlines()]

    def beside(self, *command, **variables):
        """Run a command for which PostgreSQL's programs are on PATH, and find this server by themselves."""
        env = {"PATH": f"{self._programs}:{os.defpath}", "PGHOST": str(self.directory), "PGPORT": str(self.port)}
        return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=60)

    def start(self):
        """Start it unless it runs, on the same port and data, and wait until it takes connections."""
        if self._process:
            return
        # The tests end processes, never the machine, so nothing needs to reach the disk.
        command = [self._programs / "postgres", "-D", self.data_dir, "--fsync=off", *self._settings]
        command += ["--listen_addresses=127.0.0.1", f"--port={self.port}", "-k", self.directory]
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._options())
        deadline = time.monotonic() + 60
        while self.beside("pg_isready", "--username", USER, "--dbname", "postgres").returncode != 0:
            assert self._process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def stop(self, *, crash=False):
        """End every connection and exit. After a `crash`, the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def _create(self):
        password = self.directory / "password"
        password.write_text(self.password)
        password.chmod(0o644)  # for the server's user; the directory keeps others out
        command = [self._programs / "initdb", "-D", self.data_dir, "--username", USER, "--pwfile", password]
        command += ["--auth-local=trust", "--auth-host=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **self._options())
        assert result.returncode == 0, result.stdout + result.stderr

    def _options(self):
        return {"cwd": self.directory, "env": {"LC_ALL": "C"}, "stdin": subprocess.DEVNULL} | _account()
