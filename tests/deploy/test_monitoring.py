"""The dashboard's queries and the alert rules, on a real Prometheus that scrapes a real gateway."""

import asyncio
import json
import re
from pathlib import Path
from urllib.parse import urlencode

from ruamel.yaml import YAML

from gateway.simulator import Curve, Fault
from gateway.simulator.agent import Agent, Card
from scripts.testing import require
from tests.deploy.processes import CHART, run
from tests.harness import Client, free_port, until
from tests.harness.misses import ask_with_the_time

ALERTS = CHART / "files" / "alerts.yaml"
RULES = [rule for group in YAML(typ="safe").load(ALERTS)["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
VARIABLES = {"$job": "pacelane", "$route": ".*", "$lane": ".*", "$__rate_interval": "1m", "$__range": "1h"}
STREAM = {"stream": True, "max_tokens": 24}
SELECTOR = re.compile(r"(\w+)\{([^}]*)\}")


def fill(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


def panel_queries():
    return [fill(target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def variable_queries():
    """Grafana's label_values(SERIES, LABEL), as PromQL."""
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", fill(variable["query"])):
            yield f"count by ({match[2]}) ({match[1]}) unless on ({match[2]}) vector(0)"


def series_named_by(query):
    """For each selector, one that finds series only if the metric has every label that the query uses."""
    grouped = {label for labels in re.findall(r"by \(([^)]*)\)", query) for label in labels.split(", ")}
    for metric, matchers in SELECTOR.findall(query):
        labels = (grouped | set(re.findall(r"(\w+)[=!]", matchers))) - {"namespace"}  # only Kubernetes adds that one
        yield metric + "{" + ", ".join(f'{label}!=""' for label in sorted(labels)) + "}"


async def traffic(gateway):
    """Floors kept and out of reach, waits in the queue, and a refusal."""
    replies = await asyncio.gather(*(gateway.chat(route, **STREAM) for route in ("chat", "chat", "chat", "too-fast")))
    assert all(reply.whole for reply in replies), replies
    assert (await gateway.chat("chat@100000")).code == "floor_unreachable"


async def pause(gateway):
    """Batch work gives way to a request with a start target."""
    async with gateway.running("batch", max_tokens=100) as batch:
        assert (await gateway.chat("chat", headers={"x-pacelane-start-within": "30"}, **STREAM)).whole
        assert (await batch.read()).whole


async def failures(gateway, engines):
    """A failover and a continuation, from whichever lane is tried first."""
    for after in (0, 5):
        engines[0].fault = engines[1].fault = Fault("cut", after=after, times=1)
        reply = await gateway.chat("flaky", **STREAM)
        assert reply.whole, reply


async def test_every_query_finds_series_from_a_gateway_at_work(rig, processes):
    steady = await rig.engine(slots=1, curve=Curve({1: 200}))
    flaky, dead = [await rig.engine() for _ in range(2)], await rig.engine()
    await dead.kill()
    placement = {"host": "rig", "gpus": [0], "experts": {"total": 64, "active": 4}, "speed": {"decode": 200}}
    lanes = {"steady": {"url": steady} | placement, "a": flaky[0], "b": flaky[1], "dead": dead}
    routes = {
        "chat": {"lanes": ["steady"], "floor": 5},
        "batch": {"lanes": ["steady"], "priority": "low"},
        "too-fast": {"lanes": ["steady"], "floor": 100000},
        "flaky": {"lanes": ["a", "b"]},
    }
    port = free_port()

    async with Agent({0: Card("V100-SXM2-32GB", 32, [steady])}) as agent, Client(f"http://127.0.0.1:{port}") as client:
        gateway = await rig.serve({"hosts": {"rig": {"agent": agent.url}}, "lanes": lanes, "routes": routes})
        scrape = {"job_name": "pacelane", "static_configs": [{"targets": [f"127.0.0.1:{gateway.port}"]}]}
        intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}
        (processes.directory / "prometheus.json").write_text(json.dumps(config))
        flags = ("--config.file=prometheus.json", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}")
        await processes.start(require("prometheus"), *flags).listening(port)

        async def finds(query):
            reply = await client.get(f"/api/v1/query?{urlencode({'query': query})}")
            if reply.status == 503:  # still starting
                return False
            assert reply.status == 200, (query, reply)
            return any(each["value"][1] != "NaN" for each in reply.json["data"]["result"])

        queries = panel_queries() + [rule["expr"] for rule in RULES]
        missing = {*panel_queries(), *variable_queries(), 'ALERTS{alertname="PacelaneLaneDown", lane="dead"}'}
        missing |= {series for query in queries for series in series_named_by(query)}

        async def all_found():
            await traffic(gateway)
            await pause(gateway)
            missing.difference_update([query for query in missing if await finds(query)])
            return not missing

        await failures(gateway, flaky)
        for hour in range(2):
            await ask_with_the_time(gateway, hour)
        await until(all_found, timeout=60, every=0.5, describe=lambda: "\n".join(["these find series:", *missing]))
        groups = (await client.get("/api/v1/rules")).json["data"]["groups"]

    health = {rule["name"]: rule["health"] for group in groups for rule in group["rules"]}
    assert health == {rule["alert"]: "ok" for rule in RULES}


def test_each_alert_fires_on_its_trouble_and_none_on_a_sound_fleet():
    cases = Path(__file__).with_name("alert_cases.yaml")
    run(require("promtool"), "test", "rules", cases)
    assert [rule["alert"] for rule in RULES if f'"{rule["alert"]}"' not in cases.read_text()] == []
