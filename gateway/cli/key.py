"""pacelane key"""

import hashlib
import secrets

import click

from gateway.config.models import HASH_PREFIX


@click.command("key")
def command() -> None:
    """Make an API key, and the hash that can stand for it in routes.yaml."""
    key = f"pl-{secrets.token_urlsafe(24)}"
    click.echo(f"For the client:   {key}")
    click.echo(f"For routes.yaml:  key: {HASH_PREFIX}{hashlib.sha256(key.encode()).hexdigest()}")
