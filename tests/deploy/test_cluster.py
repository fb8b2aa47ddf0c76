"""Installs and upgrades against a real API server, which refuses much that `helm lint` and dry runs let through.

There is no kubelet, so no pod starts.
"""

import asyncio
import json
import secrets

import pytest
import trustme

from scripts.testing import require
from tests.deploy.containers import secret
from tests.deploy.helm import EXTRAS, FULL, LEAST, Helm, Objects
from tests.deploy.processes import CHART, Processes, run
from tests.harness import free_port, until

KINDS = "deployments,statefulsets,daemonsets,services,configmaps,secrets,pdb,hpa,ingresses,networkpolicies"


class Cluster:
    """etcd and kube-apiserver on loopback, with a token."""

    def __init__(self, processes):
        self.helm = Helm(processes.directory)
        self._processes = processes
        self._kubectl = require("kubectl")

    def kubectl(self, *arguments, check=True, **options):
        return run(self._kubectl, *arguments, env=self.helm.env, check=check, **options)

    def namespace(self, name):
        """Make a namespace in which a pod that is not "restricted" is refused, and its Deployment warned of."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "--filename", "-", input=json.dumps(namespace))
        return f"--namespace={name}"

    def objects(self, namespace):
        mine = "--selector=app.kubernetes.io/instance=pacelane"
        return Objects(json.loads(self.kubectl("get", KINDS, namespace, mine, "--output=json").stdout)["items"])

    async def start(self):
        directory, token, authority = self._processes.directory, secrets.token_hex(16), trustme.CA()
        store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        authority.private_key_pem.write_to_path(directory / "accounts.pem")
        (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self._write_kubeconfig(f"https://127.0.0.1:{port}", directory / "ca.pem", token)

        self._processes.start(
            require("etcd"),
            *("--data-dir=etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ),
        )
        # Left to its defaults, it would bind every interface and authorize everything.
        server = self._processes.start(
            require("kube-apiserver"),
            *(f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=server.pem", "--tls-private-key-file=server.pem"),
            *("--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24"),
            *(f"--service-account-issuer=https://127.0.0.1:{port}", "--service-account-key-file=accounts.pem"),
            "--service-account-signing-key-file=accounts.pem",
        )
        await server.listening(port)
        await until(
            lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0,
            timeout=90,
            every=0.3,
            describe=lambda: server.log[-3000:],
        )

    def _write_kubeconfig(self, url, authority, token):
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(authority)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.helm.kubeconfig.touch(0o600)
        self.helm.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        cluster = Cluster(processes)
        asyncio.run(cluster.start())
        yield cluster


def test_an_upgrade_replaces_only_the_pods_that_it_must(cluster):
    namespace = cluster.namespace("life")

    def upgrade(values):
        cluster.helm("upgrade", "pacelane", CHART, namespace, values=values)
        return cluster.objects(namespace)

    notes = cluster.helm("install", "pacelane", CHART, namespace, values=LEAST).stdout
    installed = cluster.objects(namespace)
    assert "http://pacelane.life.svc:8400/v1" in notes
    assert set(installed.of("Deployment")) == {"pacelane", "pacelane-redis"}

    rerouted = upgrade(LEAST | {"config": {"lanes": {"other": {"url": "http://other:8080"}}}})
    assert "http://other:8080" in rerouted.one("ConfigMap")["data"]["routes.yaml"]
    assert secret(rerouted, "pacelane-env") == secret(installed, "pacelane-env")
    assert rerouted.pod() == installed.pod()

    rekeyed = upgrade(LEAST | {"apiKey": "another"})
    assert rekeyed.pod() != installed.pod()
    assert rekeyed.pod("pacelane-redis") == installed.pod("pacelane-redis")

    full = upgrade(FULL)
    assert {each["kind"] for each in full} >= {"DaemonSet", "HorizontalPodAutoscaler", "Ingress", "NetworkPolicy"}

    alone = upgrade(LEAST | {"replicaCount": 1})
    assert set(alone.of("Deployment")) == {"pacelane"}
    # It has the jobs, so it stays, with its password, until it is turned off by name.
    assert alone.pod("pacelane-postgres") == full.pod("pacelane-postgres")

    cluster.helm("uninstall", "pacelane", namespace)
    assert cluster.objects(namespace) == []


def test_a_stateful_set_with_extras_is_installed_upgraded_and_turned_into_a_deployment(cluster):
    namespace, values = cluster.namespace("stateful"), LEAST | EXTRAS | {"persistence": {"enabled": True}}
    # The dry run below would be refused a node port that is still held.
    values["service"] = EXTRAS["service"] | {"nodePort": 30841}

    cluster.helm("install", "pacelane", CHART, namespace, values=values)
    installed = cluster.objects(namespace)
    pod, service = installed.pod()["spec"], installed.one("Service")["spec"]
    assert [each["name"] for each in pod["initContainers"] + pod["containers"]] == [
        "seed",
        "tunnel",
        "gateway",
        "shipper",
    ]
    assert pod["hostAliases"] == EXTRAS["hostAliases"]
    assert service["ports"][0]["nodePort"] == 30841
    assert service["loadBalancerSourceRanges"] == EXTRAS["service"]["loadBalancerSourceRanges"]
    assert installed.one("Service", "engine-a")["spec"]["clusterIP"] == "None"

    # Most of a StatefulSet cannot be changed, so nothing in that part may follow from other values.
    cluster.helm(
        "upgrade", "pacelane", CHART, namespace, values=values | {"replicaCount": 3, "commonLabels": {"a": "b"}}
    )
    before, after = installed.one("StatefulSet"), cluster.objects(namespace).one("StatefulSet")
    assert (after["metadata"]["uid"], after["spec"]["replicas"]) == (before["metadata"]["uid"], 3)

    cluster.helm("upgrade", "pacelane", CHART, namespace, values=LEAST | {"persistence": {"enabled": False}})
    plain = cluster.objects(namespace)
    assert not plain.of("StatefulSet") and "pacelane" in plain.of("Deployment")
    assert "engine-a" not in plain.of("Service")
    assert "nodePort" not in plain.one("Service")["spec"]["ports"][0]


@pytest.mark.parametrize(
    ("name", "changes", "violation"),
    [
        ("full", {}, None),
        ("extras", EXTRAS | {"persistence": {"enabled": True}}, None),
        ("root", {"podSecurityContext": {"runAsNonRoot": False}}, "runAsNonRoot"),
        ("host-port", {"agent": {"enabled": True}}, "hostPort"),
    ],
)
def test_pods_are_restricted_unless_the_values_say_otherwise(cluster, name, changes, violation):
    """Helm only prints the warning, so the objects go through kubectl, which can fail on it."""
    namespace = cluster.namespace(name)
    manifest = cluster.helm("template", "pacelane", CHART, namespace, values=FULL | changes).stdout
    check = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    result = cluster.kubectl("create", namespace, *check, input=manifest, check=not violation)
    assert bool(result.returncode) == bool(violation)
    assert (violation or "") in result.stderr


def test_a_new_release_gets_volumes_if_it_can_and_an_installed_one_stays_as_it_is(cluster):
    def kinds_after_upgrade(namespace):
        cluster.helm("upgrade", "--install", "pacelane", CHART, namespace, values=LEAST)
        objects = cluster.objects(namespace)
        kinds = [kind for kind in ("Deployment", "StatefulSet") if "pacelane" in objects.of(kind)]
        assert ("pacelane-postgres" in objects.of("StatefulSet")) == (kinds == ["StatefulSet"])
        return kinds

    old, new = cluster.namespace("before-storage"), cluster.namespace("with-storage")
    assert kinds_after_upgrade(old) == ["Deployment"]
    metadata = {"name": "disks", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    disks = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": "none"}
    cluster.kubectl("create", "--filename", "-", input=json.dumps(disks))
    try:
        assert (kinds_after_upgrade(old), kinds_after_upgrade(new)) == (["Deployment"], ["StatefulSet"])
    finally:
        cluster.kubectl("delete", "storageclass", "disks")
    assert kinds_after_upgrade(new) == ["StatefulSet"]
