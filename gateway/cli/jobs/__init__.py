"""`pacelane jobs`: run a file of requests as a job, and list, fetch and cancel jobs."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import click

from gateway.cli.admin import Admin, admin_options
from gateway.cli.jobs import wording
from gateway.cli.jobs.api import ENDED, Jobs, Json, Patience, metadata
from gateway.cli.jobs.destination import SUFFIX, Destination
from gateway.cli.jobs.progress import display, say
from gateway.cli.jobs.results import Results, gathered
from gateway.cli.jobs.submission import Source, latest_job, submit
from gateway.cli.terminal import print_columns, printable

USUAL_WINDOW = "24h"
FIRST_INTERVAL, INTERVAL = 0.1, 1.0  # seconds between looks: short at first, so that a mistake shows at once
INTERRUPTED = 130  # the exit status, as a shell gives for Ctrl-C

key_options = partial(admin_options, wanted_key="your key")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output even if it holds something else.")


def output_option(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    path = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
    return click.option("--output", "-o", type=path, help=f"Where results go; - prints them.  [default: {default}]")


@click.group("jobs")
def command() -> None:
    """Run a file of requests as a job that outlives this command."""


@command.command()
@click.argument("path", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@output_option(f"NAME{SUFFIX}, beside FILE")
@overwrite_option
@click.option("--window", metavar="DURATION",
              help=f"How soon it is wanted, such as 90m or 7d.  [default: {USUAL_WINDOW}]")  # fmt: skip
@click.option("--tag", help="What the work is for, such as a matter or a project.")
@click.option("--again", is_flag=True, help="Start a new job even if this file has one.")
@key_options
def run(
    admin: Admin, path: Path, output: Path | None, overwrite: bool, window: str | None, tag: str | None, again: bool
) -> None:
    """Submit FILE, wait, and write the results in its order.

    FILE has one request a line, as OpenAI's Batch API takes them. After Ctrl-C the job goes on, and the same command
    on the same file comes back to it. The exit status is 0 only if every line was answered.
    """
    if not path.is_file():
        raise click.BadParameter("it is read more than once, so save it as a plain file first", param_hint="FILE")
    if tag and not tag.isprintable():
        raise click.BadParameter("a tag is printable text", param_hint="--tag")
    destination = Destination(output or path.with_name(path.stem + SUFFIX), overwrite)
    destination.check(path)
    jobs, patiently, job = Jobs(admin), Patience(say), None
    try:
        with path.open("rb") as file:
            source = Source(path, file)
            earlier = patiently(lambda: latest_job(jobs, source))
            # A file that was refused may pass now, since what it lacked may have been a route.
            if earlier and earlier["status"] != "failed" and not again:
                job = earlier
                _say_attached(job, source, window, tag)
                patiently(lambda: _check_early(jobs, earlier, source, destination))
            else:
                destination.check_loses_nothing(())
                say(f"Sending {source.name}.")
                job = submit(jobs, patiently, source, earlier, window or USUAL_WINDOW, tag)
                say(f"Its job is {job['id']}. Ctrl-C leaves it running.")
            job = _follow(jobs, patiently, job)
            if job["status"] == "failed":
                jobs.discard(job["input_file_id"])
            patiently(partial(_deliver, jobs, job, destination, source))
    except KeyboardInterrupt:
        say("")
        _say_how_to_return(job, again)
        sys.exit(INTERRUPTED)


@command.command("list")
@click.option("--limit", type=click.IntRange(1, sys.maxsize - 1), metavar="COUNT", default=20,
              help="The most to list.  [default: 20]")  # fmt: skip
@click.option("--json", "as_json", is_flag=True, help="Print the jobs as /v1/batches gives them.")
@key_options
def list_jobs(admin: Admin, limit: int, as_json: bool) -> None:
    """List your key's jobs, newest first."""
    found = list(islice(Jobs(admin).newest_first(), limit + 1))  # one over, to tell if there are more
    if as_json:
        click.echo(json.dumps(found[:limit], indent=2))
    elif found:
        print_columns(wording.HEADINGS, [wording.row(job) for job in found[:limit]], wording.NUMBERS)
    else:
        say("There are no jobs.")
    if len(found) > limit:
        say("There are more. Raise --limit.")


@command.command()
@click.argument("job_id", metavar="ID", callback=lambda _, __, value: _checked_id(value))
@output_option(f"ID{SUFFIX}")
@overwrite_option
@key_options
def fetch(admin: Admin, job_id: str, output: Path | None, overwrite: bool) -> None:
    """Write a job's results so far, in the order of its input.

    The exit status is 0 only if every line was answered.
    """
    jobs = Jobs(admin)
    job = jobs.get(job_id)
    destination = Destination(output or Path(job_id + SUFFIX), overwrite)
    destination.check()
    _deliver(jobs, job, destination)


@command.command()
@click.argument("job_id", metavar="ID", callback=lambda _, __, value: _checked_id(value))
@key_options
def cancel(admin: Admin, job_id: str) -> None:
    """Stop a job. The results that it has are kept."""
    job = Jobs(admin).cancel(job_id)
    kept = f" `pacelane jobs fetch {job['id']}` writes their results." if wording.lines_ended(job) else ""
    ended = wording.count(wording.lines_ended(job))
    click.echo(printable(f"{job['id']} is {wording.status(job)}, after {ended}.{kept}"))


def _checked_id(value: str) -> str:
    """An id becomes part of a URL and of a file's name."""
    if not value.replace("_", "").replace("-", "").isalnum():
        raise click.BadParameter("give a job's id, as `pacelane jobs list` shows it")
    return value


def _say_attached(job: Json, source: Source, window: str | None, tag: str | None) -> None:
    say(f"{source.name} already has the job {job['id']}, from {wording.clock(job['created_at'])}.")
    if (window and window != job["completion_window"]) or (tag and tag != metadata(job).get("tag")):
        say("It keeps the window and the tag that it was given then.")
    say("To start a new one, give --again.")


def _say_how_to_return(job: Json | None, again: bool) -> None:
    same = "Run the same command" + (" without --again" if again else "")
    if job:
        say(f"The job stays on the gateway. {same} to come back to it.")
        say(f"`pacelane jobs cancel {job['id']}` stops it.")
    else:
        say("Stopped while submitting. `pacelane jobs list` shows whether the job began.")


def _check_early(jobs: Jobs, job: Json, source: Source, destination: Destination) -> None:
    """An output that could not be replaced is refused before the wait."""
    if job["status"] not in ENDED and destination.is_at_stake():
        with destination.explaining(), gathered(jobs, job, destination.folder, source.file) as results:
            destination.check_loses_nothing(results)


def _follow(jobs: Jobs, patiently: Patience, job: Json) -> Json:
    look, interval = partial(jobs.get, job["id"]), FIRST_INTERVAL
    with display() as show:
        while job["status"] not in ENDED:
            show(job)
            time.sleep(interval)
            job, interval = patiently(look), min(2 * interval, INTERVAL)
    return job


def _deliver(jobs: Jobs, job: Json, destination: Destination, source: Source | None = None) -> None:
    """Writes what results there are, and raises unless they answer every line."""
    if job["status"] == "failed":
        for mistake in wording.mistakes(job):
            say(mistake)
        raise click.ClickException("The gateway refused the file.")
    requests = source.file if source and source.is_unchanged() else None
    with destination.explaining(), gathered(jobs, job, destination.folder, requests) as results:
        if results:
            destination.check_loses_nothing(results)
            destination.write(results)
            say(f"Wrote {wording.count(len(results), 'result')} to {destination.name}.{wording.savings(job)}")
            if not results.in_order:
                say("The job's input has been deleted, so they are in the order in which they ended, failures last.")
    if faults := _faults(job, results):
        raise click.ClickException(printable(" ".join(faults)))


def _faults(job: Json, results: Results) -> list[str]:
    total, faults = job["request_counts"]["total"], []
    if results.failed:
        faults.append(f"{results.failed:,} of {wording.count(total)} failed. Their results say why.")
    if (missing := total - len(results)) > 0:
        faults.append(f"There is no result for {missing:,} of {wording.count(total)}.")
    if results.some_deleted and missing > 0:
        faults.append("Results have been deleted from the gateway.")
    if job["status"] != "completed" and (faults or not results):
        faults.append(f"The job is {'' if job['status'] in ENDED else 'still '}{wording.status(job)}.")
    return faults
