"""Three replicas are restarted in turn behind a real nginx and a real HAProxy, while clients stream through both."""

import asyncio

from gateway.simulator import Curve, words
from scripts.testing import require
from tests.deploy.processes import ROOT
from tests.harness import Client, free_port

SLOTS = 6
CLIENTS = 5  # of each proxy; more than the slots in all, so that some are queued when their replica stops
TOKENS = 25
MOST_REQUESTS = 500  # for each client
PROMPT = "A prompt too long for a proxy's default buffer. " * 500


def nginx(directory, config):
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    text = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temporary}\n{config} }}"
    (directory / "nginx.conf").write_text(text)
    return require("nginx"), "-e", "stderr", "-p", directory, "-c", "nginx.conf"


def haproxy(directory, config):
    (directory / "haproxy.cfg").write_text(config)
    return require("haproxy"), "-db", "-f", "haproxy.cfg"


async def start_proxy(processes, command, file, replicas):
    """A client of a proxy that runs the shipped file, with only its ports changed."""
    config, port = (ROOT / "deploy" / "proxies" / file).read_text(), free_port()
    for shipped, actual in zip((8400, 8411, 8412, 8413), (port, *(each.port for each in replicas)), strict=True):
        config = config.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{actual}")
    await processes.start(*command(processes.directory, config)).listening(port)
    return Client(f"http://127.0.0.1:{port}")


async def test_a_rolling_restart_loses_no_stream(rig, processes):
    engine = await rig.engine(slots=SLOTS, curve=Curve({1: 50}))
    flags = ("--redis", f"redis://127.0.0.1:{await processes.redis('--save', '')}/0", "--expected-replicas", 3)
    replicas = await asyncio.gather(*(rig.serve({"lanes": {"a": engine}}, *flags) for _ in range(3)))
    replies, restarted = [], asyncio.Event()

    async def ask_until_restarted(name, client):
        for _ in range(MOST_REQUESTS):
            replies.append((name, await client.chat("m", PROMPT, stream=True, max_tokens=TOKENS)))
            if restarted.is_set():
                return

    async with (
        await start_proxy(processes, nginx, "nginx.conf", replicas) as through_nginx,
        await start_proxy(processes, haproxy, "haproxy.cfg", replicas) as through_haproxy,
        asyncio.TaskGroup() as load,
    ):
        for _ in range(CLIENTS):
            load.create_task(ask_until_restarted("nginx", through_nginx))
            load.create_task(ask_until_restarted("haproxy", through_haproxy))
        for replica in replicas:
            await replica.until_status(lambda now: now["process"]["requests"] >= 2)
            replica.process.terminate()
            assert await replica.exited() == 0, replica.log
            await replica.start(*flags)
        restarted.set()

    assert [(name, reply) for name, reply in replies if not reply.whole or reply.text != words(TOKENS)] == []
    assert len(replies) == len(engine.requests) > 2 * CLIENTS
    assert engine.peak == SLOTS
    await replicas[0].until_idle()
