"""pacelane resume"""

from urllib.parse import quote

import click

from gateway.cli.admin import Admin, admin_options


@click.command("resume")
@click.argument("lane")
@admin_options
def command(admin: Admin, lane: str) -> None:
    """Give a drained lane requests again."""
    state = admin.post(f"/admin/lanes/{quote(lane, safe='')}/resume")["state"]
    click.echo(f"{lane} is {state}.")
