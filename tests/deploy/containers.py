"""Runs what a container would run, as a plain process.

Three things differ from the real container, and nothing else: its paths are under a temporary directory, it listens on
a free loopback port, and each `name:port` that it would call is a loopback port of the test's.
"""

import base64
import json
import re
import shlex
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.deploy.processes import ROOT
from tests.harness import Client, free_port, jobs, until

# For each command: the variables that give its address, and its default port.
ADDRESSES = {
    "serve": ("PACELANE_LISTEN_HOST", "PACELANE_LISTEN_PORT", 8400),
    "agent": ("PACELANE_AGENT_HOST", "PACELANE_AGENT_PORT", 8401),
}


def stages():
    """The Dockerfile's stages, each a list of (instruction, argument)."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in re.split(r"(?m)^FROM .*", text)[1:]]


def image():
    """The instructions of the stage that runs."""
    return dict(stages()[-1])


@dataclass
class Container:
    command: list[str]
    env: dict[str, str]
    port: int | None = None
    """Where its Service or published port expects it to listen."""
    volumes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The text of each file, by directory and name."""

    @classmethod
    def of_image(cls, arguments, env, **rest):
        built_in = dict(pair.split("=", 1) for pair in shlex.split(image()["ENV"]))
        del built_in["PATH"]
        return cls(json.loads(image()["ENTRYPOINT"]) + arguments, built_in | env, **rest)

    @classmethod
    def of_pod(cls, objects, name="pacelane"):
        """What the kubelet would make of a pod's one container."""
        pod = objects.pod(name)["spec"]
        [spec] = pod["containers"]
        env = {}
        for source in spec.get("envFrom", []):
            env |= secret(objects, source["secretRef"]["name"])
        for item in spec["env"]:
            reference = item.get("valueFrom", {}).get("secretKeyRef")
            env[item["name"]] = secret(objects, reference["name"])[reference["key"]] if reference else item["value"]
        arguments = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], each) for each in spec["args"]]
        if spec["name"] in ("redis", "postgres"):
            return cls(spec.get("command", []) + arguments, env)
        files = {volume["name"]: _files(objects, volume) for volume in pod.get("volumes", [])}
        files |= {claim["metadata"]["name"]: {} for claim in objects.workload(name).get("volumeClaimTemplates", [])}
        volumes = {mount["mountPath"]: files[mount["name"]] for mount in spec.get("volumeMounts", [])}
        return cls.of_image(arguments, env, port=spec["ports"][0]["containerPort"], volumes=volumes)

    @classmethod
    def of_service(cls, service):
        """What Compose would make of a service that is built here."""
        volumes = {
            volume["target"]: {file.name: file.read_text() for file in Path(volume["source"]).iterdir()}
            if volume["type"] == "bind"
            else {}
            for volume in service.get("volumes", [])
        }
        [published] = service["ports"]
        return cls.of_image(service["command"], service["environment"], port=published["target"], volumes=volumes)

    def localized(self, root, peers):
        def localize(text):
            for path in self.volumes:
                text = text.replace(path, f"{root}{path}")
            for address, port in peers.items():
                text = re.sub(f"(//|@){re.escape(address)}", rf"\g<1>127.0.0.1:{port}", text)
            return text

        volumes = {
            f"{root}{path}": {name: localize(text) for name, text in files.items()}
            for path, files in self.volumes.items()
        }
        return replace(self, env={name: localize(text) for name, text in self.env.items()}, volumes=volumes)

    def mount(self):
        """Write the volumes as the kubelet does: each file is a link through `..data`, which is swapped."""
        for path, files in self.volumes.items():
            directory = Path(path)
            directory.mkdir(parents=True, exist_ok=True)
            version = directory / f"..{len(list(directory.iterdir()))}"
            version.mkdir()
            for name, text in files.items():
                (version / name).write_text(text)
                if not (directory / name).is_symlink():
                    (directory / name).symlink_to(f"..data/{name}")
            (directory / "..next").symlink_to(version.name)
            (directory / "..next").replace(directory / "..data")

    @asynccontextmanager
    async def running(self, processes, peers=None, ready="/readyz"):
        """Start it, and give a client with `port`, and `update(container)` to mount another's files."""
        program, *arguments = self.command
        host_variable, port_variable, default_port = ADDRESSES[arguments[0]]
        assert (self.env[host_variable], int(self.env.get(port_variable, default_port))) == ("0.0.0.0", self.port)

        port = free_port()
        root = processes.directory / f"container-{port}"
        local = self.localized(root, peers or {})
        local.mount()
        config = Path(local.env["PACELANE_CONFIG"]).read_text() if "PACELANE_CONFIG" in local.env else ""
        hosts = re.findall(r"://(?:\w+@)?([^:/\s]*)", config + " ".join(local.env.values()))
        assert set(hosts) <= {"127.0.0.1", ""}  # a Unix socket has no host

        env = local.env | {host_variable: "127.0.0.1", port_variable: str(port)}
        process = processes.start(Path(sys.executable).with_name(program), *arguments, env=env)
        await process.listening(port)
        async with Client(f"http://127.0.0.1:{port}") as client:

            async def is_ready():
                return (await client.get(ready)).status == 200

            await until(is_ready, describe=lambda: process.log)
            client.port = port
            client.update = lambda newer: newer.localized(root, peers or {}).mount()
            yield client
        assert "Traceback" not in process.log, process.log


def secret(objects, name):
    return {key: base64.b64decode(value).decode() for key, value in objects.one("Secret", name)["data"].items()}


def own_secret(name, **entries):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in entries.items()}
    return {"kind": "Secret", "metadata": {"name": name}, "data": data}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def assert_runs_a_job(client, key, model):
    job = await jobs.submit(client, jobs.lines(2, model=model), bearer(key))
    answers, failures = await jobs.results(client, job, bearer(key))
    assert (len(answers), failures) == (2, {})


async def until_status(client, key, condition):
    status = None

    async def holds():
        nonlocal status
        status = (await client.get("/admin/status", bearer(key))).json
        return condition(status)

    await until(holds, every=0.1, describe=lambda: json.dumps(status))


def _files(objects, volume):
    if "configMap" in volume:
        return objects.one("ConfigMap", volume["configMap"]["name"])["data"]
    if "secret" in volume:
        entries = secret(objects, volume["secret"]["secretName"])
        return {item["path"]: entries[item["key"]] for item in volume["secret"]["items"]}
    return {}
