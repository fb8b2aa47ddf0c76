"""pacelane serve"""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gateway.cli.options import config_option, file_or_lanes, lane_option, state_dir_option
from gateway.cluster.local import Ledger
from gateway.cluster.names import DEFAULT_PREFIX, Names
from gateway.config.addresses import is_loopback
from gateway.config.loading import KEY_VARIABLE, with_admin_key
from gateway.config.models import Config
from gateway.config.reload import Source
from gateway.http.certificate import BadCertificate, Certificate
from gateway.http.listener import CannotListen
from gateway.http.server import Options, serve
from gateway.runtime import event_loop
from gateway.runtime.profiles import default_state_dir
from gateway.telemetry.output import LogHandler

if TYPE_CHECKING:
    from sqlalchemy import URL

option = partial(click.option, show_default=True, show_envvar=True)
LEVELS = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)


@click.command("serve")
@config_option
@lane_option
@option("--host", default="127.0.0.1", envvar="PACELANE_LISTEN_HOST", help="The address to listen on.")
@option(
    "--port", type=click.IntRange(0, 65535), default=8400, envvar="PACELANE_LISTEN_PORT", help="0 takes a free one."
)
@option("--tls-cert", type=click.Path(path_type=Path), metavar="FILE", envvar="PACELANE_TLS_CERT",
        help="Serve https with this PEM certificate, followed by its chain. SIGHUP reads it again.")  # fmt: skip
@option("--tls-key", type=click.Path(path_type=Path), metavar="FILE", envvar="PACELANE_TLS_KEY",
        help="That certificate's private key, as PEM with no passphrase.")  # fmt: skip
@state_dir_option
@option("--log-level", type=LEVELS, default="info", envvar="PACELANE_LOG_LEVEL", help="Above info, no records.")
@option("--redis", metavar="URL", envvar="PACELANE_REDIS", help="The Redis that replicas share.")
@option("--redis-prefix", "redis_names", type=Names, metavar="NAME", default=DEFAULT_PREFIX,
        envvar="PACELANE_REDIS_PREFIX", help="Keeps fleets that use one Redis apart.")  # fmt: skip
@option("--expected-replicas", type=click.IntRange(1), envvar="PACELANE_EXPECTED_REPLICAS",
        help="How many replicas share each lane while Redis is gone.  [default: those last seen]")  # fmt: skip
@option("--redis-outage", type=click.Choice(["share", "refuse"]), default="share", envvar="PACELANE_REDIS_OUTAGE",
        help="What to do while Redis is gone.")  # fmt: skip
@option("--database", metavar="URL", envvar="PACELANE_DATABASE",
        help="A PostgreSQL for jobs, or `none` to refuse them.  [default: SQLite in the state folder]")  # fmt: skip
@option("--allow-anonymous", is_flag=True, envvar="PACELANE_ALLOW_ANONYMOUS", help="Need no keys beyond loopback.")
def command(
    path: Path, urls: tuple[str, ...], host: str, port: int, state_dir: Path | None, log_level: str,
    redis: str | None, redis_names: Names, expected_replicas: int | None, redis_outage: str, allow_anonymous: bool,
    tls_cert: Path | None, tls_key: Path | None, database: str | None,
) -> None:  # fmt: skip
    """Run the gateway."""
    # The level is Pacelane's alone: at theirs, libraries could log what a request holds.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, handlers=[LogHandler()])
    logging.captureWarnings(True)
    logging.getLogger("pacelane").setLevel(log_level.upper())
    source = _source(file_or_lanes(path, urls), need_keys=not (allow_anonymous or is_loopback(host)))
    certificate = _certificate(tls_cert, tls_key)
    ledger = _redis_ledger(redis, redis_names, expected_replicas, redis_outage == "refuse") if redis else Ledger
    records = log_level in ("debug", "info")
    state_dir, store = state_dir or default_state_dir(), _database_url(database) if database else None
    options = Options(
        host, port, state_dir, ledger, store, jobs_in_state_dir=not database, records=records, certificate=certificate
    )
    try:
        event_loop.run(serve(source, options))
    except CannotListen as error:
        raise click.ClickException(str(error)) from None


def _source(config: Path | Config, need_keys: bool) -> Source:
    # Only where a key is needed: the other commands read the same variable, so a shell may have it for another gateway.
    if need_keys and isinstance(config, Config) and (secret := os.environ.get(KEY_VARIABLE)):
        config = with_admin_key(config, secret)
    return Source(config, need_keys=need_keys)


def _certificate(chain_path: Path | None, key_path: Path | None) -> Certificate | None:
    if chain_path is None and key_path is None:
        return None
    if chain_path is None or key_path is None:
        raise click.UsageError("Give both --tls-cert and --tls-key. They may name the same file.")
    try:
        return Certificate(chain_path, key_path)
    except BadCertificate as error:
        raise click.ClickException(str(error)) from None


def _redis_ledger(url: str, names: Names, replicas: int | None, refuse: bool) -> Callable[[], Ledger]:
    from gateway.cluster.redis import RedisLedger, connect

    try:
        client = connect(url, os.environ.get("PACELANE_REDIS_PASSWORD"))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--redis") from None
    return partial(RedisLedger, client, replicas, refuse, names)


def _database_url(text: str) -> "URL | None":
    if text == "none":
        return None
    from gateway.jobs.store.database import postgresql_url

    try:
        return postgresql_url(text, os.environ.get("PACELANE_DATABASE_PASSWORD"))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--database") from None
