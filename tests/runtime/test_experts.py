"""A lane's experts are found with no configuration."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateway.engines.watcher import Address, Watcher
from gateway.hardware.agent import mixtures
from gateway.hardware.launches import Launch, Mixture, Question
from gateway.runtime import experts
from tests.cli.running import pacelane, routes_file
from tests.hardware.agent.gguf import gguf
from tests.harness import Client, free_port

pytest_plugins = ["tests.hardware.agent.standin"]

MIXTURE = {"general.architecture": "x", "x.expert_count": 32, "x.expert_used_count": 8, "x.block_count": 24}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "moe.gguf").write_bytes(gguf(MIXTURE))
    return path


def named_for(file):
    """The simulated llama.cpp says that its model's file is its name with .gguf."""
    return {"dialect": "llama.cpp", "model": str(file.with_suffix(""))}


async def found(gateway):
    await gateway.until_status(lambda now: now["lanes"][0]["experts"])
    about = (await gateway.status())["lanes"][0]["experts"]
    return about["total"], about["active"]


async def test_the_gateway_reads_the_file_of_a_llama_cpp_on_its_machine(engines, serve, file):
    gateway = await serve({"lanes": {"a": {"url": await engines(**named_for(file))}}})

    assert await found(gateway) == (32, 8)


async def test_the_gateway_reads_the_folder_of_a_vllm_on_its_machine(engines, serve, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_experts": 128, "num_experts_per_tok": 4}))
    gateway = await serve({"lanes": {"a": {"url": await engines(dialect="vllm", model=str(tmp_path))}}})

    assert await found(gateway) == (128, 4)


async def test_a_hosts_agent_reads_it_for_the_holder_of_its_token(nvml, engines, serve, file):
    nvml.install(1)
    host = {"agent": await nvml.agent("--token", "s3cret"), "agent_token": "s3cret"}
    lane = {"url": await engines(**named_for(file)), "host": "rig"}

    assert await found(await serve({"hosts": {"rig": host}, "lanes": {"a": lane}})) == (32, 8)

    async with Client(host["agent"]) as client:
        question = {"engine": "llama.cpp", "port": free_port(), "launches": [{"path": str(file)}]}
        assert (await client.post("/experts", question)).status == 401
        assert (await client.post("/experts", {"port": 0}, {"authorization": "Bearer s3cret"})).status == 400


@pytest.mark.parametrize("here", [True, False])
async def test_check_reads_a_file_only_for_an_engine_on_this_machine(engines, file, tmp_path, monkeypatch, here):
    monkeypatch.setattr(experts, "is_this_machine", lambda host: here)
    path = routes_file(tmp_path, lanes={"a": {"url": await engines(**named_for(file))}})

    result = await pacelane("check", path, "--state-dir", tmp_path)

    assert ("experts_unknown" in result.stdout) is not here


def test_a_routers_model_is_read_with_its_own_flags(file):
    flags = "llama-server", "--model", str(file)
    fewer = "--override-kv", "x.expert_used_count=int:2"
    launches = Launch("", flags), Launch(str(file), ("--n-cpu-moe", "4", *fewer)), Launch(str(file.with_name("gone")))

    answer = mixtures.answer(Question("llama.cpp", free_port(), launches))

    assert answer.mixtures == (Mixture((32, 8)), Mixture((32, 2), offloaded=True), Mixture())


SWAP = {
    "/v1/models": {"data": [{"id": "m", "owned_by": "llama-swap"}]},
    "/running": {"running": [{"model": "m", "state": "ready", "cmd": "llama-server\n# note\n-m '/a b.gguf' -cmoe"}]},
    "/props": {"model_path": "/a b.gguf"},
}
SGLANG = {"/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}, "/server_info": {"model_path": "org/moe"}}


@pytest.mark.parametrize(
    ("pages", "launch"),
    [(SWAP, Launch("/a b.gguf", ("llama-server", "-m", "/a b.gguf", "-cmoe"))), (SGLANG, Launch("org/moe"))],
)
async def test_other_engines_say_where_their_models_come_from(pages, launch):
    async def page(request):
        return web.json_response(pages.get(request.path, {}), status=200 if request.path in pages else 404)

    app = web.Application()
    app.router.add_get("/{path:.*}", page)
    async with TestServer(app) as site:
        watcher = Watcher(Address(str(site.make_url("")), None, None, None, 5))
        await watcher.check()
        await watcher.connection.close()

    assert watcher.engine.launches == {"m": launch}


async def test_experts_that_are_found_to_be_offloaded_get_the_lower_prior(engines, file, tmp_path, monkeypatch):
    monkeypatch.setattr(mixtures.processes, "behind", lambda *_, **__: mixtures.Process(["llama-server", "--cpu-moe"]))
    path = routes_file(tmp_path, lanes={"a": {"url": await engines(**named_for(file))}})

    assert "limited to 1 stream by a prior" in (await pacelane("check", path, "--state-dir", tmp_path)).stdout
