"""What the chart renders, and what it refuses to."""

import json
import re
import tomllib
from decimal import Decimal
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gateway.config.loading import parse
from gateway.config.models import Limits, Route, Timeouts
from gateway.config.units import BYTES, SECONDS
from gateway.jobs.nouns import MAX_FILE_BYTES
from tests.deploy.containers import Container, own_secret, secret
from tests.deploy.helm import FULL, LEAST
from tests.deploy.processes import CHART, ROOT

LANES = LEAST["config"]["lanes"]
INGRESS = {"enabled": True, "hosts": ["llm.example.com"]}
HTTP_ROUTE = {"enabled": True, "parentRefs": [{"name": "edge"}]}
NGINX = "nginx.ingress.kubernetes.io"


def with_config(**sections):
    return LEAST | {"config": {"lanes": LANES} | sections}


def with_text(**sections):
    """values.schema.json cannot see into text. An Ingress reads the routes before the checks do."""
    text = "".join(f"{name}: {json.dumps(value)}\n" for name, value in ({"lanes": LANES} | sections).items())
    return LEAST | {"config": text, "ingress": INGRESS}


def with_dispatch(**changes):
    dispatch = {"ask": "chat", "choices": {"chat": "Anything"}, "default": "chat"} | changes
    return with_config(routes={"chat": {"lanes": ["ollama"]}, "auto": {"dispatch": dispatch}})


def config_of(objects):
    """routes.yaml as the gateway reads it, with the variables that its container is given."""
    container = Container.of_pod(objects)
    path = Path(container.env["PACELANE_CONFIG"])
    return parse(container.volumes[str(path.parent)][path.name].encode(), path, container.env)


@pytest.mark.parametrize("values", [LEAST, FULL], ids=["least", "full"])
def test_the_shipped_values_lint_and_give_a_valid_routes_file(helm, values):
    helm("lint", "--strict", CHART, values=values)
    keys = config_of(helm.render(values)).keys
    assert [key.key.get_secret_value() for key in keys.values() if key.admin] == [values["apiKey"]]


@pytest.mark.parametrize("form", [with_config, with_text])
def test_the_settings_for_many_models_reach_the_gateway(helm, form):
    route = {"defaults": {"top_k": 20}, "overrides": {"min_p": 0.1}, "max_tokens": 7, "overflow": "trim"}
    lanes = {"ollama": LANES["ollama"] | {"max_loaded": 2}}
    config = config_of(helm.render(form(lanes=lanes, routes={"chat": {"lanes": ["ollama"]} | route}, other_models={})))

    assert config.routes["chat"].model_dump(include=set(route)) == route
    assert (config.lanes["ollama"].max_loaded, config.other_models is not None) == (2, True)


def test_the_chart_names_the_version_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"] == version


def test_no_secret_is_outside_the_secret(helm):
    objects = helm.render(FULL)
    others = json.dumps([each for each in objects if each["kind"] != "Secret"])
    entries = secret(objects, "pacelane-env")
    assert len(entries) == 5
    assert [name for name, value in entries.items() if value in others] == []


def test_text_is_kept_to_the_letter_and_given_a_key(helm, tmp_path):
    text = "  # {{ not a template }}\nlanes:\n  no: {url: 'http://a:1', model: 3.10}\nkeys: {}\n"
    (tmp_path / "routes.yaml").write_text(text)
    config = config_of(helm.render({"apiKey": "k"}, "--set-file", f"config={tmp_path / 'routes.yaml'}"))
    assert (config.lanes["no"].model, list(config.keys)) == ("3.10", ["default"])


@pytest.mark.parametrize(
    "text",
    [
        '{"lanes": {"a": {"url": "http://a:1", "model": 3.10}}}',
        '{\n  "lanes": {"a": {"url": "http://a:1", "model": 3.10}},\n  "keys": {}\n}\n',
        "# {a comment}\n---\n{lanes: {a: {url: 'http://a:1', model: 3.10}}}\n",
    ],
)
def test_json_and_flow_style_text_are_given_a_key(helm, tmp_path, text):
    (tmp_path / "routes.json").write_text(text)
    config = config_of(helm.render({"apiKey": "k"}, "--set-file", f"config={tmp_path / 'routes.json'}"))
    assert (config.lanes["a"].model, config.keys["default"].key.get_secret_value()) == ("3.10", "k")


def test_secret_env_can_give_what_would_otherwise_be_random(helm):
    mine = {"PACELANE_REDIS_PASSWORD": "mine", "PACELANE_AGENT_TOKEN": "mine too", "PACELANE_DATABASE_PASSWORD": "a"}
    objects = helm.render(LEAST | {"secretEnv": mine, "agent": {"enabled": True}, "database": FULL["database"]})
    assert mine.items() <= Container.of_pod(objects).env.items()


def test_a_webhook_can_come_from_the_secret(helm):
    hook = "https://chat.example.com/hooks/abc"
    objects = helm.render(with_config(alerts={"webhook": "${HOOK}"}) | {"secretEnv": {"HOOK": hook}})
    assert config_of(objects).alerts.webhook.get_secret_value() == hook


def test_a_hung_nvml_does_not_restart_the_agent(helm):
    [agent] = helm.render(FULL).pod("pacelane-agent-volta")["spec"]["containers"]
    assert "httpGet" not in agent["livenessProbe"]
    assert agent["livenessProbe"]["tcpSocket"] == {"port": agent["ports"][0]["name"]}


@pytest.mark.parametrize("size", ["640 MiB", "500MB", "1.5g"])
def test_the_ingress_takes_the_size_that_the_gateway_does(helm, size):
    objects = helm.render(with_config(limits={"max_body_bytes": size}) | {"ingress": INGRESS})
    annotations = objects.one("Ingress")["metadata"]["annotations"]
    assert int(annotations[f"{NGINX}/proxy-body-size"]) == config_of(objects).limits.max_body_bytes


def test_the_chart_knows_the_units_that_the_gateway_does():
    template = (CHART / "templates" / "_units.tpl").read_text()
    tables = [re.findall(r'"([a-z ]+)" ([0-9.]+)', line) for line in re.findall(r"\$units := dict (.*)", template)]
    known = [{unit: Decimal(factor) for units, factor in table for unit in units.split()} for table in tables]
    assert known == [SECONDS.factors, BYTES.factors]


def test_large_numbers_stay_whole(helm):
    objects = helm.render(with_config(limits={"max_body_bytes": 2**29}) | {"ingress": INGRESS})
    assert config_of(objects).limits.max_body_bytes == 2**29
    assert objects.one("Ingress")["metadata"]["annotations"][f"{NGINX}/proxy-body-size"] == str(2**29)


@pytest.mark.parametrize(
    ("values", "url", "replicas"),
    [
        ({"replicaCount": 1}, None, None),
        ({"replicaCount": 3}, "redis://pacelane-redis:6379/0", "3"),
        ({"replicaCount": 1, "autoscaling": {"enabled": True}}, "redis://pacelane-redis:6379/0", "4"),
        ({"replicaCount": 1, "redis": {"bundled": {"enabled": True}}}, "redis://pacelane-redis:6379/0", "1"),
        ({"replicaCount": 3, "redis": {"url": "redis://mine:6379/2"}}, "redis://mine:6379/2", "3"),
    ],
)
def test_redis_is_bundled_only_when_needed(helm, values, url, replicas):
    objects = helm.render(LEAST | values)
    env, bundled = Container.of_pod(objects).env, "pacelane-redis" in (url or "")
    assert (env.get("PACELANE_REDIS"), env.get("PACELANE_EXPECTED_REPLICAS")) == (url, replicas)
    assert ("pacelane-redis" in objects.of("Deployment")) == ("PACELANE_REDIS_PASSWORD" in env) == bundled
    assert bool(objects.of("PodDisruptionBudget")) == (int(replicas or 1) > 1)


BUNDLED = "postgresql://pacelane@pacelane-postgres:5432/pacelane"
MINE = "postgresql://me@db/jobs"


@pytest.mark.parametrize(
    ("values", "database"),
    [
        ({}, "none"),
        ({"replicaCount": 1}, "none"),
        ({"replicaCount": 1, "persistence": {"storageClass": "fast"}}, None),
        ({"persistence": {"storageClass": "fast"}}, BUNDLED),
        ({"persistence": {"enabled": True}}, "none"),  # as Argo CD renders a release that is already installed
        ({"persistence": {"storageClass": "fast"}, "database": {"bundled": {"enabled": False}}}, "none"),
        ({"persistence": {"storageClass": "fast"}, "database": {"url": MINE}}, MINE),
        ({"replicaCount": 1, "database": {"bundled": {"enabled": True}}}, BUNDLED),
    ],
)
def test_jobs_are_kept_on_a_volume_or_refused_with_a_note(helm, values, database):
    objects = helm.render(LEAST | values)
    env = Container.of_pod(objects).env
    assert env.get("PACELANE_DATABASE") == database
    bundled = objects.of("StatefulSet").get("pacelane-postgres")
    assert bool(bundled) == ("PACELANE_DATABASE_PASSWORD" in env) == (database == BUNDLED)
    if bundled:
        [claim] = bundled["spec"]["volumeClaimTemplates"]
        assert claim["spec"].get("storageClassName") == values.get("persistence", {}).get("storageClass")
    notes = helm("install", "pacelane", CHART, "--dry-run=client", values=LEAST | values).stdout
    assert ("Set database.bundled.enabled=true, or database.url" in notes) == (database == "none")


@pytest.mark.parametrize(("query", "mode"), [("", "verify-full"), ("?sslmode=verify-ca", "verify-ca")])
def test_a_postgres_of_ones_own_is_given_its_password_and_verified(helm, query, mode):
    database = {"url": MINE + query, "passwordSecret": {"name": "db"}, "caSecret": {"name": "db"}}
    objects = helm.render(LEAST | {"database": database})
    objects.append(own_secret("db", password="p@ss", **{"ca.crt": "A certificate"}))
    container = Container.of_pod(objects)
    assert container.env["PACELANE_DATABASE"] == f"{MINE}?sslmode={mode}&sslrootcert=/etc/database-ca/ca.crt"
    assert container.env["PACELANE_DATABASE_PASSWORD"] == "p@ss"
    assert container.volumes["/etc/database-ca"] == {"ca.crt": "A certificate"}


def test_the_network_policy_lets_only_the_gateway_reach_postgres(helm):
    objects = helm.render(FULL)
    gateway, postgres = ({"podSelector": objects.workload(n)["selector"]} for n in ("pacelane", "pacelane-postgres"))
    policy, ports = objects.one("NetworkPolicy", "pacelane-postgres")["spec"], [{"port": 5432, "protocol": "TCP"}]
    assert policy == postgres | {"policyTypes": ["Ingress", "Egress"], "ingress": [{"ports": ports, "from": [gateway]}]}
    assert {"ports": ports, "to": [postgres]} in objects.one("NetworkPolicy")["spec"]["egress"]


@pytest.mark.parametrize("shutdown", [None, 0, 1799.5, "${SHUTDOWN:-600}", "${SHUTDOWN:-1h}", "1h 30 Min", "1500ms"])
def test_the_grace_period_outlasts_the_drain(helm, shutdown):
    objects = helm.render(with_config(timeouts={"shutdown": shutdown}))
    pod = objects.pod()["spec"]
    drain = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] + config_of(objects).timeouts.shutdown
    assert drain + 20 <= pod["terminationGracePeriodSeconds"] <= drain + 21


def test_proxies_wait_longer_than_the_queue_and_expose_only_the_api(helm):
    objects = helm.render(LEAST | {"ingress": INGRESS, "httpRoute": HTTP_ROUTE})
    ingress, [rule] = objects.one("Ingress"), objects.one("HTTPRoute")["spec"]["rules"]
    annotations, longest = ingress["metadata"]["annotations"], Route().max_wait + Timeouts().first_token

    assert int(annotations[f"{NGINX}/proxy-read-timeout"]) > longest
    assert int(annotations[f"{NGINX}/proxy-body-size"]) > max(Limits().max_body_bytes, MAX_FILE_BYTES)
    assert annotations[f"{NGINX}/proxy-buffering"] == annotations[f"{NGINX}/proxy-request-buffering"] == "off"
    assert int(rule["timeouts"]["request"].removesuffix("s")) > longest
    exposed = [("/v1", "Prefix"), ("/api", "Prefix"), ("/health", "Prefix"), ("/", "Exact")]
    assert [(path["path"], path["pathType"]) for path in ingress["spec"]["rules"][0]["http"]["paths"]] == exposed
    assert [
        (match["path"]["value"], match["path"]["type"].removeprefix("Path")) for match in rule["matches"]
    ] == exposed
    assert rule["backendRefs"] == [{"name": "pacelane", "port": objects.one("Service")["spec"]["ports"][0]["port"]}]


def test_each_selector_picks_its_own_pods_even_with_the_longest_name(helm):
    agent = {"enabled": True, "nodes": {"a": "node-a", "b": "node-b"}}
    values = FULL | {"agent": agent, "serviceMonitor": {"enabled": True}, "podLabels": {"team": "ml"}}
    objects = helm.render(values, release="r" * 53)
    sets = objects.of("StatefulSet")
    assert all(len(name) <= 52 for name in sets)  # or Kubernetes cannot label its pods
    pods = {name: objects.pod(name) for name in objects.of("Deployment") | objects.of("DaemonSet") | sets}
    services = objects.of("Service")

    def picked(selector, among):
        return [name for name, each in among.items() if selector.items() <= each["metadata"]["labels"].items()]

    assert len(pods) == len(services) == 5
    for name, service in services.items():
        assert len(name) <= 63
        assert picked(service["spec"]["selector"], pods) == [name]
        assert not pods[name]["spec"]["enableServiceLinks"] and not pods[name]["spec"]["automountServiceAccountToken"]
    [(gateway, budget)] = objects.of("PodDisruptionBudget").items()
    assert picked(budget["spec"]["selector"]["matchLabels"], pods) == [gateway]
    assert picked(objects.one("ServiceMonitor", gateway)["spec"]["selector"]["matchLabels"], services) == [gateway]
    for constraint in pods[gateway]["spec"]["topologySpreadConstraints"]:
        assert picked(constraint["labelSelector"]["matchLabels"], pods) == [gateway]


def test_monitoring_objects_carry_the_shipped_files(helm):
    values = LEAST | {"prometheusRule": {"enabled": True}, "grafanaDashboard": {"enabled": True}}
    objects = helm.render(values, "--namespace", "llm")
    dashboard = objects.one("ConfigMap", "pacelane-dashboard")["data"]["pacelane.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files" / "dashboard.json").read_text())
    for group in objects.one("PrometheusRule")["spec"]["groups"]:
        for rule in group["rules"]:
            assert rule["expr"].count("{") == rule["expr"].count('{job="pacelane", namespace="llm"') > 0


def test_the_root_is_exposed_only_with_ollamas_api(helm):
    ingress = helm.render(LEAST | {"ingress": INGRESS | {"paths": ["/v1"]}}).one("Ingress")
    assert [path["path"] for path in ingress["spec"]["rules"][0]["http"]["paths"]] == ["/v1"]


OWN_KEYS = {
    "app": {"key": "${APP}"},
    "guest": {"key": "${GUEST}", "admin": True, "expires": "2099-01-01"},
    "ops": {"key": "${OPS}", "admin": True},
}
WITH_OWN_KEYS = {"config": {"lanes": LANES, "keys": OWN_KEYS}}
HASHED = {"config": {"lanes": LANES, "keys": {"ops": {"key": "sha256:" + "ab" * 32, "admin": True}}}}


@pytest.mark.parametrize(
    ("values", "given", "entry"),
    [
        (LEAST, {}, ("pacelane-env", "PACELANE_API_KEY")),
        ({"config": {"lanes": LANES}, "existingSecret": "mine"}, {}, ("mine", "PACELANE_API_KEY")),
        (WITH_OWN_KEYS | {"secretEnv": {"APP": "a", "GUEST": "g", "OPS": "o"}}, {}, ("pacelane-env", "OPS")),
        (WITH_OWN_KEYS | {"existingSecret": "mine"}, {}, ("mine", "OPS")),
        (WITH_OWN_KEYS | {"existingSecret": "mine", "extraEnv": [{"name": "OPS", "value": "o"}]}, {}, None),
        ({"existingConfigMap": "routes", "apiKey": "k"}, {}, ("pacelane-env", "PACELANE_API_KEY")),
        ({"existingConfigMap": "routes", "existingSecret": "mine"}, {}, None),
        ({"config": {"lanes": LANES}, "allowAnonymous": True}, {}, None),
        (HASHED, {}, None),
        (HASHED, {"keySecret": {"name": "scrape"}}, ("scrape", "key")),
    ],
)
def test_prometheus_is_given_an_admin_key_wherever_one_is_known(helm, values, given, entry):
    objects = helm.render(values | {"serviceMonitor": {"enabled": True} | given})
    [endpoint] = objects.one("ServiceMonitor")["spec"]["endpoints"]
    expected = entry and {"type": "Bearer", "credentials": {"name": entry[0], "key": entry[1]}}
    assert endpoint.get("authorization") == expected


def test_the_manual_names_every_value():
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    assert [name for name in YAML(typ="safe").load(CHART / "values.yaml") if not re.search(rf"`{name}\b", manual)] == []


MISTAKES = {
    "there are no lanes": {"apiKey": "k"},
    "there is no key": {"config": {"lanes": LANES}},
    "config is not a YAML mapping": LEAST | {"config": "lanes: ["},
    "config and existingConfigMap are both set": LEAST | {"existingConfigMap": "mine"},
    "config.lanes.a needs a url": with_config(lanes={"a": {"url": "ollama:11434"}}),
    "config.lanes.b needs a url": with_config(lanes={"b": "http://ollama:11434"}),
    "names the lane olama; config.lanes has ollama": with_config(routes={"chat": {"lanes": ["olama"]}}),
    "auto.dispatch.ask names the route tiny; config.routes has auto, chat": with_dispatch(ask="tiny"),
    "auto.dispatch.choices names the route code": with_dispatch(choices={"code": "Programs"}),
    "auto.dispatch.default names the route big": with_dispatch(default="big"),
    "auto.dispatch.choices must be a mapping": with_dispatch(choices=["chat"]),
    "a.steps[1].route names the route b": with_config(
        routes={"chat": {"lanes": ["ollama"]}, "a": {"steps": [{"route": "chat"}, {"route": "b"}]}}
    ),
    "a.steps[0].route is missing": with_text(routes={"a": {"steps": ["chat"]}}),
    "config.routes.a.lanes must be a list": with_text(routes={"a": {"lanes": "ollama"}}),
    "config.routes.a.fallback must be a list": with_text(routes={"a": {"lanes": ["ollama"], "fallback": "b"}}),
    "config.routes.a.steps must be a list": with_text(routes={"a": {"steps": "b"}}),
    "config.routes.a.dispatch must be a mapping": with_text(routes={"a": {"dispatch": "b"}}),
    "config.routes.a must be a mapping": with_text(routes={"a": "ollama"}),
    **{
        f"config.{name} must be a mapping": with_text(**{name: "a"})
        for name in ("lanes", "routes", "keys", "timeouts", "limits")
    },
    "the chart cannot add its key": LEAST | {"config": "lanes: {a: {url: 'http://a:1'}}\n...\n"},
    "redis.url must have the form": LEAST | {"redis": {"url": "redis://r:6379/zero"}},
    "numbers for the port": LEAST | {"redis": {"url": "redis://r:port/0"}},
    "would show its password in the Deployment": LEAST | {"redis": {"url": "redis://r/0?db=1&password=x"}},
    "secretEnv.PACELANE_API_KEY and apiKey": LEAST | {"secretEnv": {"PACELANE_API_KEY": "b"}},
    "secretEnv.PACELANE_REDIS_PASSWORD and redis.password are": (
        LEAST | {"secretEnv": {"PACELANE_REDIS_PASSWORD": "a"}, "redis": {"password": "b"}}
    ),
    "secretEnv.PACELANE_AGENT_TOKEN and agent.tokenSecret": (
        LEAST | {"secretEnv": {"PACELANE_AGENT_TOKEN": "a"}, "agent": {"tokenSecret": {"name": "b"}}}
    ),
    "nameOverride (Foo_Bar) cannot": LEAST | {"nameOverride": "Foo_Bar"},
    "fullnameOverride (Foo) cannot": LEAST | {"fullnameOverride": "Foo"},
    "a Service's name (1st) must start with a letter": LEAST | {"fullnameOverride": "1st"},
    "apiKey would be ignored": with_config(keys={"a": {"key": "sha256:" + "0" * 64}}),
    "config reads ${OTHER}, which nothing sets": with_config(keys={"a": {"key": "${OTHER}"}}),
    "several replicas without Redis": LEAST | {"redis": {"bundled": {"enabled": False}}},
    "redis.url and redis.bundled.enabled": LEAST | {"redis": {"url": "redis://a", "bundled": {"enabled": True}}},
    "redis.url would show its password": LEAST | {"redis": {"url": "redis://:secret@a:6379"}},
    "redis.password and redis.passwordSecret": LEAST | {"redis": {"password": "p", "passwordSecret": {"name": "a"}}},
    "redis.caSecret is for TLS": LEAST | {"redis": {"url": "redis://a", "caSecret": {"name": "a"}}},
    "database.url must have the form": LEAST | {"database": {"url": "mysql://db/jobs"}},
    "database.url would show its password": LEAST | {"database": {"url": "postgresql://me:se/cret@db/jobs"}},
    "move that to database.password": LEAST | {"database": {"url": f"{MINE}?password=secret"}},
    "database.url and database.bundled.enabled": LEAST | {"database": {"url": MINE} | FULL["database"]},
    "database.password and database.passwordSecret": (
        LEAST | {"database": {"password": "p", "passwordSecret": {"name": "a"}}}
    ),
    "secretEnv.PACELANE_DATABASE_PASSWORD and database.password are": (
        LEAST | {"secretEnv": {"PACELANE_DATABASE_PASSWORD": "a"}, "database": {"password": "b"}}
    ),
    "database.caSecret is for a PostgreSQL of your own": LEAST | {"database": {"caSecret": {"name": "a"}}},
    "upgrade with --reset-then-reuse-values": (
        LEAST | {"database": {"passwordSecret": None, "caSecret": None, "bundled": {"enabled": True, "image": None}}}
    ),
    "agent.token and agent.tokenSecret": LEAST | {"agent": {"token": "t", "tokenSecret": {"name": "a"}}},
    "terminationGracePeriodSeconds (610) would cut streams": LEAST | {"terminationGracePeriodSeconds": 610},
    "minReplicas (5) is more than": LEAST | {"autoscaling": {"enabled": True, "minReplicas": 5}},
    "resources.requests.cpu": LEAST | {"autoscaling": {"enabled": True}, "resources": {"requests": {"cpu": None}}},
    "extraEnv sets PACELANE_REDIS,": LEAST | {"extraEnv": [{"name": "PACELANE_REDIS", "value": "redis://a"}]},
    f"heartbeat ({Route().max_wait + Timeouts().heartbeat:g})": LEAST | {"ingress": INGRESS | {"timeoutSeconds": 60}},
    "httpRoute.timeoutSeconds (3600) would cut queued requests": (
        with_config(routes={"batch": {"lanes": ["ollama"], "max_wait": 7200}}) | {"httpRoute": HTTP_ROUTE}
    ),
    "heartbeat (7230)": with_config(routes={"batch": {"lanes": ["ollama"], "max_wait": "2h"}}) | {"ingress": INGRESS},
    "heartbeat (3630)": with_config(other_models={"max_wait": "1h"}) | {"ingress": INGRESS},
    "config.other_models must be a mapping": with_text(other_models=True),
    "shutdown in config (soon) must be a number of seconds": with_config(timeouts={"shutdown": "soon"}),
    "apiKey looks like a variable": LEAST | {"apiKey": "${OPS_KEY}"},
    "config.keys.app.routes has no value": with_config(keys={"app": {"key": "${PACELANE_API_KEY}", "routes": None}}),
    "config.keys.app.priority has no": with_config(keys={"app": {"key": "${PACELANE_API_KEY}", "priority": None}}),
    "ingress.hosts is empty": LEAST | {"ingress": {"enabled": True}},
    "httpRoute.parentRefs is empty": LEAST | {"httpRoute": {"enabled": True}},
    # From values.schema.json
    "replicas": LEAST | {"replicas": 3},
    "outage": LEAST | {"redis": {"outage": "ignore"}},
    "maxUnavailable": LEAST | {"podDisruptionBudget": {"maxUnavailable": 0}},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_values_that_cannot_work_are_refused_with_the_reason(helm, message):
    result = helm("template", "pacelane", CHART, values=MISTAKES[message], check=False)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    "values",
    [
        {"existingConfigMap": "mine", "terminationGracePeriodSeconds": 60},
        {"config": {"lanes": LANES}, "existingSecret": "mine"},
        {"config": {"lanes": LANES, "keys": {"a": {"key": "${OTHER}"}}}, "existingSecret": "mine"},
        with_config(routes={"chat": {"lanes": ["ollama/qwen3:8b"]}, "steps": {"steps": [{"route": "chat"}]}}),
        with_dispatch(default="${DEFAULT:-chat}"),
        LEAST | {"redis": {"url": "rediss://user@[::1]:6380/?ssl_cert_reqs=none"}},
        LEAST | {"nameOverride": "llm.v2", "fullnameOverride": "pacelane"},
        LEAST | {"httpRoute": HTTP_ROUTE | {"timeoutSeconds": 0}, "replicaCount": 0, "preStopSeconds": 0},
    ],
)
def test_unusual_values_that_can_work_are_accepted(helm, values):
    assert helm.render(values).pod()["spec"]["containers"]


def test_a_keys_second_secret_expiry_and_quota_reach_the_gateway(helm):
    text = """
lanes: {a: {url: "http://a"}}
keys:
  tax: {key: "${NEW}", second_key: "${OLD}", expires: 2027-03-31, quota: {tokens: 20000000, per: day}}
"""
    for config in (text, json.loads(json.dumps(YAML(typ="safe").load(text), default=str))):
        tax = config_of(helm.render({"config": config, "secretEnv": {"NEW": "one", "OLD": "two"}})).keys["tax"]
        assert (tax.second_key.get_secret_value(), tax.quota.tokens) == ("two", 20_000_000)
        assert f"{tax.expires:%F %T}" == "2027-03-31 23:59:59"
    unset = helm("template", "pacelane", CHART, values={"config": text, "secretEnv": {"NEW": "one"}}, check=False)
    assert "config reads ${OLD}, which nothing sets" in unset.stderr


def test_persistence_gives_each_pod_a_volume_of_its_own(helm):
    persistence = {"enabled": True, "size": "5Gi", "storageClass": "fast"}
    objects = helm.render(LEAST | {"persistence": persistence, "autoscaling": {"enabled": True}})
    (claim,) = objects.one("StatefulSet")["spec"]["volumeClaimTemplates"]
    assert (claim["spec"]["resources"]["requests"]["storage"], claim["spec"]["storageClassName"]) == ("5Gi", "fast")
    pod = objects.pod()["spec"]
    assert {"name": claim["metadata"]["name"], "mountPath": "/var/lib/pacelane"} in pod["containers"][0]["volumeMounts"]
    assert [volume["name"] for volume in pod["volumes"]] == ["config"]
    assert objects.one("HorizontalPodAutoscaler")["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"
    assert "pacelane" not in objects.of("Deployment")


def test_the_default_volume_has_room_beyond_the_largest_history(helm):
    objects = helm.render(LEAST | {"persistence": {"enabled": True}})
    (claim,) = objects.one("StatefulSet")["spec"]["volumeClaimTemplates"]
    gib = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi"))
    assert gib * 2**30 > Limits().history_bytes
