"""pacelane drain"""

import time
from urllib.parse import quote

import click

from gateway.cli.admin import Admin, admin_options
from gateway.cli.lanes import is_named


@click.command("drain")
@click.argument("lane")
@click.option("--wait", is_flag=True, help="Return only when its last stream has ended.")
@admin_options
def command(admin: Admin, lane: str, wait: bool) -> None:
    """Give a lane no new requests. Those that it has finish."""
    streams = admin.post(f"/admin/lanes/{quote(lane, safe='')}/drain")["streams"]
    click.echo(f"{lane} is drained; streams still running: {streams}.")
    while wait and streams:
        time.sleep(0.5)
        lanes = [each for each in admin.get("/admin/status")["lanes"] if is_named(each, lane)]
        if not (streams := sum(len(each["streams"]) + each["paused"] for each in lanes)):
            click.echo(f"{lane} is idle.")
