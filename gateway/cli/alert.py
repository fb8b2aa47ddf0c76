"""pacelane alert"""

import click

from gateway.cli.admin import Admin, admin_options


@click.command("alert")
@admin_options
def command(admin: Admin) -> None:
    """Have the gateway send a test alert to its webhook."""
    admin.post("/admin/alerts/test")
    click.echo("The webhook has taken a test alert.")
