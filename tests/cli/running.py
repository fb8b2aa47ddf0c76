"""Commands run in the test's process, beside engines that answer on its event loop."""

import asyncio
import json
import os
import socket
from contextlib import contextmanager

from click.testing import CliRunner

from gateway.cli import main


async def pacelane(*arguments, **variables):
    """The result of a command that ended by exiting, and so with no traceback."""
    env = {name: None for name in os.environ if name.startswith("PACELANE_")} | variables
    command = list(map(str, arguments))
    return await asyncio.to_thread(CliRunner().invoke, main, command, env=env, catch_exceptions=False)


def routes_file(directory, **config):
    path = directory / "routes.yaml"
    path.write_text(json.dumps(config, indent=2, default=lambda engine: engine.url))
    return path


@contextmanager
def dead_url():
    """A port on loopback that refuses connections, and that nothing else can take."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
