"""`pacelane demo`: the real gateway in front of a simulated rig, with traffic."""

import asyncio
import json
import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from gateway.config.reload import Source
from gateway.http.listener import CannotListen
from gateway.http.server import Options, serve
from gateway.simulator import past, review, traffic, volta

REQUEST = {"model": "reviewed", "messages": [{"role": "user", "content": "Draft a confidentiality clause."}]}
WELCOME = """\
Pacelane demo. The gateway is real. The rig is simulated: {gpus} GPUs, {lanes} lanes and {clients} clients.

  Dashboard  {dashboard}

Batch work on the route `archive` fills the lane `review`, and is paused whenever people need the room.
The dashboard's queue shows it waiting to resume.

A job asks {questions} questions of each of {documents} contracts there, through the Batch API. Another follows it.
The dashboard shows its progress, its finishing time and the tokens saved, and can cancel it.

Send a request through a gate, a router, a drafter and a reviewer:

  curl -i {url}/v1/chat/completions -H 'content-type: application/json' \\
    -d '{request}'

Ask what it is doing, and why:

  pacelane status --watch --url {url}
  pacelane explain drafter --floor 100 --url {url}
  pacelane explain reviewer --start-within 2 --url {url}

Ask what it has done. The usage and outages from before this start are made up:

  pacelane usage --by route --since 7d --url {url}
  pacelane requests --limit 10 --url {url}

Press Ctrl-C to stop."""


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8400, show_default=True, help="0 takes a free one.")
@click.option(
    "--outage-every",
    type=click.IntRange(0, 86400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How often a lane dies and returns; 0 for never.",
)
def command(port: int, outage_every: int) -> None:
    """Try Pacelane on a simulated rig. Needs no GPU and no downloads."""
    logging.basicConfig(level=logging.ERROR)  # the gateway's warnings would be about the staged outage
    try:
        with TemporaryDirectory(prefix="pacelane-demo-") as folder:
            past.invent(Path(folder), time.time())
            asyncio.run(_run(port, outage_every, Path(folder)))
    except CannotListen:
        raise click.ClickException(f"Cannot listen on port {port}. Give --port 0 to take a free one.") from None


async def _run(port: int, outage_every: int, state_dir: Path) -> None:
    async with volta.start() as rig:
        tasks = [asyncio.create_task(rig.tidy())]

        def begin(url: str) -> None:
            _welcome(url)
            tasks.append(asyncio.create_task(traffic.run(url)))
            tasks.append(asyncio.create_task(review.run(url)))
            if outage_every:
                tasks.append(asyncio.create_task(_outages(rig, outage_every)))

        options = Options(host="127.0.0.1", port=port, state_dir=state_dir, label=volta.LABEL, records=False)
        try:
            await serve(Source(rig.config), options, on_ready=begin)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _welcome(url: str) -> None:
    text = WELCOME.format(
        url=url,
        dashboard=click.style(f"{url}/ui", bold=True),
        request=json.dumps(REQUEST),
        gpus=sum(map(len, volta.CARDS.values())),
        lanes=len(volta.LANES),
        questions=len(review.TOPICS),
        documents=review.DOCUMENTS,
        clients=sum(habit.clients for habit in traffic.HABITS),
    )
    click.echo(text)


async def _outages(rig: volta.Rig, period: float) -> None:
    while True:
        await asyncio.sleep(0.3 * period)
        async for news in rig.outage(down=0.2 * period, loading=0.1 * period):
            click.echo(f"{time.strftime('%H:%M:%S')} Simulated: {news}")
        await asyncio.sleep(0.4 * period)
