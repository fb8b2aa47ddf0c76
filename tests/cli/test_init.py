"""`pacelane init`. No test looks at the usual ports, where the developer's own engines may be."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.config.loading import load
from gateway.config.models import Experts
from gateway.simulator import Fault, Script
from tests.hardware.agent.gguf import gguf
from tests.harness import DIALECTS, free_port

pytest_plugins = ["tests.hardware.agent.standin"]

MOE = gguf({"general.architecture": "x", "x.expert_count": 256, "x.expert_used_count": 8, "x.block_count": 40})
ENGINE = """
import asyncio
from gateway.simulator import Engine

async def main():
    print((await Engine(model="Big Model").start()).url, flush=True)
    await asyncio.sleep(120)

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "routes.yaml"


@pytest.fixture
def init(nvml, path):
    async def init(*arguments, fails=None):
        command = ["init", "--ports", str(free_port()), "-o", str(path), *arguments]
        result = await asyncio.to_thread(CliRunner().invoke, main, command)
        assert (result.exit_code != 0 and fails in result.stderr) if fails else result.exit_code == 0, result.output
        return result

    return init


def page(value):
    return Script([json.dumps(value).encode()], content_type="application/json")


async def test_the_file_serves_every_model_as_written_and_with_its_routes_uncommented(init, nvml, path, engines, serve):
    nvml.use_driver("none")
    servers = [await engines(dialect=dialect, model="org/Shared") for dialect in DIALECTS]
    names = ["qwen3:30b", "no", "a: #b ${HOME}", "模型"]
    servers.append(await engines(dialect="ollama", models=names, experts=(128, 8)))

    await init(*(server.url + "/v1" for server in servers), servers[0].url)

    config = load(path)
    assert [lane.engine for lane in config.lanes.values()] == [*DIALECTS, *["ollama"] * 4]
    assert config.lanes["qwen3-30b"].experts == Experts(total=128, active=8)
    assert config.hosts == {} and all(lane.gpus is None for lane in config.lanes.values())
    gateway = await serve(path.read_text())
    for model in ("org/Shared", *names):
        assert (await gateway.chat(model)).whole

    path.write_text(re.sub(r"^# (?=routes:|  )", "", path.read_text(), flags=re.MULTILINE))
    routes = {name: len(route.lanes) for name, route in load(path).routes.items()}
    assert routes == {"org/Shared": 4} | dict.fromkeys(names, 1)


async def test_an_engine_on_this_machine_gets_its_cards_and_its_experts(init, nvml, path, tmp_path):
    (tmp_path / "Big Model.gguf").write_bytes(MOE)
    command, root = [sys.executable, "-c", ENGINE, "--n-cpu-moe", "20"], str(Path(__file__).parents[2])
    with subprocess.Popen(command, cwd=tmp_path, env={"PYTHONPATH": root}, stdout=subprocess.PIPE, text=True) as engine:
        try:
            url = engine.stdout.readline().strip()
            nvml.install(4, boards=[(2, 3)])
            for index, pid in ((0, 1), (2, engine.pid), (3, engine.pid)):
                nvml.set(index, processes=f"{pid} {9 * 2**30}")
            await init(url)
        finally:
            engine.kill()

    config = load(path)
    lane = config.lanes["big-model"]
    assert (lane.gpus, lane.experts) == ([2, 3], Experts(total=256, active=8, offloaded=True))
    assert config.hosts[lane.machine].nvlink == [[2, 3]]
    assert "# Big Model.gguf" in path.read_text()


async def test_each_model_of_a_router_has_its_own_file_and_flags(init, path, engines, tmp_path):
    (tmp_path / "moe").write_bytes(MOE)
    (tmp_path / "dense").write_bytes(gguf({"general.architecture": "llama"}))
    flags = {"ram": ("moe", "--cpu-moe"), "gpu": ("moe", "--jinja"), "dense": ("dense", "--cpu-moe")}
    cards = [
        {"id": name, "owned_by": "llamacpp", "status": {"args": ["--model", str(tmp_path / file), flag]}}
        for name, (file, flag) in flags.items()
    ]

    await init((await engines(router=True, scripts={"/v1/models": page({"data": cards})})).url)

    assert [lane.experts for lane in load(path).lanes.values()] == [
        Experts(total=256, active=8, offloaded=True),
        Experts(total=256, active=8),
        None,
    ]


async def test_a_models_flags_change_its_experts(init, path, engines, tmp_path):
    (tmp_path / "moe").write_bytes(MOE)
    used = "x.expert_used_count="
    cases = {
        f"--override-kv {used}int:6": {"active": 6},
        f"--override_kv a=bool:true,{used}int:4,x.expert_count=int:64": {"total": 64, "active": 4},
        f"--override-kv a=bool:true --override-kv {used}int:12 --override-kv {used}int:3": {"active": 12},
        f'--override-kv "a=str:b,{used}int:3","{used}int:5"': {"active": 5},
        f"--override-kv {used}float:6,y.expert_used_count=int:6,x.expert_count=int:": {},
        f"--override-kv {used}int:256 -cmoe": {"active": 256, "max_touched": 1, "offloaded": True},
        "--gpu-layers 20": {"offloaded": True},
        "-ngl 20 -ot exps=CUDA0": {},
        "-ngl 40": {},
        "-ngl auto": {},
    }
    cards = [
        {"id": f"m{number}", "owned_by": "llamacpp", "status": {"args": ["-m", str(tmp_path / "moe"), *flags.split()]}}
        for number, flags in enumerate(cases)
    ]

    await init((await engines(router=True, scripts={"/v1/models": page({"data": cards})})).url)

    written = dict(zip(cases, (lane.experts for lane in load(path).lanes.values()), strict=True))
    assert written == {flags: Experts(**{"total": 256, "active": 8} | changes) for flags, changes in cases.items()}


async def test_vllm_gets_experts_and_quantization_from_its_config_json(init, path, engines, tmp_path):
    settings = {"num_experts": 128, "num_experts_per_tok": 8, "quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    await init((await engines(dialect="vllm", model=str(tmp_path))).url)

    (lane,) = load(path).lanes.values()
    assert (lane.experts, lane.quantization) == (Experts(total=128, active=8), "awq")


async def test_with_no_url_it_takes_the_engines_on_the_ports_and_leaves_the_rest(init, path, engines):
    ollama, loading = await engines(dialect="ollama", preloaded=False), await engines(fault=Fault("loading"))
    website = await engines(dialect="openai", scripts={"/v1/models": Script([b"Not Found"], status=404)})
    ports = [server.url.rpartition(":")[2] for server in (ollama, loading, website)]

    result = await init("--ports", ",".join([*ports, str(free_port())]))

    assert [(lane.url, bool(lane.model)) for lane in load(path).lanes.values()] == [
        (ollama.url, True),
        (loading.url, False),
    ]
    assert f"{website.url}: left out" in result.stderr
    assert not ollama.loaded


async def test_a_key_is_used_but_only_its_variable_is_written(init, path, engines, monkeypatch):
    engine = await engines(dialect="vllm", api_key="s3cret")
    await init(engine.url, fails="--key-variable")
    await init(engine.url, "--key-variable", "ENGINE_KEY", fails="environment variable")

    monkeypatch.setenv("ENGINE_KEY", "s3cret")
    await init(engine.url, "--key-variable", "ENGINE_KEY")

    assert load(path).lanes["m"].api_key.get_secret_value() == "s3cret" and "s3cret" not in path.read_text()


async def test_a_file_is_overwritten_only_when_asked(init, path, engines):
    url = (await engines()).url
    path.write_text("mine")

    await init(url, fails="--force")
    await init("--force", fails="No engine was found")
    printed = await init(url, "-o", "-")
    assert path.read_text() == "mine"

    await init(url, "--force")
    assert path.read_text() == printed.stdout


async def test_bad_input_writes_nothing(init, path, engines):
    url, closed = (await engines()).url, f"http://127.0.0.1:{free_port()}"

    await init(url, closed, fails=f"{closed}: connection refused")
    await init(url.removeprefix("http://"), fails="such as http://localhost:8080")
    await init("--ports", "80a", fails="port numbers")
    await init(url, "-o", str(path / "below"), fails="Cannot write")

    assert not path.exists()
