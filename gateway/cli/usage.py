"""`pacelane usage`: requests, tokens and promises kept, summed by key, user, tag, route, lane or time."""

import json
from collections.abc import Callable, Sequence

import click

from gateway.cli import spreadsheet
from gateway.cli.history import Json, Source, checked_name, epoch, history_options, note
from gateway.cli.terminal import print_columns
from gateway.telemetry.history.database import Database
from gateway.telemetry.history.gaps import Gaps, caveat
from gateway.telemetry.history.query import SUBJECTS, TIMES, UsageQuery, parse_grouping
from gateway.telemetry.history.report import usage_report
from gateway.telemetry.history.usage import TOTALS

HEADINGS = (
    "Requests",
    "Errors",
    "Prompt",
    "Completion",
    "Floors kept",
    "Starts kept",
    "Good",
    "Mean wait",
    "Read again",
    "Time lost",
)


def _checked_grouping(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str]:
    try:
        return parse_grouping(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _checked_names(context: click.Context, parameter: click.Parameter, names: Sequence[str]) -> Sequence[str]:
    for name in names:
        checked_name(context, parameter, name)
    return names


def _only(subject: str, flag: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    words = f"Only the {subject} with this name. Repeat it for several."
    return click.option(flag or f"--{subject}", f"only_{subject}", metavar="NAME", multiple=True,
                        callback=_checked_names, help=words)  # fmt: skip


@click.command()
@click.option("--by", multiple=True, callback=_checked_grouping, metavar=f"[{'|'.join(SUBJECTS + TIMES)}]",
              help="What a row is. Repeat it to group by several.  [default: key]")  # fmt: skip
@_only("key", "--key-name")
@_only("user")
@_only("tag")
@_only("route")
@_only("lane")
@click.option("--json", "as_json", is_flag=True, help="Print the answer of /admin/usage.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every count, for a spreadsheet.")
@history_options
def command(
    source: Source,
    by: list[str],
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
    **filters: Sequence[str],
) -> None:
    """Sum requests, tokens and promises kept, over whole UTC hours."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    only = {name.removeprefix("only_"): list(names) for name, names in filters.items() if names}

    def read(database: Database, gaps: Gaps) -> Json:
        query = UsageQuery(by, epoch(since), epoch(until), only)
        return usage_report(database, query) | caveat(not gaps.in_usage(query.since, query.until))

    answer = source.ask("/admin/usage", {"by": ",".join(by), "since": since, "until": until, **only}, read)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    elif as_csv:
        click.echo(_csv(by, answer["usage"], bool(answer.get("incomplete"))), nl=False)
    elif answer["usage"]:
        _print_table(by, answer["usage"])
    else:
        note("No request matches.")


def _csv(by: list[str], rows: list[Json], incomplete: bool) -> bytes:
    """An incomplete answer has one more column, since the file travels without the note."""

    def labels(row: Json) -> list[str]:
        return [spreadsheet.as_text(row[each] or "") if each in SUBJECTS else row[each] for each in by]

    columns = [*TOTALS, "incomplete"] if incomplete else list(TOTALS)
    lines = ([*labels(row), *(round(row[name], 3) if name in TOTALS else "yes" for name in columns)] for row in rows)
    return spreadsheet.encode((*by, *columns), lines)


def _print_table(by: list[str], rows: list[Json]) -> None:
    lines = [[*(row[each] or "(none)" for each in by), *_figures(row)] for row in rows]
    if len(rows) > 1:
        total = {name: sum(row[name] for row in rows) for name in TOTALS}
        lines.append(["(total)", *[""] * (len(by) - 1), *_figures(total)])
    titles = (each.title() + (" (UTC)" if each in TIMES else "") for each in by)
    print_columns((*titles, *HEADINGS), lines, numbers=HEADINGS)


def _figures(row: Json) -> list[str]:
    return [
        *(f"{row[name]:,}" for name in ("requests", "errors", "prompt_tokens", "completion_tokens")),
        _share(row["floors_kept"], row["floors"]),
        _share(row["starts_kept"], row["starts"]),
        _share(row["good"], row["judged"]),
        f"{row['wait'] / row['requests']:.1f} s" if row["requests"] else "-",
        f"{row['cache_miss_tokens']:,}",
        f"{row['cache_miss_seconds']:,.1f} s",
    ]


def _share(kept: int, promised: int) -> str:
    """Rounded down, so that 100% means that none was missed."""
    return f"{1000 * kept // promised / 10:.1f}%" if promised else "-"
