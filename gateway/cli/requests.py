"""`pacelane requests`: past requests as a list, or one of them in full."""

import json
import math
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click
import msgspec

from gateway.cli.history import Json, Source, checked_name, epoch, history_options, note
from gateway.cli.terminal import print_columns, printable
from gateway.domain import Way
from gateway.telemetry.history.database import Database
from gateway.telemetry.history.gaps import Gaps, caveat
from gateway.telemetry.history.query import MOST_RECORDS, USUAL_LIMIT, Filter
from gateway.telemetry.history.usage import NAMES
from gateway.telemetry.record import Record

NUMBERS = ("Wait", "First token", "Prompt", "Tokens", "tok/s", "Took")


@click.command()
@click.argument("request_id", metavar="[ID]", required=False, callback=checked_name)
@click.option("--key-name", metavar="NAME", callback=checked_name, help="Only the key with this name.")
@click.option("--user", metavar="NAME", callback=checked_name, help="Only this user.")
@click.option("--tag", metavar="NAME", callback=checked_name, help="Only this tag.")
@click.option("--route", callback=checked_name, help="Only this route.")
@click.option("--lane", callback=checked_name, help="Only those that this lane answered.")
@click.option("--model", callback=checked_name, help="Only this route, or this model of a lane.")
@click.option("--status", type=click.IntRange(100, 599), metavar="CODE", help="Only this HTTP status.")
@click.option("--missed", type=click.Choice(["floor", "start", "any"]), is_flag=False, flag_value="any",
              help="Only those that missed this promise. Alone, it means any.")  # fmt: skip
@click.option("--limit", type=click.IntRange(1, MOST_RECORDS), help=f"The most to list.  [default: {USUAL_LIMIT}]")
@click.option("--json", "as_json", is_flag=True, help="Print the answer of /admin/requests.")
@history_options
def command(source: Source, request_id: str | None, key_name: str | None, as_json: bool, **filters: Any) -> None:
    """List past requests, newest first, or show one in full.

    ID is the gateway's id for a request, the reply's own id, or the client's x-request-id.
    """
    given = {name: value for name, value in (filters | {"key": key_name}).items() if value is not None}
    if request_id and given:
        raise click.UsageError("An ID names one request. Give it or filters, not both.")
    answer = _find(source, request_id) if request_id else _search(source, {"limit": USUAL_LIMIT} | given)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    elif request_id:
        _print_in_full(msgspec.convert(answer, Record))
    else:
        _print_list(msgspec.convert(answer["requests"], list[Record]), answer["more"])


def _find(source: Source, request_id: str) -> Json:
    def read(database: Database, gaps: Gaps) -> Json:
        if (line := database.find(request_id)) is None:
            doubt = " Some of its records are missing." if gaps.in_records(None, None) else ""
            raise click.ClickException(f"The history has no request with the id {printable(request_id)}.{doubt}")
        return msgspec.json.decode(line, type=Json)

    return source.ask(f"/admin/requests/{quote(request_id, safe='')}", {}, read)


def _search(source: Source, query: Json) -> Json:
    def read(database: Database, gaps: Gaps) -> Json:
        limit = query["limit"]
        times: Json = {"since": epoch(query.get("since")), "until": epoch(query.get("until"))}
        wanted = Filter(**query | times | {"limit": limit + 1})  # one over, to tell if there are more
        lines = database.search(wanted)
        page = {"requests": [msgspec.json.decode(line) for line in lines[:limit]], "more": len(lines) > limit}
        return page | caveat(not gaps.in_search(wanted, lines))

    return source.ask("/admin/requests", query, read)


def _print_list(records: list[Record], more: bool) -> None:
    if not records:
        note("No request matches.")
        return
    named = [name for name in NAMES if any(getattr(record, name) for record in records)]
    headings = ("Time (UTC)", "Id", "Key", *map(str.title, named), "Route", "Lane")
    headings += ("Wait", "First token", "Tokens", "tok/s", "Outcome")
    print_columns(headings, [_row(record, named) for record in records], NUMBERS)
    if more:
        note(f"There are more. Raise --limit, or go on with --until {records[-1].time!r}")


def _row(record: Record, named: list[str]) -> list[str]:
    promises = {"floor": record.floor_kept, "start": record.start_kept}
    missed = [f"missed {promise}" for promise, kept in promises.items() if kept is False]
    miss = record.cache_miss
    read_again = [f"{miss.tokens} read again ({miss.cause})"] if miss else []
    return [
        _clock(record.time),
        record.id,
        record.key or "-",
        *(getattr(record, name) or "-" for name in named),
        record.route or "-",
        record.lane or "-",
        _seconds(record.wait),
        _seconds(record.first_token),
        str(record.completion_tokens),
        _speed(record.speed),
        ", ".join([_status(record), *missed, *read_again]),
    ]


def _print_in_full(record: Record) -> None:
    facts = [(label, value) for label, value in _facts(record) if value]
    width = max(len(label) for label, _ in facts)
    for label, value in facts:
        click.echo(f"{click.style(label.ljust(width), dim=True)}  {printable(value)}")
    if record.attempts:
        click.echo()
        headings = ("Attempt", "Route", "Lane", "Model", *NUMBERS, "Outcome")
        print_columns(headings, [_attempt(record, index) for index in range(len(record.attempts))], NUMBERS)
    if record.reasons:
        click.echo()
        print_columns(("Lane", "Reason", "Why"), [(why.lane, why.code, why.message) for why in record.reasons])


def _facts(record: Record) -> Iterator[tuple[str, object]]:
    """A fact whose value is empty or zero is left out by the caller."""
    yield "Id", record.id
    yield "Reply's id", record.reply_id
    yield "Client's id", record.client_id
    yield "Trace", record.trace_id
    yield "Arrived", f"{_clock(record.time)} UTC"
    yield "API", record.api + (", streamed" if record.stream else "")
    yield "Key", record.key
    yield "User", record.user
    yield "Tag", record.tag
    yield "Priority", record.priority
    yield "Route", record.route
    yield "Chosen route", record.chosen and record.chosen + _aside(record.defaulted and f"default: {record.defaulted}")
    yield "Lane", record.lane
    yield "Model", record.model
    yield "Status", _status(record)
    yield "Waited", _seconds(record.wait) + _aside(record.wait_cause)
    yield "First token", record.first_token and _seconds(record.first_token)
    yield "Took", _seconds(record.seconds)
    yield "Prompt tokens", record.prompt_tokens and f"{record.prompt_tokens}{_aside(_prompt_remarks(record))}"
    for miss in filter(None, (attempt.paid_miss for attempt in record.attempts)):
        yield "Cache miss", miss.describe()
    yield "Completion tokens", f"{record.completion_tokens}{_aside(record.max_tokens and f'limit {record.max_tokens}')}"
    predicted = record.predicted_speed and f"predicted {_speed(record.predicted_speed)}"
    yield "Speed", record.speed and f"{_speed(record.speed)} tok/s{_aside(predicted)}"
    below = record.below_floor and "admitted below it"
    yield "Floor", record.floor and f"{record.floor:g} tok/s, {_verdict(record.floor_kept)}{_aside(below)}"
    yield "Start target", record.start_within and f"{record.start_within:g} s, {_verdict(record.start_kept)}"
    yield "Good", {True: "yes", False: "no", None: ""}[record.good]
    paused = f"{record.pauses}x for {_seconds(record.paused)}, {record.read_again} tokens read again"
    yield "Paused", record.pauses and paused
    yield "Paused for", ", ".join(dict.fromkeys(each.paused_for for each in record.attempts if each.paused_for))
    yield "Restarted", record.restarts and f"{record.restarts}x"
    for way, label in ((Way.RESTART, "Not resumable"), (Way.RUN_ON, "Not pausable")):
        yield label, "; ".join(dict.fromkeys(each.why_not_resumed or "" for each in record.attempts if each.way == way))


def _prompt_remarks(record: Record) -> str:
    remarks = {
        f"{record.cached_tokens} cached": record.cached_tokens,
        f"{record.trimmed} messages trimmed": record.trimmed,
        "cut by the engine": record.prompt_cut,
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _attempt(record: Record, index: int) -> list[str]:
    attempt = record.attempts[index]
    kind = "resumes" if attempt.resumes else "continues" if attempt.continues else attempt.step
    kind = "restarts" if index and record.attempts[index - 1].restarted else kind
    return [
        f"{index + 1}{_aside(kind)}",
        attempt.route,
        attempt.lane,
        attempt.model,
        _seconds(attempt.wait),
        _seconds(attempt.first_token),
        str(attempt.prompt_tokens or "-"),
        str(attempt.tokens),
        _speed(attempt.speed),
        _seconds(attempt.seconds),
        attempt.outcome + _aside(attempt.pause_cause),
    ]


def _aside(remark: object) -> str:
    return f" ({remark})" if remark else ""


def _status(record: Record) -> str:
    return f"{record.status} {record.error}" if record.error else str(record.status)


def _verdict(kept: bool | None) -> str:
    return {True: "kept", False: "missed", None: "not judged"}[kept]


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def _speed(value: float | None) -> str:
    """Rounded down, so that a speed just under its floor never reads as the floor."""
    return "-" if value is None else f"{math.floor(round(value * 10, 6)) / 10:.1f}"
