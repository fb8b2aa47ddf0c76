"""pacelane check"""

import asyncio
import json
import time
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.cli.options import config_option, file_or_lanes, lane_option, state_dir_option
from gateway.cli.terminal import limited, text
from gateway.cluster.local import Ledger
from gateway.config.expiry import in_words
from gateway.config.loading import load
from gateway.config.models import Config
from gateway.hardware.findings import Finding, Seen, find
from gateway.runtime import status
from gateway.runtime.driver import Driver
from gateway.runtime.profiles import Store, default_state_dir

COLUMNS = ("name", "state", "engine", "model", "slots", "context", "url")
Lanes = list[dict[str, Any]]


@click.command("check")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@config_option
@lane_option
@state_dir_option
@click.option("--offline", is_flag=True, help="Only read the file: no network, and no variable need be set.")
@click.option("--json", "as_json", is_flag=True, help="Print lanes and findings as JSON.")
@click.option("--strict", is_flag=True, help="Fail on any warning.")
def command(
    file: Path | None,
    path: Path,
    urls: tuple[str, ...],
    state_dir: Path | None,
    offline: bool,
    as_json: bool,
    strict: bool,
) -> None:
    """Validate the routes file, show what each lane is, and point out poor placement.

    It fails if the file has a mistake or a lane is down.
    """
    source = file_or_lanes(file or path, urls)
    config = load(source, offline=offline) if isinstance(source, Path) else source
    lanes, findings = (
        _as_written(config) if offline else asyncio.run(_as_found(config, state_dir or default_state_dir()))
    )
    findings += _expired_keys(config)
    if as_json:
        shown = [{name: lane[name] for name in (*COLUMNS, "detail", "limit")} for lane in lanes]
        click.echo(json.dumps({"lanes": shown, "findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        _show(lanes, findings)
        click.echo(f"{source if isinstance(source, Path) else 'The config'} is valid.")
    if any(lane["state"] == "down" for lane in lanes) or (strict and any(finding.warning for finding in findings)):
        raise SystemExit(1)


def _expired_keys(config: Config) -> list[Finding]:
    return [
        Finding(
            "key_expired", name, f"this key expired at {in_words(key.expires)}; change `expires`, or remove it", True
        )
        for name, key in config.keys.items()
        if key.expires and key.has_expired(time.time())
    ]


def _as_written(config: Config) -> tuple[Lanes, list[Finding]]:
    lanes, seen = [], []
    for name, lane in config.lanes.items():
        unknown = {"state": None, "detail": "", "limit": None}
        lanes.append({"name": name} | unknown | {key: getattr(lane, key) for key in COLUMNS[2:]})
        floors = {route: settings.floor for route, settings in config.routes.items() if name in settings.lanes}
        seen.append(Seen(name, lane, lane.engine, None, lane.speed.decode, floors))
    return lanes, find(config, seen)


async def _as_found(config: Config, state_dir: Path) -> tuple[Lanes, list[Finding]]:
    async with Driver(config, Ledger(), Store(state_dir)) as driver:
        await driver.ready.wait()
        await driver.discovery.find_experts()
        lanes: Lanes = status.status(driver)["lanes"]
        for lane in lanes:
            if not driver.discovery.watcher_of(driver.fleet.lanes[lane["name"]]).checked.is_set():
                lane |= {"state": "down", "detail": "it does not answer"}
        agents = {host["name"]: host["agent"] for host in driver.hosts.status() if host["agent"]}
        silent = [
            Finding(
                "agent_silent",
                name,
                f"its agent gives no report ({agent['detail']}); check `agent` and `agent_token`",
                True,
            )
            for name, agent in agents.items()
            if agent["state"] != "up"
        ]
        return lanes, silent + status.findings(driver)


def _show(lanes: Lanes, findings: list[Finding]) -> None:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 1000
    table = Table(box=None, pad_edge=False)
    for heading in ("lane", *COLUMNS[1:]):
        table.add_column(heading, overflow="fold")
    for lane in lanes:
        cells = lane | {"url": f"{lane['url']}/v1"}
        table.add_row(*(text("-" if cells[name] is None else cells[name]) for name in COLUMNS))
    console.print(table)
    for lane in lanes:
        if lane["detail"]:
            console.print(Text.assemble((str(lane["state"]), "red"), text(f" {lane['name']}: {lane['detail']}")))
        elif lane["limit"]:
            console.print(limited(lane["name"], lane["limit"]))
    for finding in findings:
        level = ("warning", "yellow") if finding.warning else ("note", "cyan")
        console.print(Text.assemble(level, text(f" {finding.lane}: {finding.message} ({finding.code})")))
