"""The manual says what the product does: its configs load, its commands exist, and its examples run."""

import asyncio
import re
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import click
import pytest
from ruamel.yaml import YAML

from gateway.cli import COMMANDS, main
from gateway.config.loading import parse
from gateway.config.models import Config
from gateway.core.model.reserves import reserve
from gateway.domain import Code
from gateway.telemetry.gauges import GAUGES
from gateway.telemetry.metrics import COUNTERS
from gateway.telemetry.record import Record
from tests.core.world import lease

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(name):
    return (ROOT / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def quoted(*names):
    return {word for name in names for word in re.findall(r"`([\w-]+)[^`\n]*`", read(name))}


@each_page
def test_every_routes_file_shown_is_valid(page):
    for block in blocks(page.read_text(), "yaml"):
        if re.search(r"^lanes:", block, re.MULTILINE):
            assert parse(block.encode(), page, {}, offline=True).lanes
        else:
            assert YAML(typ="safe").load(block)


@each_page
def test_every_command_shown_exists_with_its_options(page):
    text = page.read_text()
    lines = [line for block in blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += re.findall(r"`((?:pacelane|make) [^`\n]+)`", text)
    targets = re.search(r"^\.PHONY:(.*)", read("Makefile"), re.MULTILINE)[1].split()
    for line in lines:
        if shown := re.search(r"(?:^|[/ ])pacelane ([a-z]+(?: .*)?)$", line.split(" #")[0]):
            name, *arguments = shlex.split(shown[1].split("|")[0])
            if name in COMMANDS or line.startswith("pacelane"):
                command = main.get_command(click.Context(main), name)
                if isinstance(command, click.Group) and arguments:
                    command = command.commands[arguments[0]]
                options = {option for parameter in command.params for option in parameter.opts}
                assert {word for word in arguments if word.startswith("--")} <= options, line
        elif shown := re.match(r"make ([\w-]+)", line):
            assert shown[1] in targets, line


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}, anchor


def test_every_page_named_outside_the_manual_exists():
    patterns = ["gateway/**/*.py", "charts/**/*.yaml", "deploy/**/*.*", "examples/*.yaml", "*.yml", "*.yaml"]
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", text))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in read("README.md")] == []


def test_every_key_of_the_schema_is_documented():
    schema = Config.model_json_schema()
    keys = {key for section in schema["$defs"].values() for key in section["properties"]} | {"version"}
    assert keys - quoted("docs/configuration.md", "docs/orchestration.md") == set()


def test_the_documented_keys_and_timeouts_are_the_schemas():
    schema = Config.model_json_schema()["$defs"]
    models = {"lanes": "Lane", "routes": "Route", "hosts": "Host", "keys": "Key", "access": "Access"}
    models |= {"timeouts": "Timeouts", "limits": "Limits", "jobs": "Jobs", "alerts": "Alerts"}
    rows = defaultdict(dict)
    for section in read("docs/configuration.md").split("\n## "):
        for names, second in re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE):
            rows[section.split("\n")[0]] |= dict.fromkeys(re.findall(r"`(\w+)`", names), second.strip())
    assert {name: set(rows[name]) for name in models} == {n: set(schema[m]["properties"]) for n, m in models.items()}
    assert {key: float(value) for key, value in rows["timeouts"].items()} == Config.model_fields[
        "timeouts"
    ].default.model_dump()


def test_every_flag_of_serve_is_documented_with_its_variable():
    serve = main.get_command(click.Context(main), "serve")
    assert {name for option in serve.params for name in (option.opts[0], option.envvar)} <= quoted(
        "docs/configuration.md"
    )


def test_every_code_metric_and_record_field_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("gateway/**/*.py"))
    assert set(re.findall(r'Refusal\(\s*[\w.]+,\s*"(\w+)"', source)) - quoted("docs/api.md") == set()
    assert set(Code) - quoted("docs/admission.md") == set()
    names = {f"pacelane_{name}_total" for name in COUNTERS} | {f"pacelane_{name.replace('.', '_')}" for name in GAUGES}
    assert {*names, *Record.__struct_fields__} - quoted("docs/telemetry.md") == set()


def test_the_worked_examples_reserves_are_the_schedulers():
    text = read("docs/admission.md")
    rows = re.findall(r"^\| ([\d.]+) s \| (\d+) \| ([\d.]+) s \|", text, re.MULTILINE)
    assert len(rows) == 5
    for time, tokens, shown in rows:
        ann = lease(floor=40, first_at=0, tokens=int(tokens), counted_at=float(time))
        assert f"{reserve(ann, step=1 / 50, now=float(time)):.2f}" == shown


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_a_fleets_commands_start_its_lanes_on_their_ports_and_gpus(example):
    (section,) = [text for text in read("docs/fleets.md").split("\n## ") if example.name in text]
    commands = re.findall(r"^CUDA_VISIBLE_DEVICES=(\S+) .*?(?:--port |127.0.0.1:)(\d+)", section, re.MULTILINE)
    lanes = parse(example.read_bytes(), example, {}, offline=True).lanes.values()
    assert set(commands) == {(",".join(map(str, lane.gpus)), lane.url.rpartition(":")[2]) for lane in lanes}


@pytest.mark.parametrize("example", blocks(read("README.md") + read("docs/clients.md"), "python"), ids=len)
async def test_the_client_examples_run(example, engines, front):
    gateway = await front(await engines(answer="Nile, Rhine and Po."))
    code = example.replace("http://localhost:8400", gateway.url).replace("qwen3:4b", "chat")
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert output.decode().strip() == "Nile, Rhine and Po."
