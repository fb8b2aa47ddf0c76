"""Where `usage` and `requests` get their answers: from a running gateway, or from the history's file."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import click
from click.core import ParameterSource

from gateway.cli.admin import Admin, Denied, Unreachable, admin_options
from gateway.cli.terminal import printable
from gateway.telemetry.history.database import FILE_NAME, Database
from gateway.telemetry.history.gaps import Gaps
from gateway.telemetry.history.query import parse_time

Json = dict[str, Any]
Reading = Callable[[Database, Gaps], Json]

INCOMPLETE = (
    "This may be incomplete: part of the history could not be written or was lost, not all replicas could be asked, "
    "or a key named too many users or tags."
)
KEY_HINT = "--key is the admin secret. To filter by a key's name, give --key-name."


class Source:
    def __init__(self, admin: Admin, state_dir: Path | None) -> None:
        self._admin = admin
        self._state_dir = state_dir

    def ask(self, path: str, query: Json, read: Reading) -> Json:
        """The gateway's answer at `path`, or else what `read` makes of the file, which must have the same shape."""
        answer = self._answer(path, query, read)
        if answer.get("incomplete"):
            note(INCOMPLETE)
        return answer

    def _answer(self, path: str, query: Json, read: Reading) -> Json:
        if self._state_dir and _typed("state_dir"):
            return _read(self._state_dir, read)
        given = {name: value for name, value in query.items() if value is not None}
        try:
            return self._ask_gateway(f"{path}?{urlencode(given, doseq=True)}" if given else path)
        except Unreachable:
            if _source_of("url") is not ParameterSource.DEFAULT:
                raise  # this machine's file says nothing about a gateway elsewhere
        folder = self._state_dir or _default_state_dir()
        note(f"No gateway answers at {self._admin.url}, so this reads the history in {folder}.")
        if _typed("key"):
            note(f"The file needs no key. {KEY_HINT}")
        return _read(folder, read)

    def _ask_gateway(self, path: str) -> Json:
        try:
            answer: Json = self._admin.get(path)
        except Denied as error:
            raise Denied(f"{error.message} {KEY_HINT}" if _typed("key") else error.message) from None
        if _typed("key") and not self._needs_key():  # so a name given as --key would pass unnoticed
            note(f"This gateway needs no key. {KEY_HINT}")
        return answer

    def _needs_key(self) -> bool:
        try:
            self._admin.without_key().get("/admin/requests?limit=1")
        except click.ClickException:
            return True
        return False


def _read(folder: Path, read: Reading) -> Json:
    path = folder / FILE_NAME
    try:
        path.stat()  # SQLite would not say why it cannot open it
        with closing(Database.read_only(folder)) as database:
            return read(database, Gaps(folder))
    except FileNotFoundError:
        message = f"There is no history in {folder}. Give the gateway's --state-dir, or its --url."
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}."
    except sqlite3.Error as error:
        message = f"Cannot read {path}: {error}."
    raise click.ClickException(printable(message))


def _default_state_dir() -> Path:
    from gateway.runtime.profiles import default_state_dir  # brings the scheduler's modules, which are slow to import

    return default_state_dir()


def _source_of(parameter: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(parameter)


def _typed(parameter: str) -> bool:
    return _source_of(parameter) is ParameterSource.COMMANDLINE


def note(message: str) -> None:
    """Beside the answer, so that it never lands in a file of JSON or CSV."""
    click.echo(printable(message), err=True)


def epoch(moment: str | None) -> float | None:
    return None if moment is None else parse_time(moment, time.time())


def checked_name(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    """An empty name, as from a shell variable that is not set, must not quietly match everything."""
    if name == "":
        raise click.BadParameter("it is empty")
    try:
        (name or "").encode()
    except UnicodeEncodeError:
        raise click.BadParameter("it is not UTF-8") from None
    return name


def _checked_time(context: click.Context, parameter: click.Parameter, moment: str | None) -> str | None:
    """It stays text, so that a gateway counts a span back from its own clock."""
    try:
        epoch(moment)
    except ValueError as error:
        raise click.BadParameter(printable(error)) from None
    return moment


def history_options(function: Callable[..., None]) -> Callable[..., None]:
    @click.option("--since", metavar="TIME", callback=_checked_time,
                  help="A span back from now (90m, 7d), or an ISO date or time, in UTC by default.")  # fmt: skip
    @click.option("--until", metavar="TIME", callback=_checked_time, help="Up to this time, and without it.")
    @click.option("--state-dir", type=click.Path(file_okay=False, path_type=Path), envvar="PACELANE_STATE_DIR",
                  help="Read the history in this folder, and ask no gateway.")  # fmt: skip
    @admin_options
    @wraps(function)
    def with_source(admin: Admin, state_dir: Path | None, since: str | None, until: str | None, **options: Any) -> None:
        if _typed("state_dir") and _typed("url"):
            raise click.UsageError("--state-dir reads a file and --url asks a gateway. Give one or the other.")
        if _typed("state_dir") and _typed("key"):
            raise click.UsageError(f"--state-dir needs no key. {KEY_HINT}")
        first, last = epoch(since), epoch(until)
        if first is not None and last is not None and first >= last:
            raise click.UsageError("--since must be earlier than --until.")
        function(source=Source(admin, state_dir), since=since, until=until, **options)

    return with_source
