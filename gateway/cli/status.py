"""`pacelane status`: what a running gateway is doing, in a terminal."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gateway.cli.admin import Admin, Unreachable, admin_options
from gateway.cli.terminal import limited, text
from gateway.domain import FLOOR_TOKENS

Json = dict[str, Any]

INTERVAL = 1  # seconds between looks, with --watch
WAITERS_SHOWN, REASONS_SHOWN = 10, 4
RESIDENCY = ("Loaded", "Loads", "Load time", "Room")  # columns, shown if some server has several models
STYLES = {"up": "green", "down": "bold red", "resting": "bold red", "silent": "bold red"}


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print /admin/status; with --watch, one line each time.")
@click.option("--all", "in_full", is_flag=True, help="List the queue in full, with every lane's reason.")
@admin_options
def command(admin: Admin, watch: bool, as_json: bool, in_full: bool) -> None:
    """Show each lane's state and speed, and why requests wait."""
    if watch:
        with suppress(KeyboardInterrupt):
            if as_json:
                _watch_json(admin)
            else:
                _watch(admin, in_full)
    elif as_json:
        click.echo(json.dumps(admin.get("/admin/status"), indent=2))
    else:
        console().print(Group(*view(admin.get("/admin/status"), in_full)))


def console() -> Console:
    terminal = Console()
    return terminal if terminal.is_terminal else Console(width=200)  # a pipe has no width to wrap at


def table(*headings: str, numbers: tuple[str, ...] = ()) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        grid.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    return grid


def speed(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _looks(admin: Admin) -> Iterator[Json | Unreachable]:
    """A gateway that goes away is waited for, since a restart is one of the things worth watching."""
    yield admin.get("/admin/status")
    while True:
        time.sleep(INTERVAL)
        try:
            yield admin.get("/admin/status")
        except Unreachable as error:
            yield error


def _watch_json(admin: Admin) -> None:
    for look in _looks(admin):
        failed = isinstance(look, Unreachable)
        click.echo(look if failed else json.dumps(look), err=failed)


def _watch(admin: Admin, in_full: bool) -> None:
    terminal, answered_at = console(), time.time()
    with Live(console=terminal, screen=terminal.is_terminal, auto_refresh=False) as live:
        for look in _looks(admin):
            if isinstance(look, Unreachable):
                frame = Group(text(f"No answer from {admin.url} since {_since(answered_at, time.time())}.", "bold red"))
            else:
                frame, answered_at = Group(*view(look, in_full)), time.time()
            if terminal.is_terminal:
                live.update(frame, refresh=True)
            else:
                terminal.print(frame, "")


def view(status: Json, in_full: bool = False) -> Iterator[RenderableType]:
    """Trouble comes first, since a terminal may have room for little else."""
    lanes = status["lanes"]
    up, streams = sum(lane["state"] == "up" for lane in lanes), sum(len(lane["streams"]) for lane in lanes)
    counts = f"{up} of {len(lanes)} lanes up, {streams} running, {status['queued']} waiting"
    counts += f" ({status['paused']} paused)" if status["paused"] else ""
    yield text(f"Pacelane {status['version']} is {status['state']}: {counts}{_floors(status['requests'])}", "bold")
    if lately := ", ".join(_lately(status["requests"])):
        yield text(f"Of the last {len(status['requests'])} requests: {lately}")
    if status["label"]:
        yield text(status["label"], "magenta")
    yield from _trouble(status)
    yield from ("", _lanes(lanes))
    for lane in lanes:
        if (limit := lane.get("limit")) and (limit["by"] != "slots" or lane["experts"]):  # the table has the slots
            yield limited(lane["name"], limit)
    if status["queue"]:
        waiters = status["queue"] if in_full else status["queue"][:WAITERS_SHOWN]
        yield from ("", _queue(waiters, lanes, in_full))
        if status["queued"] > len(waiters):
            yield text(f"and {status['queued'] - len(waiters)} more", "dim")
    if status["findings"]:
        yield ""
    for finding in status["findings"]:
        kind, style = ("warning", "yellow") if finding["warning"] else ("note", "dim")
        yield text(f"{kind}: {finding['lane']}: {finding['message']}", style)


def _floors(records: list[Json]) -> str:
    judged = [record["floor_kept"] for record in records if record["floor_kept"] is not None]
    return f", {sum(judged)} of the last {len(judged)} floors kept" if judged else ""


def _lately(records: list[Json]) -> Iterator[str]:
    for field, words in (("good", "good"), ("start_kept", "started in time")):
        if judged := [record[field] for record in records if record[field] is not None]:
            yield f"{sum(judged)} of {len(judged)} {words}"
    causes = Counter(each["pause_cause"] for record in records for each in record["attempts"] if each["pause_cause"])
    if causes:
        yield "pauses for " + " and ".join(f"{cause} ({count})" for cause, count in causes.most_common())
        yield f"{sum(record['read_again'] for record in records)} tokens read again"


def _trouble(status: Json) -> Iterator[Text]:
    now = status["time"]
    if error := status["config"]["error"]:
        yield text("The config has an error, and the last good one is in force:", "bold red")
        yield from (text(f"  {line}", "red") for line in error.splitlines())
    if not status["ledger"]["connected"]:
        yield text("Redis is unreachable, so this replica cannot see the others' streams", "bold red")
    for lane in status["lanes"]:
        name, outages, alone = lane["name"], _outages(lane), lane["speed"]["decode"]
        for state, since, detail in outages:
            why = f": {detail}" if detail else ""
            yield text(f"{name} is {state} since {_since(since, now)}{why}", STYLES.get(state, "yellow"))
        if not outages and alone is not None and alone < (lane["floor"] or 0):
            when = f" since {_since(began, now)}" if (began := lane["speed"]["slow_since"]) else ""
            yield text(
                f"{name} is slow{when}: {speed(alone)} tok/s alone, under a floor of {lane['floor']:g}", "yellow"
            )
        elif not outages and (behind := _behind(lane)):
            slowest = speed(min(stream["speed"] for stream in behind))
            yield text(f"{name} is slow: {len(behind)} under the floor, down to {slowest} tok/s", "yellow")
    for host in status["hosts"]:
        if host["agent"] and host["agent"]["state"] == "silent":
            yield text(f"The agent on {host['name']} is silent since {_since(host['agent']['since'], now)}", "yellow")
        for gpu in host["gpus"]:
            where = f"GPU {gpu['index']} on {host['name']}"
            if gpu["fault"]:
                yield text(f"{where} {gpu['fault']}", "bold red")
            elif gpu["throttled"]:
                yield text(f"{where} is throttled: {', '.join(gpu['throttled'])}", "yellow")
            elif gpu["low_memory"]:
                yield text(f"{where} is low on memory", "yellow")


def _outages(lane: Json) -> list[tuple[str, float, str]]:
    """Each state that keeps it from serving, worst first, with when it began and why."""
    health = lane["health"] if lane["state"] == "drained" else lane
    outages = []
    if health["state"] != "up":
        outages.append((health["state"], health["since"], health["detail"]))
    elif lane["silent_since"]:
        outages.append(("silent", lane["silent_since"], "its streams get no tokens"))
    if lane["drained_since"]:
        outages.append(("drained", lane["drained_since"], ""))
    return outages


def _judged(lane: Json) -> list[Json]:
    """Its streams that are long enough for a floor to apply."""
    return [each for each in lane["streams"] if each["speed"] is not None and each["tokens"] >= FLOOR_TOKENS]


def _behind(lane: Json) -> list[Json]:
    return [stream for stream in _judged(lane) if stream["speed"] < stream["floor"]]


def _lanes(lanes: list[Json]) -> Table:
    numbers = ("Streams", "Alone", "Floor", "Slowest")
    residency = RESIDENCY if any(map(_shares_server, lanes)) else ()
    grid = table("Lane", "State", *numbers, *residency, "Model", "Where", numbers=numbers + residency[1:])
    for lane in lanes:
        judged, behind = _judged(lane), _behind(lane)
        states = [state for state, _, _ in _outages(lane)] or ["up"]
        outside = f"+{count} outside" if (count := lane.get("outside_streams")) else ""
        grid.add_row(
            text(lane["name"], "bold"),
            text(", ".join(states), STYLES.get(states[0], "yellow")),
            f"{len(lane['streams'])}{outside}/{lane['slots'] or '-'}",
            ("~" if lane["speed"]["source"] == "declared" else "") + speed(lane["speed"]["decode"]),
            f"{lane['floor']:g}" if lane["floor"] else "-",
            text(speed(min((stream["speed"] for stream in judged), default=None)), "bold red" if behind else ""),
            *(_residency(lane) if residency else ()),
            text(lane["model"] or "-"),
            text(_place(lane["host"], lane["gpus"])),
        )
    return grid


def _shares_server(lane: Json) -> bool:
    return bool(lane["server_models"] > 1)


def _residency(lane: Json) -> tuple[Text | str, ...]:
    """The cells under RESIDENCY."""
    if not _shares_server(lane):
        return ("",) * len(RESIDENCY)
    models, room, seconds = lane["server_models"], lane["max_loaded"], lane["load_seconds"]
    return (
        text("yes", "green") if lane["loaded"] else text("no", "dim"),
        str(lane["loads"]),
        "-" if seconds is None else _duration(seconds),
        "-" if room is None else f"{min(room, models)} of {models}",
    )


def _place(host: str, gpus: list[int] | None) -> str:
    return host if gpus is None else f"{host} {','.join(map(str, gpus)) or 'CPU'}"


def _whose(request: Json) -> str:
    return str(request["route"] + (f" ({request['key']})" if request["key"] else ""))


def _queue(waiters: list[Json], lanes: list[Json], in_full: bool) -> Table:
    running = {stream["id"]: _whose(stream) for lane in lanes for stream in lane["streams"]}
    grid = table("Waiting", "Floor", "For", "Why", numbers=("Floor", "For"))
    for waiter in waiters:
        reasons = [f"{reason['lane']}: {reason['message']}" for reason in waiter["reasons"]] or [waiter["cause"] or ""]
        total = len(reasons) + waiter["unlisted_reasons"]
        if not in_full:
            del reasons[REASONS_SHOWN:]
        if total > len(reasons):
            reasons.append(f"and {total - len(reasons)} more lanes" + ("" if in_full else " (--all shows them)"))
        if pause := waiter["paused"]:
            where = f" on {pause['lane']}" if pause["lane"] else ""
            when = f"after {pause['tokens']} tokens" if pause["tokens"] else "while reading"
            whom = f", for {running.get(pause['for'], pause['for'])}" if pause.get("for") else ""
            reasons.insert(0, f"paused{where} {_duration(pause['seconds'])} ago, {when}{whom}")
        grid.add_row(
            text(_whose(waiter), "bold"),
            f"{waiter['floor']:g}" if waiter["floor"] else "-",
            _duration(waiter["waited"]),
            Text("\n").join(map(text, reasons)),
        )
    return grid


def _since(then: float, now: float) -> str:
    moment = time.localtime(then)
    today = moment[:3] == time.localtime(now)[:3]
    return f"{time.strftime('%H:%M:%S' if today else '%d %b %H:%M:%S', moment)} ({_duration(now - then)})"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.{int(seconds < 10)}f} s"
