"""pacelane schema"""

import json

import click

from gateway.config.schema import schema


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of routes.yaml, for an editor."""
    click.echo(json.dumps(schema(), indent=2))
