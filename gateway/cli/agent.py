"""`pacelane agent`: serves this machine's GPU readings to gateways."""

import logging
import os

import click
from aiohttp import web

from gateway.config.addresses import is_loopback
from gateway.hardware.agent.nvml import Gpus, NoDriver
from gateway.hardware.agent.server import Sampler, application

log = logging.getLogger("pacelane")


def clean_token(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    token = (text or "").strip()  # one read from a file often ends in a newline
    if not (token.isascii() and token.isprintable()):
        raise click.BadParameter("use printable ASCII only, since it travels in a header")
    return token or None


@click.command("agent", context_settings={"show_default": True})
@click.option("--host", envvar="PACELANE_AGENT_HOST", default="127.0.0.1", show_envvar=True,
              help="The address to listen on.")  # fmt: skip
@click.option("--port", envvar="PACELANE_AGENT_PORT", default=8401, type=click.IntRange(1, 65535), show_envvar=True,
              help="The port to listen on.")  # fmt: skip
@click.option("--token", envvar="PACELANE_AGENT_TOKEN", callback=clean_token, show_envvar=True,
              help="A secret that gateways must send: the host's `agent_token`.")  # fmt: skip
@click.option("--allow-anonymous", is_flag=True, help="Listen beyond loopback with no token.")
@click.option("--ignore-xid", "ignored", type=click.IntRange(1), multiple=True, metavar="N",
              help="An Xid error that does not count against a GPU. Repeatable.")  # fmt: skip
def command(host: str, port: int, token: str | None, allow_anonymous: bool, ignored: tuple[int, ...]) -> None:
    """Report this machine's GPUs, and its engines' experts, to gateways. It only reads.

    Give its address as the host's `agent` in routes.yaml.
    """
    if not (token or allow_anonymous or is_loopback(host)):
        raise click.UsageError(
            f"On {host}, anyone who can reach the port could read this machine's GPUs. "
            "Set PACELANE_AGENT_TOKEN, or give --allow-anonymous."
        )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # it logs a traceback for each malformed request
    try:
        gpus = Gpus()
    except NoDriver as error:
        raise click.ClickException(str(error)) from None
    for index in gpus.watch_xids(frozenset(ignored)):
        log.warning("GPU %d cannot report Xid errors", index)
    count, address = len(gpus.read()), f"[{host}]" if ":" in host else host
    try:
        with Sampler(gpus) as sampler:
            web.run_app(
                application(sampler, token),
                host=host,
                port=port,
                access_log=None,
                shutdown_timeout=1,
                print=lambda _: log.info("reporting %d GPUs on http://%s:%d", count, address, port),
            )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise click.ClickException(f"Cannot listen on {address}:{port}: {reason}. Check --host and --port.") from None
