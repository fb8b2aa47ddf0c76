"""The containers, objects and addresses that values add to the chart's own."""

import pytest

from tests.deploy.containers import Container
from tests.deploy.helm import EXTRAS, LEAST
from tests.deploy.processes import CHART


@pytest.fixture(scope="module")
def objects(helm):
    return helm.render(LEAST | EXTRAS | {"autoscaling": {"enabled": True}}, release="llm")


def service(name, namespace=None, **spec):
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": namespace}, "spec": spec}


def discovering(**urls):
    return {"lanes": {name: {"url": url, "discover": "dns"} for name, url in urls.items()}}


def mistakes(helm, values):
    """The chart reports all of them at once, a line each."""
    result = helm("template", "pacelane", CHART, values=LEAST | values, check=False)
    assert result.returncode != 0
    return [line.removeprefix("- ") for line in result.stderr.splitlines() if line.startswith("- ")]


def assert_each_starts(lines, starts):
    assert len(lines) == len(starts), lines
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_a_container_gets_the_charts_security_context_unless_it_has_its_own(objects):
    pod = objects.pod("llm-pacelane")["spec"]
    gateway, shipper = pod["containers"]
    assert shipper == EXTRAS["extraContainers"][0]
    secured = [each | {"securityContext": gateway["securityContext"]} for each in EXTRAS["initContainers"]]
    assert pod["initContainers"] == secured


def test_only_the_gateways_pods_get_the_extras(objects):
    redis = objects.pod("llm-pacelane-redis")["spec"]
    assert len(redis["containers"]) == 1
    assert not redis.keys() & {"initContainers", "hostAliases"}


def test_extra_objects_are_filled_in(objects):
    assert objects.one("ConfigMap", "llm-pacelane-client")["data"] == {"port": "8400", "literal": "{{ kept }}"}
    for name in ("engine-a", "engine-b"):
        assert objects.one("Service", name)["spec"]["ports"] == [{"port": 8400}]


def test_the_redis_prefix_is_set_only_when_given(helm, objects):
    assert Container.of_pod(helm.render(LEAST | {"redis": {"prefix": "007"}})).env["PACELANE_REDIS_PREFIX"] == "007"
    gateway, _ = objects.pod("llm-pacelane")["spec"]["containers"]
    assert "PACELANE_REDIS_PREFIX" not in [variable["name"] for variable in gateway["env"]]


def test_values_kept_from_a_chart_without_the_extras_still_render(helm):
    """`helm upgrade --reuse-values` leaves out every value that is new."""
    absent = dict.fromkeys(("hostAliases", "extraContainers", "initContainers", "extraObjects", "persistence"))
    absent |= {"database": None, "service": {"loadBalancerSourceRanges": None}}
    values = LEAST | {"redis": {"password": "fixed"}, "extraObjects": []}
    assert helm.render(values | absent) == helm.render(values)


def test_extras_that_cannot_work_are_refused_with_the_reasons(helm):
    cpu = {"image": "a", "resources": {"requests": {"cpu": "1m"}}}
    values = {
        "autoscaling": {"enabled": True},
        "extraContainers": [
            cpu | {"name": "gateway"},
            cpu | {"name": "proxy", "ports": [{"containerPort": 8400}]},
            {"name": "idle", "image": "a"},
        ],
        "initContainers": [
            {"name": "proxy", "image": "a", "ports": [{"containerPort": 8400}]},
            {"name": "tunnel", "image": "a", "restartPolicy": "Always", "volumeMounts": [{"name": "keys"}]},
        ],
        "extraObjects": [{"kind": "Service"}, "a: [", "apiVersion: v1\nkind: Service\nmetadata: a"],
        "service": {"nodePort": 30840, "loadBalancerSourceRanges": ["10.0.0.1", "10.0.0.256/32", "::/0"]},
    }
    expected = [
        "extraContainers (gateway) has the name of another container",
        "extraContainers (proxy) listens on 8400",
        "extraContainers (idle) has no resources.requests.cpu",
        "initContainers (proxy) has the name of another container",
        "initContainers (tunnel) mounts the volume keys; the pod has config, state,",
        "initContainers (tunnel) has no resources.requests.cpu",
        "extraObjects[0] needs apiVersion, kind and metadata.name",
        "extraObjects[1] is not a YAML mapping",
        "extraObjects[2] needs apiVersion, kind and metadata.name",
        "service.nodePort needs a service.type of NodePort or LoadBalancer",
        "service.loadBalancerSourceRanges would restrict nothing",
        "service.loadBalancerSourceRanges has 10.0.0.1, which is not a range",
        "service.loadBalancerSourceRanges has 10.0.0.256/32, which is not a range",
    ]
    assert_each_starts(mistakes(helm, values), expected)


def test_the_schema_names_each_misshapen_extra(helm):
    values = {
        "extraContainers": [{"name": "a"}],
        "initContainers": [{"name": "Not_A_Name", "image": "a"}],
        "extraObjects": [3],
        "hostAliases": [{"ip": "volta", "hostnames": ["volta"]}],
        "service": {"type": "NodePort", "nodePort": 70000},
        "redis": {"prefix": "{a}"},
    }
    said = "\n".join(mistakes(helm, values))
    places = ("extraContainers/0", "initContainers/0/name", "extraObjects/0", "hostAliases/0/ip", "service/nodePort")
    assert [place for place in (*places, "redis/prefix") if place not in said] == []


def test_a_lane_is_refused_only_where_it_cannot_discover_its_pods(helm):
    config = discovering(
        a="http://plain:8000",
        b="http://far.models.svc.cluster.local:8000/v1",
        c="http://mapped",
        fine="http://mapped:8000",
        not_ours="http://far:8000",
        unknown="${URL:-http://plain}",
    )
    config["lanes"] |= {"d": {"url": "http://d", "discover": True}, "single": {"url": "http://plain:8000"}}
    config["routes"] = {"chat": {"lanes": ["fine@10.1.2.3", "fine@10.1.2.3/qwen", "single@10.1.2.3"]}}
    mapped = service("mapped", clusterIP="None", ports=[{"port": 80, "targetPort": 8000}])
    values = {"config": config, "extraObjects": [service("plain"), service("far", "models"), mapped]}
    expected = [
        "config.lanes.a cannot discover pods behind the Service plain, which has one address; give extraObjects[0]",
        "config.lanes.b cannot discover pods behind the Service far",
        "config.lanes.c calls pods directly, so the Service mapped cannot map port 80 to 8000",
        "config.lanes.d.discover (true) can only be dns",
        "config.routes.chat names the lane single@10.1.2.3",
    ]
    assert_each_starts(mistakes(helm, values), expected)


def test_the_notes_point_out_a_lane_that_may_hide_several_pods(helm):
    hiding = {"short": "http://vllm:8000", "long": "http://vllm.models.svc.cluster.local:8000"}
    single = {
        "pod": "http://vllm-0.vllm.models.svc:8000",
        "machine": "http://gpu.example.com",
        "ip": "http://192.0.2.7",
    }
    lanes = {name: {"url": url} for name, url in (hiding | single).items()} | discovering(pods="http://pods")["lanes"]
    output = helm("install", "pacelane", CHART, "--dry-run=client", values=LEAST | {"config": {"lanes": lanes}}).stdout
    assert {name for name in lanes if f"if the lane {name} names a Service" in output} == set(hiding)
