"""The chart's pods, run with the commands, variables and files that it renders."""

import pytest
import trustme

from gateway.simulator import words
from tests.deploy.containers import Container, assert_runs_a_job, bearer, own_secret, until_status
from tests.deploy.helm import FULL, LEAST
from tests.harness import free_port, jobs
from tests.harness.postgres import Postgres

pytest_plugins = ["tests.hardware.agent.standin"]


async def bundled_redis(objects, processes):
    program, *arguments = Container.of_pod(objects, "pacelane-redis").command
    assert program == "redis-server"
    return {"pacelane-redis:6379": await processes.redis(*arguments)}


async def test_the_least_values_serve_a_request_and_reload_new_routes(helm, processes, engines):
    engine, objects, key = await engines(dialect="ollama", model="qwen"), helm.render(LEAST), LEAST["apiKey"]
    peers = await bundled_redis(objects, processes) | {"ollama:11434": engine.port}
    spec = objects.pod()["spec"]["containers"][0]

    async with Container.of_pod(objects).running(processes, peers) as gateway:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert (await gateway.get(spec[probe]["httpGet"]["path"])).status == 200
        assert (await gateway.chat("qwen:latest")).status == 401
        assert (await gateway.chat("qwen:latest", max_tokens=5, headers=bearer(key))).text == words(5)
        await until_status(
            gateway, key, lambda now: (now["ledger"]["kind"], now["ledger"]["connected"]) == ("redis", True)
        )

        routes = {"config": LEAST["config"] | {"routes": {"chat": {"lanes": ["ollama"]}}}}
        gateway.update(Container.of_pod(helm.render(LEAST | routes)))
        await until_status(gateway, key, lambda now: now["config"]["reloads"])
        assert (await gateway.chat("chat", headers=bearer(key))).whole


async def test_routes_keys_and_a_redis_with_tls_can_all_be_the_operators_own(helm, processes, engines, tmp_path):
    engine, authority, tls_port = await engines(), trustme.CA(), free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "redis.pem")
    await processes.redis(
        *("--tls-port", tls_port, "--tls-cert-file", "redis.pem", "--tls-key-file", "redis.pem"),
        *("--tls-auth-clients", "no", "--requirepass", "p@ss/word"),
    )
    redis = {"url": "rediss://cache:6380/1", "passwordSecret": {"name": "cache"}, "caSecret": {"name": "cache"}}
    values = {"existingConfigMap": "mine", "existingConfigMapKey": "a.yaml", "existingSecret": "mine", "redis": redis}
    objects = helm.render(values)
    assert not objects.of("Secret") and not objects.of("ConfigMap")
    routes = "lanes: {a: {url: 'http://engine:8080'}}\nkeys: {ops: {key: '${OPS_KEY}', admin: true}}"
    objects += [
        {"kind": "ConfigMap", "metadata": {"name": "mine"}, "data": {"a.yaml": routes}},
        own_secret("mine", OPS_KEY="ops"),
        own_secret("cache", password="p@ss/word", **{"ca.crt": authority.cert_pem.bytes().decode()}),
    ]

    peers = {"engine:8080": engine.port, "cache:6380": tls_port}
    async with Container.of_pod(objects).running(processes, peers) as gateway:
        await until_status(
            gateway, "ops", lambda now: (now["ledger"]["kind"], now["ledger"]["connected"]) == ("redis", True)
        )
        assert (await gateway.chat("m", headers=bearer("ops"))).whole


async def test_the_bundled_postgres_takes_the_password_of_the_secret_and_keeps_a_job(helm, processes, engines):
    """Its volume was set up with another password, as after an uninstall."""
    engine = await engines()
    objects = helm.render(LEAST | {"database": {"password": "it's \\ p@ss/w:rd $HOME", "bundled": {"enabled": True}}})
    container = Container.of_pod(objects, "pacelane-postgres")
    [spec] = objects.pod("pacelane-postgres")["spec"]["containers"]

    with Postgres.open(*container.command[1:]) as postgres:
        postgres.sql(f"CREATE DATABASE {container.env['POSTGRES_USER']}")
        for probe in ("startupProbe", "readinessProbe"):
            result = postgres.beside(*spec[probe]["exec"]["command"], **container.env)
            assert result.returncode == 0, result.stderr
        peers = await bundled_redis(objects, processes)
        peers |= {"ollama:11434": engine.port, "pacelane-postgres:5432": postgres.port}
        async with Container.of_pod(objects).running(processes, peers) as gateway:
            await assert_runs_a_job(gateway, LEAST["apiKey"], "m")


@pytest.mark.parametrize("has_volume", [True, False])
async def test_a_lone_pod_takes_jobs_only_if_they_would_outlive_it(helm, processes, engines, has_volume):
    engine, key = await engines(), LEAST["apiKey"]
    objects = helm.render(LEAST | {"replicaCount": 1, "persistence": {"enabled": has_volume}})
    async with Container.of_pod(objects).running(processes, {"ollama:11434": engine.port}) as gateway:
        if has_volume:
            await assert_runs_a_job(gateway, key, "m")
        else:
            reply = await jobs.upload(gateway, jobs.lines(1), bearer(key))
            assert (reply.status, reply.code) == (501, "jobs_disabled")
            assert "database" in reply.error["message"]


async def test_the_gateway_reaches_the_agent_with_the_generated_token(helm, processes, engines, nvml):
    engine, objects = await engines(), helm.render(FULL | {"database": {}})
    agent = Container.of_pod(objects, "pacelane-agent-volta")
    # What NVIDIA's runtime would add.
    nvml.install(2)
    agent.env |= {name: nvml.environment[name] for name in ("LD_LIBRARY_PATH", "STANDIN_NVML")}
    path = objects.pod("pacelane-agent-volta")["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]

    async with agent.running(processes, ready=path) as agent:
        peers = await bundled_redis(objects, processes)
        peers |= {"llama-cpp:8080": engine.port, "pacelane-agent-volta:8401": agent.port}
        async with Container.of_pod(objects).running(processes, peers) as gateway:
            await until_status(gateway, FULL["apiKey"], lambda now: now["hosts"][0]["agent"]["state"] == "up")
            assert (await gateway.chat("drafter", headers=bearer(FULL["secretEnv"]["BATCH_KEY"]))).whole
