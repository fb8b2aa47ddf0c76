"""pacelane plan"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from gateway.cli.options import config_option, file_or_lanes, lane_option, state_dir_option
from gateway.cli.terminal import text
from gateway.config.loading import load as load_config
from gateway.config.models import Config
from gateway.plan import traces, wording
from gateway.plan.errors import CannotPlan
from gateway.plan.history import read_records
from gateway.plan.page import page
from gateway.plan.planner import Change, Planner, Tell
from gateway.plan.recorded import from_records
from gateway.plan.results import Plan, Sought
from gateway.plan.traffic import Traffic, from_trace
from gateway.runtime.profiles import Store, default_state_dir
from gateway.telemetry.history.gaps import Gaps
from gateway.telemetry.history.query import parse_time

FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _time(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else parse_time(value, time.time())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("give a finite number")
    return value


@click.command("plan")
@click.option(
    "--since",
    metavar="TIME",
    default="1d",
    show_default=True,
    callback=_time,
    help="Replay the history from then: a span such as 7d, or a date or time in UTC.",
)
@click.option("--until", metavar="TIME", callback=_time, help="And up to then.")
@click.option("--trace", type=EXISTING_FILE, help="Replay an Azure (.csv) or Mooncake (.jsonl) trace instead.")
@click.option("--route", metavar="NAME", help="The route that the trace asks for, and that --floor is for.")
@click.option("--with", "other", type=EXISTING_FILE, help="What if this were the routes file?")
@click.option(
    "--add-lane",
    "added",
    metavar="NAME",
    multiple=True,
    help="What if there were one more lane like this, on hardware of its own? Repeatable.",
)
@click.option("--remove-lane", "removed", metavar="NAME", multiple=True, help="What if this one were gone? Repeatable.")
@click.option(
    "--load",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    callback=_finite,
    help="What if there were so many times the traffic?",
)
@click.option(
    "--floor", type=click.FloatRange(0), metavar="N", callback=_finite, help="What if the floor were so many tokens/s?"
)
@click.option(
    "--search",
    "sought",
    type=click.Choice(["floor", "load"]),
    help="Find the highest that keeps --good, with the other changes made.",
)
@click.option(
    "--good",
    type=click.FloatRange(1, 100),
    metavar="PERCENT",
    default=95,
    show_default=True,
    callback=_finite,
    help="The share of requests that a search must keep good.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--html", type=FILE, help="Also write a page of charts.")
@config_option
@lane_option
@state_dir_option
def command(
    since: float, until: float | None, trace: Path | None, route: str | None,
    other: Path | None, added: tuple[str, ...], removed: tuple[str, ...], load: float | None, floor: float | None,
    sought: Sought | None, good: float, as_json: bool, html: Path | None,
    path: Path, urls: tuple[str, ...], state_dir: Path | None,
) -> None:  # fmt: skip
    """Answer "what if": replay traffic through the scheduler on simulated lanes, as they are and as changed.

    Lanes are simulated from their saved profiles. No engine is called, and a gateway may be running meanwhile.
    """
    _refuse_idle_options()
    if html and not html.parent.is_dir():
        raise click.BadParameter(f"there is no folder {html.parent}", param_hint="--html")
    source, state_dir = file_or_lanes(path, urls), state_dir or default_state_dir()
    config = source if isinstance(source, Config) else load_config(source, offline=True)
    other_config = load_config(other, offline=True) if other else None
    change = Change(other_config, other.name if other else "", added, removed, load or 1, floor, route)
    try:
        if trace:
            traffic = _traced(trace, route, config)
        else:
            traffic = from_records(read_records(state_dir, since, until), config)
            if Gaps(state_dir).in_records(since, until):
                traffic = replace(traffic, notes=[*traffic.notes, "The history may lack some requests of this time."])
        with _progress_bar() as tell:
            planner = Planner(config, Store(state_dir).by_lane_id(), traffic, tell)
            plan = planner.search(change, sought, good / 100) if sought else planner.compare(change)
    except CannotPlan as error:
        raise click.ClickException(text(error).plain) from None
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(plan)))
    else:
        _show(plan)
    if html:
        try:
            html.write_text(page(plan), encoding="utf-8", errors="replace")
        except OSError as error:
            raise click.ClickException(f"Cannot write {html}: {error.strerror}") from None


def _refuse_idle_options() -> None:
    """An option that would do nothing is probably a misunderstanding."""
    context = click.get_current_context()
    given = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    sought = context.params["sought"]
    if "trace" in given and given & {"since", "until"}:
        raise click.UsageError("--since and --until are for the history. A trace is replayed whole.")
    if "until" in given and context.params["until"] <= context.params["since"]:
        raise click.UsageError("--until must be later than --since, which by default is a day ago.")
    if "good" in given and not sought:
        raise click.UsageError("--good is for a search. Add --search floor or --search load.")
    if sought in given:
        raise click.UsageError(f"--search {sought} finds the {sought}, so leave out --{sought}.")
    if "route" in given and not (given & {"trace", "floor"} or sought == "floor"):
        raise click.UsageError("--route is for --trace, --floor or --search floor.")


def _traced(trace: Path, route: str | None, config: Config) -> Traffic:
    if route is None and len(config.routes) != 1:
        choices = f": {', '.join(config.routes)}" if config.routes else ", by its model's name"
        raise CannotPlan(f"Say with --route which route the trace asks for{choices}.")
    return from_trace(traces.read(trace), route or next(iter(config.routes)), trace.name)


@contextmanager
def _progress_bar() -> Iterator[Tell]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Replaying", total=100)
        yield lambda what, share: progress.update(bar, description=f"Replaying {what}", completed=int(99 * share))


def _show(plan: Plan) -> None:
    console = Console(highlight=False, markup=False)
    console.print(text(wording.answer(plan), "bold"), soft_wrap=True)
    if doubt := wording.doubt(plan):
        console.print(text(doubt, "yellow"), soft_wrap=True)
    console.print(text(wording.heading(plan)), soft_wrap=True)
    table = Table("", box=None, pad_edge=False)
    for name in wording.columns(plan):
        table.add_column(name, justify="right")
    for row in wording.rows(plan):
        table.add_row(*map(text, row))
    console.print("", table, "", sep="\n")
    for line in (wording.provenance(plan), *wording.cautions(plan)):
        console.print(text(line), soft_wrap=True)
