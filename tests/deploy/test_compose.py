"""docker-compose.yml as Compose reads it, and the image that it builds."""

import asyncio
import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from gateway.config.loading import parse
from gateway.config.mistakes import ConfigError
from gateway.simulator import words
from scripts.testing import require
from tests.deploy.containers import Container, assert_runs_a_job, bearer, image, stages, until_status
from tests.deploy.processes import ROOT, run
from tests.harness.postgres import Postgres

KEY = "not-a-secret"
SOCKETS = "/var/run/postgresql"


@pytest.fixture
def compose(tmp_path):
    """`compose(*flags, **variables)` runs `config`, which needs no engine. The user's own .env is not read."""

    def config(*flags, **variables):
        command = [require("docker-compose"), "--env-file", os.devnull, *flags, "config", "--format", "json"]
        result = run(*command, cwd=ROOT, env={"HOME": str(tmp_path)} | variables)
        return json.loads(result.stdout)["services"]

    return config


@pytest.mark.parametrize(("variables", "status"), [({}, 1), ({"PACELANE_API_KEY": KEY}, 0)])
def test_the_file_is_read_without_a_key_but_the_gateway_is_not_started(compose, variables, status):
    services = compose(**variables)  # as `down`, `logs` and `ps` read it
    for name in ("gateway", "ollama-pull"):
        assert services[name]["depends_on"]["require-api-key"]["condition"] == "service_completed_successfully"
    check = services["require-api-key"]
    command = [word.replace("$$", "$") for word in check["entrypoint"]]  # `config` leaves dollars escaped
    result = run(*command, env=check["environment"], check=False)
    assert (result.returncode, "Set PACELANE_API_KEY" in result.stderr) == (status, bool(status))


def test_the_gateway_itself_refuses_an_empty_key(compose):
    gateway = Container.of_service(compose()["gateway"])
    path = Path(gateway.env["PACELANE_CONFIG"])
    for text in gateway.volumes[str(path.parent)].values():
        with pytest.raises(ConfigError, match="PACELANE_API_KEY is empty"):
            parse(text.encode(), path, gateway.env)


def test_the_llama_cpp_lane_has_all_the_context_that_its_server_is_given(compose):
    services = compose("--profile=llama-cpp", PACELANE_API_KEY=KEY)
    path = ROOT / "deploy" / "compose" / "llama-cpp.yaml"
    lane = parse(path.read_bytes(), path, services["gateway"]["environment"]).lanes["llama-cpp"]
    command = services["llama-cpp"]["command"]
    assert lane.context_pool == int(command[command.index("--ctx-size") + 1])


def test_only_our_own_services_are_published_and_only_on_loopback(compose):
    services = compose("--profile=*", PACELANE_API_KEY=KEY)
    published = {
        name: [port["host_ip"] for port in each["ports"]] for name, each in services.items() if "ports" in each
    }
    assert published == {"gateway": ["127.0.0.1"], "agent": ["127.0.0.1"]}
    for name in published:
        assert (services[name]["build"]["context"], services[name].get("image")) == (str(ROOT), None)


@pytest.mark.parametrize("profile", [None, "llama-cpp", "vllm"])
def test_each_routes_file_fits_the_services_of_its_profile(compose, profile):
    flags, variables = (["--profile", profile], {"PACELANE_ROUTES": f"{profile}.yaml"}) if profile else ([], {})
    services = compose(*flags, PACELANE_API_KEY=KEY, **variables)
    gateway = Container.of_service(services["gateway"])
    path = Path(gateway.env["PACELANE_CONFIG"])
    config = parse(gateway.volumes[str(path.parent)][path.name].encode(), path, gateway.env)

    assert config.routes["chat"].lanes == [profile or "ollama"]
    assert config.lanes["ollama"].model == services["ollama-pull"]["environment"]["OLLAMA_MODEL"]
    assert any("deploy" in each for each in services.values()) == bool(profile)  # only a profile needs a GPU
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services["gateway"]["stop_grace_period"]).groups()
    assert int(minutes) * 60 + int(seconds) > config.timeouts.shutdown
    if profile:
        command, host = services[profile]["command"], config.hosts["docker"]
        assert config.lanes[profile].url == f"http://{profile}:{command[command.index('--port') + 1]}"
        assert host.agent == f"http://agent:{Container.of_service(services['agent']).port}"
        assert host.agent_token.get_secret_value() == services["agent"]["environment"]["PACELANE_AGENT_TOKEN"]


def test_only_the_gateway_can_reach_postgres(compose):
    services = compose("--profile=*", PACELANE_API_KEY=KEY)
    mounts = {name: {each["source"]: each["target"] for each in s.get("volumes", [])} for name, s in services.items()}
    assert services["postgres"]["network_mode"] == "none"
    assert {name for name in mounts if "postgres-socket" in mounts[name]} == {"gateway", "postgres"}
    assert mounts["gateway"]["postgres-socket"] == mounts["postgres"]["postgres-socket"] == SOCKETS
    assert mounts["postgres"]["postgres"] == "/var/lib/postgresql/data"


def test_the_gateway_can_be_pointed_at_another_postgres(compose):
    mine = {"PACELANE_DATABASE": "postgresql://me@db/jobs", "PACELANE_DATABASE_PASSWORD": "not-a-secret-either"}
    assert mine.items() <= compose(**mine)["gateway"]["environment"].items()


@pytest.fixture
def postgres(compose):
    """With the arguments that Compose gives it, and the database that the image would make."""
    service = compose()["postgres"]
    with Postgres.open(*service["command"][1:]) as server:
        server.sql(f"CREATE DATABASE {service['environment']['POSTGRES_USER']}")
        assert server.beside(*service["healthcheck"]["test"][1:]).returncode == 0
        yield server


async def test_the_gateway_service_is_healthy_and_serves_a_request_and_a_job(compose, processes, engines, postgres):
    services = compose(PACELANE_API_KEY=KEY)
    engine = await engines(dialect="ollama", model=services["ollama-pull"]["environment"]["OLLAMA_MODEL"])
    peers = {"ollama:11434": engine.port, "redis:6379": await processes.redis(*services["redis"]["command"][1:])}
    container = Container.of_service(services["gateway"])
    url = container.env["PACELANE_DATABASE"].replace(SOCKETS, str(postgres.directory))
    container.env |= {"PACELANE_DATABASE": url, "PGPORT": str(postgres.port)}
    _, _, *check, address, path = services["gateway"]["healthcheck"]["test"]
    assert address == f"127.0.0.1:{container.port}"

    async with container.running(processes, peers) as gateway:
        for asked, status in ((path, 0), ("/absent", 1)):
            command = (sys.executable, *check, f"127.0.0.1:{gateway.port}", asked)
            assert (await asyncio.to_thread(run, *command, check=False)).returncode == status
        assert (await gateway.chat("chat")).status == 401
        assert (await gateway.chat("chat", max_tokens=5, headers=bearer(KEY))).text == words(5)
        await until_status(
            gateway, KEY, lambda now: (now["ledger"]["kind"], now["ledger"]["connected"]) == ("redis", True)
        )
        await assert_runs_a_job(gateway, KEY, "chat")


def test_the_image_is_built_from_just_what_the_package_needs_and_runs_as_a_user():
    copied = {name for word, rest in stages()[0] if word == "COPY" for name in shlex.split(rest)[:-1]}
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    assert copied == sent >= {"pyproject.toml", "gateway", project["readme"]}
    assert all((ROOT / name).exists() for name in copied)
    assert json.loads(image()["ENTRYPOINT"]) == list(project["scripts"])
    assert int(image()["USER"].split(":")[0]) != 0
