"""Where results are written: whole or not at all, for the user alone, and over nothing that would be lost."""

import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile, mkstemp

import click

from gateway.cli.jobs import lines
from gateway.cli.terminal import printable

SUFFIX = ".results.jsonl"


class Destination:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._path = None if path == Path("-") else Path(os.path.realpath(path))  # a link stays a link
        self.name = printable(path) if self._path else "standard output"
        # Drafts go beside the results: that disk must have room for them anyway, and /tmp may be memory.
        self.folder = self._path.parent if self._path else None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise  # click ends quietly on this
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None

    def check(self, source: Path | None = None) -> None:
        """Finds what no option allows, so that it is said before a night's work and not after."""
        with self.explaining():
            TemporaryFile(dir=self.folder).close()
            if not (self._path and self._path.exists()):
                return
            if not self._path.is_file():
                raise self._refusal("is not a plain file")
            if source and self._path.samefile(source):
                raise self._refusal("is the input")
            with self._path.open("rb") as file:
                if (first := lines.first(file)[1]).custom_id and first.url:
                    raise self._refusal("is the input of a job")

    def is_at_stake(self) -> bool:
        return not self._overwrite and self._path is not None and self._path.exists()

    def check_loses_nothing(self, results: Container[bytes]) -> None:
        """A file may be replaced unasked if all its lines are among the results, as an earlier fetch's are."""
        if self._path and self.is_at_stake():
            with self.explaining(), self._path.open("rb") as file:
                if not all(line in results for _, line in lines.numbered(file)):
                    raise self._refusal("holds something other than this job's results", ", or give --overwrite")

    def write(self, results: Iterable[bytes]) -> None:
        if not self._path:
            sys.stdout.buffer.writelines(results)
            sys.stdout.buffer.flush()
            return
        descriptor, draft = mkstemp(".tmp", ".pacelane-", self.folder)  # with mode 600
        try:
            with open(descriptor, "wb") as file:
                file.writelines(results)
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _refusal(self, fault: str, other_way: str = "") -> click.ClickException:
        return click.ClickException(f"{self.name} {fault}. Name another file with --output{other_way}.")
