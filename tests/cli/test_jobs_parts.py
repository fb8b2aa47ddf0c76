"""The parts of `pacelane jobs` that a gateway cannot be made to show at will."""

import errno
import time

import click
import pytest
from rich.console import Console

from gateway.cli.jobs.destination import Destination
from gateway.cli.jobs.progress import LINE_INTERVAL, Lines, frame
from tests.harness import jobs


def running(completed, **fields):
    return {"status": "in_progress", "request_counts": {"total": 2000, "completed": completed, "failed": 2}} | fields


def test_the_bar_has_the_finishing_time_and_what_the_job_waits_for():
    console = Console(width=120)
    finish = time.mktime((2020, 3, 14, 6, 30, 0, 0, 0, -1))
    with console.capture() as shown:
        console.print(frame(running(998, estimated_completion_at=finish, waiting_for="Lane [red]a is drained.")))

    assert "━ running, 1,000 of 2,000 lines, 2 failed, finishes at about 14 Mar 06:30" in " ".join(shown.get().split())
    assert "Lane [red]a is drained." in shown.get()


def test_a_log_gets_figures_now_and_then_and_a_wait_at_once(capsys):
    now = 0
    lines = Lines(lambda: now)
    lines.show(running(1))
    lines.show(running(2))
    now += LINE_INTERVAL
    lines.show(running(3))
    lines.show(running(4, waiting_for="The quota is spent."))

    said = capsys.readouterr().err.splitlines()
    assert [line.split()[2] for line in said] == ["3", "5", "6"]
    assert said[-1].endswith("The quota is spent.")


def test_a_full_disk_leaves_the_earlier_results_and_no_draft(tmp_path):
    def results():
        yield b"new\n"
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "results.jsonl"
    path.write_bytes(b"old\n")
    destination = Destination(path, overwrite=True)

    with pytest.raises(click.ClickException, match="No space left"), destination.explaining():
        destination.write(results())

    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old\n"]


def test_no_file_of_requests_is_overwritten(tmp_path):
    path = tmp_path / "other.jsonl"
    path.write_bytes(jobs.jsonl(jobs.lines(1)))

    with pytest.raises(click.ClickException, match="is the input of a job"):
        Destination(path, overwrite=True).check()
