"""pacelane calibrate"""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from gateway.cli.admin import Admin, Unreachable, admin_options
from gateway.cli.lanes import is_named
from gateway.cli.options import config_option, state_dir_option
from gateway.cli.terminal import limited, text
from gateway.cluster.local import Ledger
from gateway.config.loading import load
from gateway.config.mistakes import suggest
from gateway.domain import Refusal
from gateway.runtime.calibration import calibrate
from gateway.runtime.driver import Driver
from gateway.runtime.profiles import Store, default_state_dir
from gateway.runtime.status import status

News = Callable[[dict[str, Any], dict[str, Any]], None]  # (the lane's status, what calibration says)


@click.command("calibrate")
@click.argument("lane", required=False)
@click.option("--floor", type=click.FloatRange(0, min_open=True), help="Say how many streams keep this speed.")
@config_option
@state_dir_option
@admin_options
def command(admin: Admin, lane: str | None, floor: float | None, path: Path, state_dir: Path | None) -> None:
    """Measure a lane, or all that are loaded, across batch sizes and context lengths, and save the profile.

    It goes through the running gateway's admission. With none running it reads the routes file and calls the
    lane itself, which must then be idle.
    """
    console = Console(highlight=False, markup=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("starting", total=None)

        def tell(about: dict[str, Any], news: dict[str, Any]) -> None:
            if "error" in news:
                raise click.ClickException(news["error"]["message"])
            if "result" in news:
                return _show(console, news["result"], floor or about["floor"], news["saved"])
            what = f"{about['name']}: {news['streams']} at once, {news['prompt_tokens']} prompt tokens"
            return progress.update(bar, description=text(what).plain, completed=news["done"], total=news["total"])

        try:
            lanes = admin.get("/admin/status")["lanes"]
        except Unreachable:
            console.print(f"No gateway runs at {admin.url}, so lanes are called directly. They must be idle meanwhile.")
            return asyncio.run(_directly(path, state_dir or default_state_dir(), lane, tell))
        for about in _chosen(lanes, lane):
            with admin.open("POST", f"/admin/lanes/{quote(about['name'], safe='')}/calibrate", timeout=None) as reply:
                for line in reply.iter_lines():
                    tell(about, json.loads(line))
    return None


async def _directly(path: Path, state_dir: Path, name: str | None, tell: News) -> None:
    async with Driver(load(path), Ledger(), Store(state_dir)) as driver:
        await driver.ready.wait()
        await driver.discovery.find_experts()
        for about in _chosen(status(driver)["lanes"], name):
            try:
                async for news in calibrate(driver, driver.fleet.lanes[about["name"]]):
                    tell(about, news)
            except Refusal as refusal:
                raise click.ClickException(refusal.message) from None


def _chosen(lanes: list[dict[str, Any]], name: str | None) -> list[dict[str, Any]]:
    if name is None:
        if ready := [lane for lane in lanes if lane["state"] == "up" and lane["loaded"] and lane["writes"]]:
            return ready
        raise click.ClickException("No lane is up with its model loaded. Name a lane to load and measure it.")
    if named := [lane for lane in lanes if is_named(lane, name)]:
        return named
    raise click.ClickException(f"There is no lane `{name}`; {suggest(name, (lane['name'] for lane in lanes))}")


def _show(console: Console, result: dict[str, Any], floor: float, saved: bool) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("streams", "tok/s each", "tok/s in all", "experts touched"):
        table.add_column(heading, justify="right")
    for row in result["rows"]:
        if row["measured"]:
            touched = "-" if row["touched"] is None else f"{row['touched']:.0%}"
            table.add_row(str(row["streams"]), f"{row['speed']:.1f}", f"{row['speed'] * row['streams']:.1f}", touched)
    console.print(text(f"{result['lane']}, with {result['context']} tokens of context in each stream:"))
    console.print(table)
    if longest := result["longest"]:
        console.print(f"Alone at {longest['context']} tokens of context: {longest['speed']:.1f} tok/s.")
    if result["prefill"]:
        console.print(f"Prefill: {result['prefill']:.0f} tok/s.")
    if limit := result.get("limit"):
        console.print(limited(result["lane"], limit))
    if floor:
        fitting = [
            row["streams"] for row in result["rows"] if row["planned" if row["streams"] > 1 else "speed"] >= floor
        ]
        console.print(f"Streams that fit a floor of {floor:g} tok/s: {max(fitting, default=0)}.")
    console.print("The profile is saved.\n" if saved else "The profile could not be saved; see --state-dir.\n")
