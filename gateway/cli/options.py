"""Options that several commands share."""

from pathlib import Path

import click
from click.core import ParameterSource

from gateway.config.loading import from_urls
from gateway.config.models import Config

config_option = click.option(
    "--config", "path", type=click.Path(path_type=Path), default="routes.yaml", envvar="PACELANE_CONFIG",
    show_default=True, show_envvar=True, help="The routes file.",
)  # fmt: skip
lane_option = click.option(
    "--lane", "urls", metavar="URL", multiple=True, envvar="PACELANE_LANE", show_envvar=True,
    help="A server to use instead of a routes file. Repeat it for more.",
)  # fmt: skip
state_dir_option = click.option(
    "--state-dir", type=click.Path(path_type=Path), envvar="PACELANE_STATE_DIR", show_envvar=True,
    help="Where profiles, the history and jobs are kept.  [default: ~/.local/state/pacelane]",
)  # fmt: skip


def file_or_lanes(path: Path, urls: tuple[str, ...]) -> Path | Config:
    if not urls:
        return path
    context = click.get_current_context()
    if context.get_parameter_source("path") is ParameterSource.COMMANDLINE or context.params.get("file"):
        raise click.UsageError("--lane stands in for a routes file. Give one or the other.")
    return from_urls(urls)
