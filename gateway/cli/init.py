"""`pacelane init`: writes a first routes.yaml from what is running."""

import asyncio
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import click

from gateway.cli.survey import Found, Model, Usage, survey
from gateway.cli.trust import ca_file_option
from gateway.config.addresses import base_url, host_of
from gateway.config.models import Host
from gateway.domain import same_model
from gateway.engines.connection import REFUSED
from gateway.hardware.agent.nvml import Gpus, NoDriver
from gateway.hardware.writing import comment, host_of_readings, hosts_block, key, scalar

DEFAULT_PORTS = "11434,8080,8000,1234"  # Ollama, llama.cpp, vLLM, LM Studio

HEADER = """\
# Written by `pacelane init`. `pacelane check` validates this file, and a running gateway picks up changes to it.
"""
LANES = """\
# A lane is one model on one engine process. Its slots and context are detected, and its speed is measured.
# A lane with no `model` stands for every model of its server, including those added later.
lanes:"""
ROUTES = """\
# Each model is offered under its own name, and a request sets a floor in tokens a second with NAME@20.
# To choose the names, or to give them floors, uncomment this. Only the routes listed are then offered.
# routes:"""


def _urls(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> list[str]:
    try:
        return list(dict.fromkeys(map(base_url, texts)))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _ports(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    ports = text.replace(",", " ").split()
    if not ports or not all(re.fullmatch(r"[1-9][0-9]{0,4}", port) and int(port) < 2**16 for port in ports):
        raise click.BadParameter("write port numbers, such as 8081,8082")
    return [f"http://127.0.0.1:{port}" for port in dict.fromkeys(ports)]


@click.command("init", context_settings={"show_default": True})
@click.argument("urls", nargs=-1, metavar="[URL]...", callback=_urls)
@click.option("--ports", "usual", default=DEFAULT_PORTS, callback=_ports, metavar="N,N",
              help="Where to look on loopback when no URL is given.")  # fmt: skip
@click.option("--key-variable", metavar="NAME",
              help="The variable that holds the servers' API key. The file gets its name, not the key.")  # fmt: skip
@ca_file_option
@click.option("-o", "--output", default="routes.yaml", type=click.Path(dir_okay=False, allow_dash=True),
              help="The file to write; - is standard output.")  # fmt: skip
@click.option("--force", is_flag=True, help="Overwrite the file if it exists.")
def command(
    urls: list[str], usual: list[str], key_variable: str | None, ca_file: str | None, output: str, force: bool
) -> None:
    """Write a routes.yaml for the engines at these URLs, or on their usual ports.

    For engines on this machine, it adds their GPUs and their expert counts where it can see them.
    """
    if output != "-" and not force and os.path.lexists(output):
        raise click.ClickException(f"{output} exists. Give --force to overwrite it, or -o FILE to write another.")
    logging.getLogger("pacelane").addHandler(logging.NullHandler())  # a closed port is no news here
    secret = _secret(key_variable)
    host, usage = _this_machine()
    results = asyncio.run(_survey_all(urls or usual, secret, ca_file, usage))
    servers = [found for found in results if not found.problem]
    problems = "".join(f"\n  {found.url}: {found.problem}" for found in results if found.problem)
    if urls and problems:
        raise click.ClickException(f"Nothing was written, because not every URL is a running engine:{problems}")
    if not servers:
        raise click.ClickException(f"No engine was found. Start one, or give its URL.{problems}")
    for found in results:
        if not found.problem:
            click.echo(f"{found.url}: {_summary(found)}", err=True)
        elif found.problem != REFUSED:
            click.echo(f"{found.url}: left out: {found.problem}", err=True)
    _write("\n".join(_lines(servers, host, key_variable)) + "\n", output, force)


def _secret(variable: str | None) -> str | None:
    if variable is None:
        return None
    text = os.environ.get(variable, "").strip()
    if not (re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable) and text and text.isascii() and text.isprintable()):
        raise click.BadParameter("name an environment variable that holds the key", param_hint="--key-variable")
    return text


def _this_machine() -> tuple[Host | None, Usage]:
    try:
        gpus = Gpus()
    except NoDriver:
        return None, {}
    readings = gpus.read()
    return host_of_readings(readings) if readings else None, gpus.processes()


async def _survey_all(urls: Sequence[str], secret: str | None, ca_file: str | None, usage: Usage) -> list[Found]:
    return await asyncio.gather(*(survey(url, secret, ca_file, usage) for url in urls))


def _summary(found: Found) -> str:
    count = len(found.models)
    models = "1 model" if count == 1 else f"{count or 'no'} models"
    return f"{found.engine or 'an engine that is loading'}, with {models}"


def _write(text: str, output: str, force: bool) -> None:
    if output == "-":
        click.echo(text, nl=False)
        return
    try:
        with Path(output).open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from None
    option = "" if output == "routes.yaml" else f" --config {shlex.quote(output)}"
    click.echo(f"Wrote {output}. Next: `pacelane check{option}`, then `pacelane serve{option}`.", err=True)


def _lines(servers: Sequence[Found], host: Host | None, key_variable: str | None) -> Iterator[str]:
    yield HEADER
    if host:
        yield "# This machine. To watch its GPUs, run `pacelane agent` and uncomment `agent`."
        yield from hosts_block("localhost", host)
        yield "    # agent: http://127.0.0.1:8401\n"
    yield LANES
    routes: dict[str, tuple[str, list[str]]] = {}  # a model's name as first spelt, and its lanes
    taken: set[str] = set()
    for found in servers:
        models: Sequence[Model | None] = found.models or [None]
        for model in models:
            name = _lane_name(found, model, taken)
            offered = model.facts.model.removesuffix(":latest") if model else name
            routes.setdefault(same_model(offered), (offered, []))[1].append(name)
            yield f"  {key(name)}:"
            yield from (f"    {line}" for line in _lane(found, model, key_variable))
    yield f"\n{ROUTES}"
    for route, lanes in routes.values():
        yield f"#   {key(route)}: {{lanes: [{', '.join(map(scalar, lanes))}], floor: 20}}"


def _lane_name(found: Found, model: Model | None, taken: set[str]) -> str:
    text = model.facts.model.rpartition("/")[2] if model else found.engine or urlsplit(found.url).netloc
    stem = re.sub(r"[^\w.]+", "-", same_model(text).removesuffix(".gguf")).strip("-.")[:64] or "lane"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name


def _lane(found: Found, model: Model | None, key_variable: str | None) -> Iterator[str]:
    yield f"url: {scalar(found.url)}"
    if found.engine:
        yield f"engine: {found.engine}"
    if key_variable:
        yield f"api_key: ${{{key_variable}}}"
    if found.ca_file:
        yield f"ca_file: {scalar(found.ca_file)}"
    if model:
        yield f"model: {scalar(model.facts.model)}" + (f"  {comment(model.file)}" if model.file else "")
    if found.here and host_of(found.url) != "localhost":
        yield "host: localhost"
    if found.gpus is None:
        yield "# gpus: [0]  # its cards, or [] for the CPU; without this it is a neighbour of every lane on its host"
    elif found.gpus and found.engine == "ollama":
        yield f"gpus: {found.gpus}  # where it runs now; hold Ollama to them with CUDA_VISIBLE_DEVICES"
    else:
        yield f"gpus: {found.gpus}" + ("" if found.gpus else "  # it runs on the CPU")
    if found.slots:
        yield f"slots: {found.slots}"
    elif found.engine == "ollama":
        yield "# slots: 1  # OLLAMA_NUM_PARALLEL, which Ollama does not report"
    if model and model.quantization:
        yield f"quantization: {scalar(model.quantization)}"
    if model and (model.experts or model.offloaded):
        fields = ["total: {}, active: {}".format(*model.experts)] if model.experts else []
        if model.offloaded:
            fields.append("offloaded: true")
        if model.experts and model.experts[0] == model.experts[1]:
            fields.append("max_touched: 1")  # one stream touches them all, so a batch costs no sparsity
        yield "experts: {" + ", ".join(fields) + "}"
