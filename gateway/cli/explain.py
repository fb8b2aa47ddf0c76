"""`pacelane explain`: what admission would do with a request now, and each lane's verdict."""

import json
import math
from collections.abc import Iterator

import click
from rich.console import Group, RenderableType
from rich.padding import Padding

from gateway.cli.admin import Admin, admin_options
from gateway.cli.status import Json, console, speed, table
from gateway.cli.terminal import text

COLOURS = {"start": "green", "wait": "yellow", "refuse": "red"}


def _floor(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise click.BadParameter("give a number of tokens a second, 0 or more")
    return value


def _seconds(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise click.BadParameter("give a number of seconds, more than 0")
    return value


@click.command()
@click.argument("model")
@click.option("--floor", type=float, callback=_floor, help="The request's own floor, in tokens a second.")
@click.option("--start-within", type=float, callback=_seconds, help="Its start target, in seconds.")
@click.option("--priority", type=click.Choice(["high", "normal", "low"]), help="Default: the route's.")
@click.option("--prompt-tokens", type=click.IntRange(min=1), help="The size of its prompt. Default: a few words.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer of /admin/explain.")
@admin_options
def command(
    admin: Admin,
    model: str,
    floor: float | None,
    start_within: float | None,
    priority: str | None,
    prompt_tokens: int | None,
    as_json: bool,
) -> None:
    """Say where a request for MODEL would run now, and why not elsewhere. Sends nothing to any lane."""
    body: Json = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    if floor is not None:
        body["throughput_floor"] = floor
    terms = {"x-pacelane-start-within": start_within, "x-pacelane-priority": priority}
    headers = {name: str(value) for name, value in terms.items() if value}
    query = f"?prompt_tokens={prompt_tokens}" if prompt_tokens else ""
    explanation = admin.post(f"/admin/explain{query}", body, headers)
    if as_json:
        click.echo(json.dumps(explanation, indent=2))
    else:
        console().print(Group(*view(explanation)))


def view(explanation: Json) -> Iterator[RenderableType]:
    floor = f"floor {explanation['floor']:g} tok/s" if explanation["floor"] else "no floor"
    size = f", {explanation['prompt_tokens']} prompt tokens" if explanation["prompt_tokens"] else ""
    yield text(f"{explanation['route']} ({floor}{size})", "bold")
    yield text(explanation["message"], "" if explanation["parts"] else COLOURS[explanation["outcome"]])
    if explanation["lanes"]:
        yield _verdicts(explanation["lanes"])
    if not explanation["parts"] and explanation["pauses"]:
        yield from ("", _pauses(explanation["pauses"]))
    for part in explanation["parts"]:
        yield Padding(Group(*view(part)), (1, 0, 0, 2), expand=False)


def _pauses(victims: list[Json]) -> RenderableType:
    grid = table("Would pause", "Route", "Lane", "Priority", "Cause", "Price", numbers=("Price",))
    for victim in victims:
        route = victim["route"] + (f" ({victim['key']})" if victim["key"] else "")
        words = (victim["id"], route, victim["lane"], victim["priority"], victim["cause"])
        grid.add_row(*map(text, words), f"{victim['price']:.1f} s")
    return grid


def _verdicts(verdicts: list[Json]) -> RenderableType:
    any_unloaded = not all(verdict["loaded"] for verdict in verdicts)
    grid = table("Lane", *(["Loaded"] if any_unloaded else []), "Verdict", "tok/s", "Why", numbers=("tok/s",))
    for verdict in verdicts:
        loaded = ["yes" if verdict["loaded"] else "no"] if any_unloaded else []
        grid.add_row(
            text(verdict["lane"], "bold"),
            *loaded,
            text(verdict["code"], {"chosen": "green", "not_chosen": ""}.get(verdict["code"], "yellow")),
            speed(verdict["predicted_speed"]),
            text(verdict["message"]),
        )
    return grid
