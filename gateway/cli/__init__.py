"""The `pacelane` command. Each subcommand is the `command` of the module with its name."""

from importlib import import_module

import click

from gateway.config.mistakes import ConfigError

COMMANDS = (
    "serve", "check", "init", "demo", "status", "explain", "usage", "requests", "jobs", "drain", "resume",
    "calibrate", "alert", "plan", "report", "topology", "agent", "key", "schema",
)  # fmt: skip


class Commands(click.Group):
    """Imports a command only when it is run, so that none pays for the libraries of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"gateway.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(error, err=True)
            ctx.exit(1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="pacelane")
def main() -> None:
    """An OpenAI-compatible gateway that keeps a speed floor on your own GPUs."""
