"""Shows how a job gets on, on standard error: as a bar in a terminal, and elsewhere as a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from gateway.cli.jobs import wording
from gateway.cli.jobs.api import Json
from gateway.cli.terminal import printable, text

LINE_INTERVAL = 30  # seconds between lines that differ only in their figures
BAR_WIDTH = 24


def say(words: str) -> None:
    # While there is a bar, rich stands in for sys.stderr and prints above it. click's own lookup would go round that.
    click.echo(printable(words), file=sys.stderr)


@contextmanager
def display() -> Iterator[Callable[[Json], None]]:
    """Gives the function to call with each look at the job."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield Lines().show
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda job: live.update(frame(job), refresh=True)


def frame(job: Json) -> Group:
    grid = Table.grid(padding=(0, 1))
    bar = ProgressBar(job["request_counts"]["total"] or None, wording.lines_ended(job), BAR_WIDTH)
    grid.add_row(bar, text(wording.progress(job)))
    waiting_for = job.get("waiting_for")
    return Group(grid, text(waiting_for, "yellow")) if waiting_for else Group(grid)


class Lines:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._state: tuple[str, bool] | None = None
        self._line = ""
        self._said_at = 0.0

    def show(self, job: Json) -> None:
        waiting_for = job.get("waiting_for") or ""
        state, line = (job["status"], bool(waiting_for)), f"{wording.progress(job)}. {waiting_for}".rstrip()
        if state != self._state or (line != self._line and self._clock() - self._said_at >= LINE_INTERVAL):
            self._state, self._line, self._said_at = state, line, self._clock()
            say(f"{time.strftime('%H:%M:%S')} {line}")
