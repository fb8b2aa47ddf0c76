"""`pacelane usage`: requests, tokens and promises kept, summed by key, route, lane, day or hour."""

import json

import click

from gateway.cli import spreadsheet
from gateway.cli.history import Json, Source, epoch, history_options, note
from gateway.cli.terminal import print_columns
from gateway.telemetry.history.database import Database
from gateway.telemetry.history.gaps import Gaps, caveat
from gateway.telemetry.history.query import Grouping
from gateway.telemetry.history.usage import TOTALS

NAMES, TIMES = ("key", "route", "lane"), ("day", "hour")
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


@click.command()
@click.option("--by", type=click.Choice([*NAMES, *TIMES]), default="key", show_default=True, help="What a row is.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer of /admin/usage.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every count, for a spreadsheet.")
@history_options
def command(
    source: Source,
    by: Grouping,
    key_name: str | None,
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Sum requests, tokens and promises kept, over whole UTC hours."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")

    def read(database: Database, gaps: Gaps) -> Json:
        first, last = epoch(since), epoch(until)
        rows = database.usage(by, first, last, key_name)
        return {"by": by, "since": first, "until": last, "usage": rows} | caveat(not gaps.in_usage(first, last))

    answer = source.ask("/admin/usage", {"by": by, "since": since, "until": until, "key": key_name}, read)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    elif as_csv:
        click.echo(_csv(by, answer["usage"], bool(answer.get("incomplete"))), nl=False)
    elif answer["usage"]:
        _print_table(by, answer["usage"])
    else:
        note("No request matches.")


def _csv(by: str, rows: list[Json], incomplete: bool) -> bytes:
    """An incomplete answer has one more column, since the file travels without the note."""

    def label(row: Json) -> str:
        return spreadsheet.as_text(row[by] or "") if by in NAMES else str(row[by])

    columns = [*TOTALS, "incomplete"] if incomplete else list(TOTALS)
    lines = ([label(row), *(round(row[name], 3) if name in TOTALS else "yes" for name in columns)] for row in rows)
    return spreadsheet.encode((by, *columns), lines)


def _print_table(by: str, rows: list[Json]) -> None:
    lines = [[row[by] or "(none)", *_figures(row)] for row in rows]
    if len(rows) > 1:
        lines.append(["(total)", *_figures({name: sum(row[name] for row in rows) for name in TOTALS})])
    print_columns((by.title() + (" (UTC)" if by in TIMES else ""), *HEADINGS), lines, numbers=HEADINGS)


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
